//! Keeps a spreadsheet from running text as a formula, by putting a `'` in front.
//!
//! A spreadsheet that splits on another separator than ours ignores our quotes. So a cell may start
//! after any separator or line break in the text, and each such *piece* is guarded.

use std::borrow::Cow;

pub(super) const SIGNS: [char; 4] = ['=', '+', '-', '@'];
const BREAKS: [char; 6] = [',', ';', '\t', '|', '\n', '\r'];

/// Looking past apostrophes makes the escape reversible for pieces that already start with one.
fn is_formula(piece: &str) -> bool {
    let unseen = |c: char| c == '\'' || c == '"' || c.is_whitespace() || c.is_control();
    piece.trim_start_matches(unseen).starts_with(SIGNS)
}

/// The rule for a label's first piece, which also saves its leading white space from being trimmed.
fn needs_escape(label: &str) -> bool {
    label.trim_start_matches('\'').starts_with(|c: char| SIGNS.contains(&c) || c.is_whitespace())
}

/// A label as a cell. A space at its end says that later pieces are escaped too: without one,
/// their apostrophes are the label's own.
pub(super) fn escape(label: &str) -> Cow<'_, str> {
    let label = label.trim_end();
    let start = if needs_escape(label) { "'" } else { "" };
    let mut pieces = label.split_inclusive(BREAKS);
    let first = pieces.next().unwrap_or("");
    if !pieces.clone().any(is_formula) {
        return if start.is_empty() { label.into() } else { [start, label].concat().into() };
    }
    let rest = pieces.flat_map(|piece| [if is_formula(piece) { "'" } else { "" }, piece]);
    [start, first].into_iter().chain(rest).chain([" "]).collect()
}

/// The label in a trimmed cell, which `ended_in_space` or not.
pub(super) fn unescape(cell: &str, ended_in_space: bool) -> Cow<'_, str> {
    let label = cell.strip_prefix('\'').filter(|label| needs_escape(label)).unwrap_or(cell);
    if !ended_in_space {
        return label.into();
    }
    let mut pieces = label.split_inclusive(BREAKS);
    let first = pieces.next();
    let rest =
        pieces.map(|piece| piece.strip_prefix('\'').filter(|p| is_formula(p)).unwrap_or(piece));
    first.into_iter().chain(rest).collect()
}

/// Text that is only copied from one table to another. A piece that has its apostrophe gets no
/// second one, so copying it again changes nothing.
pub(super) fn guard(text: &str) -> Cow<'_, str> {
    let is_bare = |piece: &str| !piece.starts_with('\'') && is_formula(piece);
    let pieces = text.split_inclusive(BREAKS);
    if !pieces.clone().any(is_bare) {
        return text.into();
    }
    pieces.flat_map(|piece| [if is_bare(piece) { "'" } else { "" }, piece]).collect()
}

/// Whether a spreadsheet takes `text` for a number, with a decimal point or comma.
pub(super) fn is_number(text: &str) -> bool {
    let text = text.strip_suffix('%').unwrap_or(text);
    text.replacen(',', ".", 1).parse().is_ok_and(f64::is_finite)
}

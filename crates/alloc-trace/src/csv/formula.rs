//! Keeps a spreadsheet from running a label: a `'` goes in front, and reading takes it off again.

use std::borrow::Cow;

/// Looking past apostrophes makes the escape reversible for labels that already start with one.
fn needs_escape(label: &str) -> bool {
    label.trim_start_matches('\'').starts_with(|c: char| "=+-@".contains(c) || c.is_whitespace())
}

pub(super) fn escape(label: &str) -> Cow<'_, str> {
    let label = label.trim_end();
    if needs_escape(label) { format!("'{label}").into() } else { label.into() }
}

pub(super) fn unescape(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|label| needs_escape(label)).unwrap_or(cell)
}

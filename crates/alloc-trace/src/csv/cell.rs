//! The value in one CSV cell. A spelling that could mean two things is refused, never guessed.

use std::borrow::Cow;

/// Drops the white space around a cell, no-break spaces included.
pub(super) fn trim(cell: &[u8]) -> &[u8] {
    let cell = cell.trim_ascii();
    if cell.is_ascii() {
        return cell;
    }
    str::from_utf8(cell).map_or(cell, |text| text.trim().as_bytes())
}

/// Drops quotes that the CSV parser leaves, as it does after a space.
pub(super) fn bare(cell: &[u8]) -> &[u8] {
    match cell {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => trim(inner),
        _ => cell,
    }
}

/// UTF-8, or else the code page that spreadsheets on Windows save in.
pub(super) fn text(cell: &[u8]) -> Cow<'_, str> {
    str::from_utf8(cell)
        .map_or_else(|_| encoding_rs::WINDOWS_1252.decode_without_bom_handling(cell).0, Cow::from)
}

/// A cell for an error message: short, and with nothing that a terminal would act on.
pub(super) fn quoted(cell: &[u8]) -> String {
    const SHOWN: usize = 40;
    let more = if cell.len() > SHOWN { "..." } else { "" };
    format!("`{}{more}`", text(&cell[..cell.len().min(SHOWN)]).escape_debug())
}

/// Whether a cell is empty, or holds a word that data tools write for an empty one.
fn is_absent(cell: &[u8]) -> bool {
    ["", "na", "n/a", "nan", "null", "none", "-"]
        .iter()
        .any(|word| cell.eq_ignore_ascii_case(word.as_bytes()))
}

/// A whole number, in decimal or as `0x` and hexadecimal.
pub(super) fn number(column: &str, cell: &[u8]) -> Result<Option<u64>, String> {
    match cell.len() {
        0 => Ok(None),
        // Nineteen digits cannot overflow.
        1..=19 if cell.iter().all(u8::is_ascii_digit) => {
            Ok(Some(cell.iter().fold(0, |value, digit| value * 10 + u64::from(digit - b'0'))))
        }
        _ if is_absent(bare(cell)) => Ok(None),
        _ => unusual_number(&text(bare(cell)))
            .map(Some)
            .map_err(|problem| format!("{column} {} {problem}", quoted(cell))),
    }
}

#[cold]
fn unusual_number(text: &str) -> Result<u64, &'static str> {
    // Data frames save a column with gaps as `1024.0`. But `1.000` may mean a thousand.
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
    let parsed = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => every_digit(text).as_deref().or(whole).unwrap_or(text).parse(),
    };
    let numeric = |marks: &str| {
        text.contains(|c: char| c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_digit() || c.is_whitespace() || marks.contains(c))
    };
    parsed.map_err(|error| match error.kind() {
        std::num::IntErrorKind::PosOverflow => "does not fit in 64 bits",
        _ if text.starts_with('-') && numeric("-.,") => "is negative",
        _ if numeric(".,'_") => "is ambiguous: write a whole number, with no separators",
        _ if numeric(".,eE+-") => "is ambiguous: an exponent may hide digits, so write them all",
        _ => "is not a whole number",
    })
}

/// The digits of a number such as `1.024E+03`, whose exponent hides none.
fn every_digit(text: &str) -> Option<String> {
    let (digits, exponent) = text.split_once(['e', 'E'])?;
    let (first, rest) = digits.split_once(['.', ',']).unwrap_or((digits, ""));
    let (rest, spare) = rest.split_at_checked(exponent.strip_prefix('+')?.parse().ok()?)?;
    spare.bytes().all(|digit| digit == b'0').then(|| [first, rest].concat())
}

/// Yes or no; an empty cell is no.
pub(super) fn flag(column: &str, cell: &[u8]) -> Result<bool, String> {
    let cell = bare(cell);
    let is_one_of =
        |words: [&str; 5]| words.iter().any(|w| cell.eq_ignore_ascii_case(w.as_bytes()));
    if is_absent(cell) || is_one_of(["0", "0.0", "false", "no", "n"]) {
        Ok(false)
    } else if is_one_of(["1", "1.0", "true", "yes", "y"]) {
        Ok(true)
    } else {
        Err(format!("{column} {} is neither true nor false", quoted(cell)))
    }
}

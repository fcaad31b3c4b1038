//! A last row with no line break: an editor's habit, or the place where a crash stopped the writer.

use super::cell;

pub(super) fn warning(line: u64) -> String {
    format!(
        "line {line} may be cut off and is left out; if the row is whole, end it with a line break"
    )
}

/// Whether the file's very last cell is a stream that it knows, and the start of no other.
pub(super) fn is_whole_stream(cell: &[u8], mut known: impl Iterator<Item = u64> + Clone) -> bool {
    let Ok(stream) = cell::number("stream", cell) else { return cell == b"(nil)" };
    let text = cell::text(cell).to_ascii_lowercase();
    let starts = |other: u64| {
        let spelling =
            if text.starts_with("0x") { format!("{other:#x}") } else { other.to_string() };
        other != stream.unwrap_or(0) && spelling.starts_with(&text)
    };
    !known.clone().any(starts)
        && stream.is_none_or(|stream| stream == 0 || known.any(|other| other == stream))
}

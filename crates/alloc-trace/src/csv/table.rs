//! Rows of cells out of a CSV file as people save it: any common encoding, line ending and
//! separator, with titles, comments and blank rows. It knows nothing of traces.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};

use csv::{ByteRecord, ReaderBuilder};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cell;
use crate::error::Fault;
use crate::input::budget::Budget;

const MAX_ROW_BYTES: usize = 1 << 20;
const MAX_LINES_ABOVE_HEADER: u64 = 100;
const BUFFER_BYTES: usize = 64 << 10;
const SEPARATORS: [u8; 4] = *b",;\t|";

/// A CSV file, read up to its header.
pub(super) struct Table<'a> {
    reader: csv::Reader<BufReader<Text<'a>>>,
    budget: &'a Budget,
    /// The header's names, in lower case with `_` between words.
    names: Vec<String>,
    header_line: u64,
    /// The size column, if commas part the cells and so could cut a size in two.
    size_column: Option<usize>,
    record: ByteRecord,
}

/// One row that is neither blank nor a comment.
pub(super) struct Cells<'a> {
    pub(super) line: u64,
    record: &'a ByteRecord,
    /// No line break follows the row.
    unfinished: bool,
    /// The row stops before its last column, or inside quotes.
    short: bool,
}

impl Cells<'_> {
    /// The cell in a column; empty if the row or the header lacks it.
    pub(super) fn get(&self, column: Option<usize>) -> &[u8] {
        cell::trim(self.raw(column))
    }

    /// The same, with the spaces around it.
    pub(super) fn raw(&self, column: Option<usize>) -> &[u8] {
        column.and_then(|column| self.record.get(column)).unwrap_or_default()
    }

    /// A cell of free text. The parser leaves quotes after a space, and single ones; they are
    /// dropped only if the file seems to quote that way, as it does if it so quotes the `size`.
    pub(super) fn text(&self, column: Option<usize>, size: Option<usize>) -> Cow<'_, str> {
        let content = self.get(column);
        let is_quoted = |content: &[u8]| cell::bare(content).len() < content.len();
        let strip = is_quoted(content)
            && (self.raw(column).starts_with(b" \"") || is_quoted(self.get(size)));
        cell::text(if strip { cell::bare(content) } else { content })
    }

    /// Whether the file stops before this row is complete.
    pub(super) fn is_short(&self) -> bool {
        self.unfinished && self.short
    }

    /// Whether the file stops in this column's cell, which may have been meant to go on.
    pub(super) fn stops_in(&self, column: Option<usize>) -> bool {
        self.unfinished && column == Some(self.record.len() - 1)
    }
}

impl<'a> Table<'a> {
    /// Finds the header: the first line that has all the names of one of the `kinds`. Says which.
    pub(super) fn open(
        input: impl Read + 'a,
        budget: &'a Budget,
        kinds: &[&[&str]],
    ) -> Result<(usize, Self), Fault> {
        let decoded =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        let mut text = BufReader::with_capacity(BUFFER_BYTES, Text::new(Box::new(decoded)));
        let mut near_miss = None;
        let mut line = Vec::new();
        let mut bytes_above = 0;
        for header_line in 1..=MAX_LINES_ABOVE_HEADER + 1 {
            line.clear();
            text.get_mut().row_bytes = 0;
            if text.read_until(b'\n', &mut line).map_err(|e| Fault::at(header_line, e))? == 0 {
                if header_line == 1 {
                    return Err(Fault::at(1, "the file is empty: it has no header"));
                }
                break;
            }
            let guesses = kinds.iter().enumerate().flat_map(|kind| SEPARATORS.map(|at| (kind, at)));
            for ((kind, required), separator) in guesses {
                let names = names_in(&line, separator);
                let missing: Vec<_> =
                    required.iter().filter(|&name| !names.iter().any(|n| n == name)).collect();
                match missing[..] {
                    [] => {
                        let reader = dialect(separator).from_reader(text);
                        let record = ByteRecord::new();
                        let size_column =
                            names.iter().position(|name| name == "size" && separator == b',');
                        let table =
                            Self { reader, budget, names, header_line, size_column, record };
                        return Ok((kind, table));
                    }
                    [name] if near_miss.is_none() => {
                        let expected = required.join(", ");
                        let cause =
                            format!("the header has no `{name}` column; it needs {expected}");
                        near_miss = Some(Fault::at(header_line, cause));
                    }
                    _ => {}
                }
            }
            bytes_above += line.len();
            if bytes_above > MAX_ROW_BYTES {
                break;
            }
        }
        Err(near_miss.unwrap_or_else(|| {
            let expected: Vec<_> = kinds.iter().map(|names| names.join(",")).collect();
            let expected = expected.join(" or ");
            Fault::at(
                1,
                format!(
                    "no header found within the limit of {MAX_LINES_ABOVE_HEADER} lines or 1 MiB: \
                 expected CSV with the columns {expected}"
                ),
            )
        }))
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// Where the header has a column.
    pub(super) fn column(&self, name: &str) -> Result<Option<usize>, Fault> {
        let mut found = (0..self.names.len()).filter(|&column| self.names[column] == name);
        match (found.next(), found.next()) {
            (column, None) => Ok(column),
            _ => Err(Fault::at(self.header_line, format!("the header has `{name}` twice"))),
        }
    }

    pub(super) fn next_row(&mut self) -> Result<Option<Cells<'_>>, Fault> {
        loop {
            self.reader.get_mut().get_mut().row_bytes = 0;
            let read = self.reader.read_byte_record(&mut self.record);
            let next_line = self.header_line + self.reader.position().line();
            if !read.map_err(|error| Fault::at(next_line, error))? {
                return Ok(None);
            }
            // The position of a record's start lies before any blank lines, so count from its end.
            let breaks = self.record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
            let line = next_line - breaks as u64 - 1;
            let text = self.reader.get_ref().get_ref();
            // Text ends in a line break, so only an open quote carries a row to the very end.
            if text.ended && text.break_added && breaks == 1 {
                let record = &self.record;
                return Ok(Some(Cells { line: line + 1, record, unfinished: true, short: true }));
            } else if text.ended {
                return Err(Fault::at(line + 1, "a quote is opened and never closed"));
            }
            // Each row and each cell takes time, however little it holds.
            self.budget.work(8 * self.record.len().saturating_sub(16));
            let is_blank = |cell| cell::trim(cell).is_empty();
            if self.record.iter().all(is_blank) || self.is_comment() {
                self.budget.work(64);
                continue;
            }
            let (cells, columns) = (self.record.len(), self.names.len());
            if cells > columns && !self.record.iter().skip(columns).all(is_blank) {
                let cause = format!(
                    "the row has {cells} cells and the header {columns}; \
                     write numbers without separators, and quote text that has one"
                );
                return Err(Fault::at(line, cause));
            }
            if let Some((high, low)) = self.split_size() {
                let cause = format!(
                    "size `{high},{low}` is ambiguous: it may be one number or two cells; \
                     write numbers without separators or leading zeros, and no spare commas"
                );
                return Err(Fault::at(line, cause));
            }
            let (unfinished, short) = (text.break_added, cells < columns);
            return Ok(Some(Cells { line, record: &self.record, unfinished, short }));
        }
    }

    /// A size such as `1,024` without quotes, whose spare cell an empty last column would hide.
    fn split_size(&self) -> Option<(&str, &str)> {
        let column = self.size_column?;
        let low = self.record.get(column + 1).filter(|low| low.len() == 3)?;
        let high = self.record.get(column)?.trim_ascii_start();
        let odd = low[0] == b'0' || self.record.len() > self.names.len();
        let grouped = matches!(high.len(), 1..=3) && high.iter().chain(low).all(u8::is_ascii_digit);
        str::from_utf8(high).ok().zip(str::from_utf8(low).ok()).filter(|_| odd && grouped)
    }

    /// A `#` row. With a second cell it may as well be a row whose first column is free text.
    fn is_comment(&self) -> bool {
        self.record.get(0).is_some_and(|first| first.trim_ascii_start().starts_with(b"#"))
            && (self.names[0] == "op" || self.record.iter().skip(1).all(<[u8]>::is_empty))
    }
}

fn dialect(separator: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).buffer_capacity(BUFFER_BYTES);
    builder
}

fn names_in(line: &[u8], separator: u8) -> Vec<String> {
    // A header has several names, and building a parser is slow.
    if !line.contains(&separator) {
        return Vec::new();
    }
    let record = dialect(separator).from_reader(line).into_byte_records().next();
    let name = |content| {
        let content = cell::trim(content);
        let inner = cell::bare(content);
        // Only around a plain name are they quotes: in `'=a'` the first guards a formula.
        let is_plain = inner.first().is_some_and(u8::is_ascii_alphanumeric);
        let name = if is_plain || inner.is_empty() { inner } else { content };
        cell::text(name).to_lowercase().replace([' ', '-'], "_")
    };
    match &record {
        Some(Ok(record)) => record.iter().map(name).collect(),
        _ => Vec::new(),
    }
}

/// Text in which every line, the last one too, ends in `\n`, and no row is endless.
struct Text<'a> {
    input: Box<dyn Read + 'a>,
    /// The last byte that came in.
    previous: u8,
    /// Bytes read since the table last began a row.
    row_bytes: usize,
    break_added: bool,
    ended: bool,
}

impl<'a> Text<'a> {
    fn new(input: Box<dyn Read + 'a>) -> Self {
        Self { input, previous: b'\n', row_bytes: 0, break_added: false, ended: false }
    }

    /// Rewrites `\r\n` and `\r` as `\n`, in place, and returns the new length.
    fn unify_breaks(&mut self, bytes: &mut [u8]) -> usize {
        let mut kept = 0;
        for index in 0..bytes.len() {
            let byte = bytes[index];
            if (self.previous, byte) != (b'\r', b'\n') {
                bytes[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += 1;
            }
            self.previous = byte;
        }
        kept
    }
}

impl Read for Text<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(io::Error::other(
                "the row passes the limit of 1 MiB, with any empty lines before it; \
                 is a quote left open?",
            ));
        }
        while !buffer.is_empty() {
            let count = match self.input.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            if count == 0 {
                self.ended = matches!(self.previous, b'\n' | b'\r');
                self.break_added |= !self.ended;
                (buffer[0], self.previous) = (b'\n', b'\n');
                return Ok(usize::from(!self.ended));
            }
            self.row_bytes += count;
            match self.unify_breaks(&mut buffer[..count]) {
                0 => {}
                kept => return Ok(kept),
            }
        }
        Ok(0)
    }
}

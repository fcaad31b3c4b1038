//! JSON as PyTorch writes it, which escapes nothing in names, made valid and bounded as it is read.

use std::io::{self, BufRead, BufReader, Read};

use crate::error::Fault;

const MAX_NESTING: usize = 128;
const MAX_EVENT_BYTES: usize = 16 << 20;

pub(super) type Parser<R> = serde_json::Deserializer<serde_json::de::IoRead<BufReader<Mended<R>>>>;

/// An event is whatever closes within `event_depth` levels.
pub(super) fn parser<R: Read>(input: R, event_depth: usize) -> Parser<R> {
    let mender = Mender { event_depth, ..Mender::default() };
    let mended = Mended { input: BufReader::new(input), mender, sent: 0 };
    serde_json::Deserializer::from_reader(BufReader::new(mended))
}

pub(super) fn fault(error: serde_json::Error) -> Fault {
    let cut = if error.is_eof() { "the JSON is cut off: " } else { "" };
    Fault::anywhere(format!("{cut}{error}"))
}

pub(super) struct Mended<R> {
    input: BufReader<R>,
    mender: Mender,
    /// How much of the mender's output has been read.
    sent: usize,
}

impl<R: Read> Read for Mended<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.sent == self.mender.output.len() {
            self.mender.output.clear();
            self.sent = 0;
            let bytes = self.input.fill_buf()?;
            if bytes.is_empty() {
                self.mender.end();
                break;
            }
            bytes.iter().try_for_each(|&byte| self.mender.take(byte))?;
            self.input.consume(self.input.buffer().len());
        }
        let count = (&self.mender.output[self.sent..]).read(buffer)?;
        self.sent += count;
        Ok(count)
    }
}

#[derive(Default)]
struct Mender {
    output: Vec<u8>,
    /// The open string so far, with its opening quote. Empty between strings.
    string: Vec<u8>,
    /// Where its last quote stands, while only white space follows that.
    closing: Option<usize>,
    escaped: bool,
    depth: usize,
    event_depth: usize,
    /// Bytes since an event last ended. The parser itself bounds nothing that it skips.
    run: usize,
}

impl Mender {
    #[inline]
    fn take(&mut self, byte: u8) -> io::Result<()> {
        self.run += 1;
        if self.run > MAX_EVENT_BYTES {
            return Err(io::Error::other("the JSON passes the limit of 16 MiB for one event"));
        }
        // A quote ends a string only if what follows may follow a string.
        if self.closing.is_some() && !byte.is_ascii_whitespace() {
            if b",:]}".contains(&byte) { self.end() } else { self.closing = None }
        }
        if !self.string.is_empty() {
            if byte == b'"' && !self.escaped {
                self.closing = Some(self.string.len());
            }
            self.escaped = byte == b'\\' && !self.escaped;
            self.string.push(byte);
            return Ok(());
        }
        match byte {
            b'[' | b'{' if self.depth == MAX_NESTING => {
                return Err(io::Error::other("the JSON passes the limit of 128 levels of nesting"));
            }
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => {
                self.depth = self.depth.saturating_sub(1);
                self.run = if self.depth <= self.event_depth { 0 } else { self.run };
            }
            _ => {}
        }
        if byte == b'"' { &mut self.string } else { &mut self.output }.push(byte);
        Ok(())
    }

    /// Passes the open string on. If it is not JSON as it stands, each of its bytes means itself.
    fn end(&mut self) {
        let (quoted, rest) = self.string.split_at(self.closing.take().map_or(0, |at| at + 1));
        match quoted {
            [_, text @ .., _] if !is_escaped(quoted, text) => {
                let text = serde_json::Value::from(String::from_utf8_lossy(text));
                self.output.extend(text.to_string().bytes());
            }
            _ => self.output.extend_from_slice(quoted),
        }
        self.output.extend_from_slice(rest);
        self.string.clear();
    }
}

fn is_escaped(quoted: &[u8], text: &[u8]) -> bool {
    // In `torch\nn\functional.py(9)`, the escapes are valid and were not meant.
    let is_no_path = |text: String| !(text.contains(".py(") && text.contains(char::is_control));
    text.iter().all(|byte| (b' '..=b'~').contains(byte) && !b"\\\"".contains(byte))
        || serde_json::from_slice(quoted).is_ok_and(is_no_path)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    #[test]
    fn a_name_reads_the_same_whether_it_was_escaped_or_not() {
        for name in [
            r"C:\work\users\model.py(12): forward",
            r"torch\nn\functional.py(9): relu",
            "a\u{1}\tb\nc é",
            "say \"a\" [twice] {",
            "",
        ] {
            for quoted in [format!("\"{name}\""), serde_json::to_string(name).unwrap()] {
                let json = format!("[{quoted} ,\n{quoted}]");
                let read = Vec::<String>::deserialize(&mut super::parser(json.as_bytes(), 0));
                assert_eq!(read.unwrap(), [name; 2], "{json}");
            }
        }
    }
}

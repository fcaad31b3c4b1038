//! Opens a trace: tells gzip and the format by content, and bounds what is unpacked.

pub(crate) mod budget;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use self::budget::Budget;
use crate::error::Fault;
use crate::pytorch::{profile, snapshot};
use crate::{ReadError, Trace};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How much of a file is looked at to tell its format.
const HEAD_BYTES: u64 = 256;

impl Trace {
    /// Reads the trace in a file: our CSV, a PyTorch memory snapshot or profile, or an RMM log,
    /// plain or gzipped. Of several devices the busiest is taken; see [`Trace::warnings`].
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is malformed or passes a limit.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let name = path.as_ref().display().to_string();
        let file = File::open(path).map_err(|error| Fault::anywhere(error).in_file(&name))?;
        Self::read(file, &name)
    }

    /// Reads a trace, plain or gzipped, from any source. Errors call it `name`.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, is malformed or passes a limit.
    pub fn read(input: impl Read, name: &str) -> Result<Self, ReadError> {
        Self::read_device(input, name, None)
    }

    /// Reads the part of a trace that belongs to one device, such as `cuda:1`, `1` or `cpu`.
    /// With `None`, the busiest device is taken.
    ///
    /// # Errors
    ///
    /// As [`Trace::read`], and if the file has no such device.
    pub fn read_device(
        input: impl Read,
        name: &str,
        device: Option<&str>,
    ) -> Result<Self, ReadError> {
        read_any(input, &Budget::new(), device).map_err(|fault| fault.in_file(name))
    }
}

fn read_any(input: impl Read, budget: &Budget, device: Option<&str>) -> Result<Trace, Fault> {
    let mut input = unpack(input, budget)?;
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let whole = head.as_slice().chain(input);
    match head[..] {
        [0x80, 2..=5, ..] => snapshot::read(BufReader::new(whole), budget, device),
        [b'P', b'K', 3, 4, ..] => Err(Fault::anywhere(
            "this is a zip archive, such as a workbook or the work of torch.save, and not a trace",
        )),
        _ if is_json(&head) => {
            let mut decoder = DecodeReaderBytesBuilder::new();
            profile::read(decoder.utf8_passthru(true).strip_bom(true).build(whole), budget, device)
        }
        _ => {
            let mut trace = crate::csv::read(whole, budget)?;
            if device.is_some() {
                trace.warnings.push("the file names no devices, so all of it is read".to_owned());
            }
            Ok(trace)
        }
    }
}

/// Counts the bytes of the file itself, before any unpacking.
struct Counted<'a, R> {
    input: R,
    gzipped: bool,
    budget: &'a Budget,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.budget.supply(count, self.gzipped)?;
        Ok(count)
    }
}

/// Looks at two marks, since the title above a CSV header may start with a bracket too.
fn is_json(head: &[u8]) -> bool {
    let text = encoding_rs::UTF_8.decode(head).0;
    let mut marks = text.chars().filter(|c| !c.is_ascii_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some('{'), None | Some('"' | '}')) | (Some('['), None | Some('{' | '[' | ']'))
    )
}

pub(crate) fn unpack<'a>(
    mut input: impl Read + 'a,
    budget: &'a Budget,
) -> io::Result<Unpacked<'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let gzipped = magic == GZIP_MAGIC;
    let whole = Counted { input: Cursor::new(magic).chain(input), gzipped, budget };
    let bytes: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    Ok(Unpacked { bytes, gzipped, budget })
}

/// A file's content, with errors in a user's words.
pub(crate) struct Unpacked<'a> {
    bytes: Box<dyn Read + 'a>,
    gzipped: bool,
    budget: &'a Budget,
}

impl Read for Unpacked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof if self.gzipped => {
                io::Error::other("the gzip data is cut off: the file is truncated")
            }
            ErrorKind::InvalidInput | ErrorKind::InvalidData if self.gzipped => {
                io::Error::other(format!("the gzip data is damaged: {error}"))
            }
            _ => error,
        })?;
        self.budget.unpack(count)?;
        Ok(count)
    }
}

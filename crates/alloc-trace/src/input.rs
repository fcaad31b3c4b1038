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
use crate::history::Wanted;
use crate::pytorch::{profile, snapshot};
use crate::{ReadError, Trace};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How much of a file is looked at to tell its format.
const HEAD_BYTES: u64 = 512;
/// One of these stands early in a snapshot that was saved as JSON, and none in a profile.
const SNAPSHOT_KEYS: [&str; 6] = [
    "segments",
    "device_traces",
    "allocator_settings",
    "external_annotations",
    "total_size",
    "active_size",
];
const TIMELINE: &str = "this looks like the work of export_memory_timeline, which has sums and no \
    addresses; call export_chrome_trace on the same profile instead";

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
        let mut traces = read_any(input, &Budget::new(), Wanted { name: device, all: false })
            .map_err(|fault| fault.in_file(name))?;
        Ok(traces.swap_remove(0))
    }

    /// Reads a trace for each device in a file, or for each that `device` names. There is at least one.
    ///
    /// # Errors
    ///
    /// As [`Trace::read_device`].
    pub fn read_all(
        input: impl Read,
        name: &str,
        device: Option<&str>,
    ) -> Result<Vec<Self>, ReadError> {
        let wanted = Wanted { name: device, all: true };
        read_any(input, &Budget::new(), wanted).map_err(|fault| fault.in_file(name))
    }
}

fn read_any(input: impl Read, budget: &Budget, wanted: Wanted<'_>) -> Result<Vec<Trace>, Fault> {
    let mut input = unpack(input, budget)?;
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let whole = head.as_slice().chain(input);
    match head[..] {
        [0x80, 2..=5, ..] => snapshot::read_pickle(BufReader::new(whole), budget, wanted),
        [b'P', b'K', 3, 4, ..] => Err(Fault::anywhere(
            "this is a zip archive, such as a workbook or the work of torch.save, and not a trace",
        )),
        _ if let Some(start) = json_start(&head) => {
            let mut decoder = DecodeReaderBytesBuilder::new();
            let text = decoder.utf8_passthru(true).strip_bom(true).build(whole);
            if start.starts_with("[[") && !start.starts_with("[[{") {
                Err(Fault::anywhere(TIMELINE))
            } else if SNAPSHOT_KEYS.iter().any(|key| start.contains(&format!("\"{key}\":"))) {
                snapshot::read_json(text, budget, wanted)
            } else {
                profile::read(text, budget, wanted)
            }
        }
        _ => {
            let mut trace = crate::csv::read(whole, budget)?;
            if wanted.name.is_some() {
                trace.warnings.push("the file names no devices, so all of it is read".to_owned());
            }
            Ok(vec![trace])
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

/// The head without white space, if it is JSON. That takes two marks to tell, since the title above
/// a CSV header may start with a bracket too.
fn json_start(head: &[u8]) -> Option<String> {
    let start: String = encoding_rs::UTF_8.decode(head).0.split_ascii_whitespace().collect();
    let marks = start.as_bytes();
    matches!(marks, [b'{' | b'['] | [b'{', b'"' | b'}', ..] | [b'[', b'{' | b'[' | b']', ..])
        .then_some(start)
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

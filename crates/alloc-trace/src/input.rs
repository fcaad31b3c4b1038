//! Opens a trace: tells gzip by content, bounds what is unpacked, and hands on to the format's reader.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::error::Fault;
use crate::{ReadError, Trace};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

impl Trace {
    /// The most bytes that a trace file may hold, once unpacked.
    pub const MAX_FILE_BYTES: u64 = 16 << 30;

    /// Reads the trace in a file, plain or gzipped.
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
        if device.is_some() {
            return Err(Fault::anywhere("a CSV trace names no devices").in_file(name));
        }
        unpack(input, Self::MAX_FILE_BYTES)
            .map_err(Fault::anywhere)
            .and_then(crate::csv::read)
            .map_err(|fault| fault.in_file(name))
    }
}

pub(crate) fn unpack<'a>(mut input: impl Read + 'a, limit: u64) -> io::Result<Unpacked<'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let gzipped = magic == GZIP_MAGIC;
    let whole = Cursor::new(magic).chain(input);
    let bytes: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    Ok(Unpacked { bytes, gzipped, limit, total: 0 })
}

/// A file's content, with errors in a user's words.
pub(crate) struct Unpacked<'a> {
    bytes: Box<dyn Read + 'a>,
    gzipped: bool,
    limit: u64,
    total: u64,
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
        self.total += count as u64;
        if self.total > self.limit {
            let limit = self.limit;
            return Err(io::Error::other(format!("the file passes the limit of {limit} bytes")));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_input_is_refused_at_the_limit() {
        let mut input = unpack(io::repeat(b'x'), 100_000).unwrap();
        let error = io::copy(&mut input, &mut io::sink()).unwrap_err();
        assert!(error.to_string().contains("limit of 100000 bytes"));
    }
}

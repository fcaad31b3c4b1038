//! The files of a recorder. Each is whole, or says that it is not.

use std::fs;
use std::io::{self, Seek, SeekFrom, Write};

use super::target::{Claim, Target, in_file};
use crate::Trace;

/// The last row of a recording that stopped early. No row is shorter, so it fits in any one's place.
const LOST: &[u8] = b"lost,,,,,,\n";

/// Saves `trace` as this process's dump.
pub(super) fn dump(trace: &Trace, target: &Target) -> io::Result<()> {
    target.check()?;
    let claim = target.claim()?.ok_or_else(|| target.taken())?;
    trace.save(&claim.path).map(|()| claim.keep()).map_err(|error| {
        // Claiming a new name made an empty file.
        if !claim.is_stream && claim.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = claim.path.canonicalize().and_then(fs::remove_file);
        }
        in_file(&claim.path, &error)
    })
}

/// A recording's file. Each `flush` ends a row and writes it, and the first to fail ends the file.
#[derive(Debug)]
pub(super) struct Rows {
    /// `None` after a failure: rows written after a lost one would make a false trace.
    claim: Option<Claim>,
    row: Vec<u8>,
    /// Where the last whole row lies.
    last: std::ops::Range<u64>,
}

impl Rows {
    pub(super) fn new(claim: Claim) -> io::Result<Self> {
        if !claim.is_stream {
            claim.file.set_len(0).map_err(|error| in_file(&claim.path, &error))?;
            claim.keep();
        }
        Ok(Self { claim: Some(claim), row: Vec::new(), last: 0..0 })
    }

    fn mark_lost(&self, mut file: &fs::File) -> io::Result<()> {
        let mut end_at = |start| {
            file.seek(SeekFrom::Start(start))?;
            file.write_all(LOST)?;
            file.set_len(start + LOST.len() as u64)
        };
        let (start, end) = (self.last.start, self.last.end);
        if end > 0 && end_at(end).is_ok() || start > 0 && end_at(start).is_ok() {
            return Ok(());
        }
        // A full copy-on-write disk refuses even that. A reader warns of a cut row too, and
        // refuses an empty file, which is better than a header alone.
        file.set_len(if start > 0 { start + 1 } else { 0 })
    }
}

impl Write for Rows {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.row.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.row.is_empty() {
            return Ok(());
        }
        let Some(mut claim) = self.claim.take() else { return Ok(()) };
        if let Err(error) = claim.file.write_all(&self.row) {
            if !claim.is_stream {
                let _ = self.mark_lost(&claim.file);
            }
            return Err(in_file(&claim.path, &error));
        }
        self.last = self.last.end..self.last.end + self.row.len() as u64;
        self.row.clear();
        self.claim = Some(claim);
        Ok(())
    }
}

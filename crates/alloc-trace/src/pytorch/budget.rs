//! Bounds the memory that a snapshot takes to read.
//!
//! gzip packs a thousand bytes into one, and one byte of a pickle can stand for a whole record. So
//! the bound follows the size of the file itself, and covers what is built from the values too.

use std::cell::Cell;
use std::io;

/// What any file may take.
const LEAST: u64 = 128 << 20;
/// What each byte of the file adds. No pickle that is not gzipped can use as much.
const PER_FILE_BYTE: u64 = 1024;
/// Also keeps every index of a pickle's tables within 32 bits.
const MOST: u64 = 3 << 30;

pub(super) struct Budget<'a> {
    /// How much of the file has been read so far.
    file_bytes: &'a Cell<u64>,
    spent: u64,
}

impl<'a> Budget<'a> {
    pub(super) fn new(file_bytes: &'a Cell<u64>) -> Self {
        Self { file_bytes, spent: 0 }
    }

    /// Counts `bytes` that are about to be taken.
    pub(super) fn spend(&mut self, bytes: usize) -> io::Result<()> {
        self.spent = self.spent.saturating_add(bytes as u64);
        let earned = self.file_bytes.get().saturating_mul(PER_FILE_BYTE).saturating_add(LEAST);
        let why = if self.spent > MOST {
            "the snapshot passes the limit of 3 GiB in memory; record fewer entries"
        } else if self.spent > earned {
            "the snapshot would take over 1,024 times its file's size in memory; \
             if you trust it, unpack it first"
        } else {
            return Ok(());
        };
        Err(io::Error::other(why))
    }
}

#[test]
fn a_larger_file_may_take_more_up_to_a_fixed_limit() {
    let file_bytes = Cell::new(1 << 10);
    let fits = |bytes: u64| Budget::new(&file_bytes).spend(bytes as usize).is_ok();
    assert!(fits(129 << 20) && !fits(130 << 20));
    file_bytes.set(u64::MAX);
    assert!(fits(3 << 30) && !fits((3 << 30) + 1));
}

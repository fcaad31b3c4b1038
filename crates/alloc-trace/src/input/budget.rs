//! Bounds the time and the memory that any reader spends on a file.
//!
//! gzip packs a thousand bytes into one, and one byte of a pickle can stand for a whole record. So
//! each bound is a fixed allowance, plus a multiple of the bytes that the file has really supplied.

use std::cell::Cell;
use std::collections::{HashMap, HashSet, TryReserveError};
use std::hash::Hash;
use std::hint::black_box;
use std::io;

use crate::InvalidEvent;

/// The memory that any file may take, and the text that may pass with no record in it.
const ALLOWANCE: u64 = 256 << 20;
const MEMORY_PER_FILE_BYTE: u64 = 256;
/// Holds a trace of the most rows. A larger file gets what a real snapshot of its size needs.
const MOST_MEMORY: u64 = 6 << 30;
const SNAPSHOT_MEMORY_PER_BYTE: u64 = 8;
/// Keeps every index of a pickle's tables within 32 bits.
const MOST_MEMORY_EVER: u64 = 32 << 30;
const TEXT_PER_FILE_BYTE: u64 = 100;
const MOST_TEXT: u64 = 16 << 30;
/// A profile may end in far more of the GPU's events than it has of ours.
const FILLER_PER_USEFUL_BYTE: u64 = 8;

/// What one file has supplied and cost so far.
pub(crate) struct Budget {
    allowance: u64,
    gzipped: Cell<bool>,
    /// Bytes of the file itself.
    supplied: Cell<u64>,
    unpacked: Cell<u64>,
    /// Time, as bytes of text: those unpacked, and more for what is slow to read for its length.
    work: Cell<u64>,
    /// The work up to the last record that was kept.
    useful: Cell<u64>,
    memory: Cell<u64>,
    next_memory_check: Cell<u64>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self::with_allowance(ALLOWANCE)
    }

    pub(super) fn with_allowance(allowance: u64) -> Self {
        Self {
            allowance,
            gzipped: Cell::new(false),
            supplied: Cell::new(0),
            unpacked: Cell::new(0),
            work: Cell::new(0),
            useful: Cell::new(0),
            memory: Cell::new(0),
            next_memory_check: Cell::new(MEMORY_STEP),
        }
    }

    /// Counts bytes of the file itself.
    pub(super) fn supply(&self, bytes: usize, gzipped: bool) -> io::Result<()> {
        self.gzipped.set(gzipped);
        self.supplied.update(|sum| sum + bytes as u64);
        // gzip members and blocks take time even when they hold nothing.
        self.work(if gzipped { bytes * 16 } else { 0 });
        self.check_work()
    }

    /// Counts bytes of the file's content.
    pub(super) fn unpack(&self, bytes: usize) -> io::Result<()> {
        self.unpacked.update(|sum| sum + bytes as u64);
        self.work(bytes);
        self.check_work()
    }

    /// Counts work that takes as long as reading `bytes` of text. The next read checks it.
    pub(crate) fn work(&self, bytes: usize) {
        self.work.update(|sum| sum + bytes as u64);
    }

    /// Counts the memory that a record takes.
    #[inline]
    pub(crate) fn keep(&self, bytes: usize) -> io::Result<()> {
        self.useful.set(self.work.get());
        self.memory.update(|sum| sum.saturating_add(bytes as u64));
        if self.memory.get() < self.next_memory_check.get() { Ok(()) } else { self.check_memory() }
    }

    /// Appends a record to its table.
    pub(crate) fn push<T>(&self, table: &mut Vec<T>, record: T) -> io::Result<()> {
        self.keep(size_of::<T>())?;
        table.make_room(1)?;
        table.push(record);
        Ok(())
    }

    fn check_work(&self) -> io::Result<()> {
        let (work, useful) = (self.work.get(), self.useful.get());
        if self.unpacked.get() > MOST_TEXT {
            Err(io::Error::other(format!("the file passes the limit of {} GiB", MOST_TEXT >> 30)))
        } else if work - useful > self.allowance + FILLER_PER_USEFUL_BYTE * useful {
            Err(io::Error::other(format!(
                "the file passes the limit of about {} MiB of blank rows, comments or other \
                 content that tells nothing about memory; take that out",
                self.allowance >> 20
            )))
        } else if self.gzipped.get() {
            self.in_proportion(work, "of text", 4 * self.allowance, TEXT_PER_FILE_BYTE)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn check_memory(&self) -> io::Result<()> {
        let memory = self.memory.get();
        let most = SNAPSHOT_MEMORY_PER_BYTE * self.supplied.get();
        let most = most.clamp(MOST_MEMORY, MOST_MEMORY_EVER);
        if memory > most {
            let most = most >> 30;
            return Err(io::Error::other(format!(
                "the file passes the limit of {most} GiB in memory; record a shorter run"
            )));
        }
        self.in_proportion(memory, "in memory", self.allowance, MEMORY_PER_FILE_BYTE)?;
        self.next_memory_check.set(memory + MEMORY_STEP);
        headroom()
    }

    fn in_proportion(&self, used: u64, what: &str, fixed: u64, times: u64) -> io::Result<()> {
        if used <= fixed + times * self.supplied.get() {
            return Ok(());
        }
        let cure = if self.gzipped.get() { "; if you trust it, unpack it first" } else { "" };
        Err(io::Error::other(format!(
            "the file passes the limit of {} MiB {what}, plus {times} times its own size{cure}",
            fixed >> 20
        )))
    }
}

/// How much memory is taken between two checks.
const MEMORY_STEP: u64 = 1 << 20;

/// A small allocation aborts when it is refused. So see that there is room for all that may come
/// before the next check.
fn headroom() -> io::Result<()> {
    black_box(&mut Vec::<u8>::new()).try_reserve(8 * MEMORY_STEP as usize).map_err(refused)
}

pub(crate) fn refused(_: TryReserveError) -> io::Error {
    io::Error::other(InvalidEvent::OutOfMemory)
}

/// A table that grows with a file, and so must not abort when the system refuses it memory.
pub(crate) trait Room {
    /// Makes room for `more` items.
    fn make_room(&mut self, more: usize) -> io::Result<()>;
}

macro_rules! room {
    ($($generics:tt)*) => {
        $($generics)* {
            #[inline]
            fn make_room(&mut self, more: usize) -> io::Result<()> {
                if self.capacity() - self.len() >= more {
                    return Ok(());
                }
                self.try_reserve(more).map_err(refused)?;
                // A large table may have taken the last of the room.
                if self.capacity() >= 1 << 16 { headroom() } else { Ok(()) }
            }
        }
    };
}

room!(impl<T> Room for Vec<T>);
room!(impl<T: Eq + Hash> Room for HashSet<T>);
room!(impl<K: Eq + Hash, V> Room for HashMap<K, V>);

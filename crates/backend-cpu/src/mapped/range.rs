//! A reserved address range, and its ledger.
//!
//! A range is readable and writable from the start, and the kernel backs it as it is touched. So a
//! commit makes no system call, and neither it nor a decommit splits a mapping. The ledger lies
//! in the same mapping, after the last page, where it needs no heap.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::{Error, Location, Region, Result};

use super::PAGE;
use super::os::{self, Pointer};
use crate::budget::Budget;

/// Pages, in the whole process, that a move has made into mappings of their own.
static SPLIT_PAGES: Budget = Budget::new();

/// Marks a region as a range.
struct Reserved;

pub(super) struct Range<'a> {
    start: Pointer,
    size: usize,
    pub(super) committed: &'a AtomicU64,
    /// A bit for each page that counts in [`SPLIT_PAGES`].
    split: &'a [AtomicU64],
}

fn ledger_words(size: usize) -> usize {
    1 + (size / PAGE).div_ceil(64)
}

fn mapped_len(size: usize) -> usize {
    size + ledger_words(size) * size_of::<AtomicU64>()
}

impl<'a> Range<'a> {
    /// Reserves `size` bytes, a whole number of pages.
    pub(super) fn reserve(size: usize) -> Option<Region> {
        Some(Region::new(size as u64, Reserved).with_host(os::map(mapped_len(size), PAGE)?))
    }

    /// # Safety
    /// If `region` is a range, it is not released.
    pub(super) unsafe fn of(region: &'a Region) -> Option<Self> {
        // SAFETY: the marker reaches nothing.
        unsafe { region.native::<Reserved>() }?;
        let (start, size) = (region.host()?, region.size() as usize);
        // SAFETY: `reserve` mapped these words, as zeros, and they are only used as atomics.
        let ledger =
            unsafe { slice::from_raw_parts(start.add(size).cast().as_ptr(), ledger_words(size)) };
        let (committed, split) = ledger.split_first()?;
        Some(Self { start, size, committed, split })
    }

    /// The range and first byte of `len` bytes at `at`, if they are whole pages of one.
    ///
    /// # Safety
    /// As for [`of`](Self::of).
    pub(super) unsafe fn pages(at: Location<'a>, len: u64) -> Result<(Self, Pointer)> {
        let inside = at.offset.checked_add(len).is_some_and(|end| end <= at.region.size());
        let whole = inside && len > 0 && (at.offset | len).is_multiple_of(PAGE as u64);
        // SAFETY: the caller's promise.
        unsafe { Self::of(at.region) }.zip(at.host()).filter(|_| whole).ok_or_else(|| {
            Error::Invalid(format!("{len} bytes at {at:?} are not whole pages of a reserved range"))
        })
    }

    /// Whether `page` may become a mapping of its own, with at most `most` such in the process.
    pub(super) fn may_split(&self, page: Pointer, most: u64) -> bool {
        let index = (page.addr().get() - self.start.addr().get()) / PAGE;
        let (word, bit) = (&self.split[index / 64], 1 << (index % 64));
        if word.load(Relaxed) & bit == 0 {
            if SPLIT_PAGES.take(1, most).is_err() {
                return false;
            }
            word.fetch_or(bit, Relaxed);
        }
        true
    }

    /// Closes the ledger. Returns the bytes committed, and the length to unmap.
    pub(super) fn close(self) -> (u64, usize) {
        let split = self.split.iter().map(|word| u64::from(word.load(Relaxed).count_ones()));
        SPLIT_PAGES.give_back(split.sum());
        (self.committed.load(Relaxed), mapped_len(self.size))
    }
}

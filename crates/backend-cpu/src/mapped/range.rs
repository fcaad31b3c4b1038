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

/// The ranges of the whole process.
static RANGES: AtomicU64 = AtomicU64::new(0);

/// How many addresses a further range may take ahead of need. Each gets fewer than the last, so that
/// thousands of pools fit, and under `ulimit -v` most are left to the rest of the process.
pub(super) fn share_of_addresses() -> u64 {
    let all = os::address_limit().map_or(8 << 40, |cap| cap / 4);
    if os::locks_new_mappings() { 0 } else { all / (8 + RANGES.load(Relaxed)) }
}

/// Marks a region as a range.
struct Reserved;

pub(super) struct Range<'a> {
    start: Pointer,
    size: usize,
    /// The pages that count in [`SPLIT_PAGES`].
    split: Pages<'a>,
    /// The pages that may be someone else's by now, and are never touched or unmapped.
    lost: Pages<'a>,
}

/// A bit for each page. Only whoever has a page to itself sets its bit.
#[derive(Clone, Copy)]
struct Pages<'a>(&'a [AtomicU64]);

impl Pages<'_> {
    fn has(self, index: usize) -> bool {
        self.0.get(index / 64).is_some_and(|word| word.load(Relaxed) >> (index % 64) & 1 == 1)
    }

    fn add(self, index: usize) {
        self.0[index / 64].fetch_or(1 << (index % 64), Relaxed);
    }

    fn count(self) -> u64 {
        self.0.iter().map(|word| u64::from(word.load(Relaxed).count_ones())).sum()
    }
}

fn ledger_words(size: usize) -> usize {
    2 * (size / PAGE).div_ceil(64)
}

fn mapped_len(size: usize) -> usize {
    size + ledger_words(size) * size_of::<AtomicU64>()
}

impl<'a> Range<'a> {
    /// Reserves `size` bytes, a whole number of pages.
    pub(super) fn reserve(size: usize) -> Option<Region> {
        let start = os::map(mapped_len(size), PAGE)?;
        RANGES.fetch_add(1, Relaxed);
        Some(Region::new(size as u64, Reserved).with_host(start))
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
        let (split, lost) = ledger.split_at(ledger.len() / 2);
        Some(Self { start, size, split: Pages(split), lost: Pages(lost) })
    }

    /// The range and first byte of `len` bytes at `at`, if they are whole pages of one.
    ///
    /// # Safety
    /// As for [`of`](Self::of).
    pub(super) unsafe fn pages(at: Location<'a>, len: u64) -> Result<(Self, Pointer)> {
        let inside = at.offset.checked_add(len).is_some_and(|end| end <= at.region.size());
        let whole = inside && len > 0 && (at.offset | len).is_multiple_of(PAGE as u64);
        // SAFETY: the caller's promise.
        let found = unsafe { Self::of(at.region) }.zip(at.host()).filter(|_| whole);
        let (range, start) = found.ok_or_else(|| {
            Error::Invalid(format!("{len} bytes at {at:?} are not whole pages of a reserved range"))
        })?;
        let first = range.index(start);
        if (first..first + len as usize / PAGE).any(|index| range.lost.has(index)) {
            return Err(lost_page());
        }
        Ok((range, start))
    }

    fn index(&self, page: Pointer) -> usize {
        (page.addr().get() - self.start.addr().get()) / PAGE
    }

    /// Whether the addresses after `page` are ours. After the last page lies the ledger.
    pub(super) fn goes_on_after(&self, page: Pointer) -> bool {
        !self.lost.has(self.index(page) + 1)
    }

    /// Whether `page` may become a mapping of its own, with at most `most` such in the process.
    pub(super) fn may_split(&self, page: Pointer, most: u64) -> bool {
        let index = self.index(page);
        if !self.split.has(index) {
            if SPLIT_PAGES.take(1, most).is_err() {
                return false;
            }
            self.split.add(index);
        }
        true
    }

    /// Gives `page` up for good, and returns the error that says so.
    pub(super) fn lose(&self, page: Pointer) -> Error {
        self.lost.add(self.index(page));
        lost_page()
    }

    /// Unmaps what is ours up to the last lost page. Returns the rest to unmap, which holds the
    /// ledger that `self` borrows.
    ///
    /// # Safety
    /// The range is not used again.
    pub(super) unsafe fn close(self) -> (Pointer, usize) {
        SPLIT_PAGES.give_back(self.split.count());
        RANGES.fetch_sub(1, Relaxed);
        let mut done = 0;
        let pages = if self.lost.count() == 0 { 0 } else { self.size / PAGE };
        for lost in (0..pages).filter(|&index| self.lost.has(index)).map(|index| index * PAGE) {
            // SAFETY: these pages lie between lost ones, and the caller is done with them.
            unsafe { os::unmap(self.start.add(done), lost - done) };
            done = lost + PAGE;
        }
        // SAFETY: `done` is at most the offset of the ledger.
        let rest = unsafe { self.start.add(done) };
        (rest, mapped_len(self.size) - done)
    }
}

fn lost_page() -> Error {
    Error::Device(
        "the kernel failed to move a page, and its addresses can no longer be used; free the \
         blocks around it and trim the pool"
            .into(),
    )
}

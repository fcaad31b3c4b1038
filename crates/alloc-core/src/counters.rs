//! The counts of blocks behind [`Stats`], for those who write allocators.

use std::mem::take;

use crate::Stats;

/// What an allocator counts at each allocation and free, under its own lock.
///
/// Only what cannot be derived is stored, since each field costs every allocation a write.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Signed, since one thread's counters may see a block taken and another's see it freed.
    live: i64,
    /// `live` with its padding.
    used: i64,
    peak_live: i64,
    allocations: u64,
    frees: u64,
    allocated_bytes: u64,
    /// Allocations that needed memory from the device.
    pub misses: u64,
    /// Requests that ended in an error.
    pub failures: u64,
}

impl Counters {
    /// A block of `size` bytes, `padded` after rounding, was handed out.
    #[inline]
    pub fn allocated(&mut self, size: u64, padded: u64) {
        self.allocations += 1;
        self.grown(size, padded);
    }

    /// A live block grew by `size` bytes, and by `padded` after rounding.
    #[inline]
    pub fn grown(&mut self, size: u64, padded: u64) {
        self.live += size as i64;
        self.used += padded as i64;
        self.allocated_bytes = self.allocated_bytes.wrapping_add(size);
        self.peak_live = self.peak_live.max(self.live);
    }

    /// A live block shrank by `size` bytes, and by `padded` after rounding.
    #[inline]
    pub fn shrunk(&mut self, size: u64, padded: u64) {
        self.live -= size as i64;
        self.used -= padded as i64;
    }

    /// A block was given back.
    #[inline]
    pub fn freed(&mut self, size: u64, padded: u64) {
        self.frees += 1;
        self.shrunk(size, padded);
    }

    /// Moves here the allocations and frees that `part` has counted, as for one thread.
    /// It is for the pools' thread caches, and no part of the API.
    #[doc(hidden)]
    #[inline]
    pub fn absorb(&mut self, part: &mut Self) {
        self.peak_live = self.peak_live.max(self.live + take(&mut part.peak_live));
        self.live += take(&mut part.live);
        self.used += take(&mut part.used);
        self.allocations += take(&mut part.allocations);
        self.frees += take(&mut part.frees);
        self.allocated_bytes = self.allocated_bytes.wrapping_add(take(&mut part.allocated_bytes));
    }

    /// Blocks that are live.
    pub fn active(&self) -> u64 {
        self.allocations.saturating_sub(self.frees)
    }

    /// Starts the peak again from the present value.
    pub fn reset_peak(&mut self) {
        self.peak_live = self.live;
    }

    /// Forgets the history, and keeps what describes the present.
    pub fn reset(&mut self) {
        let (Self { live, used, .. }, allocations) = (&*self, self.active());
        *self = Self { live: *live, used: *used, peak_live: *live, allocations, ..Self::default() };
    }

    /// The stats of an allocator that reserves just its live blocks, and has no peak of that.
    pub fn stats(&self) -> Stats {
        let (live, padding) = (self.live.max(0) as u64, (self.used - self.live).max(0) as u64);
        Stats {
            reserved: live + padding,
            live,
            padding,
            peak_live: self.peak_live.max(0) as u64,
            active: self.active(),
            allocations: self.allocations,
            frees: self.frees,
            allocated_bytes: self.allocated_bytes,
            hits: self.allocations.saturating_sub(self.misses),
            misses: self.misses,
            failures: self.failures,
            ..Stats::default()
        }
    }
}

//! The counters behind [`Stats`], for those who write allocators.

use std::mem::take;

use crate::Stats;

/// The counters that an allocator keeps under its own lock.
///
/// Only what cannot be derived is stored, since each field costs every allocation a write.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Books {
    /// Signed, since a block may be entered in one thread's books and struck from another's.
    live: i64,
    /// `live` with its padding.
    used: i64,
    peak_live: i64,
    allocations: u64,
    frees: u64,
    allocated_bytes: u64,
    reserved: u64,
    peak_reserved: u64,
    /// Freed bytes that wait for a fence.
    pub pending: u64,
    /// Freed bytes kept for a capture or a freeze.
    pub held: u64,
    /// Allocations that needed memory from the device.
    pub misses: u64,
    /// Requests that ended in an error.
    pub failures: u64,
    /// Calls that took memory from the device, moved it or gave it back.
    pub device_calls: u64,
}

impl Books {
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

    /// A block was given back. Its bytes count as cached unless they are entered elsewhere.
    #[inline]
    pub fn freed(&mut self, size: u64, padded: u64) {
        self.frees += 1;
        self.live -= size as i64;
        self.used -= padded as i64;
    }

    /// Moves the allocations and frees that `part` has counted, as for one thread, into these books.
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

    /// The device handed out `bytes`.
    pub fn acquired(&mut self, bytes: u64) {
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    /// The device took back `bytes`.
    pub fn released(&mut self, bytes: u64) {
        self.reserved -= bytes;
    }

    /// Bytes taken from the device.
    #[inline]
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Reserved bytes that are in no other column.
    pub fn cached(&self) -> u64 {
        self.reserved.saturating_sub(self.used.max(0) as u64 + self.pending + self.held)
    }

    /// Blocks that are live.
    pub fn active(&self) -> u64 {
        self.allocations.saturating_sub(self.frees)
    }

    /// Starts the peaks again from the present values.
    pub fn reset_peaks(&mut self) {
        self.peak_live = self.live;
        self.peak_reserved = self.reserved;
    }

    /// Forgets the history, and keeps what describes the present.
    pub fn reset_counters(&mut self) {
        let Self { live, used, reserved, pending, held, .. } = *self;
        let allocations = self.active();
        *self = Self { live, used, reserved, pending, held, allocations, ..Self::default() };
        self.reset_peaks();
    }

    /// The books in full. The caller adds the caps and the count of cached blocks.
    pub fn stats(&self) -> Stats {
        Stats {
            reserved: self.reserved,
            live: self.live.max(0) as u64,
            padding: (self.used - self.live).max(0) as u64,
            pending: self.pending,
            held: self.held,
            cached: self.cached(),
            peak_reserved: self.peak_reserved,
            peak_live: self.peak_live.max(0) as u64,
            active: self.active(),
            allocations: self.allocations,
            frees: self.frees,
            allocated_bytes: self.allocated_bytes,
            hits: self.allocations.saturating_sub(self.misses),
            misses: self.misses,
            failures: self.failures,
            device_calls: self.device_calls,
            ..Stats::default()
        }
    }
}

//! An allocator's books, as its user reads them.

use std::fmt;

use crate::Bytes;

/// Where an allocator's bytes are, and what it has done.
///
/// `reserved = live + padding + pending + held + cached`. `reserved` is always exact, and the
/// rest whenever no call is in flight. Empty blocks are not counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Stats {
    /// Bytes taken from the device.
    pub reserved: u64,
    /// Bytes requested by blocks that are not yet freed.
    pub live: u64,
    /// Bytes that rounding adds to those blocks.
    pub padding: u64,
    /// Freed bytes that wait for a fence.
    pub pending: u64,
    /// Freed bytes kept for a capture or a freeze.
    pub held: u64,
    /// Bytes ready to be handed out.
    pub cached: u64,
    /// The most that `reserved` has been.
    pub peak_reserved: u64,
    /// The most that `live` has been.
    pub peak_live: u64,
    /// Blocks that are live.
    pub active: u64,
    /// Blocks ever handed out.
    pub allocations: u64,
    /// Blocks ever given back.
    pub frees: u64,
    /// Bytes ever handed out. It wraps at 2^64.
    pub allocated_bytes: u64,
    /// Allocations served from memory that was already reserved.
    pub hits: u64,
    /// Allocations that needed memory from the device.
    pub misses: u64,
    /// Requests that ended in an error.
    pub failures: u64,
    /// Separate free ranges or regions that make up `cached`.
    pub cached_blocks: u64,
    /// Calls that took memory or addresses from the device, moved them or gave them back.
    pub device_calls: u64,
    /// The bound on `reserved`.
    pub limit: Option<u64>,
    /// The bound on whole idle regions or pages.
    pub max_cached: Option<u64>,
}

impl Stats {
    /// The share of allocations that were hits, from 0 to 1. It is 0 before the first.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.allocations.max(1) as f64
    }

    pub(crate) fn breakdown(&self) -> String {
        format!(
            "live {} in {} blocks, padding {}, pending {}, held {}, cached {}",
            Bytes(self.live),
            self.active,
            Bytes(self.padding),
            Bytes(self.pending),
            Bytes(self.held),
            Bytes(self.cached),
        )
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "reserved {}", Bytes(self.reserved))?;
        if let Some(limit) = self.limit {
            write!(f, " under a limit of {}", Bytes(limit))?;
        }
        writeln!(f, ": {}", self.breakdown())?;
        writeln!(f, "peak live {}, reserved {}", Bytes(self.peak_live), Bytes(self.peak_reserved))?;
        write!(
            f,
            "{} allocations ({:.1}% hits), {} frees, {} failures, {} device calls",
            self.allocations,
            100.0 * self.hit_rate(),
            self.frees,
            self.failures,
            self.device_calls,
        )
    }
}

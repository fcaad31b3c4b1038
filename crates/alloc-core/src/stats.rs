//! An allocator's stats, as its user reads them.

use std::fmt;

use crate::{Bytes, PagingMode};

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
    /// Allocations served from a plan.
    pub planned: u64,
    /// Why the plan was last left, or dropped with no other to take its place.
    pub plan_exit: Option<PlanExit>,
    /// The bound on `reserved`: the pool's own, or its budget's if that is lower.
    pub limit: Option<u64>,
    /// The bound on whole idle regions or pages.
    pub max_cached: Option<u64>,
    /// How the pool uses virtual memory.
    pub paging: PagingMode,
    /// What the driver answered, if the pool takes whole regions because it refused paging.
    pub paging_refused: Option<String>,
    /// The pool's name in its budget.
    pub tag: Option<String>,
    /// While the pool is paused, the bytes that a resume would reserve. They are in no other column.
    pub paused: Option<u64>,
    /// Bytes of host memory that hold a paused pool's contents, or are kept for its next pause.
    pub host: u64,
}

/// Why a planned pool went back to best fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum PlanExit {
    /// A step made more requests than planned.
    ExtraRequest,
    /// A step made fewer requests than planned.
    MissingRequest,
    /// A request did not fit its place.
    LargerRequest,
    /// A block was still in use when the plan expected it to be free.
    LateFree,
    /// A planned block was grown, or went to another stream or a capture.
    OtherUse,
    /// The plan's idle memory was wanted for a request, a cap or `trim`.
    MemoryNeeded,
    /// The plan would have needed more memory than best fit, or than could be had.
    DoesNotPay,
    /// A plan with no repeating step ran to its end.
    Finished,
}

impl fmt::Display for PlanExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ExtraRequest => "a step made an extra request",
            Self::MissingRequest => "a step made too few requests",
            Self::LargerRequest => "a request did not fit its place",
            Self::LateFree => "a block was freed late",
            Self::OtherUse => "a planned block was grown or captured",
            Self::MemoryNeeded => "its idle memory was needed",
            Self::DoesNotPay => "it needed too much memory",
            Self::Finished => "it ran to its end",
        })
    }
}

impl Stats {
    /// The share of allocations that were served from a plan, from 0 to 1.
    pub fn planned_share(&self) -> f64 {
        self.planned as f64 / self.allocations.max(1) as f64
    }

    /// The share of allocations that were hits, from 0 to 1. It is 0 before the first.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.allocations.max(1) as f64
    }

    /// Sets `cached` to the reserved bytes that are in no other column.
    #[doc(hidden)]
    #[must_use]
    pub fn with_rest_cached(self) -> Self {
        let others = self.live + self.padding + self.pending + self.held;
        Self { cached: self.reserved.saturating_sub(others), ..self }
    }

    /// One line, for a list of a budget's pools.
    pub(crate) fn summary(&self) -> String {
        let name = self.tag.as_ref().map_or("the untagged pool".into(), |tag| format!("{tag:?}"));
        match self.paused {
            Some(bytes) => {
                format!("{name}: {} paused, {} on the host", Bytes(bytes), Bytes(self.host))
            }
            None => format!("{name}: reserved {}, live {}", Bytes(self.reserved), Bytes(self.live)),
        }
    }

    pub(crate) fn breakdown(&self) -> String {
        format!(
            "live {} in {} {}, padding {}, pending {}, held {}, cached {}",
            Bytes(self.live),
            self.active,
            if self.active == 1 { "block" } else { "blocks" },
            Bytes(self.padding),
            Bytes(self.pending),
            Bytes(self.held),
            Bytes(self.cached),
        )
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tag.as_ref().map_or(Ok(()), |tag| write!(f, "{tag:?}: "))?;
        self.paused.map_or(Ok(()), |bytes| write!(f, "{} paused, ", Bytes(bytes)))?;
        if self.host > 0 {
            write!(f, "{} on the host, ", Bytes(self.host))?;
        }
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
            self.device_calls
        )?;
        if self.planned > 0 || self.plan_exit.is_some() {
            write!(f, "\n{:.1}% served from the plan", 100.0 * self.planned_share())?;
        }
        self.plan_exit.map_or(Ok(()), |why| write!(f, "; last left because {why}"))?;
        let refused = self.paging_refused.as_ref();
        refused.map_or(Ok(()), |why| write!(f, "\nwhole regions, since paging was refused: {why}"))
    }
}

//! What a replay hands back: figures, placements, or the event that failed.

use std::fmt;
use std::time::Duration;

use millpond_alloc_core::Error;

use crate::{Calls, Trace};

/// The result of a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The whole trace.
    pub whole: Figures,
    /// The last quarter of the steps, rounded up; the whole trace if it has no steps.
    pub steady: Figures,
    /// Allocations that were served from a plan, out of `allocations`.
    pub planned: u64,
    /// Allocations that the allocator counted.
    pub allocations: u64,
}

/// Memory and time over a stretch of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// Events in the stretch.
    pub events: u64,
    /// Steps that end in it.
    pub steps: u64,
    /// The most bytes that the device had handed out.
    pub peak_reserved: u64,
    /// Driver calls that took, mapped or gave back memory: all of `calls` but queries and waits.
    pub device_calls: u64,
    /// Driver calls by kind.
    pub calls: Calls,
    /// The time of the fastest pass.
    pub time: Duration,
}

impl Figures {
    /// Mean nanoseconds for an event, or 0 with no events.
    pub fn ns_per_event(&self) -> f64 {
        if self.events == 0 { 0.0 } else { self.time.as_nanos() as f64 / self.events as f64 }
    }

    pub(super) fn then(self, next: Self) -> Self {
        Self {
            events: self.events + next.events,
            steps: self.steps + next.steps,
            peak_reserved: self.peak_reserved.max(next.peak_reserved),
            device_calls: self.device_calls + next.device_calls,
            calls: self.calls.plus(next.calls),
            time: self.time + next.time,
        }
    }
}

/// Where one allocation went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The block's id in the trace.
    pub id: u64,
    /// Its region and offset; `None` for size zero. Regions are numbered from 0 in order of first
    /// use, and no number is used again.
    pub at: Option<(u64, u64)>,
}

/// Why a replay stopped, and where.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub struct ReplayError {
    /// The event that failed, counted from 1.
    pub event: Option<u64>,
    /// The line of the trace's file that failed.
    pub line: Option<u64>,
    /// What the allocator, the device or the check said.
    pub cause: Error,
}

impl ReplayError {
    /// Whether the trace needs more memory than there was, rather than something being broken.
    pub fn does_not_fit(&self) -> bool {
        matches!(self.cause, Error::OutOfMemory(_) | Error::DeviceFull(_) | Error::TooLarge { .. })
    }

    pub(super) fn at(trace: &Trace, row: usize, cause: Error) -> Self {
        let number = || trace.rows[..=row].iter().filter(|row| row.op.is_event()).count() as u64;
        Self { event: trace.rows[row].op.is_event().then(number), line: trace.line_of(row), cause }
    }
}

impl From<Error> for ReplayError {
    fn from(cause: Error) -> Self {
        Self { event: None, line: None, cause }
    }
}

impl fmt::Display for ReplayError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.event, self.line) {
            (Some(event), Some(line)) => write!(f, "event {event} (line {line}): ")?,
            (Some(event), None) => write!(f, "event {event}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        write!(f, "{}", self.cause)
    }
}

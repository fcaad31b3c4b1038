//! Queues of device work, and points in them.

use std::fmt;

/// A queue of device work, named by a number that its back end gives out and never reuses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream(u64);

impl Stream {
    /// The stream that every back end starts with.
    pub const DEFAULT: Self = Self(0);

    /// The stream with this number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// This stream's number.
    pub const fn id(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.0)
    }
}

/// A point in a stream, which *passes* when all work queued before it has finished.
///
/// Fences of one stream pass in the order of their values. A fence owns nothing, so it can be
/// copied and forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fence {
    stream: Stream,
    value: u64,
}

impl Fence {
    /// The fence at `value` on the timeline of `stream`.
    pub const fn new(stream: Stream, value: u64) -> Self {
        Self { stream, value }
    }

    /// The stream that it was recorded on.
    pub const fn stream(self) -> Stream {
        self.stream
    }

    /// Its place on the stream's timeline.
    pub const fn value(self) -> u64 {
        self.value
    }
}

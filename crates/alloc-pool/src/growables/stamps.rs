//! Which frees each stream is known to have passed.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use millpond_alloc_core::{Fence, Stream};

/// A free whose stream may have had work on the memory still queued.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub(crate) stream: Stream,
    pub(super) time: u64,
}

/// A stream that may not have passed all its frees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Busy {
    pub(crate) stream: Stream,
    /// What the last question left behind, and the time of the last free before it.
    pub(crate) fence: Option<(Fence, u64)>,
    /// The time of its last free.
    pub(crate) latest: u64,
    passed: u64,
    asked_at: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Stamps {
    busy: HashMap<Stream, Busy, FixedState>,
    clock: u64,
}

impl Stamps {
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// It moves whenever a block grows, shrinks or is freed.
    pub(crate) fn clock(&self) -> u64 {
        self.clock
    }

    pub(super) fn stamp(&mut self, stream: Stream) -> Stamp {
        let (passed, time) = (self.clock, self.tick());
        let new = Busy { stream, fence: None, latest: time, passed, asked_at: 0 };
        self.busy.entry(stream).or_insert(new).latest = time;
        Stamp { stream, time }
    }

    /// Whether work on `stream`, or with none on any stream, comes after the free.
    pub(super) fn allows(&self, stamp: Option<Stamp>, stream: Option<Stream>) -> bool {
        stamp.is_none_or(|Stamp { stream: own, time }| {
            Some(own) == stream || self.busy.get(&own).is_none_or(|busy| time <= busy.passed)
        })
    }

    /// Up to `most` streams, of those that have gone longest without a question.
    pub(crate) fn questions(&mut self, most: usize) -> Vec<Busy> {
        let mut all: Vec<_> = self.busy.values_mut().collect();
        all.sort_unstable_by_key(|busy| (busy.asked_at, busy.stream));
        let turn = all.last().map_or(0, |last| last.asked_at + 1);
        all.truncate(most);
        all.iter_mut().for_each(|busy| busy.asked_at = turn);
        all.into_iter().map(|busy| *busy).collect()
    }

    /// Notes that `stream` has passed its frees up to `time`, and the next fence to ask about.
    pub(crate) fn hear(&mut self, stream: Stream, time: u64, fence: Option<(Fence, u64)>) {
        let Some(busy) = self.busy.get_mut(&stream) else { return };
        (busy.passed, busy.fence) = (busy.passed.max(time), fence);
        if busy.passed >= busy.latest {
            self.busy.remove(&stream);
        }
    }
}

//! The events behind one stream's fences.
//!
//! A fence stands for the first event at or after its own value. If the stream may not be touched
//! when a fence is asked for, it has none yet: it is *promised*, and the next event will serve.

use std::collections::VecDeque;
use std::sync::Arc;

use millpond_alloc_core::Result;

use crate::context::{Entered, Event};

/// The most events that one stream keeps.
const MAX_EVENTS: usize = 256;

/// How far a fence has got.
#[derive(Debug)]
pub(crate) enum Progress {
    Promised,
    /// Its event, with that event's own value. It is not recorded again while this lasts.
    Recorded(u64, Arc<Event>),
    Passed,
}

#[derive(Debug, Default)]
pub(crate) struct Events {
    last: u64,
    /// Every fence up to this value has passed.
    passed: u64,
    /// By rising value.
    queue: VecDeque<(u64, Arc<Event>)>,
}

impl Events {
    pub(crate) fn promise(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub(crate) fn make_room(&mut self) {
        if self.queue.len() >= MAX_EVENTS {
            // A fence that loses its event passes with the next one: late, but never early.
            let mut keep = true;
            self.queue.retain(|_| {
                keep = !keep;
                keep
            });
        }
    }

    pub(crate) fn push(&mut self, event: Event) -> u64 {
        self.last += 1;
        self.queue.push_back((self.last, Arc::new(event)));
        self.last
    }

    /// The last fence, unless it has passed.
    pub(crate) fn pending(&self) -> Option<u64> {
        (self.last > self.passed).then_some(self.last)
    }

    pub(crate) fn has_promises(&self) -> bool {
        self.last > self.queue.back().map_or(self.passed, |&(value, _)| value)
    }

    /// `None` for a fence that there has never been.
    pub(crate) fn progress(&self, value: u64) -> Option<Progress> {
        if value <= self.passed {
            return Some(Progress::Passed);
        }
        match self.queue.get(self.queue.partition_point(|&(at, _)| at < value)) {
            Some((at, event)) => Some(Progress::Recorded(*at, Arc::clone(event))),
            None => (value <= self.last).then_some(Progress::Promised),
        }
    }

    pub(crate) fn pass(&mut self, value: u64) {
        self.passed = self.passed.max(value);
        let count = self.queue.partition_point(|&(at, _)| at <= value);
        self.queue.drain(..count);
    }

    /// Lets go of the events that have passed, and says whether that was all of them.
    pub(crate) fn retire(&mut self, entered: &Entered) -> Result<bool> {
        while let Some((value, event)) = self.queue.front()
            && event.has_passed(entered)?
        {
            self.pass(*value);
        }
        Ok(self.queue.is_empty())
    }
}

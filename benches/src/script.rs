//! A trace for an allocator that is not one of ours, and so cannot go through `Replay`.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use millpond_alloc_trace::{Event, Trace};

use crate::Subject;

/// A trace's allocations and frees, on one stream.
#[derive(Debug)]
pub struct Script {
    /// A slot, and a size to take or `None` to free.
    steps: Vec<(usize, Option<u64>)>,
    slots: usize,
}

impl Script {
    /// Gives each block a slot. As in `Replay`, slots are used again, so they stay in the cache.
    pub fn of(trace: &Trace) -> Self {
        let (mut held, mut vacant) = (HashMap::new(), Vec::new());
        let steps = trace.events().filter_map(|event| match event {
            Event::Alloc { id, demand, .. } => {
                let slot = vacant.pop().unwrap_or(held.len());
                held.insert(id, slot);
                Some((slot, Some(demand.size)))
            }
            Event::Free { id, .. } => {
                let slot = held.remove(&id)?;
                vacant.push(slot);
                Some((slot, None))
            }
            _ => None,
        });
        Self { steps: steps.collect(), slots: held.len() + vacant.len() }
    }

    /// Plays it once, frees what is left off the clock, and returns nanoseconds for an event.
    pub fn play<S: Subject + ?Sized>(&self, subject: &S) -> Result<f64> {
        let mut live: Vec<Option<S::Block>> = (0..self.slots).map(|_| None).collect();
        let began = Instant::now();
        for &(slot, size) in &self.steps {
            match size {
                Some(size) => live[slot] = Some(subject.take(size)?),
                None => subject.give_back(live[slot].take().context("a free of nothing")?)?,
            }
        }
        let time = began.elapsed();
        live.into_iter().flatten().try_for_each(|block| subject.give_back(block))?;
        Ok(time.as_secs_f64() * 1e9 / self.steps.len() as f64)
    }
}

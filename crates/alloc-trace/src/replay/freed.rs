//! Physical bytes that were freed, and the streams that may still be at work on them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use millpond_alloc_core::Fence;

/// A block that was freed.
pub(super) struct Free {
    pub(super) id: u64,
    /// Where each of its streams stood then.
    pub(super) fences: Vec<Fence>,
}

#[derive(Default)]
pub(super) struct Freed {
    /// The end and the last owner of each run of bytes, by its start.
    runs: BTreeMap<u128, (u128, Rc<Free>)>,
    /// How many were left after the last sweep.
    swept: usize,
}

impl Freed {
    pub(super) fn add(&mut self, run: Range<u128>, free: &Rc<Free>) {
        self.runs.insert(run.start, (run.end, Rc::clone(free)));
    }

    /// Takes out a part of `run`, and says whose it was.
    pub(super) fn take(&mut self, run: &Range<u128>) -> Option<Rc<Free>> {
        let (&start, _) = self.runs.range(..run.end).next_back().filter(|r| r.1.0 > run.start)?;
        let (end, free) = self.runs.remove(&start)?;
        for rest in [start..run.start, run.end..end].into_iter().filter(|rest| !rest.is_empty()) {
            self.add(rest, &free);
        }
        Some(free)
    }

    /// Now and then forgets the frees that have passed, since their bytes may never come back.
    pub(super) fn sweep(&mut self, has_passed: impl Fn(Fence) -> bool) {
        if self.runs.len() > 2 * self.swept + 1024 {
            self.runs.retain(|_, (_, free)| !free.fences.iter().all(|&fence| has_passed(fence)));
            self.swept = self.runs.len();
        }
    }
}

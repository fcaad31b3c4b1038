//! The out-of-memory retry: what is tried, in this order, before a request fails.
//!
//! 1. Take back the blocks whose fences have passed, and the idle memory of other streams that
//!    have passed its free.
//! 2. Release or move idle memory, with that of threads' caches and of a plan.
//! 3. Wait for as few fences as will do.
//! 4. Gather the free ranges of all streams, so that they merge.
//! 5. Take the idle memory of the budget's other pools, or else call the handlers, and start again.

use millpond_alloc_core::internal::Destination;
use millpond_alloc_core::{Allocator, Error, OutOfMemory, PagingMode, Result};

use super::Engine;
use crate::attempt::Attempt;
use crate::front::Front;
use crate::memory::DeviceGuard;
use crate::placement::Pick;

/// How often one request starts over because other threads got in between.
const RACES: u32 = 8;

impl<P: Front> Engine<P> {
    /// Repeats `attempt`, which is told whether step 4 has run, until a request of `size` bytes
    /// is served or nothing is left to try. To serve it, the pool must reserve `least` in all.
    pub(super) fn retry<T>(
        &self,
        (size, least): (u64, u64),
        mut attempt: impl FnMut(&mut DeviceGuard<'_>, bool) -> Result<Attempt<T>>,
    ) -> Result<T> {
        let most =
            || self.memory.usage().limit().unwrap_or(u64::MAX).min(self.settings.facts.total);
        let has_pages = self.memory.paging() != PagingMode::Off;
        self.settings.account.persist(
            (self, if has_pages { self.memory.committed(size) } else { size.max(least) }),
            || least > most(),
            || self.out_of_memory(size),
            || {
                let result = self.try_each_step(&mut attempt);
                // Blocks that came back may have taken the cache past its cap, whatever the outcome.
                self.evict_if_needed();
                result
            },
        )
    }

    fn out_of_memory(&self, size: u64) -> OutOfMemory {
        let mut report = OutOfMemory::new(&self.settings.facts.name, size, self.stats());
        let state = self.state();
        if !self.deferred.is_paused() {
            report.largest_free = state.lists.largest(&state.placement);
        }
        report.note_labels(state.blocks.labels().map(|(_, label, size)| (label, size)));
        report
    }

    /// All the steps but the last.
    pub(super) fn try_each_step<T>(
        &self,
        attempt: &mut impl FnMut(&mut DeviceGuard<'_>, bool) -> Result<Attempt<T>>,
    ) -> Result<Option<T>> {
        let (mut races, mut gathered_at, mut flush) = (0, None, None);
        loop {
            let mut device = self.reclaim()?;
            let popped = self.deferred.popped();
            let mut outcome = match attempt(&mut device, gathered_at.is_some()) {
                Err(Error::DeviceFull(bytes)) => self.make_room(&mut device, bytes)?,
                outcome => outcome?,
            };
            // Under the guard, or another thread could relax the plan first, and we would take
            // that for a lack of memory.
            if let Attempt::Short(bytes) = outcome
                && self
                    .state()
                    .placement
                    .relax(self.memory.usage().reserved().saturating_add(bytes))
            {
                outcome = Attempt::Again(None);
            }
            drop(device);
            let backend = &**self.backend();
            match outcome {
                Attempt::Done(value) => return Ok(Some(value)),
                Attempt::Again(None) => {}
                Attempt::Ask(own, bytes) => self.share(own, bytes)?,
                Attempt::Again(stream) => {
                    self.deferred.wait_for_streams(backend, |s| Some(s) == stream)?
                }
                _ if P::KEEPS_BLOCKS && flush.is_none() => flush = self.flush(None),
                Attempt::Hopeless => return Ok(None),
                Attempt::Short(bytes) if self.deferred.wait_for_bytes(backend, bytes)? => {}
                Attempt::Short(_)
                    if self.state().growables.cached() > 0 && self.wait_for_pages(1)? => {}
                Attempt::Short(_) if races < RACES && self.deferred.popped() != popped => {
                    races += 1
                }
                Attempt::Short(_) => {
                    let served = Some(self.totals(&self.state()).allocations);
                    if std::mem::replace(&mut gathered_at, served)
                        .is_some_and(|at| Some(at) == served || races >= RACES)
                    {
                        return self.release_spare().map(|()| None);
                    }
                    races += 1;
                    self.gather(1);
                }
            }
        }
    }

    /// Starts `bytes` of idle memory on its way to where another try can use it: memory that no
    /// work can touch goes back to the device, and the rest becomes spare after a fence.
    pub(super) fn make_room<T>(
        &self,
        device: &mut DeviceGuard<'_>,
        bytes: u64,
    ) -> Result<Attempt<T>> {
        if self.release_pages(device, bytes)? {
            return Ok(Attempt::Again(None));
        }
        let state = &mut *self.state();
        for (busy, to) in [(false, Destination::Device), (true, Destination::Cache)] {
            let idle = self.withdraw(state, Pick::Idle(bytes), |stream| stream.is_some() == busy);
            if !idle.is_empty() {
                return Ok(Attempt::Again(self.send(state, idle, to)));
            }
        }
        Ok(Attempt::Short(bytes))
    }
}

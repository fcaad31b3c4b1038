//! The out-of-memory ladder: what is tried, and in which order, before a request fails.
//!
//! 1. Take back the blocks whose fences have passed.
//! 2. Release or move idle memory, with that of threads' caches and of a plan.
//! 3. Wait for as few fences as will do.
//! 4. Gather the free ranges of all streams, so that they merge.
//! 5. Call the user's handler, and start again if it helped.

use millpond_alloc_core::{Error, Fence, Result};

use super::pending::Then;
use super::{Engine, Turn};
use crate::events::event;
use crate::placement::Placement;

/// How often a handler may ask for a retry without having freed anything in this pool. It may
/// have freed another pool's memory on the same device, which we cannot see.
const BLIND_RETRIES: u32 = 3;

/// How often one request gathers, if other threads keep taking what it gathered.
const GATHERS: u32 = 8;

/// How one try at getting memory ended.
pub(super) enum Attempt<T> {
    Done(T),
    /// Something changed, so another try may succeed.
    Again,
    /// Likewise, once this fence has passed.
    After(Fence),
    /// This many bytes are lacking, and no idle memory is left to give them.
    Short(u64),
    /// All the memory that is not live or held would not be enough.
    Hopeless,
}

impl<T> Attempt<T> {
    pub(super) fn map<U>(self, finish: impl FnOnce(T) -> U) -> Attempt<U> {
        match self {
            Self::Done(value) => Attempt::Done(finish(value)),
            Self::Again => Attempt::Again,
            Self::After(fence) => Attempt::After(fence),
            Self::Short(bytes) => Attempt::Short(bytes),
            Self::Hopeless => Attempt::Hopeless,
        }
    }
}

impl<P: Placement> Engine<P> {
    /// Repeats `attempt`, which is told whether step 4 has run, until a request of `size` bytes
    /// is served or nothing is left to try.
    pub(super) fn climb<T>(
        &self,
        size: u64,
        mut attempt: impl FnMut(&Turn<'_>, bool) -> Result<Attempt<T>>,
    ) -> Result<T> {
        let mut blind_retries = 0;
        loop {
            let result = self.try_each_step(&mut attempt);
            // Reclaimed blocks may have taken the cache past its cap, whatever the outcome.
            self.evict_if_needed();
            if let Some(value) = result? {
                return Ok(value);
            }
            let report = self.state().out_of_memory(&self.facts.name, size);
            let (device, reserved) = (&*report.device, report.stats.reserved);
            event!(WARN, "out of memory", device = device, size = size, reserved = reserved);
            if !self.handler.as_ref().is_some_and(|handler| handler.call(&report)) {
                return Err(report.into());
            }
            let helped = self.state().books.stats().live < report.stats.live;
            blind_retries += u32::from(!helped);
            if blind_retries > BLIND_RETRIES {
                return Err(report.into());
            }
        }
    }

    /// All the steps but the handler.
    pub(super) fn try_each_step<T>(
        &self,
        attempt: &mut impl FnMut(&Turn<'_>, bool) -> Result<Attempt<T>>,
    ) -> Result<Option<T>> {
        let mut gathers = 0;
        let (mut last_seen, mut recall) = (None, None);
        // True the first time, and then whenever other threads were served in between.
        let mut pool_changed = || {
            let now = Some(self.state().books.stats().allocations);
            std::mem::replace(&mut last_seen, now) != now
        };
        loop {
            let turn = self.turn();
            self.reclaim(&turn)?;
            let outcome = match attempt(&turn, gathers > 0)? {
                // Within the turn, or another thread could raise the ceiling first, and we would
                // take that for a lack of memory.
                Attempt::Short(bytes) if self.state().relent(bytes) => Attempt::Again,
                outcome => outcome,
            };
            drop(turn);
            match outcome {
                Attempt::Done(value) => return Ok(Some(value)),
                Attempt::Again => continue,
                Attempt::After(fence) => {
                    self.wait(fence)?;
                    continue;
                }
                Attempt::Short(_) | Attempt::Hopeless if P::THREAD_CACHES && recall.is_none() => {
                    recall = Some(self.recall());
                    continue;
                }
                Attempt::Short(bytes) if self.wait_for(bytes)? => continue,
                Attempt::Short(_) if gathers < GATHERS && (pool_changed() || gathers == 0) => {
                    gathers += 1;
                    self.gather(&self.turn(), 1)?;
                    continue;
                }
                Attempt::Short(_) => self.release_spare()?,
                Attempt::Hopeless => {}
            }
            return Ok(None);
        }
    }

    /// Starts `bytes` of idle memory on its way to where another try can use it: memory that no
    /// work can touch goes back to the device, and the rest waits for a fence.
    pub(super) fn make_room<T>(&self, turn: &Turn<'_>, bytes: u64) -> Result<Attempt<T>> {
        let mut state = self.state();
        let (mut idle, mut then) = (state.withdraw_idle(bytes, |s| s.is_none()), Then::Release);
        if idle.is_empty() {
            (idle, then) = (state.withdraw_idle(bytes, |stream| stream.is_some()), Then::Spare);
        }
        drop(state);
        if idle.is_empty() {
            return Ok(Attempt::Short(bytes));
        }
        Ok(self.settle(turn, idle, then)?.pop().map_or(Attempt::Again, Attempt::After))
    }

    /// Sends all cached memory to the spare lane, if at least `least_lanes` lanes hold any.
    pub(super) fn gather(&self, turn: &Turn<'_>, least_lanes: usize) -> Result<()> {
        let mut state = self.state();
        let lanes = state.stocked_lanes();
        if !state.is_calm() || lanes.len() < least_lanes {
            return Ok(());
        }
        let mut free = Vec::new();
        for lane in lanes {
            let stream = state.lanes.stream(lane);
            free.extend(state.placement.withdraw_lane(lane).into_iter().map(|p| (p, stream)));
        }
        drop(state);
        self.settle(turn, free, Then::Spare).map(drop)
    }

    /// Gives back the pages that a failed request collected, which others may need.
    fn release_spare(&self) -> Result<()> {
        let turn = self.turn();
        let mut state = self.state();
        if !state.is_paged() {
            return Ok(());
        }
        let idle = state.withdraw_idle(u64::MAX, |stream| stream.is_none());
        drop(state);
        self.settle(&turn, idle, Then::Release).map(drop)
    }

    /// Waits for the one fence that best frees `bytes`. Returns whether there was any.
    fn wait_for(&self, bytes: u64) -> Result<bool> {
        let candidates = self.state().pending.fences_freeing(bytes);
        for fence in candidates {
            if self.wait(fence)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits for `fence`, unless waits are put off or it could never pass.
    pub(super) fn wait(&self, fence: Fence) -> Result<bool> {
        if !self.state().is_calm() {
            return Ok(false);
        }
        match self.backend.wait(fence) {
            Err(Error::Recording(_)) => Ok(false),
            waited => waited.map(|()| true),
        }
    }
}

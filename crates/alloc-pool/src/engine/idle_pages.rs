//! The pages that growable blocks have left: learning that their streams have passed, and giving
//! them back.

use millpond_alloc_core::internal::{Destination, Free};
use millpond_alloc_core::{Allocator, Error, Result};

use super::{Engine, State};
use crate::free_lists::{Answer, Freed};
use crate::front::Front;
use crate::growables::Busy;
use crate::memory::DeviceGuard;

/// How many streams one miss asks about.
const QUESTIONS: usize = 8;

impl<P: Front> Engine<P> {
    /// Asks how far some streams are, and leaves a fence on those that are busy. Never waits.
    pub(super) fn ask_about_pages(&self) -> Result<()> {
        for Busy { stream, fence, latest, .. } in self.busy_streams(QUESTIONS) {
            let (time, fence) = match self.ask(stream, fence.map(|(fence, _)| fence))? {
                Answer::Finished | Answer::Idle => (latest, None),
                Answer::Fenced(next) => (fence.map_or(0, |(_, time)| time), Some((next, latest))),
                Answer::Unknown => (0, fence),
            };
            self.state().growables.stamps.hear(stream, time, fence);
        }
        Ok(())
    }

    /// Waits for up to `most` of those streams, and returns whether it did for any.
    pub(super) fn wait_for_pages(&self, most: usize) -> Result<bool> {
        let mut waited = false;
        for Busy { stream, latest, .. } in self.busy_streams(most) {
            match self.backend().synchronize(stream) {
                Err(Error::Recording(_)) => continue,
                result => result?,
            }
            self.state().growables.stamps.hear(stream, latest, None);
            waited = true;
        }
        Ok(waited)
    }

    fn busy_streams(&self, most: usize) -> Vec<Busy> {
        self.state().growables.stamps.questions(if self.deferred.can_release() { most } else { 0 })
    }

    /// The idle bytes that either cap has no room for.
    pub(super) fn excess_pages(&self, state: &State<P>) -> u64 {
        let idle @ 1.. = state.growables.cached() else { return 0 };
        let over_cap =
            state.max_cached.map_or(0, |cap| self.totals(state).cached.saturating_sub(cap));
        over_cap.max(self.over_limit()).min(idle)
    }

    /// Has those of them wait for a fence that their streams may not have passed. Returns whether
    /// there was any excess.
    pub(super) fn send_off_pages(&self, state: &mut State<P>) -> bool {
        let excess = if self.deferred.can_release() { self.excess_pages(state) } else { 0 };
        for left in state.growables.send_off(excess) {
            let streams = Vec::from_iter(left.after.map(|after| after.stream));
            self.deferred
                .push(Free { streams, ..Free::new(Freed::Pages(left), 0, Destination::Cache) });
        }
        excess > 0
    }

    /// Gives back up to `bytes` of the pages that no work can touch, and for `u64::MAX` the idle ranges
    /// too. Returns whether there were any.
    pub(super) fn release_pages(&self, device: &mut DeviceGuard<'_>, bytes: u64) -> Result<bool> {
        if bytes == 0 || !self.deferred.can_release() {
            return Ok(false);
        }
        let mut state = self.state();
        let growables = &mut state.growables;
        let count = bytes.div_ceil(growables.page_size());
        let mut places =
            (0..count).map_while(|_| growables.withdraw(None)).collect::<Vec<_>>().concat();
        let ranges = if bytes == u64::MAX { growables.withdraw_ranges() } else { Vec::new() };
        drop(state);
        places.sort_unstable();
        // SAFETY: they are idle, and their streams have passed their frees.
        let result = unsafe {
            let dropped = device.drop_pages(&places);
            ranges
                .iter()
                .map(|&range| self.release_region(device, range))
                .fold(dropped, Result::and)
        };
        result.map(|()| !places.is_empty() || !ranges.is_empty())
    }
}

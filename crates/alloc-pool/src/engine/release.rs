//! Giving memory back to the device: the caps, `trim` and drop.

use std::sync::Arc;

use millpond_alloc_core::{Error, PlanExit, Result};

use super::lanes::SPARE;
use super::pending::Then;
use super::state::State;
use super::{Engine, Turn, contain};
use crate::placement::{Piece, Placement, RegionIndex};

impl<P: Placement> State<P> {
    #[inline]
    pub(super) fn needs_eviction(&self) -> bool {
        (self.placement.idle() > self.idle_allowed || self.placement.has_surplus())
            && self.is_calm()
    }
}

impl<P: Placement> Engine<P> {
    /// Releases the pending memory whose fences have all passed.
    pub(super) fn release_due(&self, turn: &Turn<'_>) -> Result<()> {
        let mut state = self.state();
        let due = if state.is_calm() { std::mem::take(&mut state.pending.due) } else { Vec::new() };
        drop(state);
        let mut result = Ok(());
        for parked in due {
            for piece in parked.pieces {
                if parked.then == Then::ReleaseRange {
                    self.state().growables.remove(&piece.region);
                    self.release_region(turn, piece.region, piece.size);
                } else if let Err(error) = self.release_piece(turn, piece) {
                    let mut state = self.state();
                    state.unbook_leaving(piece.size);
                    state.placement.put(piece.slot, SPARE);
                    result = Err(error);
                }
            }
        }
        result
    }

    fn release_piece(&self, turn: &Turn<'_>, piece: Piece) -> Result<()> {
        let mut state = self.state();
        if !state.is_paged() {
            drop(state);
            self.forget(turn, piece, piece.size);
            return Ok(());
        }
        state.books.device_calls += 1;
        let range = state.regions.get(piece.region).clone();
        drop(state);
        // SAFETY: the piece is whole committed pages, withdrawn, and its fences have passed.
        unsafe { self.paging()?.decommit(range.at(piece.offset), piece.size) }?;
        drop(range);
        let mut state = self.state();
        state.unbook_leaving(piece.size);
        state.note_released(turn, piece.size);
        drop(state);
        self.forget(turn, piece, 0);
        Ok(())
    }

    /// Drops a piece from the placement, and releases its region if that leaves it empty.
    pub(super) fn forget(&self, turn: &Turn<'_>, piece: Piece, leaving: u64) {
        let emptied = self.state().placement.forget(piece.slot);
        if let Some(region) = emptied {
            self.release_region(turn, region, leaving);
        }
    }

    /// Releases a region that nothing refers to, and with it `leaving` pending bytes.
    pub(super) fn release_region(&self, turn: &Turn<'_>, index: RegionIndex, leaving: u64) {
        let region = self.state().regions.remove(index);
        if let Some(region) = region {
            // SAFETY: no piece of it is left, and the fences of those that were have passed.
            unsafe { self.backend.release(region) };
        }
        let mut state = self.state();
        state.books.device_calls += 1;
        state.unbook_leaving(leaving);
        state.note_released(turn, leaving);
    }

    /// Starts the oldest idle memory back to the device, until both caps hold. Never waits.
    fn evict(&self, turn: &Turn<'_>) -> Result<()> {
        let _recall = self.recall();
        self.reclaim(turn)?;
        let mut state = self.state();
        if !state.is_calm() {
            return Ok(());
        }
        state.note_caps();
        let mut oldest = state.withdraw_surplus();
        let surplus = oldest.iter().map(|(piece, _)| piece.size).sum();
        let excess = state.over_cache().max(state.over_limit().saturating_sub(surplus));
        if excess > 0 {
            oldest.extend(state.withdraw_idle(excess, |_| true));
        }
        drop(state);
        let settled = self.settle(turn, oldest, Then::Release);
        self.state().note_caps();
        settled.map(drop)
    }

    #[inline(never)]
    pub(super) fn evict_if_needed(&self) {
        if self.state().needs_eviction() {
            self.catch_up();
        }
    }

    /// Does the releasing that a free made necessary, or that a freeze or a capture put off.
    /// Errors are dropped: the memory stays in the books, and the next miss or `trim` reports them.
    pub(super) fn catch_up(&self) {
        let mut state = self.state();
        let trim = state.is_calm() && std::mem::take(&mut state.trim_at_thaw);
        drop(state);
        let _ = if trim { self.release_all().map(drop) } else { self.evict(&self.turn()) };
    }

    pub(super) fn set_caps(&self, change: impl FnOnce(&mut State<P>)) -> Result<()> {
        let turn = self.turn();
        let mut state = self.state();
        let max_cached = state.max_cached.unwrap_or(u64::MAX);
        change(&mut state);
        if state.over_limit() > 0 || state.max_cached.is_some_and(|cap| cap < max_cached) {
            state.leave_plan(PlanExit::MemoryNeeded);
        }
        state.note_caps();
        drop(state);
        self.evict(&turn)?;
        drop(turn);
        // Pending blocks may come back as idle memory, and streams' ranges may merge into more.
        for merge in [false, true] {
            let state = self.state();
            let (over, leaving) = (state.over_limit() > 0, state.pending.leaving > 0);
            drop(state);
            if over && merge {
                self.gather(&self.turn(), 2)?;
            }
            if over || leaving {
                self.drain()?;
                self.evict(&self.turn())?;
            }
        }
        let leaving = self.state().pending.leaving > 0;
        if leaving { self.drain() } else { Ok(()) }
    }

    /// Waits for all that is pending now, and takes it back.
    pub(super) fn drain(&self) -> Result<()> {
        self.reclaim(&self.turn())?;
        let fences = self.state().pending.last_fences();
        if fences.is_empty() {
            return Ok(());
        }
        fences.into_iter().try_for_each(|fence| self.wait(fence).map(drop))?;
        self.reclaim(&self.turn())
    }

    pub(super) fn release_all(&self) -> Result<u64> {
        let _recall = self.recall();
        self.state().leave_plan(PlanExit::MemoryNeeded);
        let before = self.state().released;
        self.drain()?;
        self.gather(&self.turn(), 2)?;
        self.drain()?;
        let turn = self.turn();
        let idle = self.state().withdraw_idle(u64::MAX, |_| true);
        self.settle(&turn, idle, Then::Release)?;
        drop(turn);
        self.drain()?;
        Ok(self.state().released.wrapping_sub(before))
    }
}

impl<P> State<P> {
    fn note_released(&mut self, turn: &Turn<'_>, bytes: u64) {
        self.books.released(bytes);
        self.released = self.released.wrapping_add(bytes);
        turn.evicted.set(turn.evicted.get() + bytes);
    }

    fn unbook_leaving(&mut self, bytes: u64) {
        self.books.pending -= bytes;
        self.pending.leaving -= bytes;
    }
}

impl<P: Placement> Drop for Engine<P> {
    fn drop(&mut self) {
        // A device's hook or a subscriber may panic, which in a drop could abort the process.
        contain(|| {
            self.state().frozen = false;
            let lost = matches!(self.release_all(), Err(Error::DeviceLost(_)));
            if lost && self.state().books.active() == 0 {
                let regions: Vec<_> = self.state().regions.drain().collect();
                for region in regions.into_iter().filter_map(Arc::into_inner) {
                    // SAFETY: no block is live, and a lost device runs no more work.
                    unsafe { self.backend.release(region) };
                }
            }
        });
    }
}

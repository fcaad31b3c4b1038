//! Memory on its way back: from fences to the cache, and from the cache to the device.

use millpond_alloc_core::internal::{Destination, contain};
use millpond_alloc_core::{Allocator, Error, PagingMode, PlanExit, Result, Stream};

use super::{Engine, State};
use crate::free_lists::{Freed, Withdrawn};
use crate::front::{Flush, Front};
use crate::memory::DeviceGuard;
use crate::piece::{List, Piece, RegionIndex, SPARE};
use crate::placement::Pick;

/// Sending memory off, under the `state` lock. The next poll records the fences.
impl<P: Front> Engine<P> {
    /// Nothing is to be had during a freeze or a capture's scope.
    pub(super) fn withdraw(
        &self,
        state: &mut State<P>,
        pick: Pick,
        chosen: impl Fn(Option<Stream>) -> bool,
    ) -> Withdrawn {
        let State { placement, lists, .. } = state;
        if self.deferred.can_release() {
            lists.withdraw(placement, pick, chosen)
        } else {
            Withdrawn::default()
        }
    }

    /// Returns the last of the streams that the memory waits for.
    pub(super) fn send(
        &self,
        state: &mut State<P>,
        all: Withdrawn,
        to: Destination,
    ) -> Option<Stream> {
        let last = all.last_stream();
        all.into_frees(to).for_each(|free| self.deferred.push(free));
        if to == Destination::Cache {
            self.take_back(state);
        }
        last
    }

    /// Sends the device all the idle memory that `list` could use.
    pub(super) fn release_idle(&self, state: &mut State<P>, list: List) -> Option<Stream> {
        let own = state.lists.stream(list);
        let idle =
            self.withdraw(state, Pick::Idle(u64::MAX), |stream| stream.is_none() || stream == own);
        self.send(state, idle, Destination::Device)
    }

    /// Makes all cached memory spare, if at least `least_lists` lists hold any.
    pub(super) fn gather(&self, least_lists: usize) {
        let state = &mut *self.state();
        if self.deferred.can_release() {
            let all = state.lists.gather(&mut state.placement, least_lists);
            self.send(state, all, Destination::Cache);
        }
    }

    /// Empties threads' caches for as long as the result lives and, given a reason, leaves the plan.
    pub(super) fn flush(&self, why: Option<PlanExit>) -> Option<Flush<'_>> {
        let State { placement, blocks, .. } = &mut *self.state();
        placement.flush(&self.caches, blocks, why)
    }
}

/// Receiving it.
impl<P: Front> Engine<P> {
    fn take_back(&self, state: &mut State<P>) {
        while let Some(freed) = self.deferred.pop(Destination::Cache) {
            match freed {
                Freed::Pieces(pieces, role) => state.lists.put(&mut state.placement, &pieces, role),
                Freed::Pages(left) => {
                    state.growables.take_back(left, None);
                    self.cap_placement(state);
                }
                Freed::Range(_) => unreachable!("an empty range goes to the device"),
            }
        }
    }

    /// A free cannot fail. After an error its bytes stay pending, and the next miss reports it.
    pub(super) fn after_deferring(&self) {
        let _ = self.deferred.fence(&**self.backend());
        let mut state = self.state();
        self.take_back(&mut state);
        let over_cap = self.is_over_cap(&state);
        drop(state);
        if over_cap || self.deferred.has_ready(Destination::Device) {
            self.catch_up();
        }
    }

    /// Takes back what the device has finished with, and keeps the guard. Never waits.
    pub(super) fn reclaim(&self) -> Result<DeviceGuard<'_>> {
        self.deferred.poll_some(&**self.backend())?;
        self.collect()
    }

    /// Likewise, after waiting for all that is pending now.
    pub(super) fn drain(&self) -> Result<()> {
        self.deferred.wait_for_streams(&**self.backend(), |_| true)?;
        self.collect().map(drop)
    }

    /// Delivers the deferred frees that wait for nothing more.
    pub(super) fn collect(&self) -> Result<DeviceGuard<'_>> {
        let mut device = self.memory.lock()?;
        let mut state = self.state();
        self.hold_scratch(&mut state, &device);
        self.take_back(&mut state);
        drop(state);
        if self.deferred.can_release() {
            // A mapping that the driver will not undo is no reason to fail a request.
            let _ = device.retry();
        }
        self.release_ready(&mut device).map(|()| device)
    }

    pub(super) fn release_ready(&self, device: &mut DeviceGuard<'_>) -> Result<()> {
        let mut result = Ok(());
        while let Some(freed) = self.deferred.pop(Destination::Device) {
            let pieces = match freed {
                Freed::Pieces(pieces, _) => pieces,
                Freed::Pages(_) => unreachable!("those go to the cache"),
                Freed::Range(range) => {
                    // SAFETY: it is empty, and nothing holds it any more.
                    result = result.and(unsafe { self.release_region(device, range) });
                    continue;
                }
            };
            for piece in pieces {
                // SAFETY: it is idle, and its fences have passed.
                unsafe {
                    result = result.and(device.decommit(piece)).and(self.forget(device, piece));
                }
            }
        }
        result
    }

    /// Drops a piece from the placement, and releases its region if that leaves it empty.
    ///
    /// # Safety
    /// The piece is idle and has no pages, and nothing will touch it.
    pub(super) unsafe fn forget(&self, device: &mut DeviceGuard<'_>, piece: Piece) -> Result<()> {
        let emptied = self.state().placement.forget(piece.slot);
        // SAFETY: the caller vouches for its last piece.
        emptied.map_or(Ok(()), |region| unsafe { self.release_region(device, region) })
    }

    /// # Safety
    /// No block lies in it, and nothing will touch it.
    pub(super) unsafe fn release_region(
        &self,
        device: &mut DeviceGuard<'_>,
        index: RegionIndex,
    ) -> Result<()> {
        self.state().blocks.set_region(index, None);
        // SAFETY: the caller's promise is passed on, and that was the only clone.
        unsafe { device.release(index) }
    }
}

/// The caps, and `trim`.
impl<P: Front> Engine<P> {
    /// Bytes over the limit that are not on their way back to the device already.
    pub(super) fn over_limit(&self) -> u64 {
        match self.memory.usage().over_limit() {
            0 => 0,
            over => over.saturating_sub(self.deferred.leaving()),
        }
    }

    /// While live blocks keep the pool over its limit, each free evicts.
    fn cap_placement(&self, state: &mut State<P>) {
        state.placement.cap_idle(if self.over_limit() > 0 { Some(0) } else { state.cap() });
    }

    /// Starts the oldest idle memory back to the device, until both caps hold. Never waits.
    fn evict(&self) -> Result<()> {
        let _flush = self.flush(None);
        let reclaimed = self.reclaim().and_then(|mut device| {
            let excess = self.excess_pages(&self.state());
            self.release_pages(&mut device, excess).map(|_| device)
        });
        let mut guard = self.state();
        let state = &mut *guard;
        let sent_pages = self.send_off_pages(state);
        state.placement.cap_idle(state.cap());
        let excess = self.withdraw(state, Pick::Excess, |_| true);
        self.send(state, excess, Destination::Device);
        if let over @ 1.. = self.over_limit() {
            let idle = self.withdraw(state, Pick::Idle(over), |_| true);
            self.send(state, idle, Destination::Device);
            self.cap_placement(state);
        }
        drop(guard);
        self.release_ready(&mut reclaimed?)?;
        self.deferred.fence(&**self.backend())?;
        if self.deferred.has_ready(Destination::Device) || sent_pages {
            let mut device = self.collect()?;
            let excess = self.excess_pages(&self.state());
            self.release_pages(&mut device, excess)?;
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn evict_if_needed(&self) {
        if self.is_over_cap(&self.state()) {
            self.catch_up();
        }
    }

    fn is_over_cap(&self, state: &State<P>) -> bool {
        (state.placement.is_over_cap() || self.excess_pages(state) > 0)
            && self.deferred.can_release()
    }

    /// Does the releasing that a free made necessary, or that a freeze or a capture put off.
    /// Errors are dropped: the memory stays in the stats, and the next `trim` reports them.
    pub(super) fn catch_up(&self) {
        let trim = self.deferred.can_release() && std::mem::take(&mut self.state().trim_at_thaw);
        let _ = if trim { self.trim().map(drop) } else { self.evict() };
    }

    pub(super) fn apply_caps(&self, less_cached: bool) -> Result<()> {
        if less_cached || self.over_limit() > 0 {
            self.flush(Some(PlanExit::MemoryNeeded));
        }
        self.evict()?;
        // Pending blocks may come back as idle memory, and streams' ranges may merge into more.
        for merge in [false, true] {
            let over = self.over_limit() > 0;
            if over && merge {
                self.gather(2);
            }
            if over
                || self.deferred.leaving() > 0
                || self.state().growables.waiting() > 0 && less_cached
            {
                self.drain()?;
                self.evict()?;
            }
        }
        if self.deferred.leaving() > 0 { self.drain() } else { Ok(()) }
    }

    pub(super) fn release_all(&self) -> Result<()> {
        self.drain()?;
        // Streams that are idle need no wait.
        self.share(None, u64::MAX)?;
        self.gather(2);
        self.drain()?;
        let mut state = self.state();
        let idle = self.withdraw(&mut state, Pick::Idle(u64::MAX), |_| true);
        self.send(&mut state, idle, Destination::Device);
        drop(state);
        self.drain()?;
        self.ask_about_pages()?;
        self.wait_for_pages(usize::MAX)?;
        let mut device = self.memory.lock()?;
        self.release_pages(&mut device, u64::MAX)?;
        if self.deferred.can_release() { device.retry() } else { Ok(()) }
    }

    /// Gives back the pages that a failed request collected, which others may need.
    pub(super) fn release_spare(&self) -> Result<()> {
        if self.memory.paging() != PagingMode::Off {
            self.release_idle(&mut self.state(), SPARE);
        }
        self.collect().map(drop)
    }
}

impl<P: Front> Drop for Engine<P> {
    fn drop(&mut self) {
        // A device's hook or a subscriber may panic, which in a drop could abort the process.
        contain(|| {
            self.deferred.set_frozen(false);
            let lost = matches!(self.trim(), Err(Error::DeviceLost(_)));
            if lost && self.state().blocks.forget_regions() {
                // SAFETY: no block is live, and a lost device runs no more work.
                let _ = self.memory.lock().map(|mut device| unsafe { device.abandon() });
            }
        });
    }
}

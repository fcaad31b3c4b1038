//! Taking a block back.

use std::sync::atomic::Ordering;

use millpond_alloc_core::{Block, Error, Fence, Result, Reuse, Stream};

use super::cache::Wish;
use super::lanes::MAIN;
use super::pending::{Parked, Then};
use super::state::State;
use super::{Engine, flag};
use crate::lock::Guard;
use crate::placement::{Lane, Piece, Placement, Slot};

impl<P: Placement> Engine<P> {
    /// Frees a plain block that its own stream can reuse at once.
    #[inline(always)]
    pub(super) fn recycle(&self, block: Block, token: u64) {
        if P::THREAD_CACHES {
            if let Some(block) = self.give_to_thread(block, token) {
                self.recycle_past_thread(block, token);
            }
        } else if block.stream() == Stream::DEFAULT {
            self.recycle_in(self.state(), block, token as Slot, MAIN);
        } else {
            self.recycle_on_other_stream(block, token as Slot);
        }
    }

    /// A copy of its own, so that the default stream's has a constant for its lane.
    #[inline(never)]
    fn recycle_on_other_stream(&self, block: Block, slot: Slot) {
        let mut state = self.state();
        let lane = state.lanes.of(block.stream(), false);
        self.recycle_in(state, block, slot, lane);
    }

    /// The thread may only have used another pool last, or lack a permit.
    #[inline(never)]
    fn recycle_past_thread(&self, block: Block, token: u64) {
        let refused =
            if self.switch_cache() { self.give_to_thread(block, token) } else { Some(block) };
        let Some(stream) = refused.as_ref().map(Block::stream) else { return };
        let (mut offered, slot, mut state) = (refused, token as Slot, self.state());
        let lane = state.lanes.of(stream, false);
        if let Some(classes) = state.placement.size_classes()
            && let Some(kind) = classes.kind_to_lend(slot, lane)
        {
            let wish = Wish { class: classes.piece(slot).size, stream, kind };
            self.stock_cache(&mut state, |cache, state| {
                cache.make_room(state, wish);
                cache.keep(&mut offered, token);
            });
        }
        if let Some(block) = offered {
            self.recycle_in(state, block, slot, lane);
        }
    }

    #[inline(always)]
    fn recycle_in(&self, mut guard: Guard<'_, State<P>>, block: Block, slot: Slot, lane: Lane) {
        let state = &mut *guard;
        let padded = state.placement.put(slot, lane);
        state.books.freed(block.size(), padded);
        state.husks.push(block);
        if state.needs_eviction() {
            drop(guard);
            self.evict_if_needed();
        }
    }

    /// Records a fence, unless `stream` is in a capture's scope, where that is forbidden.
    pub(super) fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        if self.recording.load(Ordering::Acquire)
            && self.state().captures.recording_on(stream).is_some()
        {
            return Err(Error::Recording(stream));
        }
        self.backend.record(stream)
    }

    #[inline(never)]
    pub(super) fn free_slowly(&self, block: Block, token: u64) {
        let (slot, own) = (token as Slot, block.stream());
        let growable = token & flag::GROWABLE != 0;
        let fence_own =
            growable || !matches!(self.facts.reuse, Reuse::Immediate | Reuse::SameStream);
        let (mut unfenced, mut fences) = (block.other_streams(), Vec::new());
        if token & flag::ANY == 0 && block.is_unmarked() {
            match self.record(own) {
                Ok(None) => return self.recycle(block, token),
                Ok(Some(fence)) => fences.push(fence),
                Err(_) => unfenced.push(own),
            }
        } else if fence_own {
            unfenced.push(own);
        }

        let mut state = self.state();
        let (piece, then) = if growable {
            let size = state.growables.get(&slot).copied().unwrap_or(0);
            (Piece { slot, region: slot, offset: 0, size }, Then::ReleaseRange)
        } else {
            let home = state.lanes.home(own, token & flag::LONG_LIVED != 0);
            (state.placement.piece(slot), Then::Reuse(home))
        };
        state.books.freed(block.size(), piece.size);
        if token & flag::LABELLED != 0 {
            state.labels.remove(&token);
        }
        if let Then::Reuse(home) = then
            && block.is_unmarked()
            && !fence_own
        {
            let lane = state.lanes.of_home(home);
            state.placement.put(slot, lane);
            state.husks.push(block);
        } else {
            let parked = Parked { pieces: vec![piece], then, unfenced, fences };
            let made_inside = token & flag::MADE_IN_CAPTURE != 0;
            let Some(parked) = state.hold(parked, block.captures(), made_inside) else { return };
            state.book_pending(&parked);
            drop(state);
            // A free cannot fail. The bytes stay pending, and the next miss reports the error.
            let _ = self.fence(parked);
            state = self.state();
        }
        let busy = state.needs_eviction() || !state.pending.due.is_empty();
        drop(state);
        if busy {
            self.catch_up();
        }
    }
}

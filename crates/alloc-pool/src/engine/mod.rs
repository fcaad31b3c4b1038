//! The order of steps in each call to a pool, and the locks. The other parts do the steps.
//!
//! The `state` lock is never held across a device call, so a hit waits for no driver. The device
//! guard is held across calls that take, move or release memory, and is taken first. Fences are
//! recorded, asked about and waited for under neither, and no user code runs under either.

mod blocks;
#[cfg(feature = "plan")]
mod planning;
mod release;
mod retry;
mod streams;
mod supply;

use std::fmt;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use millpond_alloc_core::internal::{Deferred, events};
use millpond_alloc_core::{
    Allocator, Backend, Block, CaptureId, Error, ForeignBlock, PagingMode, PlanExit, Request,
    Result, Reuse, Snapshot, Stats, Stream,
};

use crate::blocks::{Blocks, flag};
use crate::free_lists::{FreeLists, Freed};
use crate::front::Front;
use crate::lock::{Guard, Lock};
use crate::memory::Memory;
use crate::report;
use crate::settings::Settings;

pub(crate) struct Engine<P: Front> {
    settings: Settings,
    caches: P::Caches,
    /// What a planned pool does at the end of a step, and to start a plan that it was given.
    on_step: fn(&Self),
    on_start: fn(&Self),
    memory: Memory,
    /// What enters it or leaves it for the cache does so under the `state` lock, as do the start
    /// and end of a freeze or a capture's scope.
    deferred: Deferred<Freed>,
    /// On its own cache lines, since every thread writes it.
    state: CachePadded<Lock<State<P>>>,
}

struct State<P> {
    placement: P,
    lists: FreeLists,
    blocks: Blocks,
    max_cached: Option<u64>,
    /// A `reset` came during a freeze or a capture's scope, and could not drop the cache.
    trim_at_thaw: bool,
    /// Captures whose scope has ended and whose lists are still open, each with its first stream.
    ended: Vec<(CaptureId, Stream)>,
}

impl<P: Front> Engine<P> {
    pub(crate) fn new(settings: Settings, placement: P, caches: P::Caches) -> Self {
        let Settings { backend, facts, owner, paging, .. } = &settings;
        let lists = FreeLists::new(facts.reuse, P::SPLITS && *paging == PagingMode::Off);
        let blocks = Blocks::new(*owner);
        let (max_cached, trim_at_thaw, ended) = Default::default();
        let state = State { placement, lists, blocks, max_cached, trim_at_thaw, ended };
        let memory = Memory::new(backend.clone(), facts.clone(), *paging);
        let state = CachePadded::new(Lock::new(state));
        let deferred = Deferred::default();
        Self { settings, caches, on_step: |_| {}, on_start: |_| {}, memory, deferred, state }
    }

    #[inline]
    fn state(&self) -> Guard<'_, State<P>> {
        let mut state = self.state.lock();
        P::on_lock((&self.caches, &mut state.blocks));
        state
    }

    /// The stats that cost little to find.
    fn totals(&self, state: &State<P>) -> Stats {
        let mut stats = state.blocks.counters.stats();
        self.memory.report(&mut stats);
        self.deferred.report(&mut stats);
        stats.held += state.lists.held(&state.placement);
        stats.max_cached = state.max_cached;
        stats.with_rest_cached()
    }

    /// All the stats, and the bytes of them that threads keep.
    fn full_stats(&self, state: &mut State<P>) -> (Stats, u64) {
        let front = state.placement.audit((&self.caches, &mut state.blocks));
        let mut stats = self.totals(state);
        (stats.planned, stats.plan_exit) = (front.planned, front.plan_exit);
        stats.cached_blocks = front.cached_blocks + state.lists.count(&state.placement, true);
        if self.deferred.is_frozen() {
            // None of it can be handed out or given back.
            (stats.held, stats.cached, stats.cached_blocks) = (stats.held + stats.cached, 0, 0);
        }
        (stats, front.cached)
    }
}

// SAFETY: the placement gives each byte to one piece at a time. A freed piece is taken again only
// from its own stream's list, where the back end orders the work, or after a fence on every stream
// that used it; memory is moved or released only from lists that no queued work can touch. Blocks
// carry our owner, and regions under live blocks are leaked on drop.
unsafe impl<P: Front> Allocator for Engine<P> {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.settings.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        let is_plain = self.settings.is_plain(request);
        if is_plain { self.allocate_plainly(request) } else { self.allocate_slowly(request, false) }
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        let Settings { facts, owner, .. } = &self.settings;
        let Some(token) = block.token(*owner) else {
            return if block.location().is_none() { Ok(()) } else { Err(ForeignBlock::new(block)) };
        };
        events::freed(&facts.name, block.size());
        if token & flag::ANY == 0 && block.is_unmarked() && facts.reuse != Reuse::AfterFence {
            self.free_plainly(block, token);
        } else {
            self.free_slowly(block, token);
        }
        Ok(())
    }

    fn stats(&self) -> Stats {
        self.full_stats(&mut self.state()).0
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        self.allocate_slowly(request, true)
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if block.location().is_some() {
            block.token(self.settings.owner).ok_or(Error::ForeignBlock)?;
            block.note_stream(stream, &**self.backend());
            self.deferred.notice_fork(stream, &**self.backend());
            self.deferred.join_capture(block, stream);
        }
        Ok(())
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.count_failure(self.serve_growable(request, max_size))
            .inspect(|_| events::allocated(&self.settings.facts.name, request, false))
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        self.grow_in_place(block, size)
    }

    fn trim(&self) -> Result<u64> {
        let _flush = self.flush(Some(PlanExit::MemoryNeeded));
        let before = self.memory.usage().released();
        self.release_all()?;
        Ok(self.memory.usage().released().wrapping_sub(before))
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.memory.lock().map(|_device| self.memory.usage().set_limit(limit))?;
        self.apply_caps(false)
    }

    fn set_max_cached(&self, max_cached: Option<u64>) -> Result<()> {
        let before = std::mem::replace(&mut self.state().max_cached, max_cached);
        self.apply_caps(max_cached.unwrap_or(u64::MAX) < before.unwrap_or(u64::MAX))
    }

    fn reset(&self) -> Result<()> {
        let (_flush, state) = (self.flush(None), self.state());
        let captured = self.deferred.captured() + state.lists.count(&state.placement, false);
        let active = state.blocks.counters.active() + captured;
        drop(state);
        if active > 0 {
            return Err(Error::Busy { active });
        }
        self.trim()?;
        let mut state = self.state();
        state.blocks.counters.reset();
        self.memory.usage().reset_counters();
        state.placement.reset();
        state.trim_at_thaw = !self.deferred.can_release();
        Ok(())
    }

    fn reset_peaks(&self) {
        let mut state = self.state();
        self.full_stats(&mut state);
        state.blocks.counters.reset_peak();
        self.memory.usage().reset_peak();
    }

    fn freeze(&self) -> Result<()> {
        let _locks = (self.flush(None), self.memory.lock()?);
        let _state = self.state();
        self.deferred.set_frozen(true);
        Ok(())
    }

    fn unfreeze(&self) {
        let state = self.state();
        self.deferred.set_frozen(false);
        drop(state);
        self.catch_up();
    }

    fn is_frozen(&self) -> bool {
        self.deferred.is_frozen()
    }

    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        let capture = CaptureId::unique();
        self.open_scope(capture, stream).map(|()| capture)
    }

    unsafe fn resume_capture(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        self.open_scope(capture, stream)
    }

    unsafe fn end_capture(&self, capture: CaptureId) {
        self.close_scopes(capture);
    }

    unsafe fn release_capture(&self, capture: CaptureId, streams: &[Stream]) {
        let state = self.state();
        self.deferred.release_capture(capture, streams, &**self.backend());
        drop(state);
        self.catch_up();
    }

    fn end_step(&self) {
        (self.on_step)(self);
        // Little is live now, so a question asked here frees the most.
        self.share_all();
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let (_flush, device) = (self.flush(None), self.memory.lock()?);
        let State { placement, lists, blocks, .. } = &*self.state();
        Ok(report::snapshot(placement, lists, blocks, &self.deferred, &device))
    }

    fn verify(&self) -> Result<()> {
        let device = self.memory.lock()?;
        let state = &mut *self.state();
        let (stats, kept) = self.full_stats(state);
        let State { placement, lists, blocks, .. } = state;
        placement.verify().map_err(Error::Corrupt)?;
        let snapshot = report::snapshot(placement, lists, blocks, &self.deferred, &device);
        report::verify(&stats, &snapshot, kept, self.memory.stale())
    }
}

impl<P: Front> fmt::Debug for Engine<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", &self.settings.facts.name).finish_non_exhaustive()
    }
}

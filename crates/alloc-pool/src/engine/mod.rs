//! The order of steps in each call to a pool, and the locks. The other parts do the steps.
//!
//! The `state` lock is never held across a device call, so a hit waits for no driver. The device
//! guard is held across calls that take, move or release memory, and is taken first. Fences are
//! recorded, asked about and waited for under neither, and no user code runs under either. Only
//! the copies of a pause are waited for under the guard, which keeps their pages in place.

mod blocks;
mod budget;
mod growing;
mod idle_pages;
mod pause;
#[cfg(feature = "plan")]
mod planning;
mod release;
mod retry;
mod streams;
mod supply;

use std::fmt;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use millpond_alloc_core::internal::{Deferred, Member, Patience, events};
use millpond_alloc_core::{
    Allocator, Backend, Block, CaptureId, Error, ForeignBlock, Handler, Keep, Paging, PagingMode,
    PlanExit, Request, Result, Reuse, Snapshot, Stats, Stream,
};

use crate::blocks::{Blocks, HEADER_BYTES, flag};
use crate::free_lists::{FreeLists, Freed};
use crate::front::Front;
use crate::growables::Growables;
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
    /// Where a pause keeps its copy, unless it is told of another place.
    host: OnceLock<Arc<dyn Allocator>>,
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
    growables: Growables,
    /// By [`budget::Cache`].
    patience: [Patience; 3],
    max_cached: Option<u64>,
    /// A `reset` came during a freeze or a capture's scope, and could not drop the cache.
    trim_at_thaw: bool,
    /// Captures whose scope has ended and whose lists are still open, each with its first stream.
    ended: Vec<(CaptureId, Stream)>,
}

impl<P> State<P> {
    /// What `max_cached` leaves for the placement.
    fn cap(&self) -> Option<u64> {
        self.max_cached.map(|cap| cap.saturating_sub(self.growables.cached()))
    }

    fn parts(&self) -> report::Parts<'_, P> {
        let Self { placement, lists, blocks, growables, .. } = self;
        report::Parts { placement, lists, blocks, growables }
    }
}

impl<P: Front> Engine<P> {
    pub(crate) fn new(settings: Settings, placement: P, caches: P::Caches) -> Self {
        let Settings { backend, facts, owner, paging, account, .. } = &settings;
        let lists = FreeLists::new(facts.reuse, P::SPLITS && *paging == PagingMode::Off);
        let blocks = Blocks::new(*owner);
        let growables = Growables::new(backend.paging().map_or(1, Paging::page_size));
        let (patience, max_cached, trim_at_thaw, ended) = Default::default();
        let state = State {
            placement,
            lists,
            blocks,
            growables,
            patience,
            max_cached,
            trim_at_thaw,
            ended,
        };
        let memory = Memory::new(backend.clone(), facts.clone(), *paging, account.usage().clone());
        let state = CachePadded::new(Lock::new(state));
        let (host, deferred) = Default::default();
        Self { settings, caches, on_step: |_| {}, on_start: |_| {}, memory, host, deferred, state }
    }

    #[inline]
    fn state(&self) -> Guard<'_, State<P>> {
        let mut state = self.state.lock();
        P::on_lock((&self.caches, &mut state.blocks));
        state
    }

    /// The stats that cost little to find, as if no page were paused.
    fn totals(&self, state: &State<P>) -> Stats {
        let mut stats = state.blocks.counters.stats();
        self.memory.report(&mut stats);
        self.deferred.report(&mut stats);
        stats.held += state.lists.held(&state.placement);
        stats.pending += state.growables.waiting();
        stats.max_cached = state.max_cached;
        stats.with_rest_cached()
    }

    /// All the stats, and the bytes of them that threads keep.
    fn full_stats(&self, state: &mut State<P>) -> (Stats, u64) {
        let front = state.placement.audit((&self.caches, &mut state.blocks));
        let mut stats = self.totals(state);
        (stats.planned, stats.plan_exit) = (front.planned, front.plan_exit);
        stats.cached_blocks = front.cached_blocks + state.lists.count(&state.placement, true);
        let held = report::held_pages(&state.growables, &self.deferred);
        (stats.pending, stats.held) = (stats.pending - held, stats.held + held);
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
        let mut stats = self.full_stats(&mut self.state()).0;
        let own_host = self.host.get().map_or(0, |host| host.stats().reserved);
        (stats.tag, stats.host) = (self.settings.account.tag(), own_host.max(self.memory.kept()));
        if self.deferred.is_paused() {
            // What a fault has kept from going back is on its way there.
            (stats.reserved, stats.paused) =
                (self.memory.usage().reserved(), Some(self.paused_bytes(stats.cached > 0)));
            (stats.live, stats.padding, stats.pending) = (0, 0, stats.reserved);
            (stats.held, stats.cached, stats.cached_blocks) = (0, 0, 0);
        }
        stats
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
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        self.grow_in_place(block, size)
    }

    fn shrink(&self, block: &mut Block, size: u64) -> Result<()> {
        self.shrink_in_place(block, size)
    }

    unsafe fn fork(&self, from: &Block, request: &Request, max_size: u64) -> Result<Block> {
        match self.serve_fork(from, request, max_size) {
            refused @ Err(Error::Unsupported(_)) => refused,
            served => self.count_failure(served),
        }
    }

    fn trim(&self) -> Result<u64> {
        let _flush = self.flush(Some(PlanExit::MemoryNeeded));
        let before = self.memory.usage().released();
        self.release_all()?;
        self.trim_host()?;
        let mut state = self.state();
        let (records, headers) = (state.placement.shrink_to_fit(), state.blocks.take_headers());
        drop(state);
        let freed = records + (headers.len() * HEADER_BYTES) as u64;
        drop(headers);
        self.backend().after_trim(freed);
        Ok(self.memory.usage().released().wrapping_sub(before))
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        if let Some(budget) = self.settings.account.led_budget() {
            return budget.set_limit(limit);
        }
        self.memory.lock().map(|_device| self.memory.usage().set_limit(limit))?;
        self.apply_limit()
    }

    fn set_handler(&self, handler: Option<Handler>) -> Result<()> {
        self.settings.account.set_handler(handler);
        Ok(())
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
        self.check_unpaused()?;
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

    unsafe fn pause(&self, keep: Keep) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.go_to_sleep(keep) }
    }

    fn resume(&self) -> Result<()> {
        self.wake()
    }

    fn is_paused(&self) -> bool {
        self.deferred.is_paused()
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
        if self.deferred.is_paused() {
            return Ok(Snapshot::default());
        }
        Ok(report::snapshot(&self.state().parts(), &self.deferred, &device))
    }

    fn verify(&self) -> Result<()> {
        let device = self.memory.lock()?;
        let state = &mut *self.state();
        let (stats, kept) = self.full_stats(state);
        state.placement.verify().and(state.growables.verify()).map_err(Error::Corrupt)?;
        let snapshot = report::snapshot(&state.parts(), &self.deferred, &device);
        report::verify(&stats, &snapshot, kept, self.memory.stale())
    }
}

impl<P: Front> fmt::Debug for Engine<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", &self.settings.facts.name).finish_non_exhaustive()
    }
}

//! What all pools share: limits, the out-of-memory ladder, stream safety, captures and the books.
//!
//! Two locks. `state` guards all bookkeeping, and is never held across a device call, so a hit
//! waits for no driver. `device` is held across calls that take, move or release memory, which
//! keeps reserved bytes under the limit with no further protocol; it is taken first, and is not
//! held while waiting for a fence. No user code runs under either.

mod cache;
mod capture;
mod free;
mod growable;
mod handler;
mod husks;
mod ladder;
mod lanes;
mod pending;
#[cfg_attr(not(feature = "plan"), path = "no_planning.rs")]
mod planning;
mod release;
mod serve;
mod snapshot;
mod state;
mod supply;
mod threads;

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_utils::CachePadded;
use millpond_alloc_core::{
    Allocator, Backend, Block, CaptureId, Error, Facts, ForeignBlock, Owner, Request, Result,
    Reuse, Snapshot, Stats, Stream,
};

pub(crate) use handler::Handler;
use state::State;

use crate::events::event;
use crate::lock::{Guard, Lock};
use crate::placement::{Placement, largest_piece};
use crate::size_class::Classifier;

/// A block's token is its slot, and these flags for the rare blocks that need more at their free.
/// Its top bits belong to the per-thread caches.
mod flag {
    pub(super) const LABELLED: u64 = 1 << 32;
    pub(super) const LONG_LIVED: u64 = 1 << 33;
    /// The slot is a region index, and the placement does not know the block.
    pub(super) const GROWABLE: u64 = 1 << 34;
    pub(super) const MADE_IN_CAPTURE: u64 = 1 << 35;
    /// Of another size class than plain blocks of its size, so no thread's cache may take it.
    pub(super) const OVER_ALIGNED: u64 = 1 << 36;
    pub(super) const ANY: u64 = LABELLED | LONG_LIVED | GROWABLE | MADE_IN_CAPTURE | OVER_ALIGNED;
}

/// What a request does that would take the pool past its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AtLimit {
    Evict,
    Fail,
}

pub(crate) struct Engine<P: Placement> {
    backend: Arc<dyn Backend>,
    /// A copy, so that a hit makes no virtual call.
    facts: Facts,
    owner: Owner,
    classifier: Classifier,
    handler: Option<Handler>,
    at_limit: AtLimit,
    /// Whether any capture's scope is open. It is written under the `state` lock.
    recording: AtomicBool,
    /// On its own cache lines, since every thread writes it.
    state: CachePadded<Lock<State<P>>>,
    device: Mutex<()>,
}

/// Proof that the `device` lock is held.
struct Turn<'a> {
    guard: Option<MutexGuard<'a, ()>>,
    device: &'a str,
    /// Bytes given back during this turn, which are reported once the lock is free.
    evicted: Cell<u64>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.guard = None;
        if self.evicted.get() > 0 {
            event!(DEBUG, "evict", device = self.device, bytes = self.evicted.get());
        }
    }
}

/// Runs `work`, which may reach user code, and gives `None` for a panic.
fn contain<R>(work: impl FnOnce() -> R) -> Option<R> {
    // What was thrown is leaked, since its own drop may panic too.
    catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

impl<P: Placement> Engine<P> {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        mut placement: P,
        handler: Option<Handler>,
        at_limit: AtLimit,
    ) -> Arc<Self> {
        let mut facts = backend.facts().clone();
        facts.max_region = largest_piece(&facts);
        if P::THREAD_CACHES {
            crate::biased::prepare();
        }
        let classifier =
            placement.size_classes().map(|all| all.classifier.clone()).unwrap_or_default();
        let state = CachePadded::new(Lock::new(State::new(placement, facts.reuse)));
        let (owner, recording) = (Owner::unique(), AtomicBool::new(false));
        Arc::new(Self {
            backend,
            facts,
            owner,
            classifier,
            handler,
            at_limit,
            recording,
            state,
            device: Mutex::new(()),
        })
    }

    #[inline]
    fn state(&self) -> Guard<'_, State<P>> {
        let mut state = self.state.lock();
        if P::THREAD_CACHES {
            self.report_in(&mut state);
        }
        state
    }

    fn turn(&self) -> Turn<'_> {
        let guard = Some(self.device.lock().unwrap_or_else(PoisonError::into_inner));
        Turn { guard, device: &self.facts.name, evicted: Cell::new(0) }
    }

    /// Whether a request needs nothing but a size and a stream.
    #[inline]
    fn is_plain(&self, request: &Request) -> bool {
        request.size.wrapping_sub(1) < self.facts.max_region
            // A power of two, and no more than the device's.
            && request.align.wrapping_sub(1) & (request.align | self.facts.alignment.wrapping_neg()) == 0
            && request.label.is_none()
            && !request.long_lived
    }

    #[inline]
    fn announce(&self, request: &Request, hit: bool) {
        let (device, size) = (&*self.facts.name, request.size);
        if hit {
            event!(TRACE, "hit", device = device, size = size);
        } else {
            event!(DEBUG, "miss", device = device, size = size);
        }
        event!(
            TRACE,
            "allocate",
            device = device,
            size = size,
            stream = request.stream.id(),
            label = request.label.as_deref()
        );
    }

    fn count_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.state().books.failures += 1)
    }
}

// SAFETY: the placement gives each byte to one piece at a time. A freed piece is taken again only
// from its own stream's lane, where the back end orders the work, or after a fence on every stream
// that used it; memory is moved or released only from lanes that no queued work can touch. Blocks
// carry our owner, and regions under live blocks are leaked on drop.
unsafe impl<P: Placement> Allocator for Engine<P> {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        if !self.is_plain(request) {
            return self.allocate_slowly(request, false);
        }
        if !P::THREAD_CACHES {
            return self.allocate_plainly(request);
        }
        let Some(block) = self.take_from_thread(request) else {
            return self.allocate_past_thread(request);
        };
        self.announce(request, true);
        Ok(block)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        let Some(token) = block.token(self.owner) else {
            return if block.location().is_none() { Ok(()) } else { Err(ForeignBlock::new(block)) };
        };
        event!(TRACE, "free", device = &*self.facts.name, size = block.size());
        if token & flag::ANY == 0 && block.is_unmarked() && self.facts.reuse != Reuse::AfterFence {
            self.recycle(block, token);
        } else {
            self.free_slowly(block, token);
        }
        Ok(())
    }

    fn stats(&self) -> Stats {
        let mut state = self.state();
        let (shelved, _) = self.audit(&mut state);
        let mut stats = state.stats(shelved);
        state.add_plan_stats(&mut stats);
        stats
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        self.allocate_slowly(request, true)
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if block.token(self.owner).is_none() {
            return if block.location().is_none() { Ok(()) } else { Err(Error::ForeignBlock) };
        }
        block.note_stream(stream, &*self.backend);
        if self.recording.load(Ordering::Acquire) {
            self.state().join_capture(block, stream);
        }
        Ok(())
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.count_failure(self.reserve_growable(request, max_size))
            .inspect(|_| self.announce(request, false))
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        self.grow_in_place(block, size)
    }

    fn trim(&self) -> Result<u64> {
        self.release_all()
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.set_caps(|state| state.limit = limit)
    }

    fn set_max_cached(&self, max_cached: Option<u64>) -> Result<()> {
        self.set_caps(|state| state.max_cached = max_cached)
    }

    fn reset(&self) -> Result<()> {
        let _recall = self.recall();
        let state = self.state();
        let active = state.books.active() + state.captures.held_blocks(&state.placement);
        drop(state);
        if active > 0 {
            return Err(Error::Busy { active });
        }
        self.release_all()?;
        let mut state = self.state();
        state.books.reset_counters();
        state.reset_planning();
        state.trim_at_thaw = !state.is_calm();
        Ok(())
    }

    fn reset_peaks(&self) {
        let mut state = self.state();
        self.audit(&mut state);
        state.books.reset_peaks();
    }

    fn freeze(&self) -> Result<()> {
        let (_recall, _turn) = (self.recall(), self.turn());
        self.state().frozen = true;
        Ok(())
    }

    fn unfreeze(&self) {
        self.state().frozen = false;
        self.catch_up();
    }

    fn is_frozen(&self) -> bool {
        self.state().frozen
    }

    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        self.open_scope(stream)
    }

    unsafe fn end_capture(&self, capture: CaptureId) {
        self.close_scope(capture);
    }

    unsafe fn release_capture(&self, capture: CaptureId, streams: &[Stream]) {
        self.let_go(capture, streams);
    }

    fn end_step(&self) {
        self.turn_step();
    }

    fn snapshot(&self) -> Result<Snapshot> {
        Ok(self.picture())
    }

    fn verify(&self) -> Result<()> {
        let _turn = self.turn();
        let mut state = self.state();
        let (_, shelved_bytes) = self.audit(&mut state);
        state.verify(shelved_bytes).map_err(Error::Corrupt)
    }
}

impl<P: Placement> fmt::Debug for Engine<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", &self.facts.name).finish_non_exhaustive()
    }
}

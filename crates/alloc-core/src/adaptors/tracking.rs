//! The stats, freeze, reset and a leak report, for any allocator.

use std::backtrace::Backtrace;
use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use super::leaks::{LeakReport, Origin};
use crate::deferred::{Deferred, Destination, Free};
use crate::unwind::contain;
use crate::{
    Allocator, Backend, Block, Counters, Error, ForeignBlock, Request, Result, Stats, Stream,
    ToAllocator, lock,
};

/// Counts the blocks that pass through it, and reports those that never come back.
///
/// It gives the stats, freeze and reset to an allocator that has none, and forwards them to one
/// that has. Over a shared pool, its stats leave out the live bytes of the pool's other users.
///
/// ```
/// # use millpond_alloc_core::{AllocGuard, Direct, NullDevice, Request, Tracking};
/// let tracked = Tracking::new(Direct::new(NullDevice::builder().build()?));
/// let cache = AllocGuard::new(&tracked, &Request::new(4096).label("kv-cache"))?;
/// assert!(tracked.leaks().to_string().contains("\"kv-cache\": 4 KiB in 1 block"));
/// drop(cache);
/// assert!(tracked.leaks().is_empty());
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Tracking {
    setup: TrackingBuilder,
    state: Mutex<State>,
    /// A freeze that the upstream could not do itself, and the blocks freed since.
    deferred: Deferred<Block>,
}

/// Sets up a [`Tracking`] adaptor.
#[must_use]
pub struct TrackingBuilder {
    upstream: Arc<dyn Allocator>,
    backtraces: bool,
    on_leaks: Box<dyn Fn(&LeakReport) + Send + Sync>,
}

#[derive(Debug, Default)]
struct State {
    counters: Counters,
    peak_reserved: u64,
    live: HashMap<Key, Origin>,
}

impl State {
    /// Nothing is held while blocks are handed out, so the live ones are all that is reserved.
    fn note_peak(&mut self) {
        self.peak_reserved = self.peak_reserved.max(self.counters.stats().reserved);
    }
}

/// A region's id, and an offset in it.
type Key = (u64, u64);

fn key(block: &Block) -> Option<Key> {
    block.location().map(|at| (at.region.id(), at.offset))
}

impl TrackingBuilder {
    /// Records where each block is allocated. That costs a stack walk for every allocation.
    pub fn backtraces(mut self) -> Self {
        self.backtraces = true;
        self
    }

    /// Calls `report`, instead of printing to standard error, if blocks are live on drop.
    pub fn on_leaks(mut self, report: impl Fn(&LeakReport) + Send + Sync + 'static) -> Self {
        self.on_leaks = Box::new(report);
        self
    }

    /// Makes the adaptor.
    pub fn build(self) -> Arc<Tracking> {
        Arc::new(Tracking { setup: self, state: Mutex::default(), deferred: Deferred::default() })
    }
}

impl fmt::Debug for TrackingBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrackingBuilder")
            .field("upstream", &self.upstream)
            .field("backtraces", &self.backtraces)
            .finish_non_exhaustive()
    }
}

impl Tracking {
    /// Tracks `upstream` by label. Leaks are printed to standard error on drop.
    pub fn new(upstream: impl ToAllocator) -> Arc<Self> {
        Self::builder(upstream).build()
    }

    /// As [`new`](Self::new), with choices.
    pub fn builder(upstream: impl ToAllocator) -> TrackingBuilder {
        let on_leaks = Box::new(|report: &LeakReport| {
            // `eprintln!` would panic on a closed pipe.
            let _ = writeln!(io::stderr(), "millpond: {report}");
        });
        TrackingBuilder { upstream: upstream.to_allocator(), backtraces: false, on_leaks }
    }

    /// The blocks that are live now.
    pub fn leaks(&self) -> LeakReport {
        let origins = lock(&self.state).live.values().cloned().collect();
        LeakReport::new(origins)
    }

    fn inner(&self) -> &dyn Allocator {
        &*self.setup.upstream
    }

    fn padded(&self, size: u64) -> u64 {
        size.checked_next_multiple_of(self.backend().facts().alignment).unwrap_or(size)
    }

    fn holds_freeze(&self) -> bool {
        self.deferred.is_frozen()
    }

    fn serve(&self, request: &Request, take: impl FnOnce() -> Result<Block>) -> Result<Block> {
        let block = if self.holds_freeze() { Err(Error::Frozen) } else { take() };
        let block = block.inspect_err(|_| lock(&self.state).counters.failures += 1)?;
        self.enter(&block, request, 0);
        Ok(block)
    }

    fn enter(&self, block: &Block, request: &Request, inherited: u64) {
        let Some(key) = key(block) else { return };
        let backtrace = self.setup.backtraces.then(|| Arc::new(Backtrace::force_capture()));
        let (size, label) = (block.size() - inherited, request.label.clone());
        let (origin, padded) = (Origin { size, inherited, label, backtrace }, self.padded(size));
        let mut state = lock(&self.state);
        // An entry that is still there was freed straight to the upstream.
        if let Some(stale) = state.live.insert(key, origin) {
            state.counters.freed(stale.size, self.padded(stale.size));
        }
        state.counters.allocated(size, padded);
        state.counters.misses += 1;
        state.note_peak();
    }

    fn note_size(&self, key: Key, size: u64) {
        let state = &mut *lock(&self.state);
        let Some(origin) = state.live.get_mut(&key) else { return };
        let new = size.saturating_sub(origin.inherited);
        let old = std::mem::replace(&mut origin.size, new);
        let padded = self.padded(new).abs_diff(self.padded(old));
        match new.checked_sub(old) {
            Some(more) => state.counters.grown(more, padded),
            None => state.counters.shrunk(old - new, padded),
        }
        state.note_peak();
    }

    fn check_own(&self, block: &Block) -> Result<()> {
        let own = key(block).is_none_or(|key| lock(&self.state).live.contains_key(&key));
        if own { Ok(()) } else { Err(Error::ForeignBlock) }
    }
}

// SAFETY: every block is the upstream's, unchanged, and goes back to it no earlier than its free.
unsafe impl Allocator for Tracking {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.inner().backend()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(self.inner())
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.serve(request, || self.inner().allocate(request))
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        self.serve(request, || self.inner().allocate_zeroed(request))
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.serve(request, || self.inner().allocate_growable(request, max_size))
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        let Some(key) = key(&block) else { return Ok(()) };
        let mut state = lock(&self.state);
        // The entry goes first, since the upstream may hand the same place to another thread.
        let Some(origin) = state.live.remove(&key) else { return Err(ForeignBlock::new(block)) };
        let padded = self.padded(origin.size);
        state.counters.freed(origin.size, padded);
        if self.holds_freeze() {
            self.deferred.push(Free::new(block, padded, Destination::Device));
            return Ok(());
        }
        drop(state);
        self.inner().deallocate(block)
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        self.check_own(block)?;
        self.inner().mark_used(block, stream)
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        self.check_own(block)?;
        let before = key(block);
        let grown =
            if self.holds_freeze() { Err(Error::Frozen) } else { self.inner().grow(block, size) };
        grown.inspect_err(|_| lock(&self.state).counters.failures += 1)?;
        match before {
            Some(key) => self.note_size(key, block.size()),
            None => self.enter(block, &Request::new(size), 0),
        }
        Ok(())
    }

    fn shrink(&self, block: &mut Block, size: u64) -> Result<()> {
        self.check_own(block)?;
        self.inner().shrink(block, size)?;
        key(block).inspect(|&key| self.note_size(key, size));
        Ok(())
    }

    unsafe fn fork(&self, from: &Block, request: &Request, max_size: u64) -> Result<Block> {
        self.check_own(from)?;
        if self.holds_freeze() {
            return Err(Error::Frozen);
        }
        // SAFETY: the caller's promise is passed on.
        let block = unsafe { self.inner().fork(from, request, max_size) }?;
        self.enter(&block, request, block.size());
        Ok(block)
    }

    fn stats(&self) -> Stats {
        let inner = self.inner().stats();
        let state = lock(&self.state);
        let mut own = Stats { peak_reserved: state.peak_reserved, ..state.counters.stats() };
        self.deferred.report(&mut own);
        own.reserved += own.held + own.pending;
        drop(state);
        if inner.paused.is_some() {
            (own.live, own.padding) = (0, 0);
        } else if inner.peak_reserved == 0 {
            // The upstream keeps no stats, or has nothing in them yet.
            return Stats {
                limit: inner.limit,
                max_cached: inner.max_cached,
                tag: inner.tag,
                ..own
            };
        }
        let held = inner.held + own.held;
        let padding = if own.active == 0 { 0 } else { inner.padding };
        let reserved = own.live + padding + inner.pending + held + inner.cached;
        let misses = inner.misses.min(own.allocations);
        Stats {
            // With calls in flight the two counts may differ, and the upstream's is the bound.
            reserved: reserved.min(inner.reserved),
            live: own.live,
            padding,
            held,
            peak_live: own.peak_live,
            active: own.active,
            allocations: own.allocations,
            frees: own.frees,
            allocated_bytes: own.allocated_bytes,
            hits: own.allocations - misses,
            misses,
            failures: own.failures,
            ..inner
        }
    }

    fn trim(&self) -> Result<u64> {
        if self.holds_freeze() { Ok(0) } else { self.inner().trim() }
    }

    fn reset(&self) -> Result<()> {
        let active = lock(&self.state).counters.active();
        if active > 0 {
            return Err(Error::Busy { active });
        }
        if !self.holds_freeze() {
            match self.inner().reset() {
                Err(Error::Unsupported(_)) => self.inner().trim().map(drop)?,
                result => result?,
            }
        }
        lock(&self.state).counters.reset();
        self.reset_own_peaks();
        Ok(())
    }

    fn reset_peaks(&self) {
        self.inner().reset_peaks();
        self.reset_own_peaks();
    }

    fn freeze(&self) -> Result<()> {
        match self.inner().freeze() {
            Err(Error::Unsupported(_)) => {
                self.deferred.set_frozen(true);
                Ok(())
            }
            result => result,
        }
    }

    fn unfreeze(&self) {
        self.inner().unfreeze();
        self.thaw();
    }

    fn is_frozen(&self) -> bool {
        self.holds_freeze() || self.inner().is_frozen()
    }
}

impl Tracking {
    fn reset_own_peaks(&self) {
        let mut state = lock(&self.state);
        state.counters.reset_peak();
        state.peak_reserved = state.counters.stats().reserved + self.deferred.leaving();
    }

    /// Ends a freeze of our own, and passes on the frees that it held back.
    fn thaw(&self) {
        // Under the lock, so that no free is held back after the last is passed on.
        let state = lock(&self.state);
        self.deferred.set_frozen(false);
        drop(state);
        while let Some(block) = self.deferred.pop(Destination::Device) {
            // The upstream made it, so it is not refused.
            let _ = self.inner().deallocate(block);
        }
    }
}

impl Drop for Tracking {
    fn drop(&mut self) {
        self.thaw();
        let report = self.leaks();
        if !report.is_empty() {
            contain(|| (self.setup.on_leaks)(&report));
        }
    }
}

//! No pooling: one region for each block.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::budget::{Account, Member};
use crate::deferred::{Deferred, Destination, Free};
use crate::sharing::sharing;
use crate::unwind::{contain, finally};
use crate::{
    Allocator, Backend, Block, CaptureId, Counters, Error, Extent, ExtentState, ForeignBlock,
    Handler, Label, OutOfMemory, Owner, Region, Request, Result, Snapshot, Stats, Stream,
    ToBackend, events, lock,
};

/// Asks the device for every block, and gives each back when it is freed.
///
/// It is the baseline that pools are measured against, and suits a few very large blocks. A free
/// waits for the block's streams. It caches nothing, so inside a capture it holds each freed block
/// instead of reusing it.
#[derive(Debug)]
pub struct Direct {
    backend: Arc<dyn Backend>,
    owner: Owner,
    account: Account,
    /// Whether each region can be exported, and shares no page with another.
    is_shareable: bool,
    deferred: Deferred<Region>,
    /// Taken before the locks of the two above, and never held across a device call.
    state: Mutex<State>,
    /// Threads that may have a freed region that is neither queued nor released.
    releasing: AtomicUsize,
}

thread_local! {
    /// A release may run user code that allocates, which must then not wait for itself.
    static RELEASING: Cell<bool> = const { Cell::new(false) };
}

struct Releasing<'a> {
    threads: &'a AtomicUsize,
    nested: bool,
}

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        RELEASING.set(self.nested);
        self.threads.fetch_sub(1, SeqCst);
    }
}

#[derive(Debug, Default)]
struct State {
    counters: Counters,
    /// By token. Entries are reused, so that a block costs no search.
    live: Vec<Option<Live>>,
    unused: Vec<usize>,
}

#[derive(Debug)]
struct Live {
    /// Its block points at it, so it must not move.
    region: Arc<Region>,
    size: u64,
    label: Option<Label>,
}

impl Direct {
    /// An allocator over `backend`, with no limit.
    pub fn new(backend: impl ToBackend) -> Arc<Self> {
        Self::with_account(backend, Account::default(), false)
    }

    /// Likewise, for a pool's builder.
    #[doc(hidden)]
    pub fn with_account(
        backend: impl ToBackend,
        account: Account,
        is_shareable: bool,
    ) -> Arc<Self> {
        let (backend, owner) = (backend.to_backend(), Owner::unique());
        let (deferred, state, releasing) = Default::default();
        Account::enrol(Arc::new(Self {
            backend,
            owner,
            account,
            is_shareable,
            deferred,
            state,
            releasing,
        }))
    }

    fn serve(&self, request: &Request) -> Result<Block> {
        let facts = self.backend.facts();
        let align = request.checked_align(facts.alignment)?;
        let mut padded = facts.padded(request.size)?;
        if self.is_shareable {
            padded = padded.next_multiple_of(sharing(&*self.backend)?.granularity());
        }
        if self.is_frozen() {
            return Err(Error::Frozen);
        } else if padded == 0 {
            return Ok(Block::empty(align, request.stream));
        } else if request.address.is_some() {
            return Err(Error::Unsupported("the direct pool reuses no graph's scratch".into()));
        }
        self.account.before_growing();
        let region = Arc::new(self.account.persist(
            (self, padded),
            || padded > self.account.usage().limit().unwrap_or(u64::MAX).min(facts.total),
            || self.out_of_memory(request.size),
            || self.acquire(padded, align),
        )?);
        let mut state = lock(&self.state);
        let token = state.unused.pop().unwrap_or_else(|| {
            state.live.push(None);
            state.live.len() - 1
        });
        // SAFETY: the region is new, and stays in its `Arc` until this block comes back.
        let block = unsafe {
            Block::new(region.at(0), request.size, request.stream, self.owner, token as u64)
        };
        state.live[token] = Some(Live { region, size: request.size, label: request.label.clone() });
        state.counters.allocated(request.size, padded);
        state.counters.misses += 1;
        drop(state);
        self.deferred.notice_fork(request.stream, &*self.backend);
        self.deferred.join_capture(&block, request.stream);
        events::allocated(&facts.name, request, false);
        Ok(block)
    }

    /// Takes a region, waiting for as few freed ones as will make room.
    fn acquire(&self, size: u64, align: u64) -> Result<Option<Region>> {
        loop {
            if self.deferred.leaving() > 0 {
                self.deferred.poll(&*self.backend)?;
                self.release_ready();
            }
            let (released, leaving) = (self.account.usage().released(), self.deferred.leaving());
            let acquire = || match self.is_shareable {
                true => sharing(&*self.backend)?.acquire_shareable(size, align),
                false => self.backend.acquire(size, align),
            };
            match self.account.usage().take(size, acquire) {
                Err(Error::DeviceFull(_)) => {}
                result => return result.map(Some),
            }
            if self.deferred.wait_for_bytes(&*self.backend, size)? {
                continue;
            }
            let unchanged = || self.account.usage().released() == released;
            while self.releasing.load(SeqCst) > 0 && !RELEASING.get() && unchanged() {
                std::thread::sleep(Duration::from_micros(50));
            }
            if unchanged() && self.deferred.leaving() <= leaving {
                return Ok(None);
            }
        }
    }

    fn out_of_memory(&self, size: u64) -> OutOfMemory {
        let mut report = OutOfMemory::new(&self.backend.facts().name, size, self.stats());
        let state = lock(&self.state);
        let live = state.live.iter().flatten();
        report.note_labels(live.filter_map(|live| Some((live.label.as_ref()?, live.size))));
        report
    }

    fn begin_release(&self) -> Releasing<'_> {
        self.releasing.fetch_add(1, SeqCst);
        Releasing { threads: &self.releasing, nested: RELEASING.replace(true) }
    }

    /// Releases the freed regions that nothing can touch, and returns their bytes.
    fn release_ready(&self) -> u64 {
        let (_releasing, mut bytes) = (self.begin_release(), 0);
        while let Some(region) = self.deferred.pop(Destination::Device) {
            bytes += region.size();
            // SAFETY: its block was freed, no capture holds it, and its fences have passed.
            unsafe { self.account.usage().release(&*self.backend, region) };
        }
        bytes
    }

    /// Waits for the chosen streams, and releases what it can. Returns the bytes released.
    fn collect(&self, wait_for: impl Fn(Stream) -> bool) -> Result<u64> {
        let waited = self.deferred.wait_for_streams(&*self.backend, wait_for);
        let bytes = self.release_ready();
        waited.map(|()| bytes)
    }

    /// A region that cannot be fenced stays pending, and the next request reports why.
    fn catch_up(&self) {
        let _ = self.collect(|_| false);
    }
}

// SAFETY: each block has a region to itself, which is released only after the block is freed, its
// captures are gone and a fence has passed on each of its streams.
unsafe impl Allocator for Direct {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.serve(request).inspect_err(|_| lock(&self.state).counters.failures += 1)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        if block.location().is_none() {
            return Ok(());
        }
        let Some(token) = block.token(self.owner) else { return Err(ForeignBlock::new(block)) };
        events::freed(&self.backend.facts().name, block.size());
        let (own, others) = (block.stream(), block.other_streams());
        let queue = |region: Region, streams, fences| {
            let bytes = region.size();
            let free = Free::new(region, bytes, Destination::Device);
            self.deferred.push(Free { streams, fences, captures: block.captures(), ..free });
        };
        let mut state = lock(&self.state);
        let live = state.live[token as usize].take();
        let Some(region) = live.and_then(|live| Arc::into_inner(live.region)) else {
            return Ok(());
        };
        state.unused.push(token as usize);
        state.counters.freed(block.size(), region.size());
        if !block.is_unmarked() || !self.deferred.can_release() {
            queue(region, others.iter().copied().chain([own]).collect(), Vec::new());
            drop(state);
        } else {
            // Most blocks have one stream, and need not queue if that has finished.
            let (_releasing, mut released) = (self.begin_release(), false);
            drop(state);
            finally(
                || self.backend.record(own),
                |answer| match answer {
                    Some(Ok(None)) if self.deferred.can_release() => {
                        // SAFETY: its block was freed, and no work or capture can touch it.
                        unsafe { self.account.usage().release(&*self.backend, region) };
                        released = true;
                    }
                    Some(Ok(fence)) => queue(region, Vec::new(), Vec::from_iter(*fence)),
                    _ => queue(region, vec![own], Vec::new()),
                },
            )
            .ok();
            if released {
                return Ok(());
            }
        }
        // As in `catch_up`.
        let _ = self.collect(|stream| stream == own || others.contains(&stream));
        Ok(())
    }

    fn stats(&self) -> Stats {
        let state = lock(&self.state);
        let mut stats = state.counters.stats();
        self.account.usage().report(&mut stats);
        self.deferred.report(&mut stats);
        drop(state);
        Stats { tag: self.account.tag(), ..stats.with_rest_cached() }
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if block.location().is_some() {
            block.token(self.owner).ok_or(Error::ForeignBlock)?;
            block.note_stream(stream, &*self.backend);
            self.deferred.notice_fork(stream, &*self.backend);
            self.deferred.join_capture(block, stream);
        }
        Ok(())
    }

    fn trim(&self) -> Result<u64> {
        self.collect(|_| true).inspect(|_| self.backend.after_trim(0))
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        if let Some(budget) = self.account.led_budget() {
            return budget.set_limit(limit);
        }
        self.account.usage().set_limit(limit);
        self.apply_limit()
    }

    fn set_handler(&self, handler: Option<Handler>) -> Result<()> {
        self.account.set_handler(handler);
        Ok(())
    }

    fn reset(&self) -> Result<()> {
        let active = lock(&self.state).counters.active() + self.deferred.captured();
        if active > 0 {
            return Err(Error::Busy { active });
        }
        self.trim()?;
        lock(&self.state).counters.reset();
        self.account.usage().reset_counters();
        Ok(())
    }

    fn reset_peaks(&self) {
        lock(&self.state).counters.reset_peak();
        self.account.usage().reset_peak();
    }

    fn freeze(&self) -> Result<()> {
        self.deferred.set_frozen(true);
        Ok(())
    }

    fn unfreeze(&self) {
        self.deferred.set_frozen(false);
        self.catch_up();
    }

    fn is_frozen(&self) -> bool {
        self.deferred.is_frozen()
    }

    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        self.trim()?;
        self.account.before_capturing();
        self.deferred.begin_capture(stream)
    }

    unsafe fn resume_capture(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        if !self.deferred.is_open(capture) {
            self.trim()?;
            self.account.before_capturing();
        }
        self.deferred.resume_capture(capture, stream)
    }

    unsafe fn end_capture(&self, capture: CaptureId) {
        self.deferred.end_capture(capture);
        self.catch_up();
    }

    unsafe fn release_capture(&self, capture: CaptureId, streams: &[Stream]) {
        self.deferred.release_capture(capture, streams, &*self.backend);
        self.catch_up();
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let (state, mut regions) = (lock(&self.state), BTreeMap::new());
        let mut add = |region: &Region, state, label, capture| {
            let extent = Extent { offset: 0, size: region.size(), state, label, capture };
            regions.insert(region.id(), region.map(vec![extent]));
        };
        for live in state.live.iter().flatten() {
            add(&live.region, ExtentState::Live, live.label.clone(), None);
        }
        self.deferred
            .for_each(|free, state| add(&free.item, state, None, free.captures.first().copied()));
        Ok(Snapshot { regions: regions.into_values().collect() })
    }
}

impl Member for Direct {
    fn account(&self) -> &Account {
        &self.account
    }

    fn apply_limit(&self) -> Result<()> {
        loop {
            self.collect(|_| false)?;
            let excess = self.account.usage().over_limit();
            if excess == 0 || !self.deferred.wait_for_bytes(&*self.backend, excess)? {
                return Ok(());
            }
        }
    }

    fn may_wait(&self) -> bool {
        self.deferred.can_release()
    }

    fn give_way(&self, _: u64, may_wait: bool) -> Result<()> {
        self.collect(|_| may_wait).map(drop)
    }

    fn settle(&self) -> Result<()> {
        self.trim().map(drop)
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        self.deferred.set_frozen(false);
        let lost = matches!(contain(|| self.trim()), Some(Err(Error::DeviceLost(_))));
        for region in self.deferred.abandon() {
            if lost {
                // SAFETY: its block was freed, and a lost device runs no more work.
                contain(|| unsafe { self.backend.release(region) });
            } else {
                // Work may still touch it, so not even its native handle may be dropped.
                std::mem::forget(region);
            }
        }
        // Live blocks point at these.
        lock(&self.state).live.drain(..).flatten().for_each(|live| std::mem::forget(live.region));
    }
}

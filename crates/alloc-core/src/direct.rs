//! No pooling: one region for each block.

use std::cell::Cell;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::events::event;
use crate::unwind::{contain, finally};
use crate::{
    Allocator, Backend, Block, Books, CaptureId, Error, Fence, ForeignBlock, Locked, OutOfMemory,
    Owner, Region, Request, Result, Stats, Stream, ToBackend, lock,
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
    state: Mutex<State>,
    /// Signalled when a collector is done.
    collected: Condvar,
}

thread_local! {
    /// A collector runs user code, which may allocate, and must then not wait for itself.
    static COLLECTING: Cell<bool> = const { Cell::new(false) };
}

#[derive(Debug, Default)]
struct State {
    books: Books,
    limit: Option<u64>,
    /// Bytes that threads are asking the device for, which count against the limit already.
    promised: u64,
    /// Threads that have taken pending regions away to release them.
    collectors: usize,
    /// Threads that wait for one. With none, a free needs no system call to wake them.
    waiters: usize,
    /// Regions ever released.
    released: u64,
    frozen: bool,
    captures: Vec<CaptureId>,
    recording: Vec<(CaptureId, Stream)>,
    /// Streams that dropped captures ran on, whose work the blocks that outlive them wait for.
    launched_on: Vec<Stream>,
    held: Vec<Freed>,
    pending: Vec<Freed>,
}

/// A freed block's region, and what it still waits for.
#[derive(Debug)]
struct Freed {
    region: Region,
    captures: Vec<CaptureId>,
    unfenced: Vec<Stream>,
    fences: Vec<Fence>,
}

/// The pending regions that one collector has in hand. Those left go back when it is dropped.
struct Batch<'a> {
    direct: &'a Direct,
    regions: Vec<Freed>,
    nested: bool,
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        COLLECTING.set(self.nested);
        let mut state = lock(&self.direct.state);
        state.pending.append(&mut self.regions);
        state.collectors -= 1;
        if state.waiters > 0 {
            self.direct.collected.notify_all();
        }
    }
}

impl State {
    fn may_release(&self) -> bool {
        !self.frozen && self.recording.is_empty()
    }

    /// Files a freed region under held or pending.
    fn park(&mut self, mut freed: Freed) {
        if freed.captures.extract_if(.., |id| !self.captures.contains(id)).count() > 0 {
            freed.unfenced.extend(&self.launched_on);
        }
        if freed.captures.is_empty() && self.may_release() {
            self.books.pending += freed.region.size();
            self.pending.push(freed);
        } else {
            self.books.held += freed.region.size();
            self.held.push(freed);
        }
    }

    fn note_captures(&self, block: &Block, stream: Stream) {
        for &(capture, _) in self.recording.iter().filter(|(_, on)| *on == stream) {
            block.note_capture(capture);
        }
    }
}

impl Direct {
    /// An allocator over `backend`, with no limit.
    pub fn new(backend: impl ToBackend) -> Arc<Self> {
        let backend = backend.to_backend();
        let (state, collected) = Default::default();
        Arc::new(Self { backend, owner: Owner::unique(), state, collected })
    }

    fn serve(&self, request: &Request) -> Result<Block> {
        let facts = self.backend.facts();
        let align = request.checked_align(facts.alignment)?;
        let size = facts.padded(request.size)?;
        if self.is_frozen() {
            return Err(Error::Frozen);
        }
        if size == 0 {
            return Ok(Block::empty(align, request.stream));
        }
        self.collect(0)?;
        let mut seen = lock(&self.state).released;
        let region = loop {
            match self.acquire(size, align) {
                Err(Error::DeviceFull(_)) if self.collect(size)? > 0 => {}
                Err(Error::DeviceFull(_)) if self.collect_after_others(size, &mut seen)? => {}
                Err(Error::DeviceFull(_)) => {
                    let (device, size, stats) = (&*facts.name, request.size, self.stats());
                    event!(
                        WARN,
                        "out of memory",
                        device = device,
                        size = size,
                        reserved = stats.reserved
                    );
                    return Err(OutOfMemory::new(device, size, stats).into());
                }
                result => break result?,
            }
        };
        let region = Box::into_raw(Box::new(region));
        let token = region.expose_provenance() as u64;
        // SAFETY: the region is new, and its box is freed only when this block comes back.
        let block =
            unsafe { Block::new((*region).at(0), request.size, request.stream, self.owner, token) };
        let mut state = lock(&self.state);
        state.books.allocated(request.size, size);
        state.books.misses += 1;
        state.note_captures(&block, request.stream);
        drop(state);
        event!(DEBUG, "miss", device = &*facts.name, size = request.size);
        event!(
            TRACE,
            "allocate",
            device = &*facts.name,
            size = request.size,
            stream = request.stream.id(),
            label = request.label.as_deref()
        );
        Ok(block)
    }

    /// Waits for the threads that have pending regions in hand, and collects what they put back.
    /// Says whether anyone has released a region since `seen`.
    fn collect_after_others(&self, wanted: u64, seen: &mut u64) -> Result<bool> {
        let mut state = lock(&self.state);
        while state.released == *seen && state.collectors > 0 && !COLLECTING.get() {
            state.waiters += 1;
            state = state.wait(&self.collected);
            state.waiters -= 1;
        }
        // Under the same lock, or another thread could take them away again.
        Ok(std::mem::replace(seen, state.released) != state.released
            || self.collect_from(state, wanted)? > 0)
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let mut state = lock(&self.state);
        let wanted = (state.books.reserved() + state.promised).checked_add(size);
        if wanted.is_none_or(|wanted| wanted > state.limit.unwrap_or(u64::MAX)) {
            return Err(Error::DeviceFull(size));
        }
        state.promised += size;
        drop(state);
        let book = |outcome: Option<&Result<Region>>| {
            let mut state = lock(&self.state);
            state.promised -= size;
            state.books.device_calls += 1;
            if let Some(Ok(region)) = outcome {
                state.books.acquired(region.size());
            }
        };
        finally(|| self.backend.acquire(size, align), book)
    }

    /// Releases the pending regions that the device has finished with, waiting for fences until
    /// `wanted` bytes have gone. Returns the bytes released.
    fn collect(&self, wanted: u64) -> Result<u64> {
        self.collect_from(lock(&self.state), wanted)
    }

    fn collect_from(&self, mut state: Locked<'_, State>, wanted: u64) -> Result<u64> {
        if !state.may_release() || state.pending.is_empty() {
            return Ok(0);
        }
        state.collectors += 1;
        let regions = std::mem::take(&mut state.pending);
        drop(state);
        let mut batch = Batch { direct: self, regions, nested: COLLECTING.replace(true) };
        let (mut released, mut failure) = (0, None);
        // Only a region that is done leaves the batch, so a panic loses none.
        let done = batch.regions.extract_if(.., |freed| {
            let done = match self.is_done(freed, released < wanted) {
                Err(Error::Recording(_)) => false,
                done => done.map_err(|error| failure = Some(error)).unwrap_or(false),
            };
            released += if done { freed.region.size() } else { 0 };
            done
        });
        for Freed { region, .. } in done {
            let size = region.size();
            let book = |_: Option<&()>| {
                let mut state = lock(&self.state);
                state.released += 1;
                state.books.pending -= size;
                state.books.released(size);
                state.books.device_calls += 1;
            };
            // SAFETY: its block was freed, no capture holds it, and its fences passed.
            finally(|| unsafe { self.backend.release(region) }, book);
        }
        failure.map_or(Ok(released), Err)
    }

    fn is_done(&self, freed: &mut Freed, wait: bool) -> Result<bool> {
        while let Some(&stream) = freed.unfenced.last() {
            freed.fences.extend(self.backend.record(stream)?);
            freed.unfenced.pop();
        }
        while let Some(&fence) = freed.fences.last() {
            if !self.backend.poll(fence)? {
                if !wait {
                    return Ok(false);
                }
                self.backend.wait(fence)?;
            }
            freed.fences.pop();
        }
        Ok(true)
    }

    /// Makes a change that may free what is held, and releases what it can.
    fn unhold(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.books.held = 0;
        for freed in std::mem::take(&mut state.held) {
            state.park(freed);
        }
        drop(state);
        // A region that could not be fenced stays pending, and the next call reports why.
        let _ = self.collect(0);
    }
}

// SAFETY: each block has a region to itself, which is released only after the block is freed, its
// captures are gone and a fence has passed on each of its streams.
unsafe impl Allocator for Direct {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.serve(request).inspect_err(|_| lock(&self.state).books.failures += 1)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        if block.location().is_none() {
            return Ok(());
        }
        let Some(token) = block.token(self.owner) else { return Err(ForeignBlock::new(block)) };
        event!(TRACE, "free", device = &*self.backend.facts().name, size = block.size());
        let mut unfenced = block.other_streams();
        unfenced.push(block.stream());
        // SAFETY: our token is the box made in `serve`, and its one block is consumed here.
        let region: Region =
            *unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(token as usize)) };
        let mut state = lock(&self.state);
        state.books.freed(block.size(), region.size());
        state.park(Freed { region, captures: block.captures(), unfenced, fences: Vec::new() });
        drop(state);
        // As in `unhold`.
        let _ = self.collect(u64::MAX);
        Ok(())
    }

    fn stats(&self) -> Stats {
        let state = lock(&self.state);
        Stats { limit: state.limit, ..state.books.stats() }
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if block.location().is_some() {
            block.token(self.owner).ok_or(Error::ForeignBlock)?;
            block.note_stream(stream, &*self.backend);
            lock(&self.state).note_captures(block, stream);
        }
        Ok(())
    }

    fn trim(&self) -> Result<u64> {
        self.collect(u64::MAX)
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        let mut state = lock(&self.state);
        state.limit = limit;
        let excess = state.books.reserved().saturating_sub(limit.unwrap_or(u64::MAX));
        drop(state);
        self.collect(excess).map(drop)
    }

    fn reset(&self) -> Result<()> {
        let state = lock(&self.state);
        let captured = state.held.iter().filter(|freed| !freed.captures.is_empty()).count();
        let active = state.books.active() + captured as u64;
        drop(state);
        if active > 0 {
            return Err(Error::Busy { active });
        }
        self.trim()?;
        lock(&self.state).books.reset_counters();
        Ok(())
    }

    fn reset_peaks(&self) {
        lock(&self.state).books.reset_peaks();
    }

    fn freeze(&self) -> Result<()> {
        lock(&self.state).frozen = true;
        Ok(())
    }

    fn unfreeze(&self) {
        self.unhold(|state| state.frozen = false);
    }

    fn is_frozen(&self) -> bool {
        lock(&self.state).frozen
    }

    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        self.trim()?;
        let mut state = lock(&self.state);
        if state.recording.iter().any(|&(_, on)| on == stream) {
            return Err(Error::Recording(stream));
        }
        let capture = CaptureId::unique();
        state.captures.push(capture);
        state.recording.push((capture, stream));
        Ok(capture)
    }

    unsafe fn end_capture(&self, capture: CaptureId) {
        self.unhold(|state| state.recording.retain(|&(id, _)| id != capture));
    }

    unsafe fn release_capture(&self, capture: CaptureId, streams: &[Stream]) {
        self.unhold(|state| {
            state.captures.retain(|&id| id != capture);
            state.launched_on.retain(|&s| !streams.contains(&s) && !self.backend.is_finished(s));
            state.launched_on.extend(streams);
        });
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        let trimmed = contain(|| {
            self.unfreeze();
            self.trim()
        });
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        for freed in state.held.drain(..).chain(state.pending.drain(..)) {
            if matches!(trimmed, Some(Err(Error::DeviceLost(_)))) {
                // SAFETY: its block was freed, and a lost device runs no more work.
                contain(|| unsafe { self.backend.release(freed.region) });
            } else {
                // Work may still touch it, so not even its native handle may be dropped.
                std::mem::forget(freed.region);
            }
        }
    }
}

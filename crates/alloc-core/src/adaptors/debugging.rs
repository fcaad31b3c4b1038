//! Known bytes in new and freed blocks, and guards around live ones.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use super::guarded::{GUARD_LEN, Guarded, Violation};
use crate::{
    Allocator, Backend, Block, CaptureId, Error, ForeignBlock, Keep, Owner, Request, Result, Stats,
    Stream, ToAllocator, lock,
};

/// Fills new and freed blocks with known bytes, and finds writes just outside a block.
///
/// It works on any device, and waits for a block's streams when the block is made, grown or freed.
/// Guards are checked on free and by [`verify`](Allocator::verify), and count as padding.
///
/// While a capture records, nothing is filled or checked. A freed block that a capture or a freeze
/// holds keeps its bytes. Growable blocks keep their pages when they shrink, and share none.
///
/// ```
/// # use millpond_alloc_core::{AllocGuard, Debugging, Direct, Request};
/// let allocator = Debugging::new(Direct::new(millpond_backend_cpu::open()?));
/// let block = AllocGuard::new(&allocator, &Request::new(100))?;
/// // SAFETY: a bug on purpose, which lands in the guard.
/// unsafe { block.host().expect("host memory").add(100).write(0) };
/// drop(block);
/// assert_eq!(allocator.take_violations()[0].offset, 100);
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Debugging {
    upstream: Arc<dyn Allocator>,
    owner: Owner,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The upstream's blocks stay here, under the tokens of the narrower ones that users get. If
    /// users had them, safe code could give one to the upstream with the wrong bounds.
    /// Each is shared, so that the upstream and the device are called with the table unlocked.
    blocks: HashMap<u64, Arc<Guarded>>,
    next_token: u64,
    violations: Vec<Violation>,
    recording: Vec<CaptureId>,
    ended: HashSet<CaptureId>,
    live: u64,
    peak_live: u64,
    /// Guard bytes of live blocks, and of all blocks since the last reset.
    overhead: u64,
    total_overhead: u64,
    /// Failures that the upstream did not see.
    failures: u64,
}

impl State {
    /// Whether the device may be called. A capture that was begun on the upstream shows only in
    /// the marks of blocks, and may still be recording.
    fn may_touch(&self, block: &Block) -> bool {
        self.recording.is_empty()
            && block.location().is_none_or(|at| at.region.check_unpaused().is_ok())
            && block.captures().iter().all(|id| self.ended.contains(id))
    }

    fn add_live(&mut self, bytes: u64) {
        self.live += bytes;
        self.peak_live = self.peak_live.max(self.live);
    }
}

fn copy_marks(from: &Block, to: &Block, backend: &dyn Backend) {
    from.other_streams().into_iter().for_each(|stream| to.note_stream(stream, backend));
    from.captures().into_iter().for_each(|capture| to.note_capture(capture));
}

impl Debugging {
    /// The byte in a new block.
    pub const FRESH: u8 = 0xCD;
    /// The byte in a freed block.
    pub const FREED: u8 = 0xDD;
    /// The byte in the 64 bytes on each side of a block.
    pub const GUARD: u8 = 0xFD;

    /// Wraps `upstream`.
    pub fn new(upstream: impl ToAllocator) -> Arc<Self> {
        let upstream = upstream.to_allocator();
        Arc::new(Self { upstream, owner: Owner::unique(), state: Mutex::default() })
    }

    /// Takes what was found in blocks as they were freed or grown.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut lock(&self.state).violations)
    }

    fn device(&self) -> &dyn Backend {
        &**self.upstream.backend()
    }

    /// The bytes before the user's, which keep its alignment.
    fn front(&self, request: &Request) -> Result<u64> {
        let facts = self.device().facts();
        let align = request.checked_align(facts.alignment)?;
        facts.padded(request.size)?;
        Ok(align.max(GUARD_LEN))
    }

    /// `take` is given the widened request, and how much wider it is.
    fn serve(
        &self,
        request: &Request,
        fill: bool,
        take: impl FnOnce(&Request, u64) -> Result<Block>,
    ) -> Result<Block> {
        let count_failure = |_: &Error| lock(&self.state).failures += 1;
        let front = self.front(request).inspect_err(count_failure)?;
        let overhead = front + GUARD_LEN;
        let wide = Request { size: request.size.saturating_add(overhead), ..request.clone() };
        let whole = take(&wide, overhead)?;
        let armed = lock(&self.state).may_touch(&whole);
        let guarded = Guarded { whole, front, label: request.label.clone(), armed };
        if armed {
            let start = if fill { 0 } else { request.size };
            // SAFETY: the block is new.
            let painted = unsafe { guarded.paint(self.device(), start, Self::FRESH) };
            if let Err(error) = painted.inspect_err(count_failure) {
                self.upstream.deallocate(guarded.whole)?;
                return Err(error);
            }
        }
        let Some(at) = guarded.at(front) else {
            return Err(Error::Corrupt(format!("the upstream gave no memory for {wide:?}")));
        };
        let token = {
            let mut state = lock(&self.state);
            state.next_token += 1;
            state.next_token
        };
        // SAFETY: the bytes lie in the upstream's block, which is lent to nobody else, and is
        // freed only when this one comes back.
        let block = unsafe { Block::new(at, request.size, request.stream, self.owner, token) };
        copy_marks(&guarded.whole, &block, self.device());
        let mut state = lock(&self.state);
        state.add_live(request.size);
        state.overhead += overhead;
        state.total_overhead = state.total_overhead.wrapping_add(overhead);
        state.blocks.insert(token, Arc::new(guarded));
        Ok(block)
    }

    fn find(&self, token: u64) -> Option<Arc<Guarded>> {
        lock(&self.state).blocks.get(&token).cloned()
    }

    /// Shows each live block, under no lock.
    fn for_each_block(&self, mut visit: impl FnMut(&Guarded)) -> Result<()> {
        let tokens: Vec<_> = lock(&self.state).blocks.keys().copied().collect();
        for guarded in tokens.into_iter().filter_map(|token| self.find(token)) {
            visit(&guarded);
            self.let_go(guarded)?;
        }
        Ok(())
    }

    /// Checks a block's guards, and says whether it is at rest: no capture records, and its
    /// streams have finished.
    fn check(&self, guarded: &Guarded) -> bool {
        let may_touch = lock(&self.state).may_touch(&guarded.whole);
        let at_rest = may_touch && guarded.settle(self.device()).is_ok();
        // A device that cannot be read shows no violation, and its next call reports why.
        if at_rest && let Ok(found) = guarded.inspect(self.device()) {
            lock(&self.state).violations.extend(found);
        }
        at_rest
    }

    /// Drops one hold on a block. The last frees it: that is the user's, unless `verify` was
    /// reading its guards at the time.
    fn let_go(&self, guarded: Arc<Guarded>) -> Result<(), ForeignBlock> {
        let Some(guarded) = Arc::into_inner(guarded) else { return Ok(()) };
        if self.check(&guarded) && guarded.whole.captures().is_empty() && !self.is_frozen() {
            // SAFETY: the user's block is consumed, its streams have finished, and no graph holds
            // it. A failed fill only loses the marker.
            let _ = unsafe { guarded.paint(self.device(), 0, Self::FREED) };
        }
        let mut state = lock(&self.state);
        state.live -= guarded.size();
        state.overhead -= guarded.overhead();
        drop(state);
        self.upstream.deallocate(guarded.whole)
    }

    /// Takes a block out of the table, to change it.
    fn withdraw(&self, token: u64) -> Result<Guarded> {
        let mut state = lock(&self.state);
        let shared = state.blocks.remove(&token).ok_or(Error::ForeignBlock)?;
        Arc::try_unwrap(shared).map_err(|shared| {
            state.blocks.insert(token, shared);
            Error::Busy { active: 1 }
        })
    }

    fn widen(&self, guarded: &mut Guarded, block: &mut Block, size: u64) -> Result<()> {
        copy_marks(block, &guarded.whole, self.device());
        let at_rest = self.check(guarded);
        let (old, wide) = (guarded.size(), size.saturating_add(guarded.overhead()));
        let result = self.upstream.grow(&mut guarded.whole, wide);
        let new = guarded.size();
        lock(&self.state).add_live(new - old);
        guarded.armed &= new == old;
        // Painting also mends a damaged guard, so that it is reported once.
        // SAFETY: the user has not seen the bytes after `old` yet.
        guarded.armed |=
            at_rest && unsafe { guarded.paint(self.device(), old, Self::FRESH) }.is_ok();
        if let Some(at) = guarded.at(guarded.front) {
            // SAFETY: the upstream's block covers this many bytes between the guards.
            unsafe { block.reframe(at.offset, new) };
        }
        copy_marks(&guarded.whole, block, self.device());
        result
    }
}

// SAFETY: each block lies inside one of the upstream's, which carries all its marks when it is
// freed. Only bytes that no user and no queued work can touch are filled.
unsafe impl Allocator for Debugging {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.upstream.backend()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(&*self.upstream)
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        if request.size == 0 {
            return self.upstream.allocate(request);
        }
        self.serve(request, true, |wide, _| self.upstream.allocate(wide))
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        if request.size == 0 {
            return self.upstream.allocate(request);
        }
        self.serve(request, false, |wide, _| self.upstream.allocate_zeroed(wide))
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.serve(request, true, |wide, overhead| {
            self.upstream.allocate_growable(wide, max_size.saturating_add(overhead))
        })
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        if block.location().is_none() {
            return Ok(());
        }
        let token = block.token(self.owner);
        let Some(guarded) = token.and_then(|token| lock(&self.state).blocks.remove(&token)) else {
            return Err(ForeignBlock::new(block));
        };
        copy_marks(&block, &guarded.whole, self.device());
        self.let_go(guarded)
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if block.location().is_none() {
            return Ok(());
        }
        let guarded = block.token(self.owner).and_then(|token| self.find(token));
        let whole = &guarded.ok_or(Error::ForeignBlock)?.whole;
        self.upstream.mark_used(whole, stream)?;
        copy_marks(whole, block, self.device());
        Ok(())
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        if block.location().is_none() {
            let refusal = || Error::Unsupported("an empty block has no place to grow in".into());
            return if size == 0 { Ok(()) } else { Err(refusal()) };
        }
        let token = block.token(self.owner).ok_or(Error::ForeignBlock)?;
        let mut guarded = self.withdraw(token)?;
        // The upstream may run the user's out-of-memory handler, which may panic.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.widen(&mut guarded, block, size)));
        lock(&self.state).blocks.insert(token, Arc::new(guarded));
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn stats(&self) -> Stats {
        let inner = self.upstream.stats();
        if inner.peak_reserved == 0 {
            // Nothing is in the upstream's stats to correct.
            return Stats { failures: inner.failures + lock(&self.state).failures, ..inner };
        }
        let state = lock(&self.state);
        let overhead = state.overhead.min(inner.live);
        let live = inner.live - overhead;
        Stats {
            live,
            padding: inner.padding + overhead,
            peak_live: state.peak_live.max(live),
            allocated_bytes: inner.allocated_bytes.wrapping_sub(state.total_overhead),
            failures: inner.failures + state.failures,
            ..inner
        }
    }

    fn reset(&self) -> Result<()> {
        self.upstream.reset()?;
        let mut state = lock(&self.state);
        (state.peak_live, state.total_overhead, state.failures) = (state.live, 0, 0);
        Ok(())
    }

    fn reset_peaks(&self) {
        self.upstream.reset_peaks();
        let mut state = lock(&self.state);
        state.peak_live = state.live;
    }

    /// Checks all guards first, since the resume writes them afresh.
    unsafe fn pause(&self, keep: Keep) -> Result<()> {
        self.for_each_block(|guarded| _ = self.check(guarded))?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.upstream.pause(keep) }
    }

    fn resume(&self) -> Result<()> {
        if !self.is_paused() {
            return Ok(());
        }
        self.upstream.resume()?;
        self.for_each_block(|guarded| {
            // SAFETY: only the guards are written. A failure leaves one to be reported as damaged.
            _ = unsafe { guarded.paint(self.device(), guarded.size(), 0) }
        })
    }

    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        let capture = self.upstream.begin_capture(stream)?;
        lock(&self.state).recording.push(capture);
        Ok(capture)
    }

    unsafe fn resume_capture(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.upstream.resume_capture(capture, stream) }?;
        lock(&self.state).recording.push(capture);
        Ok(())
    }

    unsafe fn end_capture(&self, capture: CaptureId) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.upstream.end_capture(capture) };
        let mut state = lock(&self.state);
        state.recording.retain(|&id| id != capture);
        state.ended.insert(capture);
    }

    /// Also checks the guards of live blocks, and fails while a violation has not been taken.
    /// Growing a block while its guards are being read fails with [`Error::Busy`].
    fn verify(&self) -> Result<()> {
        self.upstream.verify()?;
        let (mut found, mut result) = (lock(&self.state).violations.clone(), Ok(()));
        self.for_each_block(|guarded| {
            if result.is_ok() && lock(&self.state).may_touch(&guarded.whole) {
                let inspected =
                    guarded.settle(self.device()).and_then(|()| guarded.inspect(self.device()));
                result = inspected.map(|more| found.extend(more));
            }
        })?;
        result?;
        let found: Vec<_> = found.iter().map(Violation::to_string).collect();
        if found.is_empty() { Ok(()) } else { Err(Error::Corrupt(found.join("; "))) }
    }
}

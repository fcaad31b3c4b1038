//! Frees that must wait: for fences, for captures to be dropped, or for a freeze to end.
//!
//! The device is asked under no lock, and a free stays in the queue meanwhile. So a back end's
//! callback may free more blocks or panic, and any thread can finish what another began.

mod captures;
mod fences;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use captures::Captures;
use fences::Fences;

use crate::{Backend, Block, CaptureId, Error, ExtentState, Fence, Result, Stats, Stream, lock};

/// How many streams that are still busy end a partial poll.
const BUSY_STREAMS: usize = 8;

/// Where memory goes once nothing can touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To the allocator's cache.
    Cache,
    /// To the device, but not during a freeze or a capture's scope.
    Device,
}

/// Freed memory, and what may still touch it.
#[derive(Debug)]
pub struct Free<T> {
    /// The allocator's own name for the memory.
    pub item: T,
    /// Its size.
    pub bytes: u64,
    /// Where it goes.
    pub destination: Destination,
    /// Streams that may touch it, and have no fence yet.
    pub streams: Vec<Stream>,
    /// Fences that it waits for.
    pub fences: Vec<Fence>,
    /// Captures that hold it.
    pub captures: Vec<CaptureId>,
    /// Whether it was made in the capture that holds it, whose later graphs may then reuse it.
    pub is_scratch: bool,
}

impl<T> Free<T> {
    /// Memory that waits for nothing.
    pub fn new(item: T, bytes: u64, destination: Destination) -> Self {
        let (streams, fences, captures) = Default::default();
        Self { item, bytes, destination, streams, fences, captures, is_scratch: false }
    }
}

/// One allocator's deferred frees, its captures and its freeze.
#[derive(Debug)]
pub struct Deferred<T> {
    queue: Mutex<Queue<T>>,
    /// These follow from the queue, and are read without its lock.
    can_release: AtomicBool,
    can_hit: AtomicBool,
}

#[derive(Debug)]
struct Queue<T> {
    frozen: bool,
    paused: bool,
    captures: Captures<T>,
    fences: Fences<T>,
    /// These two are by destination, and leave out what captures hold.
    ready: [VecDeque<Free<T>>; 2],
    bytes: [u64; 2],
    popped: u64,
    next_polled: Stream,
}

impl<T> Queue<T> {
    fn can_release(&self) -> bool {
        !self.frozen && !self.captures.any_recording()
    }

    fn push(&mut self, free: Free<T>) {
        if let Some(free) = self.captures.hold(free) {
            self.bytes[free.destination as usize] += free.bytes;
            let ready = self.fences.file(free);
            self.make_ready(ready);
        }
    }

    fn make_ready(&mut self, frees: impl IntoIterator<Item = Free<T>>) {
        frees.into_iter().for_each(|free| self.ready[free.destination as usize].push_back(free));
    }

    fn has_ready(&self, destination: Destination) -> bool {
        !self.ready[destination as usize].is_empty()
            && (destination == Destination::Cache || self.can_release())
    }
}

impl<T> Default for Deferred<T> {
    fn default() -> Self {
        let (frozen, paused, captures, fences, ready, bytes) = Default::default();
        let (popped, next_polled) = (0, Stream::new(0));
        let queue = Queue { frozen, paused, captures, fences, ready, bytes, popped, next_polled };
        Self { queue: Mutex::new(queue), can_release: true.into(), can_hit: true.into() }
    }
}

/// Frees going in and coming out. None of these calls the device.
impl<T> Deferred<T> {
    /// Queues a free. Call [`fence`](Self::fence) next, under no lock.
    pub fn push(&self, free: Free<T>) {
        lock(&self.queue).push(free);
    }

    /// Takes out the oldest free that waits for nothing more.
    pub fn pop(&self, destination: Destination) -> Option<T> {
        let mut queue = lock(&self.queue);
        queue.has_ready(destination).then_some(())?;
        let free = queue.ready[destination as usize].pop_front()?;
        queue.bytes[destination as usize] -= free.bytes;
        queue.popped += 1;
        Some(free.item)
    }

    /// Whether [`pop`](Self::pop) would give anything.
    pub fn has_ready(&self, destination: Destination) -> bool {
        lock(&self.queue).has_ready(destination)
    }

    /// How many frees have ever come out.
    pub fn popped(&self) -> u64 {
        lock(&self.queue).popped
    }

    /// Bytes on their way to the device.
    pub fn leaving(&self) -> u64 {
        lock(&self.queue).bytes[Destination::Device as usize]
    }

    /// Whether any bytes are on their way to the cache.
    pub fn is_returning(&self) -> bool {
        lock(&self.queue).bytes[Destination::Cache as usize] > 0
    }

    /// Adds its bytes to `pending` and `held`.
    pub fn report(&self, stats: &mut Stats) {
        let queue = lock(&self.queue);
        let [cache, device] = queue.bytes;
        let kept = if queue.can_release() { 0 } else { device };
        stats.pending += cache + device - kept;
        stats.held += queue.captures.held().iter().map(|free| free.bytes).sum::<u64>() + kept;
    }

    /// Shows each free, with its column of the stats.
    pub fn for_each(&self, mut visit: impl FnMut(&Free<T>, ExtentState)) {
        let queue = lock(&self.queue);
        for free in queue.fences.all().chain(queue.ready.iter().flatten()) {
            let kept = free.destination == Destination::Device && !queue.can_release();
            visit(free, if kept { ExtentState::Held } else { ExtentState::Pending });
        }
        queue.captures.held().iter().for_each(|free| visit(free, ExtentState::Held));
    }

    /// Takes out everything, whatever it waits for.
    pub fn abandon(&mut self) -> Vec<T> {
        let mut queue = lock(&self.queue);
        let mut all = std::mem::take(&mut queue.captures).into_held();
        all.extend(std::mem::take(&mut queue.fences).into_all());
        all.extend(std::mem::take(&mut queue.ready).into_iter().flatten());
        queue.bytes = [0; 2];
        all.into_iter().map(|free| free.item).collect()
    }
}

/// Asking the device. The caller holds no lock, since a back end may run its user's callbacks.
impl<T> Deferred<T> {
    /// Records the fences that frees lack. After an error they stay queued, for the next call.
    pub fn fence(&self, backend: &dyn Backend) -> Result<()> {
        let (mut from, mut result) = (Some(Stream::new(0)), Ok(()));
        let next = |from| {
            let queue = lock(&self.queue);
            // A capturing stream must not be touched.
            queue.fences.next_unfenced(from, |stream| queue.captures.on(stream).is_none())
        };
        while let Some((stream, age)) = from.and_then(next) {
            match backend.record(stream) {
                Ok(fence) => {
                    let mut queue = lock(&self.queue);
                    let ready = queue.fences.recorded(stream, age, fence);
                    queue.make_ready(ready);
                }
                Err(Error::Recording(_)) => {}
                Err(error) => result = result.and(Err(error)),
            }
            from = after(stream);
        }
        result
    }

    /// Makes ready all that the device has finished with. Never waits.
    pub fn poll(&self, backend: &dyn Backend) -> Result<()> {
        self.poll_from(backend, Stream::new(0), usize::MAX).map(drop)
    }

    /// Likewise, for a few streams in turn, so that its cost does not grow with their number.
    pub fn poll_some(&self, backend: &dyn Backend) -> Result<()> {
        let from = lock(&self.queue).next_polled;
        let next = self.poll_from(backend, from, BUSY_STREAMS)?;
        lock(&self.queue).next_polled = next;
        Ok(())
    }

    /// Stops once so many streams were `busy`, and returns the one to go on from.
    fn poll_from(&self, backend: &dyn Backend, from: Stream, mut busy: usize) -> Result<Stream> {
        self.fence(backend)?;
        let mut from = Some(from);
        while let Some(fence) = from.and_then(|from| lock(&self.queue).fences.first_from(from)) {
            if busy == 0 {
                return Ok(fence.stream());
            }
            match backend.poll(fence) {
                Ok(true) => {
                    let mut queue = lock(&self.queue);
                    let ready = queue.fences.passed(fence);
                    queue.make_ready(ready);
                }
                Ok(false) | Err(Error::Recording(_)) => {
                    (from, busy) = (after(fence.stream()), busy - 1)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Stream::new(0))
    }

    /// Waits for the one fence that best frees `bytes`, unless something is ready already. Returns
    /// whether a [`poll`](Self::poll) will now get further.
    pub fn wait_for_bytes(&self, backend: &dyn Backend, bytes: u64) -> Result<bool> {
        self.poll(backend)?;
        let queue = lock(&self.queue);
        if queue.has_ready(Destination::Cache) || queue.has_ready(Destination::Device) {
            return Ok(true);
        }
        let candidates = queue.fences.freeing(bytes);
        drop(queue);
        for fence in candidates {
            if self.wait(backend, fence)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits until the chosen streams hold up none of the frees that are queued now.
    pub fn wait_for_streams(
        &self,
        backend: &dyn Backend,
        chosen: impl Fn(Stream) -> bool,
    ) -> Result<()> {
        self.poll(backend)?;
        let mut fences = lock(&self.queue).fences.last_of_each_stream();
        fences.retain(|fence| chosen(fence.stream()));
        if fences.is_empty() {
            return Ok(());
        }
        fences.into_iter().try_for_each(|fence| self.wait(backend, fence).map(drop))?;
        self.poll(backend)
    }

    /// Waits for `fence`, unless waits are barred now or it could never pass.
    fn wait(&self, backend: &dyn Backend, fence: Fence) -> Result<bool> {
        if !self.can_release() {
            return Ok(false);
        }
        match backend.wait(fence) {
            Err(Error::Recording(_)) => Ok(false),
            waited => waited.map(|()| true),
        }
    }
}

/// Freezes and captures.
impl<T> Deferred<T> {
    /// Whether neither a freeze nor a capture's scope is on. Only then may memory be moved or
    /// released, or the device be waited for.
    #[inline]
    pub fn can_release(&self) -> bool {
        self.can_release.load(Ordering::Acquire)
    }

    /// Whether, beyond that, there is no pause. Only then may a request take the quickest way.
    #[inline]
    pub fn can_hit(&self) -> bool {
        self.can_hit.load(Ordering::Acquire)
    }

    /// Whether a pause is on.
    pub fn is_paused(&self) -> bool {
        !self.can_hit() && lock(&self.queue).paused
    }

    /// Starts or ends a pause. Memory may be released meanwhile, as at any other time.
    pub fn set_paused(&self, paused: bool) {
        self.change(|queue| queue.paused = paused);
    }

    /// Whether a freeze is on.
    pub fn is_frozen(&self) -> bool {
        !self.can_release() && lock(&self.queue).frozen
    }

    /// Starts or ends a freeze.
    pub fn set_frozen(&self, frozen: bool) {
        self.change(|queue| queue.frozen = frozen);
    }

    /// Opens a capture's scope, unless `stream` is in one.
    pub fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        let capture = CaptureId::unique();
        self.resume_capture(capture, stream).map(|()| capture)
    }

    /// Opens a further scope of a capture.
    pub fn resume_capture(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        self.change(|queue| queue.captures.open(capture, stream))
    }

    /// Whether a scope of `capture` is open.
    pub fn is_open(&self, capture: CaptureId) -> bool {
        lock(&self.queue).captures.is_open(capture)
    }

    /// Brings `stream` into the scope that it has forked from, if any. The caller holds no lock.
    #[inline]
    pub fn notice_fork(&self, stream: Stream, backend: &dyn Backend) {
        if !self.can_release() && self.capture_on(stream).is_none() {
            let origins = lock(&self.queue).captures.origins();
            if let Some((capture, _)) =
                origins.into_iter().find(|scope| backend.is_forked(stream, scope.1))
            {
                let captures = &mut lock(&self.queue).captures;
                // It can only fail if another thread has just put the stream in a scope.
                let _ = captures.is_open(capture).then(|| captures.open(capture, stream));
            }
        }
    }

    /// Waits, if waits are allowed, until no stream can touch the scratch that an ended capture
    /// holds. The caller holds no lock.
    pub fn wait_for_scratch(&self, capture: CaptureId, backend: &dyn Backend) -> Result<()> {
        if self.can_release() {
            let (count, streams) = lock(&self.queue).captures.scratch_streams(capture);
            streams.into_iter().try_for_each(|stream| backend.synchronize(stream))?;
            lock(&self.queue).captures.scratch_passed(capture, count);
        }
        Ok(())
    }

    /// Takes out the scratch of `capture` that no stream can touch.
    pub fn take_scratch(&self, capture: CaptureId) -> Vec<T> {
        lock(&self.queue).captures.take_scratch(capture)
    }

    /// Closes a capture's scopes, and returns the first one's stream if any was open.
    pub fn end_capture(&self, capture: CaptureId) -> Option<Stream> {
        self.change(|queue| queue.captures.end(capture))
    }

    /// Lets go of an ended capture's frees, which then wait for the `streams` that it ran on.
    pub fn release_capture(&self, capture: CaptureId, streams: &[Stream], backend: &dyn Backend) {
        let mut queue = lock(&self.queue);
        for free in queue.captures.release(capture, streams, backend) {
            queue.push(free);
        }
    }

    /// The capture whose scope `stream` is in.
    pub fn capture_on(&self, stream: Stream) -> Option<CaptureId> {
        if self.can_release() { None } else { lock(&self.queue).captures.on(stream) }
    }

    /// Notes in `block` that the capture on `stream`, if any, holds it.
    pub fn join_capture(&self, block: &Block, stream: Stream) {
        if let Some(capture) = self.capture_on(stream) {
            block.note_capture(capture);
        }
    }

    /// How many frees captures hold.
    pub fn captured(&self) -> u64 {
        lock(&self.queue).captures.held().len() as u64
    }

    fn change<R>(&self, change: impl FnOnce(&mut Queue<T>) -> R) -> R {
        let mut queue = lock(&self.queue);
        let result = change(&mut queue);
        self.can_release.store(queue.can_release(), Ordering::Release);
        self.can_hit.store(queue.can_release() && !queue.paused, Ordering::Release);
        result
    }
}

fn after(stream: Stream) -> Option<Stream> {
    stream.id().checked_add(1).map(Stream::new)
}

#[cfg(test)]
mod tests;

//! A device's streams by number: opening, adopting and closing them, fences, and queueing work.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};
use std::{mem, ptr};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::unpoisoned;
use millpond_alloc_core::{Error, Fence, Result, Stream};

use crate::context::{Context, Entered};
use crate::driver::call;
use crate::native::Native;
use crate::timeline::{Loan, Timeline, is_capturing};

/// A second number for the device's default stream, since to pinned memory the first is the host.
pub(crate) const DEVICE_DEFAULT: Stream = Stream::new(1);

/// CUDA's `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// What may become of work that is put on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    /// It runs later, or becomes part of a [`Graph`](crate::Graph).
    Capturable,
    /// It runs later, and is refused in a capture.
    Queued,
    /// It is waited for, and is refused in a capture.
    Blocking,
}

#[derive(Debug)]
pub(crate) struct Streams {
    pub(crate) context: Arc<Context>,
    /// Never held across a driver call, nor while a timeline's lock is taken.
    table: RwLock<Table>,
}

#[derive(Debug)]
struct Table {
    next: u64,
    /// A stream that was opened and is not here has finished.
    timelines: BTreeMap<Stream, Arc<Timeline>>,
    /// The open ones, by the address of their `CudaStream`, which their timeline keeps alive.
    by_address: BTreeMap<usize, Stream>,
}

impl Streams {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        let default = Native::adopt(context.native().default_stream());
        let default = Timeline::new(Stream::DEFAULT, default, false);
        let timelines = [(Stream::DEFAULT, default.clone()), (DEVICE_DEFAULT, default)].into();
        let table = Table { next: DEVICE_DEFAULT.id() + 1, timelines, by_address: BTreeMap::new() };
        Arc::new(Self { context, table: RwLock::new(table) })
    }

    /// The timeline of `stream`, unless it has finished.
    pub(crate) fn timeline(&self, stream: Stream) -> Result<Option<Arc<Timeline>>> {
        let table = unpoisoned(self.table.read());
        if stream.id() >= table.next {
            return Err(Error::Invalid(format!("{stream} is not a stream of this device")));
        }
        Ok(table.timelines.get(&stream).cloned())
    }

    pub(crate) fn is_finished(&self, stream: Stream) -> bool {
        matches!(self.timeline(stream), Ok(None))
    }

    pub(crate) fn native(&self, stream: Stream) -> Result<Arc<CudaStream>> {
        let timeline = self.timeline(stream)?.ok_or_else(|| closed(stream))?;
        if let Some(Native { shared: Some(shared), .. }) = &*unpoisoned(timeline.native.read()) {
            return Ok(Arc::clone(shared));
        }
        let entered = self.context.enter()?;
        let mut native = unpoisoned(timeline.native.write());
        let shared =
            native.as_mut().ok_or_else(|| closed(stream))?.share(&self.context, &entered)?;
        unpoisoned(self.table.write()).by_address.insert(Arc::as_ptr(&shared).addr(), stream);
        Ok(shared)
    }

    /// The number of `native`, if it has one. Makes no driver call.
    pub(crate) fn find(&self, native: &CudaStream) -> Option<Stream> {
        if native.context().cu_ctx() != self.context.native().cu_ctx() {
            return None;
        } else if native.cu_stream().addr() <= LEGACY {
            return Some(Stream::DEFAULT);
        }
        unpoisoned(self.table.read()).by_address.get(&ptr::from_ref(native).addr()).copied()
    }

    pub(crate) fn adopt(&self, native: &Arc<CudaStream>) -> Result<Stream> {
        if let Some(stream) = self.find(native) {
            return Ok(stream);
        } else if native.context().cu_ctx() != self.context.native().cu_ctx() {
            return Err(Error::Invalid("the stream belongs to another CUDA context".into()));
        } else if native.cu_stream().addr() == PER_THREAD {
            let why = "the per-thread stream cannot be fenced from other threads; make a stream";
            return Err(Error::Unsupported(why.into()));
        }
        self.sweep(&self.context.enter()?);
        Ok(self.insert(Native::adopt(Arc::clone(native))))
    }

    /// Keeps `stream` open, unless it is closed already.
    pub(crate) fn lend(&self, stream: Stream) -> Option<Loan> {
        self.timeline(stream).ok()??.lend()
    }

    /// Adopts `native`, and keeps it open.
    pub(crate) fn adopt_and_lend(&self, native: &Arc<CudaStream>) -> Result<Loan> {
        let stream = self.adopt(native)?;
        self.lend(stream).ok_or_else(|| closed(stream))
    }

    pub(crate) fn create(&self) -> Result<Stream> {
        let entered = self.context.enter()?;
        self.sweep(&entered);
        Ok(self.insert(Native::create(&entered)?))
    }

    fn insert(&self, native: Native) -> Stream {
        let mut table = unpoisoned(self.table.write());
        let new = Stream::new(table.next);
        let adopted = native.shared.as_ref().map(|shared| Arc::as_ptr(shared).addr());
        // Two threads may adopt one stream at once.
        let stream = adopted.map_or(new, |at| *table.by_address.entry(at).or_insert(new));
        if stream == new {
            table.next += 1;
            table.timelines.insert(new, Timeline::new(new, native, adopted.is_some()));
        }
        stream
    }

    pub(crate) fn close(&self, stream: Stream) {
        if let Ok(entered) = self.context.enter()
            && let Ok(Some(timeline)) = self.timeline(stream)
            && timeline.id != Stream::DEFAULT
        {
            self.wind_up(&entered, &timeline);
        }
    }

    /// Closes the streams that their users have dropped, and forgets those that have finished.
    pub(crate) fn sweep(&self, entered: &Entered) {
        let all: Vec<_> = unpoisoned(self.table.read()).timelines.values().cloned().collect();
        for timeline in all.iter().filter(|timeline| timeline.is_abandoned()) {
            self.wind_up(entered, timeline);
        }
    }

    /// Takes a stream as far towards finished as it can go. After a failure it stays as it is,
    /// so that its fences are still true, and a later sweep tries again.
    fn wind_up(&self, entered: &Entered, timeline: &Timeline) {
        let Ok(native) = timeline.close(&self.context, entered) else { return };
        if let Some(Native { shared: Some(shared), .. }) = &native {
            unpoisoned(self.table.write()).by_address.remove(&Arc::as_ptr(shared).addr());
        }
        if timeline.retire(entered).is_ok() {
            self.forget_if_finished(timeline);
        }
    }

    fn forget_if_finished(&self, timeline: &Timeline) {
        if timeline.is_finished() {
            unpoisoned(self.table.write()).timelines.remove(&timeline.id);
        }
    }

    pub(crate) fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        let Some(timeline) = self.timeline(stream)? else { return Ok(None) };
        let entered = self.context.enter()?;
        if timeline.is_abandoned() {
            self.wind_up(&entered, &timeline);
        }
        Ok(timeline.record(&self.context, &entered)?.map(|value| Fence::new(stream, value)))
    }

    pub(crate) fn poll(&self, fence: Fence) -> Result<bool> {
        self.observe(fence, false)
    }

    pub(crate) fn wait(&self, fence: Fence) -> Result<()> {
        self.observe(fence, true).map(drop)
    }

    fn observe(&self, fence: Fence, block: bool) -> Result<bool> {
        let Some(timeline) = self.timeline(fence.stream())? else { return Ok(true) };
        let Some((value, event)) = timeline.event(fence.value())? else { return Ok(true) };
        let entered = self.context.enter()?;
        if block {
            // SAFETY: the event is alive, and was recorded outside any capture.
            unsafe { call!(cuEventSynchronize(**event)) }?;
        } else if !event.has_passed(&entered)? {
            return Ok(false);
        }
        timeline.pass(value);
        self.forget_if_finished(&timeline);
        Ok(true)
    }

    pub(crate) fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        let Some(later) = self.timeline(stream)? else { return self.wait(fence) };
        let Some(earlier) = self.timeline(fence.stream())? else { return Ok(()) };
        later.note_peer(earlier.id);
        let Some((_, event)) = earlier.event(fence.value())? else { return Ok(()) };
        let entered = self.context.enter()?;
        if let Some(native) = &*unpoisoned(later.native.read())
            && !is_capturing(&entered, native.raw())?
        {
            // SAFETY: both are alive. The wait is for this record, whatever the event does later.
            return unsafe { call!(cuStreamWaitEvent(native.raw(), **event, 0)) };
        }
        // A graph cannot depend on an event from outside it, and a closed stream takes no call.
        self.wait(fence)
    }

    /// Has `queue` put work on the native stream. Storage outlives its stream, so work for a
    /// closed one runs after that stream's last fence on the default stream, and is waited for.
    pub(crate) fn run(
        &self,
        stream: Stream,
        work: Work,
        queue: impl FnOnce(CUstream) -> Result<()>,
    ) -> Result<()> {
        let entered = self.context.enter()?;
        if let Some(timeline) = self.timeline(stream)?
            && let Some(native) = &*unpoisoned(timeline.native.read())
        {
            let native = native.raw();
            // Recorded storage seems to be filled, and shows an earlier owner's bytes until the
            // graph runs. Only the caller of `Graph::capture` has promised not to look.
            let allowed = work == Work::Capturable && timeline.is_recorded_by_this_thread();
            if !allowed && is_capturing(&entered, native)? {
                return Err(Error::Recording(stream));
            }
            queue(native)?;
            if work == Work::Blocking {
                // SAFETY: the stream is alive, and not capturing.
                let waited = unsafe { call!(cuStreamSynchronize(native)) };
                // The caller takes its buffers back, whatever we return.
                waited.inspect_err(|_| entered.drain())?;
            }
            return Ok(());
        }
        self.record(stream)?.map_or(Ok(()), |last| self.wait(last))?;
        self.run(Stream::DEFAULT, Work::Blocking, queue)
    }
}

fn closed(stream: Stream) -> Error {
    Error::Invalid(format!("{stream} is closed; name an open stream"))
}

impl Drop for Streams {
    fn drop(&mut self) {
        let timelines = mem::take(&mut unpoisoned(self.table.get_mut()).timelines);
        match self.context.enter() {
            Ok(_entered) => drop(timelines),
            // cudarc's drops would call a driver that is gone, or is the parent process's.
            Err(_) => mem::forget(timelines),
        }
    }
}

//! Recording a stream's work as a graph, with its memory held in place.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUgraph, CUgraphExec};
use millpond_alloc_core::internal::unpoisoned;
use millpond_alloc_core::{Allocator, Capture, Error, GraphGroup, Result, Stream, ToAllocator};

use crate::Cuda;
use crate::captures::Announced;
use crate::context::drop_stream;
use crate::driver::call;
use crate::streams::{Streams, Work};
use crate::timeline::{Timeline, is_capturing};

/// This mode catches the recording thread's mistakes, and leaves other threads free.
const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;

/// Work that was recorded once and can be launched many times.
///
/// It holds every block of its pool that the work allocated or used on its stream, or on one that
/// forked from it, even after they are freed. It lets go of them once it and the rest of its
/// [`GraphGroup`] are dropped, and their last launches have finished.
#[derive(Debug)]
pub struct Graph {
    executable: CUgraphExec,
    capture: Capture,
    pool: Arc<dyn Allocator>,
    native: ManuallyDrop<Arc<CudaStream>>,
    /// The streams that it was recorded on, and those that its blocks belong to.
    peers: Vec<Stream>,
    streams: Arc<Streams>,
}

// SAFETY: the driver lets any thread use a graph, one at a time.
unsafe impl Send for Graph {}
// SAFETY: every use of the graph takes `&mut self`.
unsafe impl Sync for Graph {}

impl Graph {
    /// Records what `work` puts on `stream`, without running it, and gives back `work`'s result.
    /// If `work` fails or panics, the stream and the pool are left as usable as before.
    ///
    /// Allocating, freeing, fills and copies within the device are all legal inside. Whatever
    /// would make the host wait for `stream` fails with [`Error::Recording`], and so do other
    /// threads' fills and copies on it.
    ///
    /// # Safety
    /// Fills and copies are only recorded too. So storage that `work` makes or grows is
    /// uninitialised, even if it is made as zeros, and is not read outside the graph before a
    /// launch; if the capture fails, not before it is written.
    pub unsafe fn capture<R, E: From<Error>>(
        pool: impl ToAllocator,
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Self, R), E> {
        // SAFETY: the caller's promise is passed on, and the group gets no other graph.
        unsafe { Self::capture_in(&GraphGroup::new(pool), stream, work) }
    }

    /// Like [`capture`](Self::capture), but reuses the scratch of the group's other graphs.
    ///
    /// # Safety
    /// As for `capture` and for [`GraphGroup::begin`]. Launches on one stream never run at once.
    pub unsafe fn capture_in<R, E: From<Error>>(
        group: &GraphGroup,
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Self, R), E> {
        let streams = Arc::clone(&Cuda::of(&**group.allocator().backend())?.streams);
        let id = streams.adopt(stream)?;
        let timeline = streams.timeline(id)?.filter(|_| id != Stream::DEFAULT);
        let timeline = timeline.ok_or_else(default_stream_refused)?;
        // The pool's scope encloses the driver's: locals drop in reverse, also on an error.
        // SAFETY: the caller's promise is passed on.
        let mut capture = unsafe { group.begin(id) }?;
        let announced = Announced::new(&streams, &timeline)?;
        let recording = Recording::begin(&streams, &timeline, stream)?;
        let result = work()?;
        let (executable, peers) = recording.finish()?;
        drop(announced);
        capture.end();
        let native = ManuallyDrop::new(Arc::clone(stream));
        let pool = Arc::clone(group.allocator());
        Ok((Self { executable, capture, pool, native, peers, streams }, result))
    }

    /// Queues the work on the stream that it was recorded on.
    ///
    /// # Safety
    /// As for [`launch_on`](Self::launch_on).
    pub unsafe fn launch(&mut self) -> Result<()> {
        let native = Arc::clone(&self.native);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_on(&native) }
    }

    /// Queues the work on `stream`. It runs in order with the stream that it was recorded on and
    /// with those that its blocks belong to, so storage is written before and read after as usual.
    ///
    /// # Safety
    /// A launch touches memory without borrowing it. Memory from outside its pool is still alive and
    /// not paused, and the caller orders any other stream that uses the same bytes.
    pub unsafe fn launch_on(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        if self.pool.is_paused() {
            return Err(Error::Paused);
        }
        let streams = &self.streams;
        let loan = streams.adopt_and_lend(stream)?;
        let id = loan.id;
        let peers = || self.peers.iter().copied().filter(|&peer| peer != id);
        self.capture.mark_used(id);
        for peer in peers() {
            streams.record(peer)?.map_or(Ok(()), |fence| streams.order(id, fence))?;
        }
        // SAFETY: the graph is alive, and the caller vouches for its memory.
        let launch = |native| unsafe { call!(cuGraphLaunch(self.executable, native)) };
        streams.run(id, Work::Queued, launch)?;
        if peers().next().is_some()
            && let Some(end) = streams.record(id)?
        {
            peers().try_for_each(|peer| streams.order(peer, end))?;
        }
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_entered) = self.streams.context.enter() else { return };
        // SAFETY: neither is used again. The driver frees a running graph when it has finished.
        unsafe {
            let _ = call!(cuGraphExecDestroy(self.executable));
            drop_stream(ManuallyDrop::take(&mut self.native));
        }
    }
}

pub(crate) fn default_stream_refused() -> Error {
    Error::Invalid("CUDA cannot capture the default stream; make a stream for the graph".into())
}

/// The driver's capture of a stream, which ends when this drops.
struct Recording<'a> {
    streams: &'a Streams,
    timeline: &'a Timeline,
    native: &'a CudaStream,
}

impl<'a> Recording<'a> {
    fn begin(streams: &'a Streams, timeline: &'a Timeline, native: &'a CudaStream) -> Result<Self> {
        let entered = streams.context.enter()?;
        let _alone = unpoisoned(timeline.native.write());
        if is_capturing(&entered, native.cu_stream())? {
            return Err(Error::Recording(timeline.id));
        }
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamBeginCapture_v2(native.cu_stream(), CAPTURE_MODE_THREAD_LOCAL)) }?;
        let recording = Self { streams, timeline, native };
        let id = streams.captures.notice(&entered, timeline.id, native.cu_stream())?;
        streams.captures.begin_graph(id, timeline.id);
        Ok(recording)
    }

    fn finish(self) -> Result<(CUgraphExec, Vec<Stream>)> {
        let mut executable = ptr::null_mut();
        // SAFETY: the graph is alive, and the pointer is to a local.
        let build =
            |graph| unsafe { call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)) };
        let peers = ManuallyDrop::new(self).end(build)?;
        Ok((executable, peers))
    }

    /// Ends the capture, lends its graph to `build`, and gives the graph's peers.
    fn end(&self, build: impl FnOnce(CUgraph) -> Result<()>) -> Result<Vec<Stream>> {
        let peers = self.streams.captures.end_graph(self.timeline.id);
        let _entered = self.streams.context.enter()?;
        let mut graph = ptr::null_mut();
        // SAFETY: this thread began the capture, and the pointer is to a local.
        unsafe { call!(cuStreamEndCapture(self.native.cu_stream(), &mut graph)) }?;
        let built = build(graph);
        // SAFETY: the graph is ours, and an executable one does not need it.
        let _ = unsafe { call!(cuGraphDestroy(graph)) };
        built.map(|()| peers)
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        let _ = self.end(|_| Ok(()));
    }
}

//! One stream: its native handle while it is open, and the events behind its fences.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::{lock, unpoisoned};
use millpond_alloc_core::{Error, Result, Stream};

use crate::context::{Context, Entered, Event};
use crate::driver::{self, call};
use crate::native::Native;

/// The most events that one stream keeps.
const MAX_EVENTS: usize = 256;

#[derive(Debug)]
pub(crate) struct Timeline {
    pub(crate) id: Stream,
    /// `None` once closed. Shared to queue work; exclusive to close or to begin a capture, so that
    /// neither comes between a look at the stream and the call that relies on it.
    pub(crate) native: RwLock<Option<Native>>,
    /// Whether it closes as soon as we hold the last handle.
    adopted: bool,
    /// Whether it was asked to close, which must wait while it is capturing or lent. Only a hint
    /// to try again: the locks order all else.
    closing: AtomicBool,
    /// The original of every [`Loan`].
    loans: Mutex<Arc<()>>,
    events: Mutex<Events>,
    recorder: Mutex<Option<Recorder>>,
}

/// Keeps a stream from closing while cudarc may put work on it that we do not see. That work would
/// come after the stream's last fence.
#[derive(Debug)]
pub(crate) struct Loan {
    pub(crate) id: Stream,
    _share: Arc<()>,
}

/// A [`Graph`](crate::Graph) that is recording the stream.
#[derive(Debug)]
struct Recorder {
    thread: ThreadId,
    /// The other streams whose blocks the graph uses.
    peers: Vec<Stream>,
}

#[derive(Debug, Default)]
struct Events {
    last: u64,
    /// Every fence up to this value has passed.
    passed: u64,
    /// By rising value. A fence stands for the first event at or after its own value.
    queue: VecDeque<(u64, Arc<Event>)>,
}

impl Events {
    fn pass(&mut self, value: u64) {
        self.passed = self.passed.max(value);
        let count = self.queue.partition_point(|&(at, _)| at <= value);
        self.queue.drain(..count);
    }

    fn retire(&mut self, entered: &Entered) -> Result<()> {
        while let Some((value, event)) = self.queue.front()
            && event.has_passed(entered)?
        {
            self.pass(*value);
        }
        Ok(())
    }
}

impl Timeline {
    pub(crate) fn new(id: Stream, native: Native, adopted: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            native: RwLock::new(Some(native)),
            adopted,
            closing: AtomicBool::new(false),
            loans: Mutex::default(),
            events: Mutex::default(),
            recorder: Mutex::default(),
        })
    }

    /// The value of a fence after all its work, or `None` if that is known to be done.
    pub(crate) fn record(&self, context: &Arc<Context>, entered: &Entered) -> Result<Option<u64>> {
        match &*unpoisoned(self.native.read()) {
            Some(native) => self.push(context, entered, native.raw()).map(Some),
            None => Ok(lock(&self.events).queue.back().map(|&(value, _)| value)),
        }
    }

    fn push(&self, context: &Arc<Context>, entered: &Entered, native: CUstream) -> Result<u64> {
        if is_capturing(entered, native)? {
            return Err(Error::Recording(self.id));
        }
        let mut events = lock(&self.events);
        if !context.has_spare_event() {
            events.retire(entered)?;
        }
        if events.queue.len() >= MAX_EVENTS {
            // A fence that loses its event passes with the next one: late, but never early.
            let mut keep = true;
            events.queue.retain(|_| {
                keep = !keep;
                keep
            });
        }
        let event = context.event(entered)?;
        // SAFETY: both are alive and of this context, and no one else has the event.
        unsafe { call!(cuEventRecord(*event, native)) }?;
        events.last += 1;
        let value = events.last;
        events.queue.push_back((value, Arc::new(event)));
        Ok(value)
    }

    /// The event that stands for `value`, with its own value, unless that is known to have passed.
    /// It is not recorded again while the caller holds it.
    pub(crate) fn event(&self, value: u64) -> Result<Option<(u64, Arc<Event>)>> {
        let events = lock(&self.events);
        if value <= events.passed {
            return Ok(None);
        }
        let found = events.queue.get(events.queue.partition_point(|&(at, _)| at < value));
        let unknown = || Error::Invalid(format!("{} has no fence {value}", self.id));
        found.cloned().map(Some).ok_or_else(unknown)
    }

    pub(crate) fn pass(&self, value: u64) {
        lock(&self.events).pass(value);
    }

    /// Keeps it open, unless it is closed already.
    pub(crate) fn lend(&self) -> Option<Loan> {
        let native = unpoisoned(self.native.read());
        native.as_ref().map(|_| Loan { id: self.id, _share: lock(&self.loans).clone() })
    }

    /// Whether it should close now: it was asked to, or its user has dropped it. Never blocks.
    pub(crate) fn is_abandoned(&self) -> bool {
        // Unlike a look at the counts, `get_mut` orders us after the user's last call.
        let dropped = || {
            let native = self.native.try_write();
            native.is_ok_and(|mut native| {
                native.as_mut().and_then(|native| Arc::get_mut(native.shared.as_mut()?)).is_some()
            })
        };
        self.closing.load(Ordering::Relaxed) || self.adopted && dropped()
    }

    /// Records a last fence, and hands over the native stream, which gets no further call.
    /// Fails while it is lent or capturing.
    pub(crate) fn close(
        &self,
        context: &Arc<Context>,
        entered: &Entered,
    ) -> Result<Option<Native>> {
        self.closing.store(true, Ordering::Relaxed);
        let mut native = unpoisoned(self.native.write());
        if Arc::get_mut(&mut *lock(&self.loans)).is_none() {
            return Err(Error::Recording(self.id));
        }
        if let Some(native) = &*native {
            self.push(context, entered, native.raw())?;
        }
        Ok(native.take())
    }

    /// Whether it is closed, and all its fences are known to have passed.
    pub(crate) fn is_finished(&self) -> bool {
        self.native.try_read().is_ok_and(|native| native.is_none())
            && lock(&self.events).queue.is_empty()
    }

    pub(crate) fn retire(&self, entered: &Entered) -> Result<()> {
        lock(&self.events).retire(entered)
    }

    pub(crate) fn begin_graph(&self) {
        let thread = thread::current().id();
        *lock(&self.recorder) = Some(Recorder { thread, peers: Vec::new() });
    }

    /// Gives the other streams whose blocks the graph uses.
    pub(crate) fn end_graph(&self) -> Vec<Stream> {
        lock(&self.recorder).take().map(|recorder| recorder.peers).unwrap_or_default()
    }

    pub(crate) fn is_recorded_by_this_thread(&self) -> bool {
        let thread = lock(&self.recorder).as_ref().map(|recorder| recorder.thread);
        thread.is_some_and(|thread| thread == thread::current().id())
    }

    /// Notes, if a graph is being recorded here, that it uses blocks of `peer`.
    pub(crate) fn note_peer(&self, peer: Stream) {
        if let Some(Recorder { peers, .. }) = &mut *lock(&self.recorder)
            && peer != self.id
            && !peers.contains(&peer)
        {
            peers.push(peer);
        }
    }
}

/// Whether work on `native` would go into a graph, or spoil one.
pub(crate) fn is_capturing(_: &Entered, native: CUstream) -> Result<bool> {
    // SAFETY: the caller keeps the stream alive, and a context is current.
    unsafe { driver::is_capturing(native) }
}

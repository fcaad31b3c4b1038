//! A device's streams by number: opening, adopting and closing them, and queueing work.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::{mem, ptr};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::unpoisoned;
use millpond_alloc_core::{Error, Result, Stream};

use crate::captures::Captures;
use crate::context::{Context, Entered};
use crate::driver::{self, call};
use crate::native::{Key, LEGACY, Native, Need, PER_THREAD};
use crate::peers::Peers;
use crate::threads::Users;
use crate::timeline::{Loan, Timeline, is_capturing};

/// A second number for the device's default stream, since to pinned memory the first is the host.
pub(crate) const DEVICE_DEFAULT: Stream = Stream::new(1);

/// How many streams one sweep looks at, so that its cost does not grow with their number.
const SWEPT: usize = 8;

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
    pub(crate) captures: Captures,
    pub(crate) peers: Peers,
    /// The users of streams that take turns with the default one, whose captures it can spoil.
    pub(crate) blocking: Users,
    /// Never held across a driver call, nor while a timeline's lock is taken.
    table: RwLock<Table>,
    /// Where the next sweep starts.
    cursor: AtomicU64,
}

#[derive(Debug)]
struct Table {
    next: u64,
    /// A stream that was opened and is not here has finished.
    timelines: BTreeMap<Stream, Arc<Timeline>>,
    /// The open ones that a user can name.
    by_key: BTreeMap<Key, Arc<Timeline>>,
}

impl Streams {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        let default = Native::adopt(context.native().default_stream());
        let default = Timeline::new(Stream::DEFAULT, default, false);
        let timelines = [(Stream::DEFAULT, default.clone()), (DEVICE_DEFAULT, default)].into();
        let table = Table { next: DEVICE_DEFAULT.id() + 1, timelines, by_key: BTreeMap::new() };
        let (captures, peers, blocking, cursor) = Default::default();
        Arc::new(Self { context, captures, peers, blocking, table: RwLock::new(table), cursor })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Timeline>> {
        unpoisoned(self.table.read()).timelines.values().cloned().collect()
    }

    pub(crate) fn by_key(&self, key: Key) -> Option<Arc<Timeline>> {
        unpoisoned(self.table.read()).by_key.get(&key).cloned()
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
        if let Some((peer, its)) = self.peers.of(stream) {
            return peer.is_finished(its);
        }
        matches!(self.timeline(stream), Ok(None))
    }

    pub(crate) fn native(&self, stream: Stream) -> Result<Arc<CudaStream>> {
        if let Some((peer, its)) = self.peers.of(stream) {
            return peer.native(its);
        }
        let timeline = self.timeline(stream)?.ok_or_else(|| closed(stream))?;
        timeline.users.add_this_thread();
        let wrapper = |native: &Native| native.wrapper(&self.context);
        if let Some(shared) = unpoisoned(timeline.native.read()).as_ref().and_then(wrapper) {
            return Ok(shared);
        }
        let entered = self.context.enter()?;
        let mut native = unpoisoned(timeline.native.write());
        let shared =
            native.as_mut().ok_or_else(|| closed(stream))?.share(&self.context, &entered)?;
        let key = Key::Shared(Arc::as_ptr(&shared).addr());
        unpoisoned(self.table.write()).by_key.insert(key, Arc::clone(&timeline));
        Ok(shared)
    }

    /// The number of `native`, if it has one. Makes no driver call.
    pub(crate) fn find(&self, native: &CudaStream) -> Option<Stream> {
        let of_a_peer = || {
            let mut peers = self.peers.all().into_iter();
            peers.find_map(|(peer, ours)| Some(ours(peer.timeline_of(native)?.id)))
        };
        self.timeline_of(native).map(|timeline| timeline.id).or_else(of_a_peer)
    }

    fn timeline_of(&self, native: &CudaStream) -> Option<Arc<Timeline>> {
        let raw = native.cu_stream();
        if raw.addr() > PER_THREAD.addr() {
            self.by_key(Key::Shared(ptr::from_ref(native).addr()))
        } else if !self.has_context_of(native) {
            None
        } else if raw.addr() <= LEGACY.addr() {
            self.timeline(Stream::DEFAULT).ok()?
        } else {
            self.by_key(Key::of_handle(raw))
        }
    }

    fn has_context_of(&self, native: &CudaStream) -> bool {
        native.context().cu_ctx() == self.context.native().cu_ctx()
    }

    pub(crate) fn adopt(self: &Arc<Self>, native: &Arc<CudaStream>) -> Result<Stream> {
        if let Some(own) = self.adopt_own(native)? {
            return Ok(own);
        }
        for (peer, ours) in self.peers.all() {
            if let Some(its) = peer.adopt_own(native)? {
                return Ok(ours(its));
            }
        }
        let why =
            "the stream belongs to another CUDA context; for another device's, enable peer access";
        Err(Error::Invalid(why.into()))
    }

    fn adopt_own(self: &Arc<Self>, native: &Arc<CudaStream>) -> Result<Option<Stream>> {
        let raw = native.cu_stream();
        let timeline = match self.timeline_of(native) {
            Some(known) => Some(known),
            None if raw == PER_THREAD && self.has_context_of(native) => {
                Some(self.open_per_thread()?)
            }
            None if raw.addr() <= PER_THREAD.addr() => None,
            // SAFETY: cudarc keeps the stream alive.
            None => unsafe { self.admit(raw, || Native::adopt(Arc::clone(native))) }?,
        };
        Ok(timeline.inspect(|timeline| self.visit(timeline)).map(|timeline| timeline.id))
    }

    /// Gives a number to a stream of our context, or of one of its green contexts.
    ///
    /// # Safety
    /// The stream is alive, and is not a default one.
    pub(crate) unsafe fn admit(
        &self,
        raw: CUstream,
        native: impl FnOnce() -> Native,
    ) -> Result<Option<Arc<Timeline>>> {
        let entered = self.context.enter()?;
        // SAFETY: the caller vouches for the stream.
        if !unsafe { driver::belongs_to(raw, self.context.native().cu_ctx()) }? {
            return Ok(None);
        }
        // SAFETY: as above, and it is not capturing.
        let is_blocking = !is_capturing(&entered, raw)? && unsafe { driver::is_blocking(raw) }?;
        self.sweep(&entered);
        Ok(Some(self.insert(native(), is_blocking)))
    }

    /// Notes that the program is using a stream on this thread, which is the moment for the event
    /// that its fences lack. It makes no driver call unless one does.
    pub(crate) fn visit(&self, timeline: &Timeline) {
        timeline.users.add_this_thread();
        if timeline.is_blocking {
            self.blocking.add_this_thread();
        }
        if timeline.has_promises()
            && let Ok(entered) = self.context.enter()
        {
            // After a failure they stay promised, and whoever waits for them hears of it.
            let _ = self.keep_promises(&entered, timeline, Need::Ask);
        }
    }

    /// Keeps `stream` open, unless it is closed already.
    pub(crate) fn lend(&self, stream: Stream) -> Option<Loan> {
        if let Some((peer, its)) = self.peers.of(stream) {
            let mut loan = peer.lend(its)?;
            loan.id = stream;
            return Some(loan);
        }
        self.timeline(stream).ok()??.lend()
    }

    /// Adopts `native`, and keeps it open.
    pub(crate) fn adopt_and_lend(self: &Arc<Self>, native: &Arc<CudaStream>) -> Result<Loan> {
        let stream = self.adopt(native)?;
        self.lend(stream).ok_or_else(|| closed(stream))
    }

    pub(crate) fn create(&self) -> Result<Stream> {
        let entered = self.context.enter()?;
        self.sweep(&entered);
        Ok(self.insert(Native::create(&entered)?, false).id)
    }

    pub(crate) fn insert(&self, native: Native, is_blocking: bool) -> Arc<Timeline> {
        let (mut table, key) = (unpoisoned(self.table.write()), native.key());
        // Two threads may adopt one stream at once.
        if let Some(known) = key.and_then(|key| table.by_key.get(&key)) {
            return Arc::clone(known);
        }
        let timeline = Timeline::new(Stream::new(table.next), native, is_blocking);
        table.next += 1;
        table.timelines.insert(timeline.id, Arc::clone(&timeline));
        table.by_key.extend(key.map(|key| (key, Arc::clone(&timeline))));
        timeline
    }

    pub(crate) fn close(&self, stream: Stream) {
        if let Some((peer, its)) = self.peers.of(stream) {
            peer.close(its);
        } else if let Ok(entered) = self.context.enter()
            && let Ok(Some(timeline)) = self.timeline(stream)
            && timeline.id != Stream::DEFAULT
        {
            self.wind_up(&entered, &timeline);
        }
    }

    /// Closes some streams that their users have dropped, and forgets those that have finished.
    pub(crate) fn sweep(&self, entered: &Entered) {
        let table = unpoisoned(self.table.read());
        let from = Stream::new(self.cursor.load(Ordering::Relaxed));
        let ring = table.timelines.range(from..).chain(table.timelines.range(..from));
        let some: Vec<_> = ring.take(SWEPT).map(|(&id, one)| (id, Arc::clone(one))).collect();
        drop(table);
        for (id, timeline) in some {
            self.cursor.store(id.id() + 1, Ordering::Relaxed);
            self.wind_up_if_abandoned(entered, &timeline);
        }
    }

    pub(crate) fn wind_up_if_abandoned(&self, entered: &Entered, timeline: &Timeline) {
        if timeline.is_abandoned() {
            self.wind_up(entered, timeline);
        }
    }

    /// After a failure the stream stays as it is, so that its fences are still true, and a later
    /// sweep tries again.
    pub(crate) fn wind_up(&self, entered: &Entered, timeline: &Timeline) {
        let _ = self.try_wind_up(entered, timeline);
    }

    /// Closes a stream, and takes it as far towards finished as it can go.
    pub(crate) fn try_wind_up(&self, entered: &Entered, timeline: &Timeline) -> Result<()> {
        self.forget_key(timeline.close(&self.context, entered)?);
        if timeline.events(|events| events.retire(entered)).is_ok() {
            self.forget_if_finished(timeline);
        }
        Ok(())
    }

    /// Closes a stream that is gone, without touching it.
    pub(crate) fn orphan(&self, timeline: &Timeline) {
        self.forget_key(timeline.orphan());
    }

    fn forget_key(&self, native: Option<Native>) {
        if let Some(key) = native.as_ref().and_then(Native::key) {
            unpoisoned(self.table.write()).by_key.remove(&key);
        }
    }

    pub(crate) fn forget_if_finished(&self, timeline: &Timeline) {
        if timeline.is_finished() {
            unpoisoned(self.table.write()).timelines.remove(&timeline.id);
        }
    }

    /// Has `queue` put work on the native stream. Storage outlives its stream, so work for a
    /// closed one runs after that stream's last fence on the default stream, and is waited for.
    pub(crate) fn run(
        &self,
        stream: Stream,
        work: Work,
        queue: impl FnOnce(CUstream) -> Result<()>,
    ) -> Result<()> {
        if let Some((peer, its)) = self.peers.of(stream) {
            return peer.run(its, work, queue);
        }
        let entered = self.context.enter()?;
        if let Some(timeline) = self.timeline(stream)?
            && let Some(native) = &*unpoisoned(timeline.native.read())
            && let Some(native) = timeline.reach(native, Need::Order)
        {
            if is_capturing(&entered, native)? {
                self.captures.notice(&entered, timeline.id, native)?;
                // Recorded storage seems to be filled, and shows an earlier owner's bytes until the
                // graph runs. Only the caller of `Graph::capture` has promised not to look.
                if work != Work::Capturable || self.captures.members(timeline.id).is_empty() {
                    return Err(Error::Recording(stream));
                }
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

pub(crate) fn closed(stream: Stream) -> Error {
    Error::Invalid(format!("{stream} is closed; name an open stream"))
}

impl Drop for Streams {
    fn drop(&mut self) {
        let table = unpoisoned(self.table.get_mut());
        let timelines = (mem::take(&mut table.timelines), mem::take(&mut table.by_key));
        match self.context.enter() {
            Ok(_entered) => drop(timelines),
            // cudarc's drops would call a driver that is gone, or is the parent process's.
            Err(_) => mem::forget(timelines),
        }
    }
}

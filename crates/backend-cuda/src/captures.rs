//! The captures that a device has been told of, and the streams that fork into them.

use std::sync::{Arc, Mutex, RwLock};

use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::{lock, unpoisoned};
use millpond_alloc_core::{Result, Stream};

use crate::context::Entered;
use crate::driver;
use crate::native::Need;
use crate::streams::{Streams, closed};
use crate::threads::this_thread;
use crate::timeline::{Loan, Timeline};

#[derive(Debug, Default)]
pub(crate) struct Captures {
    /// Their first streams. Shared by a call that would spoil a capture, so that none begins.
    announced: RwLock<Vec<Arc<Timeline>>>,
    graphs: Mutex<Vec<Recorder>>,
}

/// A [`Graph`](crate::Graph) that is being recorded.
#[derive(Debug)]
struct Recorder {
    /// The driver's number for the capture.
    id: Option<u64>,
    thread: u64,
    /// Its first stream, and those that are known to have forked.
    members: Vec<Stream>,
    /// Those, and the other streams whose blocks the graph uses.
    peers: Vec<Stream>,
}

/// Says, while it lasts, that a stream is alive and may be capturing.
#[derive(Debug)]
pub struct Announced {
    streams: Arc<Streams>,
    origin: Loan,
}

impl Announced {
    pub(crate) fn new(streams: &Arc<Streams>, timeline: &Arc<Timeline>) -> Result<Self> {
        let origin = timeline.lend().ok_or_else(|| closed(timeline.id))?;
        unpoisoned(streams.captures.announced.write()).push(Arc::clone(timeline));
        Ok(Self { streams: Arc::clone(streams), origin })
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        let mut announced = unpoisoned(self.streams.captures.announced.write());
        if let Some(at) = announced.iter().position(|stream| stream.id == self.origin.id) {
            announced.swap_remove(at);
        }
    }
}

impl Captures {
    /// Makes a call that would spoil a capture, if none is announced.
    pub(crate) fn if_none<R>(&self, need: Need, call: impl FnOnce() -> R) -> Option<R> {
        let announced = match need {
            Need::Ask => self.announced.try_read().ok()?,
            Need::Order => unpoisoned(self.announced.read()),
        };
        announced.is_empty().then(call)
    }

    /// Likewise for a call on the default stream, which spoils only those of blocking streams.
    pub(crate) fn if_none_blocks<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        unpoisoned(self.announced.read()).iter().all(|origin| !origin.is_blocking).then(call)
    }

    pub(crate) fn origins(&self) -> Vec<Stream> {
        unpoisoned(self.announced.read()).iter().map(|origin| origin.id).collect()
    }

    pub(crate) fn begin_graph(&self, id: Option<u64>, origin: Stream) {
        let (thread, members) = (this_thread(), vec![origin]);
        lock(&self.graphs).push(Recorder { id, thread, peers: members.clone(), members });
    }

    /// Gives the streams that the graph's blocks belong to.
    pub(crate) fn end_graph(&self, origin: Stream) -> Vec<Stream> {
        let mut graphs = lock(&self.graphs);
        graphs.extract_if(.., |graph| graph.members[0] == origin).flat_map(|g| g.peers).collect()
    }

    /// Notes, if a graph is being recorded on `stream`, that it uses blocks of `peer`.
    pub(crate) fn note_peer(&self, stream: Stream, peer: Stream) {
        let mut graphs = lock(&self.graphs);
        if let Some(graph) = graphs.iter_mut().find(|graph| graph.members.contains(&stream)) {
            add(&mut graph.peers, peer);
        }
    }

    /// The known streams of the graph that this thread is recording on `stream`, or none.
    pub(crate) fn members(&self, stream: Stream) -> Vec<Stream> {
        let is_it = |g: &&Recorder| g.thread == this_thread() && g.members.contains(&stream);
        lock(&self.graphs).iter().find(is_it).map(|g| g.members.clone()).unwrap_or_default()
    }

    /// The driver's number for the capture that `stream` is in. It joins that capture's graph.
    pub(crate) fn notice(&self, _: &Entered, stream: Stream, raw: CUstream) -> Result<Option<u64>> {
        // SAFETY: the caller keeps the stream alive, and a context is current.
        let id = unsafe { driver::capture_of(raw) }?;
        if let Some(graph) = lock(&self.graphs).iter_mut().find(|g| id.is_some() && g.id == id) {
            add(&mut graph.members, stream);
            add(&mut graph.peers, stream);
        }
        Ok(id)
    }
}

fn add(set: &mut Vec<Stream>, stream: Stream) {
    if !set.contains(&stream) {
        set.push(stream);
    }
}

impl Streams {
    /// Whether both streams are in one capture.
    pub(crate) fn is_forked(&self, stream: Stream, origin: Stream) -> Result<bool> {
        let (Some(fork), Some(first)) = (self.timeline(stream)?, self.timeline(origin)?) else {
            return Ok(false);
        };
        let (entered, captures) = (self.context.enter()?, &self.captures);
        let id = fork.touch(Need::Ask, |raw| captures.notice(&entered, stream, raw));
        let Some(id) = id.transpose()?.flatten() else { return Ok(false) };
        if let Some(graph) = lock(&captures.graphs).iter().find(|graph| graph.id == Some(id)) {
            return Ok(graph.members.contains(&origin));
        }
        let notice = |raw| captures.notice(&entered, origin, raw);
        let theirs = first.touch(Need::Ask, notice).or_else(|| {
            let raw = unpoisoned(first.native.read()).as_ref()?.reach(Need::Ask, true)?;
            unpoisoned(captures.announced.read())
                .iter()
                .any(|one| one.id == origin)
                .then(|| notice(raw))
        });
        Ok(theirs.transpose()?.flatten() == Some(id))
    }
}

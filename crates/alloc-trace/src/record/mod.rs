//! An adaptor that writes down what is asked of any allocator.

mod awaited;
mod file;
mod job;
mod journal;
mod ledger;
mod log;
mod target;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond_alloc_core::{
    Allocator, Backend, Block, Error, ForeignBlock, Request, Result, Reuse, Stats, Stream,
    ToAllocator,
};

use crate::Trace;
use journal::Journal;
use ledger::{Key, Live};
use log::{Entry, Log, Sink};
use target::Target;

/// Records requests, frees, streams, labels, steps, limits, trims and requests that found no room.
///
/// Before a request it asks the device, without waiting, about other streams that freed memory
/// waits for. Each that has finished gets a [`Sync`](crate::Event::Sync).
///
/// A block that grows is recorded as a free and a larger request. Empty blocks are left out.
///
/// No process overwrites another's recording. Where a name is taken, by a running recorder or by
/// another process of the same job, it gains the process's id: `run.4711.csv`. A forked child
/// starts a recording of its own, with the blocks that it inherited.
///
/// ```
/// use millpond_alloc_core::{Allocator, Direct, NullDevice, Request};
/// use millpond_alloc_trace::Recorder;
///
/// let recorder = Recorder::to_ring(Direct::new(NullDevice::builder().build()?), 1000);
/// recorder.deallocate(recorder.allocate(&Request::new(4096).label("scratch"))?)?;
/// assert_eq!(recorder.trace()?.peak_live(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Recorder {
    upstream: Arc<dyn Allocator>,
    journal: Journal,
}

// Its state can be megabytes, and would be printed with every pool that it stands behind.
impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}

fn key(block: &Block) -> Option<Key> {
    block.location().map(|at| (at.region.id(), at.offset))
}

impl Recorder {
    /// Records to a CSV file. Each row is written at once, so that a crash or an exit loses none,
    /// at the price of a system call for each.
    ///
    /// # Errors
    ///
    /// If the file or its folder cannot be written. A later failure is printed once, and ends the
    /// file with a `lost` row.
    pub fn to_file(upstream: impl ToAllocator, path: impl AsRef<Path>) -> io::Result<Arc<Self>> {
        let target = Target::new(path.as_ref());
        target.check()?;
        // A pipe that the parent has is no reason for a child to go without its pool.
        let log = target.claim()?.map(Log::file).transpose()?.ok_or_else(|| target.taken());
        Ok(Self::new(upstream, Sink::File(target), log))
    }

    /// Keeps the last `events` in memory, and the blocks that were live before them.
    pub fn to_ring(upstream: impl ToAllocator, events: usize) -> Arc<Self> {
        Self::new(upstream, Sink::Ring(events), Log::open(&Sink::Ring(events)))
    }

    fn new(upstream: impl ToAllocator, sink: Sink, log: io::Result<Log>) -> Arc<Self> {
        let upstream = upstream.to_allocator();
        let journal = Journal::new(sink, log, upstream.stats().limit);
        Arc::new(Self { upstream, journal })
    }

    /// Saves the ring to `path` whenever a request finds no room.
    ///
    /// # Errors
    ///
    /// If the file or its folder cannot be written now. Dumps are tried even so, and the first
    /// that fails is printed.
    pub fn dump_on_out_of_memory(&self, path: impl Into<PathBuf>) -> io::Result<()> {
        let target = Target::new(&path.into());
        self.journal.open().change(|ledger| ledger.dump_to = Some(target.clone()));
        target.check()
    }

    /// What the ring holds. A recording to a file has none; open its [`path`](Self::path) instead.
    pub fn trace(&self) -> io::Result<Trace> {
        self.journal.open().trace()
    }

    /// The file that this process records to, if any.
    pub fn path(&self) -> Option<PathBuf> {
        self.journal.open().path()
    }

    /// The first failure to write since the last call. A file stops at its first failure, and the
    /// allocator goes on working.
    pub fn take_error(&self) -> Option<io::Error> {
        self.journal.open().take_error()
    }

    /// Notes the streams that have finished, of those that matter to a request on `own`.
    fn record_syncs(&self, own: Stream) {
        let backend = self.backend();
        if backend.facts().reuse == Reuse::Immediate {
            return;
        }
        // Asked under no lock, since a back end may run callbacks that use this recorder.
        let questions = self.journal.open().questions(own);
        for asked in questions {
            // A fault of the device is the request's to report.
            if backend.is_finished(asked.stream) || backend.is_idle(asked.stream).unwrap_or(false) {
                self.journal.open().finish(asked);
            }
        }
    }

    fn record(&self, request: &Request, allocate: impl FnOnce() -> Result<Block>) -> Result<Block> {
        // First, or a wait that only this upstream needs would pass for the program's.
        self.record_syncs(request.stream);
        let result = allocate();
        match &result {
            Ok(block) => self.enter(block, request.clone(), 0),
            Err(error) => self.record_failure(request, error),
        }
        result
    }

    fn enter(&self, block: &Block, request: Request, inherited: u64) {
        if let Some(key) = key(block) {
            self.journal
                .open()
                .enter(key, Live { id: 0, request, inherited, other_streams: Vec::new() });
        }
    }

    fn record_size(&self, block: &Block) {
        let mut journal = self.journal.open();
        if let Some((key, mut live)) = key(block).and_then(|key| Some((key, journal.live(key)?))) {
            live.request.size = block.size().saturating_sub(live.inherited);
            journal.enter(key, live);
        }
    }

    fn record_failure(&self, request: &Request, error: &Error) {
        if matches!(error, Error::OutOfMemory(_) | Error::TooLarge { .. }) {
            let mut journal = self.journal.open();
            journal.note(Entry::Fail(request.clone()));
            journal.dump();
        }
    }
}

// SAFETY: every block is the upstream's, unchanged, and goes back to it at its free.
unsafe impl Allocator for Recorder {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.upstream.backend()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(&*self.upstream)
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.record(request, || self.upstream.allocate(request))
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        self.record(request, || self.upstream.allocate_zeroed(request))
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.record(request, || self.upstream.allocate_growable(request, max_size))
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        // Recorded first, since the bytes may be another thread's as soon as they are free.
        if let Some(key) = key(&block) {
            let mut journal = self.journal.open();
            let Some(live) = journal.change(|ledger| ledger.live.remove(&key)) else {
                return Err(ForeignBlock::new(block));
            };
            journal.leave(&live);
        }
        self.upstream.deallocate(block)
    }

    fn stats(&self) -> Stats {
        self.upstream.stats()
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        self.upstream.mark_used(block, stream)?;
        let Some(key) = key(block).filter(|_| stream != block.stream()) else { return Ok(()) };
        let mut journal = self.journal.open();
        if let Some(mut live) = journal.live(key).filter(|l| !l.other_streams.contains(&stream)) {
            // The block drops streams that have finished, which keeps this list short too.
            live.other_streams = block.other_streams();
            journal.change(|ledger| ledger.live.insert(key, live.clone()));
            journal.note(Entry::Use(live.id, stream));
        }
        Ok(())
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        let more = Request::new(size.saturating_sub(block.size())).stream(block.stream());
        self.record_syncs(more.stream);
        self.upstream.grow(block, size).inspect_err(|error| self.record_failure(&more, error))?;
        self.record_size(block);
        Ok(())
    }

    fn shrink(&self, block: &mut Block, size: u64) -> Result<()> {
        self.upstream.shrink(block, size).inspect(|()| self.record_size(block))
    }

    unsafe fn fork(&self, from: &Block, request: &Request, max_size: u64) -> Result<Block> {
        // SAFETY: the caller's promise is passed on.
        let block = unsafe { self.upstream.fork(from, request, max_size) }?;
        let mut own = request.clone().stream(block.stream());
        own.size = 0;
        self.enter(&block, own, block.size());
        Ok(block)
    }

    fn trim(&self) -> Result<u64> {
        self.upstream.trim().inspect(|_| self.journal.open().note(Entry::Trim))
    }

    fn reset(&self) -> Result<()> {
        self.upstream.reset().inspect(|()| self.journal.open().note(Entry::Trim))
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.upstream.set_limit(limit)?;
        let mut journal = self.journal.open();
        journal.change(|ledger| ledger.limit = limit);
        journal.note(Entry::Limit(limit));
        Ok(())
    }

    fn end_step(&self) {
        self.journal.open().note(Entry::Step);
        self.upstream.end_step();
    }
}

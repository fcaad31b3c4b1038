//! An adaptor that writes down what is asked of any allocator.

mod log;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millpond_alloc_core::{
    Allocator, Backend, Block, Error, ForeignBlock, Request, Result, Stats, Stream, ToAllocator,
};

use crate::Trace;
use crate::csv::CsvWriter;
use log::{Entry, Log, Ring};

/// Records requests, frees, streams, labels, steps, limits and requests that found no room.
///
/// A block that grows is recorded as a free and a larger request. Empty blocks are left out.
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
    state: Mutex<State>,
}

// Its state can be megabytes, and would be printed with every pool that it stands behind.
impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct State {
    log: Log,
    /// By region and offset.
    live: HashMap<(u64, u64), Live>,
    next_id: u64,
    dump_to: Option<PathBuf>,
    /// The first failure to write. An allocation cannot report it, so it waits here.
    fault: Option<io::Error>,
}

#[derive(Debug)]
struct Live {
    id: u64,
    request: Request,
    other_streams: Vec<Stream>,
}

fn key(block: &Block) -> Option<(u64, u64)> {
    block.location().map(|at| (at.region.id(), at.offset))
}

impl State {
    fn note(&mut self, entry: Entry) {
        if let Err(error) = self.log.push(entry) {
            self.fault.get_or_insert(error);
        }
    }

    fn enter(&mut self, key: (u64, u64), request: Request, other_streams: Vec<Stream>) {
        let id = self.next_id;
        self.next_id += 1;
        // An entry that is still there was freed straight to the upstream, or has grown.
        if let Some(old) = self.live.remove(&key) {
            self.note(Entry::Free(old.id));
        }
        self.note(Entry::Alloc(id, request.clone()));
        other_streams.iter().for_each(|&stream| self.note(Entry::Use(id, stream)));
        self.live.insert(key, Live { id, request, other_streams });
    }
}

impl Recorder {
    /// Records to a CSV file. Each row is written at once, so that a crash or an exit loses none,
    /// at the price of a system call for each.
    pub fn to_file(upstream: impl ToAllocator, path: impl AsRef<Path>) -> io::Result<Arc<Self>> {
        let mut writer = CsvWriter::new(File::create(path)?)?;
        writer.flush()?;
        Ok(Self::new(upstream, Log::File(Some(Box::new(writer)))))
    }

    /// Keeps the last `events` in memory, and the blocks that were live before them.
    pub fn to_ring(upstream: impl ToAllocator, events: usize) -> Arc<Self> {
        Self::new(upstream, Log::Ring(Ring::new(events)))
    }

    fn new(upstream: impl ToAllocator, log: Log) -> Arc<Self> {
        let upstream = upstream.to_allocator();
        let mut state = State { log, live: HashMap::new(), next_id: 0, dump_to: None, fault: None };
        if let Some(limit) = upstream.stats().limit {
            state.note(Entry::Limit(Some(limit)));
        }
        Arc::new(Self { upstream, state: Mutex::new(state) })
    }

    /// Saves the ring to `path` whenever a request finds no room.
    pub fn dump_on_out_of_memory(&self, path: impl Into<PathBuf>) {
        self.state().dump_to = Some(path.into());
    }

    /// What the ring holds. A recording to a file has none; open the file instead.
    pub fn trace(&self) -> io::Result<Trace> {
        self.state().log.trace()
    }

    /// The first failure to write since the last call. A file stops at its first failure, and the
    /// allocator goes on working.
    pub fn take_error(&self) -> Option<io::Error> {
        self.state().fault.take()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self, request: &Request, result: Result<Block>) -> Result<Block> {
        match &result {
            Ok(block) => {
                if let Some(key) = key(block) {
                    self.state().enter(key, request.clone(), Vec::new());
                }
            }
            Err(error) => self.record_failure(request, error),
        }
        result
    }

    fn record_failure(&self, request: &Request, error: &Error) {
        if matches!(error, Error::OutOfMemory(_) | Error::TooLarge { .. }) {
            let mut state = self.state();
            state.note(Entry::Fail(request.clone()));
            let dumped = state.dump_to.as_ref().map(|path| state.log.trace()?.save(path));
            if let Some(Err(error)) = dumped {
                state.fault.get_or_insert(error);
            }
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
        self.record(request, self.upstream.allocate(request))
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        self.record(request, self.upstream.allocate_zeroed(request))
    }

    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.record(request, self.upstream.allocate_growable(request, max_size))
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        // Recorded first, since the bytes may be another thread's as soon as they are free.
        if let Some(key) = key(&block) {
            let mut state = self.state();
            let Some(live) = state.live.remove(&key) else { return Err(ForeignBlock::new(block)) };
            state.note(Entry::Free(live.id));
        }
        self.upstream.deallocate(block)
    }

    fn stats(&self) -> Stats {
        self.upstream.stats()
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        self.upstream.mark_used(block, stream)?;
        let Some(key) = key(block).filter(|_| stream != block.stream()) else { return Ok(()) };
        let mut state = self.state();
        if let Some(live) = state.live.get_mut(&key).filter(|l| !l.other_streams.contains(&stream))
        {
            // The block drops streams that have finished, which keeps this list short too.
            live.other_streams = block.other_streams();
            let id = live.id;
            state.note(Entry::Use(id, stream));
        }
        Ok(())
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        let more = Request::new(size.saturating_sub(block.size())).stream(block.stream());
        self.upstream.grow(block, size).inspect_err(|error| self.record_failure(&more, error))?;
        let mut state = self.state();
        if let Some((key, live)) = key(block).and_then(|key| Some((key, state.live.get(&key)?))) {
            let (mut request, streams) = (live.request.clone(), live.other_streams.clone());
            request.size = size;
            state.enter(key, request, streams);
        }
        Ok(())
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.upstream.set_limit(limit)?;
        self.state().note(Entry::Limit(limit));
        Ok(())
    }

    fn end_step(&self) {
        self.state().note(Entry::Step);
        self.upstream.end_step();
    }
}

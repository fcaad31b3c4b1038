//! Real memory behind streams that run their work late, so that early reuse corrupts data.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::{Backend, Block, Facts, Fence, Paging, Region, Result, Reuse, Stream};

pub(crate) const STREAMS: u64 = 4;

/// Writes or checks a tag at both ends of a block.
#[derive(Debug)]
pub(crate) struct Work {
    ends: [u64; 2],
    tag: u64,
    write: bool,
}

impl Work {
    /// The block's size is a multiple of 8.
    pub(crate) fn check(block: &Block, tag: u64) -> Self {
        let start = block.address().unwrap();
        Self { ends: [start, start + block.size() - 8], tag, write: false }
    }
}

#[derive(Debug, Default)]
struct Queue {
    done: u64,
    waiting: VecDeque<Work>,
}

#[derive(Debug)]
pub(crate) struct LateDevice {
    memory: Arc<dyn Backend>,
    facts: Facts,
    queues: [Mutex<Queue>; STREAMS as usize],
    pub(crate) checked: AtomicU64,
    pub(crate) wrong: AtomicU64,
}

impl LateDevice {
    pub(crate) fn new() -> Arc<Self> {
        let memory = millpond_backend_cpu::open().unwrap();
        let mut facts = memory.facts().clone();
        facts.reuse = Reuse::SameStream;
        let (queues, checked, wrong) = Default::default();
        Arc::new(Self { memory, facts, queues, checked, wrong })
    }

    pub(crate) fn queue(&self, stream: Stream, block: &Block, tag: u64, write: bool) -> Fence {
        self.push(stream, Work { write, ..Work::check(block, tag) })
    }

    /// Returns the fence after the work.
    pub(crate) fn push(&self, stream: Stream, work: Work) -> Fence {
        let mut queue = self.queues[stream.id() as usize].lock().unwrap();
        queue.waiting.push_back(work);
        let end = queue.done + queue.waiting.len() as u64;
        self.run(&mut queue, end.saturating_sub(256));
        Fence::new(stream, end)
    }

    fn run(&self, queue: &mut Queue, until: u64) {
        while queue.done < until {
            let Work { ends, tag, write } = queue.waiting.pop_front().unwrap();
            for end in ends.map(|end| std::ptr::with_exposed_provenance_mut::<u64>(end as usize)) {
                if write {
                    // SAFETY: the pool under test must keep a block's bytes for its queued work.
                    unsafe { end.write_volatile(tag) };
                // SAFETY: as above.
                } else if unsafe { end.read_volatile() } != tag {
                    self.wrong.fetch_add(1, Relaxed);
                }
            }
            self.checked.fetch_add(u64::from(!write), Relaxed);
            queue.done += 1;
        }
    }
}

// SAFETY: the memory is the CPU back end's, and a fence passes only once its work has run.
unsafe impl Backend for LateDevice {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        self.memory.acquire(size, align)
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.memory.release(region) }
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.memory.paging()
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        let queue = self.queues[stream.id() as usize].lock().unwrap();
        let end = queue.done + queue.waiting.len() as u64;
        Ok((end > queue.done).then_some(Fence::new(stream, end)))
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        Ok(self.queues[fence.stream().id() as usize].lock().unwrap().done >= fence.value())
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.run(&mut self.queues[fence.stream().id() as usize].lock().unwrap(), fence.value());
        Ok(())
    }
}

//! The default pool on the recorded traces. Bytes and calls repeat exactly, so they can be tested.
#![cfg(test)]

use std::collections::HashSet;
use std::fs;
use std::sync::{Arc, Mutex};

use millpond::{Policy, Pool};
use millpond_alloc_core::{
    Allocator, Backend, Block, ForeignBlock, NullDevice, Request, Result, Stats, Stream,
};
use millpond_alloc_trace::{Figures, Meter, Replay, Trace};
use millpond_benches::{step_floor, steps_repeat};

/// The default pool, never told that a step has ended. It fails if a hit in a stream's own memory
/// reaches the device. Those that it can tell ask for just what the last call freed, on the only
/// stream that used it.
#[derive(Debug)]
struct Watched {
    pool: Pool,
    device: Arc<NullDevice>,
    seen: Mutex<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    /// Where the blocks are that other streams have used.
    shared: HashSet<(u64, u64)>,
    just_freed: Option<(u64, Stream)>,
    hits: u64,
}

impl Watched {
    fn new() -> Self {
        let device = busy_device();
        let pool = Pool::builder(Meter::new(&device)).build().unwrap();
        Self { pool, device, seen: Mutex::default() }
    }
}

fn place(block: &Block) -> Option<(u64, u64)> {
    block.location().map(|at| (at.region.id(), at.offset))
}

// SAFETY: every block is the pool's, unchanged.
unsafe impl Allocator for Watched {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.pool.backend()
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        let mut seen = self.seen.lock().unwrap();
        if seen.just_freed.take() != Some((request.size, request.stream)) {
            return self.pool.allocate(request);
        }
        let (calls, hits) = (self.device.counts().calls, self.stats().hits);
        let block = self.pool.allocate(request)?;
        if self.stats().hits > hits {
            assert_eq!(self.device.counts().calls, calls, "{request:?} reached the device");
            seen.hits += 1;
        }
        Ok(block)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        let mut seen = self.seen.lock().unwrap();
        let is_private = place(&block).is_some_and(|at| !seen.shared.remove(&at));
        seen.just_freed = is_private.then(|| (block.size(), block.stream()));
        self.pool.deallocate(block)
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        self.seen.lock().unwrap().shared.extend(place(block));
        self.pool.mark_used(block, stream)
    }

    fn trim(&self) -> Result<u64> {
        self.seen.lock().unwrap().just_freed = None;
        self.pool.trim()
    }

    fn stats(&self) -> Stats {
        self.pool.stats()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(&*self.pool)
    }

    fn end_step(&self) {}
}

fn busy_device() -> Arc<NullDevice> {
    NullDevice::builder().manual_fences().build().unwrap()
}

fn traces() -> impl Iterator<Item = (String, Trace)> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/traces")).unwrap();
    folder.map(Result::unwrap).filter_map(|entry| {
        let name = entry.file_name().to_str()?.strip_suffix(".csv.gz")?.to_owned();
        Some((name, Trace::open(entry.path()).unwrap()))
    })
}

fn run(trace: &Trace, policy: Policy) -> Figures {
    let pool = Pool::builder(Meter::new(busy_device())).policy(policy).build().unwrap();
    Replay::new(trace).once().run(&*pool).unwrap().whole
}

/// How far `bytes` are over `base`, in percent of the trace's peak live bytes.
fn points(trace: &Trace, bytes: u64, base: u64) -> f64 {
    (bytes as f64 - base as f64) / trace.peak_live() as f64 * 100.0
}

#[test]
fn the_default_pool_stays_near_the_floor_and_never_waits() {
    for (name, trace) in traces() {
        let pool = Watched::new();
        let report = Replay::new(&trace).once().run(&pool).unwrap();
        let (unmarked, marked) = (report.whole, run(&trace, Policy::BestFit));
        let has_one_stream = trace.stream_count() == 1;
        let over = points(&trace, marked.peak_reserved, step_floor(&trace).unwrap());
        let most = if has_one_stream { 1.0 } else { 2.5 };
        assert!(over <= most, "{name} is {over:.2} points over its floor");
        assert_eq!([marked.calls.waits, unmarked.calls.waits], [0, 0], "{name}");
        assert!(pool.seen.lock().unwrap().hits > 0, "{name}");
        // A step mark only makes the pool ask which streams are idle.
        if has_one_stream {
            assert_eq!(unmarked.peak_reserved, marked.peak_reserved, "{name}");
            assert_eq!(unmarked.calls, marked.calls, "{name}");
            assert!(!steps_repeat(&trace) || report.steady.device_calls == 0, "{name}");
        }
    }
}

#[test]
fn the_planned_pool_is_at_most_a_point_behind_best_fit_and_never_waits() {
    for (name, trace) in traces() {
        let [planned, best_fit] =
            [Policy::Planned, Policy::BestFit].map(|policy| run(&trace, policy));
        let behind = points(&trace, planned.peak_reserved, best_fit.peak_reserved);
        assert!(behind <= 1.0, "{name} is {behind:.2} points behind");
        assert_eq!(planned.calls.waits, 0, "{name}");
    }
}

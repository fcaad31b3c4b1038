//! The default pool on the recorded traces. Bytes and calls repeat exactly, so they can be tested.
#![cfg(test)]

use std::fs;
use std::sync::Arc;

use millpond::Pool;
use millpond_alloc_core::{
    Allocator, Backend, Block, ForeignBlock, NullDevice, Request, Result, Stats,
};
use millpond_alloc_trace::{Demand, Event, Figures, Meter, Replay, Trace};

/// A pool that is never told that a step has ended.
#[derive(Debug)]
struct Unmarked(Pool);

// SAFETY: every block is the pool's, unchanged.
unsafe impl Allocator for Unmarked {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.0.backend()
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.0.allocate(request)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        self.0.deallocate(block)
    }

    fn stats(&self) -> Stats {
        self.0.stats()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(&*self.0)
    }

    fn end_step(&self) {}
}

fn pool() -> Pool {
    let busy = NullDevice::builder().manual_fences().build().unwrap();
    Pool::builder(Meter::new(busy)).build().unwrap()
}

fn is_on_another_stream(event: Event<'_>) -> bool {
    matches!(event, Event::Alloc { demand: Demand { stream: 1.., .. }, .. } | Event::Use { .. })
}

#[test]
fn one_stream_wastes_under_a_percent_with_no_limit_no_step_marks_and_no_wait() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/traces")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "gz") {
            continue;
        }
        let trace = Trace::open(&path).unwrap();
        if trace.events().any(is_on_another_stream) {
            continue;
        }
        let run = |pool: &dyn Allocator| {
            let Figures { peak_reserved, calls, .. } =
                Replay::new(&trace).once().run(pool).unwrap().whole;
            (peak_reserved, calls)
        };
        let (reserved, calls) = run(&Unmarked(pool()));
        assert_eq!((reserved, calls), run(&*pool()), "{path:?}");
        assert!(reserved <= trace.peak_live() + trace.peak_live() / 100, "{path:?}: {reserved}");
        assert_eq!(calls.waits, 0, "{path:?}");
    }
}

//! The adaptors and the guard, alone and stacked, over every policy.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::conformance::{check_allocator, check_backend};
use millpond_alloc_core::{
    AllocGuard, Allocator, Backend, Block, Capture, Debugging, Direct, Error, ForeignBlock,
    NullDevice, Request, Result, Stats, Stream, Tracking,
};
use millpond_alloc_pool::{Policy, Pool};
use millpond_backend_cpu::Heap;

type Outcome = Result<(), Box<dyn std::error::Error>>;
type Wrap = fn(Pool) -> Pool;

const STACKS: [Wrap; 4] = [
    |pool| Pool::from_allocator(Tracking::new(pool)),
    |pool| Pool::from_allocator(Debugging::new(pool)),
    |pool| Pool::from_allocator(Tracking::new(Debugging::new(pool))),
    |pool| Pool::from_allocator(Debugging::new(Tracking::new(pool))),
];

fn host_pool() -> Result<Pool> {
    Pool::builder(millpond_backend_cpu::open()?).build()
}

fn start(block: &Block) -> *mut u8 {
    block.host().expect("host memory").as_ptr()
}

/// # Safety
/// The bytes are backed and initialised.
unsafe fn all_are(start: *const u8, len: usize, byte: u8) -> bool {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, len) }.iter().all(|&found| found == byte)
}

#[test]
fn adaptors_conform_alone_and_stacked() -> Outcome {
    let null: Arc<dyn Backend> = NullDevice::builder().manual_fences().build()?;
    let mut failures = Vec::new();
    for device in [null, millpond_backend_cpu::open()?] {
        for policy in Policy::all() {
            let pool = || Pool::builder(&device).policy(policy).build();
            let skips = check_allocator(pool)?.skipped().count();
            for (stack, wrap) in STACKS.iter().enumerate() {
                let name = format!("stack {stack}, {policy} on {}", device.facts().name);
                match check_allocator(|| pool().map(wrap)) {
                    Ok(report) => assert_eq!(report.skipped().count(), skips, "{name}: {report}"),
                    Err(report) => failures.push(format!("{name}: {report}")),
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Only the required methods, and no stats.
#[derive(Debug)]
struct Minimal(Arc<Direct>);

// SAFETY: its blocks are those of `Direct`.
unsafe impl Allocator for Minimal {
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
        Stats::default()
    }
}

#[test]
fn tracking_gives_a_minimal_allocator_stats_freeze_and_reset() -> Outcome {
    let direct = || Direct::new(Arc::new(Heap::aligned()));
    let report = check_allocator(|| Ok(Tracking::new(Arc::new(Minimal(direct())))))?;
    assert!(!report.skipped().any(|(check, _)| ["stats", "freeze", "reset"].contains(&check)));

    let direct = direct();
    let tracked = Tracking::new(Arc::new(Minimal(direct.clone())));
    let block = AllocGuard::new(&tracked, &Request::new(64))?;
    tracked.freeze()?;
    drop(block);
    assert_eq!((tracked.stats().held, direct.stats().reserved), (64, 64));
    tracked.reset()?;
    assert!(tracked.is_frozen());
    drop(tracked);
    assert_eq!(direct.stats().reserved, 0);
    Ok(())
}

#[test]
fn freeze_and_reset_reach_the_allocator_inside() -> Outcome {
    for wrap in STACKS {
        let pool = host_pool()?;
        let adaptor = wrap(pool.clone());
        drop(AllocGuard::new(&adaptor, &Request::new(1000))?);
        adaptor.freeze()?;
        assert!(matches!(pool.allocate(&Request::new(1)), Err(Error::Frozen)));
        adaptor.unfreeze();
        assert!(!pool.is_frozen() && pool.stats().reserved > 0);
        adaptor.reset()?;
        assert_eq!((pool.stats().reserved, pool.stats().allocations), (0, 0));
    }
    Ok(())
}

#[test]
fn an_adaptor_refuses_its_upstreams_own_blocks() -> Outcome {
    for wrap in STACKS {
        let pool = host_pool()?;
        let (adaptor, mut block) = (wrap(pool.clone()), pool.allocate(&Request::new(100))?);
        assert!(matches!(adaptor.mark_used(&block, Stream::DEFAULT), Err(Error::ForeignBlock)));
        assert!(matches!(adaptor.grow(&mut block, 101), Err(Error::ForeignBlock)));
        pool.deallocate(adaptor.deallocate(block).expect_err("foreign").into_block())?;
    }
    let pool = host_pool()?;
    let debugging = Debugging::new(&pool);
    let block = debugging.allocate(&Request::new(100))?;
    debugging.deallocate(pool.deallocate(block).expect_err("foreign").into_block())?;
    Ok(())
}

#[test]
fn tracking_a_shared_pool_counts_only_its_own_blocks() -> Outcome {
    let pool = host_pool()?;
    let tracked = Tracking::new(&pool);
    let _other = AllocGuard::new(&pool, &Request::new(4096))?;
    let _own = AllocGuard::new(&tracked, &Request::new(100))?;
    let s = tracked.stats();
    assert_eq!((s.live, s.active, s.allocations), (100, 1, 1));
    assert_eq!(s.reserved, s.live + s.padding + s.pending + s.held + s.cached);
    Ok(())
}

#[test]
fn leaks_are_reported_on_drop_by_label_and_backtrace() -> Outcome {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sink = seen.clone();
    let tracked = Tracking::builder(Direct::new(NullDevice::builder().build()?))
        .backtraces()
        .on_leaks(move |report| sink.lock().expect("no panic").extend(report.leaks.clone()))
        .build();
    for (label, size) in [("small", 10), ("large", 100), ("large", 200)] {
        drop(tracked.allocate(&Request::new(size).label(label))?);
    }
    drop(AllocGuard::new(&tracked, &Request::new(999).label("freed"))?);
    drop(tracked);
    let seen = seen.lock().expect("no panic");
    let groups: Vec<_> = seen.iter().map(|l| (l.label.as_deref(), l.blocks, l.bytes)).collect();
    assert_eq!(groups, [(Some("large"), 2, 300), (Some("small"), 1, 10)]);
    assert!(seen[0].backtrace.as_ref().is_some_and(|trace| trace.contains("leaks_are_reported")));
    Ok(())
}

#[test]
fn new_and_freed_blocks_hold_known_bytes() -> Outcome {
    let debugging = Debugging::new(host_pool()?);
    let block = AllocGuard::new(&debugging, &Request::new(1001))?;
    let at = start(&block);
    // SAFETY: the block was filled, and the pool keeps its memory after the free.
    unsafe {
        assert!(all_are(at, 1001, Debugging::FRESH));
        drop(block);
        assert!(all_are(at, 1001, Debugging::FREED));
    }
    Ok(())
}

#[test]
fn writes_outside_a_block_are_reported_as_values() -> Outcome {
    let debugging = Debugging::new(host_pool()?);
    for offset in [-64, -1, 1001, 1064] {
        let block = AllocGuard::zeroed(&debugging, &Request::new(1001).align(512).label("w"))?;
        debugging.verify()?;
        // SAFETY: the byte lies in a guard.
        unsafe { start(&block).offset(offset).write(0) };
        assert!(matches!(debugging.verify(), Err(Error::Corrupt(why)) if why.contains("\"w\"")));
        drop(block);
        let found = debugging.take_violations();
        let found: Vec<_> = found.iter().map(|v| (v.offset, v.size, v.changed)).collect();
        assert_eq!(found, [(offset as i64, 1001, 1)]);
    }
    Ok(())
}

#[test]
fn the_guard_moves_as_a_block_grows() -> Outcome {
    let debugging = Debugging::new(host_pool()?);
    if debugging.backend().paging().is_none() {
        eprintln!("skipped: this system's CPU back end has no paging");
        return Ok(());
    }
    let block = debugging.allocate_growable(&Request::new(100), 1 << 24)?;
    let mut block = AllocGuard::from_block(&debugging, block);
    block.grow(1 << 24)?;
    // SAFETY: the block was filled, and the byte after it lies in a guard.
    unsafe {
        assert!(all_are(start(&block), 1 << 24, Debugging::FRESH));
        start(&block).add(1 << 24).write(0);
    }
    drop(block);
    assert_eq!(debugging.take_violations().iter().map(|v| v.offset).collect::<Vec<_>>(), [1 << 24]);
    Ok(())
}

#[test]
fn a_freed_block_that_a_capture_or_a_freeze_holds_keeps_its_bytes() -> Outcome {
    let debugging = Debugging::new(host_pool()?);
    let captured = AllocGuard::zeroed(&debugging, &Request::new(1000))?;
    let frozen = AllocGuard::zeroed(&debugging, &Request::new(1000))?;
    let starts = [start(&captured), start(&frozen)];
    let mut capture = Capture::begin(&debugging, Stream::DEFAULT)?;
    debugging.mark_used(&captured, Stream::DEFAULT)?;
    capture.end();
    drop(captured);
    debugging.freeze()?;
    drop(frozen);
    // SAFETY: both were zeroed, and are held.
    assert!(starts.iter().all(|&at| unsafe { all_are(at, 1000, 0) }));
    Ok(())
}

#[test]
fn debugging_waits_for_other_streams_but_never_inside_a_capture() -> Outcome {
    let device = NullDevice::builder().manual_fences().build()?;
    let debugging = Debugging::new(Pool::builder(&device).build()?);
    let other = device.create_stream()?;
    let block = AllocGuard::new(&debugging, &Request::new(1000))?;
    debugging.mark_used(&block, other)?;
    let fence = device.record(other)?.expect("manual fences");
    drop(block);
    assert!(device.poll(fence)?);

    let earlier = AllocGuard::new(&debugging, &Request::new(1000).stream(other))?;
    let _capture = Capture::begin(&debugging, Stream::DEFAULT)?;
    let waits = device.counts().waits;
    drop((earlier, AllocGuard::new(&debugging, &Request::new(1000))?));
    assert_eq!(device.counts().waits, waits);
    Ok(())
}

#[test]
fn a_guard_frees_unless_released() -> Outcome {
    let pool = host_pool()?;
    drop(AllocGuard::new(&pool, &Request::new(100))?);
    let kept = AllocGuard::new(&pool, &Request::new(7))?.release();
    assert_eq!(pool.stats().live, 7);
    Ok(pool.deallocate(kept)?)
}

#[test]
fn reset_succeeds_after_a_guard_of_size_zero() -> Outcome {
    for wrap in STACKS.into_iter().chain([(|pool| pool) as Wrap]) {
        let allocator = wrap(host_pool()?);
        drop(AllocGuard::new(&allocator, &Request::new(0))?);
        allocator.reset()?;
    }
    Ok(())
}

unsafe extern "C" {
    fn malloc(size: usize) -> *mut u8;
    fn free(pointer: *mut u8);
}

#[test]
fn malloc_and_free_make_an_allocator_that_conforms_and_can_be_pooled() -> Outcome {
    static BYTES: AtomicI64 = AtomicI64::new(0);
    // SAFETY: `malloc` gives host memory, which stays valid until `free`.
    let make = || unsafe {
        Direct::from_fns(
            Arc::new(Heap::aligned()),
            |size, _| {
                BYTES.fetch_add(size as i64, Relaxed);
                Ok(malloc(size))
            },
            |pointer, size, _| {
                BYTES.fetch_sub(size as i64, Relaxed);
                free(pointer);
            },
        )
    };
    check_backend(make().backend())?;
    check_allocator(|| Ok(make()))?;
    check_allocator(|| Pool::builder(make().backend()).build())?;
    assert_eq!(BYTES.load(Relaxed), 0);
    Ok(())
}

#[test]
fn a_null_pointer_is_out_of_memory() {
    let device = Arc::new(Heap::aligned());
    // SAFETY: no memory is ever given.
    let full = unsafe { Direct::from_fns(device, |_, _| Ok(std::ptr::null_mut()), |_, _, _| ()) };
    assert!(matches!(full.allocate(&Request::new(1)), Err(Error::OutOfMemory(_))));
}

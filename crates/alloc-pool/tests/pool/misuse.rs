//! Bad requests, awkward handlers and odd orders of dropping.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::{
    Allocator, Backend, Block, Capture, Error, ExtentState, ForeignBlock, Request, Result, Stats,
    Stream,
};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

#[test]
fn absurd_requests_reach_no_device() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, _| {
            for size in [u64::MAX, u64::MAX - 255, (1 << 63) + 1] {
                assert!(matches!(take(pool, size), Err(Error::TooLarge { .. })));
                assert!(pool.allocate_growable(&Request::new(1), size).is_err());
            }
            for align in [0, 3, 1 << 63] {
                assert!(matches!(
                    pool.allocate(&Request::new(1).align(align)),
                    Err(Error::Invalid(_))
                ));
            }
            assert_eq!(device.counts().calls, 0);
            cycle(pool, KIB)
        },
    )
}

#[test]
fn another_pools_block_is_refused() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, _, policy| {
            let other = Pool::builder(null().build()?).policy(policy).build()?;
            let (own, block) = (take(&other, KIB)?, take(pool, KIB)?);
            let block = other.deallocate(block).expect_err("a foreign block").into_block();
            assert_eq!((pool.stats().active, other.stats().active), (1, 1));
            free(&other, [own])?;
            other.verify()?;
            free(pool, [block])
        },
    )
}

#[test]
fn an_empty_block_does_not_hold_up_a_reset() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, _| {
            cycle(pool, 0)?;
            pool.reset()?;
            assert_eq!(device.counts().calls, 0);
            Ok(())
        },
    )
}

#[derive(Debug)]
struct Adaptor(Pool);

// SAFETY: it only forwards.
unsafe impl Allocator for Adaptor {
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
}

#[test]
fn freeze_and_reset_reach_through_an_adaptor() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, _| {
            let adaptor = Adaptor(pool.clone());
            let block = take(pool, MIB)?;
            adaptor.freeze()?;
            assert!(matches!(take(pool, KIB), Err(Error::Frozen)));
            assert!(matches!(adaptor.reset(), Err(Error::Busy { active: 1 })));
            free(pool, [block])?;
            adaptor.reset()?;
            assert!(pool.is_frozen());
            assert_eq!((pool.stats().allocations, device.counts().releases), (0, 0));
            adaptor.unfreeze();
            assert_eq!(device.counts().reserved, 0);
            Ok(())
        },
    )
}

#[test]
fn a_reset_inside_a_capture_drops_the_cache_when_the_scope_ends() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, device, _| {
            cycle(pool, MIB)?;
            let mut capture = Capture::begin(pool, Stream::DEFAULT)?;
            pool.reset()?;
            assert_eq!(device.counts().releases, 0);
            capture.end();
            assert_eq!(device.counts().reserved, 0);
            Ok(())
        },
    )
}

#[test]
fn a_handler_may_free_read_allocate_and_panic() -> Result<()> {
    for policy in pools() {
        let victim = Arc::new(Mutex::new(None::<(Pool, Block)>));
        let shared = victim.clone();
        let builder = Pool::builder(null().build()?).policy(policy).limit(8 * MIB);
        let pool = builder
            .on_out_of_memory(move |report| {
                let victim = shared.lock().expect("not poisoned").take();
                let (pool, block) = victim.expect("nothing is left to free");
                assert_eq!(pool.stats().live, report.stats.live);
                assert_out_of_memory(take(&pool, 8 * MIB));
                pool.deallocate(block).is_ok()
            })
            .build()?;
        *victim.lock().expect("not poisoned") = Some((pool.clone(), take(&pool, 8 * MIB)?));
        let block = take(&pool, 8 * MIB)?;
        assert_out_of_memory(take(&pool, 8 * MIB));
        free(&pool, [block])?;
        cycle(&pool, 8 * MIB)?;
        pool.verify()?;
    }
    Ok(())
}

/// Owns a block and keeps its pool alive.
struct Guard(Pool, Option<Block>);

impl Drop for Guard {
    fn drop(&mut self) {
        free(&self.0, self.1.take()).expect("its own block");
    }
}

#[test]
fn handles_drop_in_any_order_and_in_a_thread_local() -> Result<()> {
    thread_local!(static KEPT: RefCell<Vec<Box<dyn Send>>> = const { RefCell::new(Vec::new()) });
    for policy in Policy::all() {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let device = null().manual_fences().build()?;
            let pool = Pool::builder(&device).policy(policy).build()?;
            let guard = Guard(pool.clone(), Some(take(&pool, MIB)?));
            let mut handles: [Option<Box<dyn Send>>; 3] =
                [Some(Box::new(device.clone())), Some(Box::new(pool)), Some(Box::new(guard))];
            let ordered = order.into_iter().filter_map(|index| handles[index].take()).collect();
            std::thread::spawn(|| KEPT.set(ordered)).join().expect("no panic");
            assert_eq!((device.counts().regions, Arc::strong_count(&device)), (0, 1));
        }
    }
    Ok(())
}

#[test]
fn a_pool_dropped_under_a_live_block_leaks_its_region() -> Result<()> {
    for policy in Policy::all() {
        let device = null().build()?;
        let block = take(&Pool::builder(&device).policy(policy).build()?, MIB)?;
        assert!(Extent::of(&block).is_backed(&device));
    }
    Ok(())
}

#[test]
fn a_handler_can_spill_into_a_pool_that_needs_its_own_handler() -> Result<()> {
    let asked = Arc::new(AtomicBool::new(false));
    let note = asked.clone();
    let last_resort = move |_: &_| note.swap(true, Relaxed);
    let full = || null().on_call(|_| Err(Error::DeviceFull(0))).build();
    let host = Pool::builder(full()?).on_out_of_memory(last_resort).build()?;
    let spill = move |_: &_| take(&host, MIB).is_ok();
    let pool = Pool::builder(full()?).on_out_of_memory(spill).build()?;
    assert_out_of_memory(take(&pool, MIB));
    assert!(asked.load(Relaxed));
    Ok(())
}

#[test]
fn a_panic_in_the_pools_drop_stays_there_and_spares_live_blocks() -> Result<()> {
    for policy in pools() {
        let armed = Arc::new(AtomicBool::new(false));
        let is_armed = armed.clone();
        let hook = move |_| if is_armed.load(Relaxed) { panic!("on purpose") } else { Ok(()) };
        let device = null().manual_fences().on_call(hook).build()?;
        let pool = Pool::builder(&device).policy(policy).build()?;
        let block = take(&pool, MIB)?;
        let place = Extent::of(&block);
        cycle(&pool, 8 * MIB)?;
        armed.store(true, Relaxed);
        drop(pool);
        assert_eq!(Extent::of(&block), place);
        assert!(place.is_backed(&device));
    }
    Ok(())
}

#[test]
fn a_frozen_pools_snapshot_agrees_with_its_stats() -> Result<()> {
    each(pools(), std::convert::identity, |pool, _, _| {
        cycle(pool, 2 * MIB)?;
        pool.freeze()?;
        let extents = pool.snapshot()?.regions.into_iter().flat_map(|region| region.extents);
        let held: u64 = extents.filter(|e| e.state == ExtentState::Held).map(|e| e.size).sum();
        assert_eq!((held, pool.stats().held), (2 * MIB, 2 * MIB));
        Ok(())
    })
}

#[test]
fn odd_devices_and_roundings_serve_all_that_a_region_holds() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let huge = (1 << 60) + 1;
    for (alignment, most) in [(1, 1), (1, 7), (1, 5000), (256, 100), (256, 700), (1, huge)] {
        let builder = || null().fixed().alignment(alignment).max_region(most).capacity(u64::MAX);
        let new = |policy| Ok::<_, Error>(Pool::builder(builder().build()?).policy(policy));
        let mut all: Vec<_> = pools().into_iter().map(new).collect::<Result<_>>()?;
        for granularity in [1, 3, 1000, 1 << 63, u64::MAX] {
            all.push(new(Policy::Bucket)?.granularity(granularity));
        }
        all.push(new(Policy::Pow2)?.steps(1 << 31));
        let largest = most.min(1 << 60) / alignment * alignment;
        for pool in all {
            let (pool, mut live) = (pool.build()?, Vec::new());
            assert!(matches!(take(&pool, largest + 1), Err(Error::TooLarge { .. })));
            for _ in 0..largest.min(1) * 100 {
                let block = take(&pool, (largest >> rng.u32(..4)).max(1))?;
                let (place, room) =
                    (Extent::of(&block), block.location().map(|at| at.region.size()));
                assert!(Some(place.end) <= room);
                assert!(!live.iter().any(|other| Extent::of(other).overlaps(place)));
                live.push(block);
                free(&pool, live.split_off(rng.usize(..=live.len().min(2))))?;
                pool.verify()?;
            }
            free(&pool, live)?;
        }
    }
    Ok(())
}

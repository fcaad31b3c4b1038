//! How much a pool takes from its device, and when it gives it back.

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Error, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

#[test]
fn the_cache_makes_way_under_a_limit() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, _| {
            pool.set_limit(Some(GIB))?;
            cycle(pool, 512 * MIB)?;
            cycle(pool, 768 * MIB)?;
            assert!(device.counts().peak_reserved <= GIB);
            Ok(())
        },
    )
}

#[test]
fn the_cache_makes_way_on_a_full_device() -> Result<()> {
    each(
        Policy::all(),
        |device| device.capacity(GIB),
        |pool, _, _| {
            cycle(pool, 512 * MIB)?;
            cycle(pool, 768 * MIB)
        },
    )
}

#[test]
fn ever_growing_sizes_leave_no_dead_cache() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, _, policy| {
            let mut last = None;
            for n in 1..=4096 {
                free(pool, last.replace(take(pool, n * 32 * KIB)?))?;
            }
            free(pool, last)?;
            let stats = pool.stats();
            // A size class may double a block, and then keeps its cache on top.
            assert!(stats.peak_reserved < 2 * stats.peak_live || !fits_best(policy), "{stats}");
            assert!(stats.reserved <= stats.max_cached.unwrap_or(2 * stats.peak_live), "{stats}");
            (0..1000).try_for_each(|_| cycle(pool, 4 * MIB))?;
            assert!(pool.stats().hits - stats.hits >= 999);
            Ok(())
        },
    )
}

#[test]
fn small_keepers_do_not_pin_a_huge_hole() -> Result<()> {
    each(
        tight(Policy::all()),
        |device| device.capacity(16 * GIB),
        |pool, device, _| {
            cycle(pool, 11 * GIB)?;
            let mut request = Request::new(16 * MIB);
            request.long_lived = !is_paged(pool);
            let kept: Vec<_> = (0..30).map(|_| pool.allocate(&request)).collect::<Result<_>>()?;
            cycle(pool, 11 * GIB)?;
            assert!(kept.iter().all(|block| Extent::of(block).is_backed(device)));
            free(pool, kept)
        },
    )
}

#[test]
fn trim_leaves_the_device_empty() -> Result<()> {
    each(
        Policy::all(),
        |device| device.manual_fences(),
        |pool, device, _| {
            cycle(pool, 4_000_000)?;
            let reserved = device.counts().reserved;
            assert_eq!(pool.trim()?, reserved);
            assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
            Ok(())
        },
    )
}

#[test]
fn a_pool_starts_small_and_ends_with_few_regions() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, policy| {
            assert_eq!(device.counts().calls, 0);
            let first = take(pool, KIB)?;
            assert!(device.counts().reserved <= 4 * MIB);
            let rest = take_many(pool, 16_384, 64 * KIB)?;
            assert!(device.counts().regions < 100 || !fits_best(policy));
            free(pool, rest.into_iter().chain([first]))
        },
    )
}

#[test]
fn a_device_may_refuse_regions_that_it_advertises() -> Result<()> {
    let refuse = |call| match call {
        Call::Acquire(size) | Call::Reserve(size) if size > 2 * GIB => Err(Error::DeviceFull(size)),
        _ => Ok(()),
    };
    each(
        Policy::all(),
        |device| device.max_region(4 * GIB).on_call(refuse),
        |pool, _, _| free(pool, take_many(pool, 30, 100 * MIB)?),
    )
}

#[test]
fn a_block_beyond_the_largest_region_is_too_large() -> Result<()> {
    each(
        Policy::all(),
        |device| device.max_region(256 * MIB),
        |pool, _, _| {
            let Err(Error::TooLarge { size, largest, .. }) = take(pool, 392 * MIB) else {
                panic!("expected \"too large\"");
            };
            assert_eq!((size, largest), (392 * MIB, 256 * MIB));
            cycle(pool, 256 * MIB)
        },
    )
}

#[test]
fn a_lowered_limit_releases_the_cache_and_stops_growth() -> Result<()> {
    each(
        Policy::all(),
        |device| device.manual_fences(),
        |pool, device, _| {
            let kept = take(pool, 32 * MIB)?;
            free(pool, take_many(pool, 8, 16 * MIB)?)?;
            pool.set_limit(Some(64 * MIB))?;
            assert!(device.counts().reserved <= 64 * MIB);
            pool.set_limit(Some(MIB))?;
            assert_eq!(device.counts().reserved, 32 * MIB);
            assert_out_of_memory(take(pool, KIB));
            assert_eq!(device.counts().reserved, 32 * MIB);
            free(pool, [kept])
        },
    )
}

#[test]
fn the_cache_cap_evicts_the_oldest_first() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, device, _| {
            pool.set_max_cached(Some(16 * MIB))?;
            let (mut freed, mut kept) = (Vec::new(), Vec::new());
            for _ in 0..4 {
                freed.push(take(pool, 8 * MIB)?);
                kept.push(take(pool, 8 * MIB)?);
            }
            let places: Vec<_> = freed.iter().map(Extent::of).collect();
            free(pool, freed)?;
            let backed: Vec<_> = places.iter().map(|place| place.is_backed(device)).collect();
            assert_eq!(backed, [false, false, true, true]);
            free(pool, kept)
        },
    )
}

#[test]
fn the_cache_cap_holds_after_a_failed_request() -> Result<()> {
    each(
        pools(),
        |device| device.manual_fences().capacity(GIB),
        |pool, device, _| {
            pool.set_max_cached(Some(0))?;
            let block = take(pool, 8 * MIB)?;
            pool.mark_used(&block, Stream::new(1))?;
            free(pool, [block])?;
            device.finish_all();
            assert_out_of_memory(take(pool, 2 * GIB));
            assert_eq!(pool.stats().cached, 0);
            Ok(())
        },
    )
}

#[test]
fn distinct_sizes_leave_nothing_behind_without_a_cache() -> Result<()> {
    each(
        Policy::all(),
        |device| device,
        |pool, device, _| {
            pool.set_max_cached(Some(0))?;
            (1..=20_000).try_for_each(|n| cycle(pool, n * 256))?;
            assert_eq!((pool.stats().cached_blocks, device.counts().regions), (0, 0));
            Ok(())
        },
    )
}

#[test]
fn out_of_memory_gives_the_request_the_stats_and_the_largest_label() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, _, _| {
            pool.set_limit(Some(64 * MIB))?;
            let small = pool.allocate(&Request::new(8 * MIB).label("weights"))?;
            let large = pool.allocate(&Request::new(32 * MIB).label("kv-cache"))?;
            let Err(Error::OutOfMemory(report)) = take(pool, 32 * MIB) else { panic!("it fitted") };
            assert_eq!((report.size, report.stats.live), (32 * MIB, 40 * MIB));
            assert_eq!(report.stats.limit, Some(64 * MIB));
            assert_eq!(report.largest_label, Some(("kv-cache".into(), 32 * MIB)));
            free(pool, [small, large])
        },
    )
}

#[test]
fn best_fit_takes_the_smallest_hole_that_fits() -> Result<()> {
    const ALL: u64 = 64 * MIB;
    let mut rng = fastrand::Rng::with_seed(7);
    let pool = Pool::builder(null().fixed().build()?).policy(Policy::BestFit).limit(ALL).build()?;
    cycle(&pool, ALL)?;
    let mut live = Vec::new();
    for _ in 0..5000 {
        if live.len() > rng.usize(..300) {
            free(&pool, [live.remove(rng.usize(..live.len()))])?;
            continue;
        }
        let size = 256 * [rng.u64(1..8), rng.u64(1000..1040), rng.u64(1..4000)][rng.usize(..3)];
        let starts = [0].into_iter().chain(live.iter().map(|block| Extent::of(block).end));
        let ends = live.iter().map(|block| Extent::of(block).start).chain([ALL]);
        let holes: Vec<_> = starts.zip(ends).filter(|(start, end)| end - start >= size).collect();
        let Some(least) = holes.iter().map(|(start, end)| end - start).min() else {
            assert_out_of_memory(take(&pool, size));
            continue;
        };
        let block = take(&pool, size)?;
        let start = Extent::of(&block).start;
        assert!(holes.contains(&(start, start + least)), "{size} at {start}, among {holes:?}");
        live.insert(live.partition_point(|other| Extent::of(other).start < start), block);
    }
    free(&pool, live)
}

#[test]
fn a_frozen_pool_counts_its_cache_as_held() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, device, _| {
            let block = take(pool, 2 * MIB)?;
            pool.freeze()?;
            free(pool, [block])?;
            assert_eq!((pool.stats().held, pool.stats().cached), (2 * MIB, 0));
            balanced(pool, device)?;
            pool.unfreeze();
            assert_eq!((pool.stats().held, pool.stats().cached), (0, 2 * MIB));
            Ok(())
        },
    )
}

//! Idle pages that do not lie side by side serve a large request, with no wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{
    Backend, Block, Capture, Error, ExtentState, PagingMode, Request, Result, Reuse, Stream,
};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

/// Leaves four holes of 8 MiB between the live blocks of 2 MiB that it returns.
fn fragment(pool: &Pool) -> Result<Vec<Block>> {
    let (mut holes, mut walls) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        holes.push(take(pool, 8 * MIB)?);
        walls.push(take(pool, 2 * MIB)?);
    }
    free(pool, holes).map(|()| walls)
}

/// Runs `case` on fragmented pools whose stream is busy, and checks that they end up empty.
fn fragmented(
    shape: impl Fn(NullBuilder) -> NullBuilder,
    case: impl Fn(&Pool, &Device) -> Result<()>,
) -> Result<()> {
    for policy in pools().into_iter().filter(|policy| policy.has_paging()) {
        let device = shape(null().manual_fences()).build()?;
        let pool = Pool::builder(&device).policy(policy).build()?;
        let walls = fragment(&pool)?;
        case(&pool, &device)?;
        balanced(&pool, &device)?;
        free(&pool, walls)?;
        drop(pool);
        let counts = device.counts();
        assert_eq!([counts.reserved, counts.regions, counts.mappings], [0; 3], "{policy}");
    }
    Ok(())
}

#[test]
fn holes_serve_a_larger_block_with_no_wait_and_the_next_time_with_no_call() -> Result<()> {
    for limit in [None, Some(44 * MIB)] {
        fragmented(
            |device| device,
            |pool, device| {
                pool.set_limit(limit)?;
                cycle(pool, 35 * MIB)?;
                let first = device.counts();
                assert_eq!((first.peak_reserved, first.waits, first.releases), (44 * MIB, 0, 0));
                [35, 20, 9].into_iter().try_for_each(|mib| cycle(pool, mib * MIB))?;
                assert_eq!(device.counts(), first);
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn a_stitched_block_takes_its_bytes_at_home_too() -> Result<()> {
    fragmented(
        |device| device,
        |pool, device| {
            let stitched = pool.allocate(&Request::new(20 * MIB).label("wide"))?;
            let rest = take_many(pool, 12, MIB)?;
            assert_eq!(device.counts().reserved, 40 * MIB);
            assert!(
                !rest.iter().any(|block| Extent::of(block).collides(Extent::of(&stitched), device))
            );
            let extents = pool.snapshot()?.regions.into_iter().flat_map(|region| region.extents);
            let wide: Vec<_> = extents.filter(|extent| extent.label.is_some()).collect();
            assert!(wide.iter().all(|extent| extent.state == ExtentState::Live));
            assert_eq!((wide.len(), wide.iter().map(|extent| extent.size).sum()), (3, 20 * MIB));
            free(pool, rest.into_iter().chain([stitched]))
        },
    )
}

#[test]
fn the_free_ends_of_shared_pages_count_but_no_page_is_in_a_stitch_twice() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).build()?;
    // The pin lies in the middle of the third page.
    let [front, pin, back, wall] =
        [5 * MIB - KIB, 2 * KIB, 5 * MIB - KIB, 2 * MIB].map(|n| take(&pool, n).unwrap());
    free(&pool, [front, back])?;
    let block = take(&pool, 10 * MIB + MIB / 2)?;
    assert_eq!(device.counts().reserved, 14 * MIB);
    free(&pool, [block, pin])?;
    cycle(&pool, 12 * MIB)?;
    assert_eq!(device.counts().reserved, 14 * MIB);
    balanced(&pool, &device)?;
    free(&pool, [wall])
}

#[test]
fn no_mapping_goes_under_queued_work() -> Result<()> {
    let ways: [fn(&Pool) -> Result<()>; 3] = [
        |pool| pool.trim().map(drop),
        |pool| pool.set_limit(Some(8 * MIB)),
        |pool| pool.set_max_cached(Some(0)),
    ];
    for release in ways {
        let busy = Arc::new(AtomicBool::new(false));
        let watch = || {
            let busy = busy.clone();
            move |call| {
                assert!(!(matches!(call, Call::Decommit(_)) && busy.load(Relaxed)));
                busy.fetch_and(!matches!(call, Call::Wait(_)), Relaxed);
                Ok(())
            }
        };
        fragmented(
            |device| device.on_call(watch()),
            |pool, device| {
                cycle(pool, 32 * MIB)?;
                busy.store(true, Relaxed);
                release(pool)?;
                assert_eq!((device.counts().reserved, device.counts().mappings), (8 * MIB, 4));
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn trim_takes_idle_pages_out_of_a_stitch_that_has_a_live_block() -> Result<()> {
    fragmented(
        |device| device,
        |pool, device| {
            cycle(pool, 32 * MIB)?;
            let block = take(pool, 12 * MIB)?;
            assert_eq!(pool.trim()?, 20 * MIB);
            assert!(Extent::of(&block).is_backed(device));
            free(pool, [block, take(pool, 32 * MIB)?])
        },
    )
}

#[test]
fn a_graph_keeps_the_stitch_of_a_block_that_it_freed() -> Result<()> {
    fragmented(
        |device| device,
        |pool, device| {
            let mut capture = Capture::begin(pool, Stream::DEFAULT)?;
            let block = take(pool, 32 * MIB)?;
            let place = Extent::of(&block);
            free(pool, [block])?;
            capture.end();
            pool.trim()?;
            assert!(place.is_backed(device));
            assert_eq!(device.counts().peak_reserved, 40 * MIB);
            drop(capture);
            assert_eq!(pool.trim()?, 32 * MIB);
            Ok(())
        },
    )
}

#[test]
fn a_device_that_fills_during_a_stitch_or_a_move_gives_out_of_memory_and_leaks_nothing()
-> Result<()> {
    for (mode, allowed) in
        [PagingMode::Stitch, PagingMode::Move].into_iter().flat_map(|m| [0, 3].map(|n| (m, n)))
    {
        let left = Arc::new(AtomicU64::new(u64::MAX));
        let maps = left.clone();
        let fill = move |call| match call {
            Call::Map(size) => maps
                .fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1))
                .map(drop)
                .map_err(|_| Error::DeviceFull(size)),
            _ => Ok(()),
        };
        let device = null().manual_fences().on_call(fill).build()?;
        let pool = Pool::builder(&device).paging(mode).limit(40 * MIB).build()?;
        let walls = fragment(&pool)?;
        left.store(allowed, Relaxed);
        assert_out_of_memory(take(&pool, 32 * MIB));
        balanced(&pool, &device)?;
        left.store(u64::MAX, Relaxed);
        cycle(&pool, 32 * MIB)?;
        free(&pool, walls)?;
        pool.trim()?;
        assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
    }
    Ok(())
}

#[test]
fn a_device_with_no_addresses_for_a_stitch_grows_with_no_wait() -> Result<()> {
    fragmented(
        |device| device.max_regions(1),
        |pool, device| {
            cycle(pool, 32 * MIB)?;
            assert_eq!((device.counts().reserved, device.counts().waits), (72 * MIB, 0));
            Ok(())
        },
    )
}

#[test]
fn each_mode_does_what_it_says_and_gives_way_where_the_device_lacks_it() -> Result<()> {
    use PagingMode::{Move, Off, Stitch};
    // What it reserves with no limit, and its waits at the tightest one.
    for (mode, reserved, waits) in [(Stitch, 40, 0), (Move, 72, 1), (Off, 42, 1)] {
        for limit in [GIB, 40 * MIB] {
            let device = null().manual_fences().build()?;
            let pool = Pool::builder(&device).paging(mode).limit(limit).build()?;
            let walls = fragment(&pool)?;
            cycle(&pool, 32 * MIB)?;
            let counts = device.counts();
            assert_eq!((pool.stats().paging, counts.mappings > 0), (mode, mode != Off));
            assert!(
                if limit == GIB {
                    counts.reserved == reserved * MIB
                } else {
                    counts.waits == waits
                },
                "{mode}: {counts:?}"
            );
            free(&pool, walls)?;
        }
    }
    for (device, mode) in [(null(), Stitch), (null().anonymous(true), Move), (null().fixed(), Off)]
    {
        let device = device.build()?;
        assert_eq!(Pool::builder(&device).build()?.stats().paging, mode);
        assert_eq!(Pool::builder(&device).paging(Stitch).build()?.stats().paging, mode);
    }
    assert!(Pool::builder(null().build()?).policy(Policy::Pow2).paging(Off).build().is_err());
    Ok(())
}

#[test]
fn a_driver_that_refuses_paging_gets_whole_regions_and_the_stats_say_why() -> Result<()> {
    type Refuses = fn(Call) -> bool;
    let refusals: [(Refuses, _); 3] = [
        (|call| matches!(call, Call::Reserve(_)), "reserving addresses"),
        (|call| matches!(call, Call::Commit(_)), "making pages"),
        (|call| matches!(call, Call::Map(_)), "making pages"),
    ];
    for ((refuses, what), error) in refusals.into_iter().flat_map(|refusal| {
        [Error::DeviceFull(0), Error::Device("not permitted".into())].map(|error| (refusal, error))
    }) {
        let device = null()
            .on_call(move |call| if refuses(call) { Err(error.clone()) } else { Ok(()) })
            .build()?;
        let pool = Pool::builder(&device).build()?;
        free(&pool, fragment(&pool)?)?;
        let stats = pool.stats();
        assert_eq!((stats.paging, stats.failures), (PagingMode::Off, 0));
        assert!(stats.to_string().contains(what), "{stats}");
        let growable = pool.allocate_growable(&Request::new(MIB), GIB);
        assert!(matches!(growable, Err(Error::Unsupported(_))), "{growable:?}");
        balanced(&pool, &device)?;
        pool.trim()?;
        assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
    }
    Ok(())
}

#[test]
fn a_request_beyond_what_the_device_has_free_fails_at_once() -> Result<()> {
    for (mode, growable) in
        [(PagingMode::Stitch, false), (PagingMode::Move, false), (PagingMode::Stitch, true)]
    {
        let device = null().capacity(80 * GIB).build()?;
        let _other_process = device.acquire(40 * GIB, 256)?;
        let (pool, request) =
            (Pool::builder(&device).paging(mode).build()?, Request::new(41 * GIB));
        assert_out_of_memory(if growable {
            pool.allocate_growable(&request, 64 * GIB)
        } else {
            pool.allocate(&request)
        });
        assert!(device.counts().calls <= 10, "{:?}", device.counts());
        assert_eq!(pool.stats().paging, mode);
        cycle(&pool, 40 * GIB)?;
    }
    Ok(())
}

#[test]
fn handles_grow_with_the_pool_and_still_meet_a_limit_exactly() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).limit(80 * GIB + 2 * MIB).build()?;
    let mut blocks = take_many(&pool, 1280, 64 * MIB)?;
    assert!(device.counts().mappings <= 4096, "{:?}", device.counts());
    blocks.push(take(&pool, 2 * MIB)?);
    assert_out_of_memory(take(&pool, 1));
    assert_eq!(device.counts().peak_reserved, 80 * GIB + 2 * MIB);
    free(&pool, blocks)
}

#[test]
fn mappings_and_addresses_stay_bounded_over_random_large_sizes() -> Result<()> {
    // Once with a stream that keeps up, and once with one that never finishes.
    for (steps, finishes) in [(100_000, true), (10_000, false)] {
        let device = null().manual_fences().build()?;
        let pool = Pool::builder(&device).build()?;
        let (mut rng, mut live) = (fastrand::Rng::with_seed(3), Vec::new());
        for step in 0..steps {
            if live.len() == 24 {
                free(&pool, [live.swap_remove(rng.usize(..24))])?;
            }
            live.push(take(&pool, rng.u64(MIB..48 * MIB))?);
            if finishes && step % 16 == 0 {
                device.finish_all();
            }
            let counts = device.counts();
            assert!(
                counts.mappings < 20_000 && counts.regions < 2000 && counts.waits == 0,
                "{counts:?}"
            );
            assert!(finishes || counts.releases == 0, "a stitch went under queued work");
        }
        let stats = pool.stats();
        assert!(
            !finishes || stats.peak_reserved < stats.peak_live + stats.peak_live / 10,
            "{stats}"
        );
        balanced(&pool, &device)?;
        free(&pool, live)?;
    }
    Ok(())
}

#[test]
fn a_device_that_is_merely_full_does_not_turn_paging_off() -> Result<()> {
    let device = null().capacity(GIB).build()?;
    let _other_process = device.acquire(GIB - MIB, 256)?;
    let pool = Pool::builder(&device).build()?;
    assert_out_of_memory(take(&pool, KIB));
    assert_eq!(pool.stats().paging, PagingMode::Stitch);
    Ok(())
}

#[test]
fn small_blocks_between_large_ones_pin_few_handles() -> Result<()> {
    const LIMIT: u64 = 40 * GIB;
    for (is_used, small) in [false, true].map(|u| [4 * KIB, 300_000, MIB].map(|s| (u, s))).concat()
    {
        let pool = Pool::builder(null().build()?).limit(LIMIT).build()?;
        free(&pool, take_many(&pool, if is_used { 40 } else { 0 }, GIB)?)?;
        let pairs = (0..800).map(|_| Ok((take(&pool, small)?, take(&pool, 50_000_000)?)));
        let (mut kept, large): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        free(&pool, large)?;
        kept.extend(std::iter::from_fn(|| take(&pool, 256 * MIB).ok()));
        let live = pool.stats().live;
        assert!(live > LIMIT * 9 / 10, "{live} with blocks of {small}, used before: {is_used}");
        free(&pool, kept)?;
    }
    Ok(())
}

#[test]
fn a_stitch_that_the_driver_will_not_unmap_fails_each_trim_and_no_request() -> Result<()> {
    let failures = Arc::new(AtomicU64::new(0));
    let left = failures.clone();
    let stick = move |call| match call {
        Call::Decommit(_) if left.load(Relaxed) > 0 => Err(Error::Device("stuck".into())),
        _ => Ok(()),
    };
    let pool = Pool::builder(null().on_call(stick).build()?).build()?;
    let mut kept = fragment(&pool)?;
    cycle(&pool, 32 * MIB)?;
    kept.extend(take_many(&pool, 4, 8 * MIB)?);
    failures.store(1, Relaxed);
    for _ in 0..2 {
        assert!(matches!(pool.trim(), Err(Error::Device(_))));
        kept.push(take(&pool, 2 * MIB)?);
    }
    failures.store(0, Relaxed);
    free(&pool, kept)?;
    pool.trim().map(|_| assert_eq!(pool.stats().reserved, 0))
}

#[test]
fn running_out_among_pinned_handles_names_the_mode_that_would_fit() -> Result<()> {
    for mode in [PagingMode::Stitch, PagingMode::Move] {
        let pool = Pool::builder(null().build()?).paging(mode).limit(32 * GIB).build()?;
        cycle(&pool, 32 * GIB)?;
        let pairs = (0..512).map(|_| Ok((take(&pool, 32 * MIB)?, take(&pool, 32 * MIB)?)));
        let (mut kept, holes): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        free(&pool, holes)?;
        match take(&pool, GIB) {
            Ok(block) => kept.push(block),
            Err(error) => assert!(error.to_string().contains("paging=move"), "{error}"),
        }
        assert_eq!(kept.len(), 512 + usize::from(mode == PagingMode::Move));
        free(&pool, kept)?;
    }
    Ok(())
}

#[test]
fn host_pages_move_before_the_pool_grows_and_it_grows_for_the_rest() -> Result<()> {
    let device = null().anonymous(true).reuse(Reuse::Immediate).build()?;
    let pool = Pool::builder(&device).build()?;
    let mut kept = fragment(&pool)?;
    kept.push(take(&pool, 24 * MIB)?);
    assert_eq!(device.counts().peak_reserved, 40 * MIB);
    kept.push(take(&pool, 24 * MIB)?);
    assert_eq!((device.counts().peak_reserved, device.counts().waits), (56 * MIB, 0));
    balanced(&pool, &device)?;
    free(&pool, kept)
}

//! One limit over several pools.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::{Backend, Budget, Capture, Error, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

fn tags(device: &Device, budget: &Budget, policy: Policy) -> Result<[Pool; 2]> {
    let tag = |name| Pool::builder(device).policy(policy).budget(budget).tag(name).build();
    Ok([tag("weights")?, tag("cache")?])
}

#[test]
fn idle_memory_flows_to_the_pool_that_lacks_room_before_any_handler_runs() -> Result<()> {
    for (policy, by_limit) in Policy::all().into_iter().flat_map(|p| [(p, true), (p, false)]) {
        let [capacity, limit] = if by_limit { [GIB, 64 * MIB] } else { [64 * MIB, GIB] };
        let (device, budget) =
            (null().manual_fences().capacity(capacity).build()?, Budget::new(limit));
        let (pools, calls) = (tags(&device, &budget, policy)?, Arc::new(AtomicU32::new(0)));
        for pool in &pools {
            let calls = calls.clone();
            pool.on_out_of_memory(move |_| calls.fetch_add(1, Relaxed) == u32::MAX)?;
        }
        for turn in 0..8 {
            let pool = &pools[turn % 2];
            match pool.allocate_growable(&Request::new(64 * MIB), GIB) {
                Ok(block) if turn % 4 < 2 => free(pool, [block])?,
                other => free(pool, other.ok()).and_then(|()| cycle(pool, 64 * MIB))?,
            }
            assert_eq!(budget.reserved(), device.counts().reserved);
        }
        assert_eq!((calls.load(Relaxed), budget.peak_reserved()), (0, 64 * MIB), "{policy}");
    }
    Ok(())
}

#[test]
fn a_pool_takes_only_what_it_lacks_from_a_busy_one() -> Result<()> {
    let (device, budget) = (null().manual_fences().build()?, Budget::new(64 * MIB));
    let [weights, cache] = tags(&device, &budget, Policy::BestFit)?;
    cycle(&weights, 60 * MIB)?;
    cycle(&cache, 10 * MIB)?;
    assert_eq!((weights.stats().reserved, cache.stats().reserved), (54 * MIB, 10 * MIB));
    Ok(())
}

#[test]
fn with_no_limit_a_pool_that_has_gone_quiet_gives_way_with_no_wait() -> Result<()> {
    let (device, budget) = (null().manual_fences().build()?, Budget::default());
    let [weights, cache] = tags(&device, &budget, Policy::BestFit)?;
    let model = take(&weights, GIB)?;
    cycle(&weights, 4 * GIB)?;
    device.finish_all();
    cycle(&cache, 4 * GIB)?;
    assert!(budget.peak_reserved() <= 5 * GIB + 5 * GIB / 100, "{budget}");
    assert_eq!(device.counts().waits, 0);
    free(&weights, [model])
}

#[test]
fn pools_that_take_turns_with_room_for_both_soon_make_no_driver_call() -> Result<()> {
    let (device, budget) = (null().build()?, Budget::default());
    let pools = tags(&device, &budget, Policy::BestFit)?;
    let round = || pools.iter().try_for_each(|pool| free(pool, take_many(pool, 100, 8 * MIB)?));
    (0..2).try_for_each(|_| round())?;
    let warm = device.counts().calls;
    (0..4).try_for_each(|_| round())?;
    assert_eq!(device.counts().calls, warm);
    Ok(())
}

#[test]
fn another_pools_handler_helps_unless_the_pools_own_limit_is_in_the_way() -> Result<()> {
    let (device, budget) = (null().build()?, Budget::new(16 * MIB));
    let [weights, cache] = tags(&device, &budget, Policy::BestFit)?;
    let (entries, owner) = (Mutex::new(take_many(&cache, 6, 2 * MIB)?), cache.clone());
    cache.on_out_of_memory(move |report| {
        assert_eq!(report.stats.tag.as_deref(), Some("weights"));
        entries.lock().expect("a lock").pop().is_some_and(|entry| free(&owner, [entry]).is_ok())
    })?;
    weights.set_limit(Some(2 * MIB))?;
    let first = take(&weights, 2 * MIB)?;
    assert_out_of_memory(take(&weights, 2 * MIB));
    assert_eq!(cache.stats().live, 12 * MIB);
    weights.set_limit(None)?;
    cycle(&weights, 8 * MIB)?;
    assert_eq!(cache.stats().live, 6 * MIB);
    free(&weights, [first])?;
    cache.set_handler(None)
}

#[test]
fn lowering_the_limit_releases_in_every_pool_and_each_free_then_does() -> Result<()> {
    let (device, budget) = (null().manual_fences().build()?, Budget::default());
    let pools = tags(&device, &budget, Policy::BestFit)?;
    let live = take(&pools[0], 8 * MIB)?;
    pools.iter().try_for_each(|pool| cycle(pool, 2 * MIB))?;
    budget.set_limit(Some(4 * MIB))?;
    assert_eq!((budget.reserved(), pools[1].stats().limit), (8 * MIB, Some(4 * MIB)));
    assert_out_of_memory(take(&pools[1], MIB));
    free(&pools[0], [live])?;
    cycle(&pools[1], 4 * MIB)?;
    assert_eq!(device.counts().reserved, 4 * MIB);
    Ok(())
}

#[test]
fn stats_and_errors_name_the_tags() -> Result<()> {
    let (device, budget) = (null().build()?, Budget::new(16 * MIB));
    let [weights, cache] = tags(&device, &budget, Policy::BestFit)?;
    let model = take(&weights, 12 * MIB)?;
    let Err(Error::OutOfMemory(report)) = take(&cache, 6 * MIB) else { panic!("it cannot fit") };
    let text = report.to_string();
    assert!(text.starts_with(
        "out of memory on null in \"cache\": asked for 6 MiB under a limit of 16 MiB"
    ));
    assert!(text.ends_with("beside \"weights\": reserved 12 MiB, live 12 MiB"), "{text}");
    assert!(weights.stats().to_string().starts_with("\"weights\": reserved 12 MiB under a limit"));
    assert_eq!(budget.to_string().lines().count(), 3);
    drop(cache);
    assert_eq!(budget.stats(), [weights.stats()]);
    free(&weights, [model])
}

#[test]
fn threads_on_several_pools_never_pass_the_limit_and_are_never_refused_what_fits() -> Result<()> {
    let (device, budget) = (null().manual_fences().build()?, Budget::new(64 * MIB));
    let work = |policy, seed| {
        let pool = Pool::builder(&device).policy(policy).budget(&budget).build()?;
        let (mut rng, stream) = (fastrand::Rng::with_seed(seed), device.create_stream()?);
        (0..500)
            .try_for_each(|_| free(&pool, [take_on(&pool, rng.u64(1..=8) * 2 * MIB, stream)?]))?;
        pool.verify()
    };
    std::thread::scope(|scope| {
        let policies = [Policy::BestFit, Policy::BestFit, Policy::Bucket, Policy::Direct];
        let threads: Vec<_> =
            (0..).zip(policies).map(|(seed, p)| scope.spawn(move || work(p, seed))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    assert!(device.counts().peak_reserved <= 64 * MIB);
    assert_eq!(budget.reserved(), 0);
    Ok(())
}

#[test]
fn a_limit_of_its_own_that_is_not_whole_pages_calls_no_other_handler() -> Result<()> {
    let (device, budget) = (null().build()?, Budget::new(GIB));
    let bounded = Pool::builder(&device).budget(&budget).limit(5 * MIB).build()?;
    let (other, calls) =
        (Pool::builder(&device).budget(&budget).build()?, Arc::new(AtomicU32::new(0)));
    let count = calls.clone();
    other.on_out_of_memory(move |_| count.fetch_add(1, Relaxed) < 40)?;
    let _full = take(&bounded, 4 * MIB)?;
    assert!(take(&bounded, 2 * KIB).is_err());
    assert_eq!(calls.load(Relaxed), 0);
    Ok(())
}

#[test]
fn a_capture_takes_another_pools_idle_memory_and_never_waits_for_it() -> Result<()> {
    let (device, budget) = (null().manual_fences().build()?, Budget::new(16 * MIB));
    let member = || Pool::builder(&device).budget(&budget).build();
    let (graphs, other, stream) = (member()?, member()?, device.create_stream()?);
    let late = other.allocate(&Request::new(8 * MIB).stream(stream))?;
    free(&other, [take(&other, 8 * MIB)?])?;
    let _capture = Capture::begin(&graphs, Stream::DEFAULT)?;
    let waits = device.counts().waits;
    free(&other, [late])?;
    let _scratch = take(&graphs, 8 * MIB)?;
    assert!(take(&graphs, 8 * MIB).is_err());
    assert_eq!(device.counts().waits, waits);
    Ok(())
}

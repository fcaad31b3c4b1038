//! How long a pool goes on calling its out-of-memory handler.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::{AllocGuard, Budget, Error, Request, Result};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

fn guard(pool: &Pool, size: u64) -> Result<AllocGuard> {
    AllocGuard::new(pool, &Request::new(size))
}

/// Has the pool's handler drop these one at a time, and returns how often it is called.
fn evicting<T: Send + 'static>(pool: &Pool, entries: Vec<T>) -> Result<Arc<AtomicU32>> {
    let (calls, entries) = (Arc::new(AtomicU32::new(0)), Mutex::new(entries));
    let counter = calls.clone();
    pool.on_out_of_memory(move |_| {
        counter.fetch_add(1, Relaxed);
        entries.lock().expect("a lock").pop().is_some()
    })?;
    Ok(calls)
}

#[test]
fn a_handler_may_evict_forty_entries_that_share_one_prefix() -> Result<()> {
    for policy in Policy::all() {
        let pool = Pool::builder(null().build()?).policy(policy).limit(8 * MIB).build()?;
        let prefix = Arc::new(guard(&pool, 8 * MIB)?);
        let calls = evicting(&pool, vec![prefix; 40])?;
        cycle(&pool, 8 * MIB)?;
        assert_eq!(calls.load(Relaxed), 40, "{policy}");
    }
    Ok(())
}

#[test]
fn a_handler_may_free_in_a_pool_that_this_one_knows_nothing_of() -> Result<()> {
    let device = null().capacity(64 * MIB).build()?;
    let other = Pool::builder(&device).policy(Policy::Direct).build()?;
    let entries = (0..32).map(|_| guard(&other, 2 * MIB)).collect::<Result<_>>()?;
    let pool = Pool::builder(&device).build()?;
    let calls = evicting(&pool, entries)?;
    cycle(&pool, 40 * MIB)?;
    assert_eq!(calls.load(Relaxed), 20);
    Ok(())
}

#[test]
fn a_handler_is_called_again_when_another_takes_what_it_freed() -> Result<()> {
    let pool = Pool::builder(null().build()?).limit(8 * MIB).build()?;
    let (rival, rounds) = (pool.clone(), AtomicU32::new(0));
    let held = Mutex::new(Some(guard(&pool, 8 * MIB)?));
    pool.on_out_of_memory(move |_| {
        let mut held = held.lock().expect("a lock");
        *held = None;
        if rounds.fetch_add(1, Relaxed) < 50 {
            *held = std::thread::scope(|scope| scope.spawn(|| guard(&rival, 8 * MIB).ok()).join())
                .expect("no panic");
        }
        true
    })?;
    cycle(&pool, 8 * MIB)?;
    assert_eq!(pool.stats().allocations, 52);
    pool.set_handler(None)
}

#[test]
fn a_handler_that_never_helps_is_given_up_on_and_the_error_names_the_bound() -> Result<()> {
    let pool = Pool::builder(null().build()?).limit(4 * MIB).build()?;
    let _full = guard(&pool, 4 * MIB)?;
    let calls = evicting(&pool, vec![(); 1 << 20])?;
    let Err(Error::OutOfMemory(report)) = take(&pool, MIB) else { panic!("it cannot fit") };
    assert_eq!((report.gave_up_after, calls.load(Relaxed)), (Some(100_000), 100_000));
    assert!(report.to_string().contains("gave up after 100000 retries"), "{report}");
    Ok(())
}

#[test]
fn calls_that_free_something_do_not_count_against_the_bound() -> Result<()> {
    let pool = Pool::builder(null().build()?).limit(32 * MIB).build()?;
    let entries = (0..1 << 17).map(|_| guard(&pool, 256)).collect::<Result<_>>()?;
    let calls = evicting(&pool, entries)?;
    cycle(&pool, 32 * MIB)?;
    assert_eq!(calls.load(Relaxed), 1 << 17);
    Ok(())
}

#[test]
fn a_request_larger_than_any_limit_fails_at_once() -> Result<()> {
    for (policy, bound) in Policy::all().into_iter().flat_map(|p| [(p, 0), (p, 1), (p, 2)]) {
        let size = |which| if bound == which { 16 * MIB } else { GIB };
        let (device, budget) = (null().capacity(size(0)).build()?, Budget::new(size(1)));
        let pool = Pool::builder(&device).policy(policy).budget(&budget).limit(size(2)).build()?;
        let sibling = Pool::builder(&device).budget(&budget).build()?;
        cycle(&sibling, 2 * MIB)?;
        let calls = evicting(&pool, vec![guard(&pool, 2 * MIB)?])?;
        let cached = sibling.stats().cached;
        assert_out_of_memory(take(&pool, 16 * MIB + 1));
        assert_out_of_memory(match pool.allocate_growable(&Request::new(17 * MIB), GIB) {
            Err(Error::Unsupported(_)) => take(&pool, 17 * MIB),
            grown => grown,
        });
        assert_eq!((calls.load(Relaxed), sibling.stats().cached), (0, cached), "{policy} {bound}");
        pool.set_handler(None)?;
    }
    Ok(())
}

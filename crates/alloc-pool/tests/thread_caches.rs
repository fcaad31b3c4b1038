//! The per-thread caches of the size-class pools stay inside the caps and the books.
#![cfg(test)]

use std::sync::Barrier;
use std::sync::mpsc::sync_channel;
use std::thread;

use millpond_alloc_core::{Error, NullDevice, Request};
use millpond_alloc_pool::{Policy, Pool, PoolBuilder};

const MIB: u64 = 1 << 20;

fn builder() -> PoolBuilder {
    Pool::builder(NullDevice::builder().build().unwrap()).policy(Policy::Pow2)
}

/// Reuses `count` blocks often enough for this thread to keep them.
fn warm(pool: &Pool, size: u64, count: usize) {
    for _ in 0..3 {
        let take = |_| pool.allocate(&Request::new(size)).unwrap();
        let blocks: Vec<_> = (0..count).map(take).collect();
        blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
    }
}

/// Runs `check` while another thread keeps four blocks of 1 MiB, and that thread's `after` next.
fn beside_a_warm_thread(pool: &Pool, check: impl FnOnce(), after: impl FnOnce() + Send) {
    let (warmed, checked) = (Barrier::new(2), sync_channel::<()>(0));
    thread::scope(|scope| {
        let (warmed, (done, wait)) = (&warmed, checked);
        scope.spawn(move || {
            warm(pool, MIB, 4);
            warmed.wait();
            let _ = wait.recv();
            after();
        });
        warmed.wait();
        check();
        drop(done);
    });
}

#[test]
fn the_books_count_and_trim_empties_another_threads_cache() {
    let pool = builder().build().unwrap();
    let check = || {
        let s = pool.stats();
        assert_eq!((s.cached, s.cached_blocks, s.hits, s.frees, s.live), (4 * MIB, 4, 8, 12, 0));
        pool.verify().unwrap();
        assert_eq!(pool.trim().unwrap(), 4 * MIB);
    };
    beside_a_warm_thread(&pool, check, || {});
}

#[test]
fn the_ladder_empties_another_threads_cache() {
    let pool = builder().limit(4 * MIB).build().unwrap();
    beside_a_warm_thread(&pool, || warm(&pool, 4 * MIB, 1), || {});
}

#[test]
fn a_lower_cap_and_a_freeze_reach_another_threads_cache() {
    let pool = builder().build().unwrap();
    let check = || {
        pool.set_max_cached(Some(MIB)).unwrap();
        assert_eq!(pool.stats().reserved, MIB);
    };
    beside_a_warm_thread(&pool, check, || {});
    pool.set_max_cached(None).unwrap();
    let refused = || assert!(matches!(pool.allocate(&Request::new(MIB)), Err(Error::Frozen)));
    beside_a_warm_thread(&pool, || pool.freeze().unwrap(), refused);
}

#[test]
fn an_ended_threads_blocks_serve_the_others() {
    let pool = builder().build().unwrap();
    let theirs = pool.clone();
    thread::spawn(move || warm(&theirs, MIB, 4)).join().unwrap();
    warm(&pool, MIB, 4);
    assert_eq!(pool.stats().misses, 4);
}

#[test]
fn one_threads_peak_is_exact_and_two_pools_keep_apart() {
    let pools = [builder().build().unwrap(), builder().build().unwrap()];
    for size in [1000, 1001] {
        pools.iter().for_each(|pool| warm(pool, size, 3));
    }
    for pool in pools {
        assert_eq!((pool.stats().peak_live, pool.stats().misses), (3003, 3));
        let labelled = pool.allocate(&Request::new(1000).label("kept")).unwrap();
        assert_eq!(pool.stats().misses, 3);
        pool.deallocate(labelled).unwrap();
        pool.verify().unwrap();
    }
}

#[test]
fn the_caps_hold_while_one_thread_frees_what_another_took() {
    let pool = builder().max_cached(8 * MIB).max_blocks_per_class(3).build().unwrap();
    let (send, receive) = sync_channel(8);
    thread::scope(|scope| {
        scope.spawn(|| receive.into_iter().for_each(|block| pool.deallocate(block).unwrap()));
        for round in 0..3000 {
            send.send(pool.allocate(&Request::new(MIB << (round % 2))).unwrap()).unwrap();
        }
        drop(send);
    });
    let stats = pool.stats();
    assert_eq!((stats.live, stats.allocations, stats.frees), (0, 3000, 3000));
    assert!(stats.cached <= 8 * MIB && stats.cached_blocks <= 6, "{stats}");
    pool.verify().unwrap();
}

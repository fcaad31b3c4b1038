//! The per-thread caches of the size-class pools stay inside the caps and the stats.
#![cfg(test)]

use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Block, Error, NullDevice, Request, Stream};
use millpond_alloc_pool::{Policy, Pool, PoolBuilder};

const MIB: u64 = 1 << 20;

fn builder() -> PoolBuilder {
    Pool::builder(NullDevice::builder().build().unwrap()).policy(Policy::Pow2)
}

/// Reuses `count` blocks often enough for this thread to keep them.
fn warm(pool: &Pool, size: u64, count: usize) {
    (0..3).for_each(|_| cycle(pool, &Request::new(size), count));
}

fn cycle(pool: &Pool, request: &Request, count: usize) {
    let blocks: Vec<_> = (0..count).map(|_| pool.allocate(request).unwrap()).collect();
    blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
}

/// How many blocks like `request`, of the `count` that exist, the calling thread keeps from others.
fn kept(pool: &Pool, request: &Request, count: usize) -> u64 {
    let before = pool.stats().misses;
    thread::scope(|scope| scope.spawn(|| cycle(pool, request, count)).join().unwrap());
    pool.stats().misses - before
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
fn the_stats_count_and_trim_empties_another_threads_cache() {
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
fn a_shortage_empties_another_threads_cache() {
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

#[test]
fn a_thread_keeps_a_bounded_share_of_what_it_frees() {
    for (size, count, most) in [(256, 500, 64), (4 * MIB, 100, 16), (128 * MIB, 2, 0)] {
        let pool = builder().build().unwrap();
        warm(&pool, size, count);
        let kept = kept(&pool, &Request::new(size), count);
        assert!((most.min(1)..=most).contains(&kept), "{kept} blocks of {size} bytes");
        pool.verify().unwrap();
    }
}

#[test]
fn a_thread_that_only_takes_fetches_ever_larger_batches() {
    let pool = builder().build().unwrap();
    let request = Request::new(4096);
    let take = || pool.allocate(&request).unwrap();
    thread::scope(|scope| scope.spawn(|| cycle(&pool, &request, 41)).join().unwrap());
    let mut blocks = vec![take()];
    assert_eq!((pool.stats().cached_blocks, pool.stats().live), (40, 4096));
    assert_eq!(kept(&pool, &request, 40), 4);
    blocks.extend((0..5).map(|_| take()));
    assert_eq!(kept(&pool, &request, pool.stats().cached_blocks as usize), 8);
    blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
    pool.verify().unwrap();
}

#[test]
fn sizes_that_a_thread_no_longer_uses_make_way() {
    let pool = builder().build().unwrap();
    warm(&pool, 64 * MIB, 1);
    (0..5000).for_each(|_| cycle(&pool, &Request::new(MIB), 1));
    assert_eq!(kept(&pool, &Request::new(64 * MIB), 1), 0);
    assert_eq!(kept(&pool, &Request::new(MIB), 1), 1);
}

#[test]
fn a_kept_block_serves_only_its_own_stream() {
    let device = NullDevice::builder().manual_fences().build().unwrap();
    let pool = Pool::builder(device).policy(Policy::Pow2).build().unwrap();
    let on = |stream| Request::new(MIB).stream(Stream::new(stream));
    // More streams than bins, so some share one.
    for stream in 1..=200 {
        (0..3).for_each(|_| cycle(&pool, &on(stream), 1));
        assert_eq!(pool.stats().misses, stream);
    }
    assert_eq!(kept(&pool, &on(1), 1), 1);
    pool.verify().unwrap();
}

#[test]
fn a_closed_streams_blocks_leave_the_thread_that_kept_them() {
    let pool = builder().build().unwrap();
    let stream = pool.backend().create_stream().unwrap();
    (0..3).for_each(|_| cycle(&pool, &Request::new(MIB).stream(stream), 1));
    pool.backend().close_stream(stream);
    cycle(&pool, &Request::new(MIB), 1);
    assert_eq!(pool.stats().misses, 1);
    pool.verify().unwrap();
    assert_eq!(pool.trim().unwrap(), MIB);
}

#[test]
fn a_thread_may_outlive_its_pool() {
    let device = NullDevice::builder().build().unwrap();
    let work = move || {
        for _ in 0..3 {
            warm(&Pool::builder(&device).policy(Policy::Bucket).build().unwrap(), MIB, 4);
            assert_eq!(device.counts().reserved, 0);
        }
    };
    thread::spawn(work).join().unwrap();
}

#[test]
fn a_block_with_a_larger_alignment_is_not_kept_among_plain_ones() {
    let pool = builder().build().unwrap();
    warm(&pool, MIB, 4);
    let plain: Vec<_> = (0..4).map(|_| pool.allocate(&Request::new(MIB)).unwrap()).collect();
    let mut aligned = Request::new(MIB);
    aligned.align = 4096;
    (0..10).for_each(|_| cycle(&pool, &aligned, 1));
    assert_eq!(pool.stats().misses, 5);
    plain.into_iter().for_each(|block| pool.deallocate(block).unwrap());
    pool.verify().unwrap();
}

#[test]
fn a_quota_may_outlive_the_last_region_of_its_class() {
    let pool = builder().limit(2 * MIB).build().unwrap();
    warm(&pool, MIB, 1);
    let block = pool.allocate(&Request::new(MIB)).unwrap();
    thread::scope(|scope| scope.spawn(|| pool.deallocate(block).unwrap()).join().unwrap());
    warm(&pool, 2 * MIB, 1);
    pool.verify().unwrap();
    assert_eq!(pool.trim().unwrap(), 2 * MIB);
}

#[test]
fn no_thread_keeps_a_block_that_it_frees_during_a_trim() {
    let late = Arc::new(Mutex::new(None::<(Pool, Block)>));
    let shared = late.clone();
    // No lock is held during a wait, so another thread could do just this.
    let cut_in = move |call| {
        let late = shared.lock().unwrap().take_if(|_| matches!(call, Call::Wait(_)));
        late.into_iter().for_each(|(pool, block)| pool.deallocate(block).unwrap());
        Ok(())
    };
    let device = NullDevice::builder().manual_fences().on_call(cut_in).build().unwrap();
    let pool = Pool::builder(device).policy(Policy::Pow2).build().unwrap();
    warm(&pool, MIB, 2);
    let [block, pending] = [(); 2].map(|()| pool.allocate(&Request::new(MIB)).unwrap());
    pool.mark_used(&pending, Stream::new(1)).unwrap();
    pool.deallocate(pending).unwrap();
    *late.lock().unwrap() = Some((pool.clone(), block));
    assert_eq!(pool.trim().unwrap(), 2 * MIB);
}

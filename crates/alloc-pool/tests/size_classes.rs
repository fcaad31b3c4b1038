//! The bucket and power-of-two pools.
#![cfg(test)]

use millpond_alloc_core::{Capture, Error, NullDevice, Request, Stream};
use millpond_alloc_pool::{Policy, Pool, PoolBuilder, SizeClass};

const MIB: u64 = 1 << 20;
const BOTH: [Policy; 2] = [Policy::Bucket, Policy::Pow2];

fn builder(policy: Policy) -> PoolBuilder {
    Pool::builder(NullDevice::builder().alignment(8).build().unwrap()).policy(policy)
}

/// Takes all of `sizes` at once, and frees them in order.
fn churn(pool: &Pool, sizes: &[u64]) {
    let blocks: Vec<_> = sizes.iter().map(|&n| pool.allocate(&Request::new(n)).unwrap()).collect();
    blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
    pool.verify().unwrap();
}

#[test]
fn a_class_holds_its_size_with_bounded_padding_and_keeps_order() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..10_000 {
        let (size, steps) = ((rng.u64(..) >> rng.u32(2..64)) + 1, 1 << rng.u32(0..6));
        let class = SizeClass::pow2_steps(size, steps).unwrap();
        assert!((size..=size + size / u64::from(steps)).contains(&class.bytes()));
        assert_eq!(SizeClass::pow2_steps(class.bytes(), steps).unwrap(), class);
        assert!(class <= SizeClass::pow2_steps(size + 1, steps).unwrap());
        assert_eq!(SizeClass::pow2(size).unwrap().bytes(), size.next_power_of_two());
    }
    assert_eq!(SizeClass::pow2(0).unwrap().bytes(), 0);
    assert_eq!(SizeClass::bucket(101, 100).unwrap().bytes(), 200);
}

#[test]
fn impossible_classes_and_settings_are_errors() {
    assert!(SizeClass::pow2((1 << 63) + 1).is_err());
    assert!(SizeClass::bucket(u64::MAX, 64).is_err());
    assert!(SizeClass::bucket(1, 0).is_err());
    for (builder, named) in [
        (builder(Policy::Bucket).granularity(0), "granularity"),
        (builder(Policy::Pow2).steps(3), "steps"),
        (builder(Policy::Pow2).granularity(64), "granularity"),
        (builder(Policy::BestFit).evict_at_limit(false), "evict_at_limit"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(named));
    }
}

#[test]
fn sizes_of_one_class_share_a_region() {
    for (builder, class) in [
        (builder(Policy::Bucket), 1088),
        (builder(Policy::Bucket).granularity(1000), 2000),
        (builder(Policy::Pow2), 2048),
        (builder(Policy::Pow2).steps(4), 1280),
    ] {
        let pool = builder.build().unwrap();
        [1025, class, 1050, class + 1].iter().for_each(|&size| churn(&pool, &[size]));
        let stats = pool.stats();
        assert_eq!((stats.hits, stats.misses, stats.cached_blocks), (2, 2, 2));
        assert_eq!(stats.hit_rate(), 0.5);
        assert_eq!(pool.trim().unwrap(), stats.reserved);
        assert_eq!(pool.stats().cached_blocks, 0);
    }
}

#[test]
fn a_bucket_keeps_64_blocks_and_256_mib_by_default() {
    let pool = builder(Policy::Bucket).build().unwrap();
    churn(&pool, &[4096; 100]);
    assert_eq!(pool.stats().cached_blocks, 64);
    churn(&pool, &[64 * MIB; 5]);
    assert_eq!((pool.stats().cached, pool.stats().cached_blocks), (256 * MIB, 4));
}

#[test]
fn the_oldest_block_is_evicted_first() {
    for policy in BOTH {
        let pool = builder(policy).max_cached(6 * MIB).build().unwrap();
        churn(&pool, &[2 * MIB, MIB, 4 * MIB]);
        churn(&pool, &[MIB, 4 * MIB]);
        assert_eq!((pool.stats().hits, pool.stats().reserved), (2, 5 * MIB));
    }
}

#[test]
fn the_limit_evicts_or_fails_as_asked() {
    for policy in BOTH {
        for evict in [true, false] {
            let pool = builder(policy).limit(5 * MIB).evict_at_limit(evict).build().unwrap();
            churn(&pool, &[2 * MIB]);
            match pool.allocate(&Request::new(4 * MIB)) {
                Ok(block) if evict => pool.deallocate(block).unwrap(),
                Err(Error::OutOfMemory(_)) if !evict => assert_eq!(pool.stats().cached, 2 * MIB),
                other => panic!("{policy}, evict {evict}: {other:?}"),
            }
        }
    }
}

#[test]
fn a_class_beyond_the_largest_region_is_cut_down_to_it() {
    let device = NullDevice::builder().max_region(300 * MIB).build().unwrap();
    let pool = Pool::builder(device).policy(Policy::Pow2).build().unwrap();
    churn(&pool, &[260 * MIB]);
    assert_eq!(pool.stats().reserved, 300 * MIB);
}

#[test]
fn memory_held_for_a_capture_does_not_crowd_out_the_cache() {
    for policy in [Policy::Bucket, Policy::Pow2, Policy::BestFit] {
        let pool = builder(policy).max_cached(8 * MIB).build().unwrap();
        let mut capture = Capture::begin(&pool, Stream::DEFAULT).unwrap();
        churn(&pool, &[32 * MIB]);
        capture.end();
        churn(&pool, &[4 * MIB]);
        assert_eq!((pool.stats().held, pool.stats().cached), (32 * MIB, 4 * MIB));
        drop(capture);
        assert!(pool.stats().reserved <= 8 * MIB);
    }
}

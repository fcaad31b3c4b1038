//! Fails each device call of a mixed scenario in turn.
#![cfg(test)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::{Backend, Block, Capture, Error, NullDevice, Request, Stream};
use millpond_alloc_pool::{Policy, Pool};

const MIB: u64 = 1 << 20;

/// Steps, streams, a shortage, growth, a capture and both caps. Any call may fail.
fn scenario(pool: &Pool, device: &NullDevice) {
    let other = device.create_stream().unwrap();
    let check = || {
        pool.verify().unwrap();
        assert_eq!(pool.stats().reserved, device.counts().reserved);
    };
    let take = |mib: u64, stream| {
        let block = pool.allocate_zeroed(&Request::new(mib * MIB + 1).stream(stream)).ok();
        check();
        block
    };
    let free = |block: Option<Block>| {
        block.into_iter().for_each(|block| pool.deallocate(block).unwrap());
        check();
    };
    let main = Stream::DEFAULT;
    let weights = take(3, main);
    for _ in 0..4 {
        let (a, b) = (take(5, main), take(1, main));
        free(a);
        free(take(7, main));
        free(b);
        pool.end_step();
    }
    let [a, b, c] = [take(7, main), take(3, other), take(7, main)];
    a.iter().for_each(|block| pool.mark_used(block, other).unwrap());
    free(a);
    free(b);
    free(take(31, main));
    free(c);
    let mut growable = pool.allocate_growable(&Request::new(MIB), 32 * MIB).ok();
    growable.iter_mut().for_each(|block| drop(pool.grow(block, 30 * MIB)));
    free(growable);
    let capture = Capture::begin(pool, other);
    free(take(3, other));
    drop(capture);
    let _ = pool.set_max_cached(Some(4 * MIB));
    free(take(15, other));
    let _ = pool.trim();
    free(weights);
}

#[test]
fn whichever_call_fails_nothing_leaks_and_the_pool_works_afterwards() {
    for (policy, fixed, full) in Policy::all().into_iter().flat_map(|policy| {
        [(false, false), (false, true), (true, false), (true, true)].map(|(a, b)| (policy, a, b))
    }) {
        for doomed in 0.. {
            let calls = Arc::new(AtomicU64::new(0));
            let counted = calls.clone();
            let fault = move |_| match counted.fetch_add(1, Relaxed) == doomed {
                true if full => Err(Error::DeviceFull(0)),
                true => Err(Error::Device("injected".into())),
                false => Ok(()),
            };
            let device = NullDevice::builder().manual_fences().on_call(fault);
            let device = if fixed { device.fixed() } else { device }.build().unwrap();
            let pool = Pool::builder(&device).policy(policy).limit(48 * MIB).build().unwrap();
            scenario(&pool, &device);
            let reached = calls.swap(doomed + 1, Relaxed) > doomed;

            let case = format!("{policy}, fixed {fixed}, full {full}, call {doomed}");
            pool.deallocate(pool.allocate(&Request::new(32 * MIB)).expect(&case)).unwrap();
            pool.trim().expect(&case);
            let (stats, counts) = (pool.stats(), device.counts());
            assert_eq!(
                [stats.reserved, stats.active, counts.reserved, counts.regions],
                [0; 4],
                "{case}"
            );
            assert!(counts.peak_reserved <= 48 * MIB, "{case}");
            if !reached {
                assert!(doomed > 30, "{case}: the scenario is too short to mean much");
                break;
            }
        }
    }
}

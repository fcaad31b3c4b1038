//! Reuse across streams, with fences that pass only when told to.

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Backend, Error, Result, Reuse, Stream};
use millpond_alloc_pool::Policy;

use crate::support::*;

const ONE: Stream = Stream::new(1);

#[test]
fn a_marked_block_waits_for_the_other_stream() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let first = take(pool, 4 * MIB)?;
        let place = Extent::of(&first);
        pool.mark_used(&first, ONE)?;
        free(pool, [first])?;
        let second = take(pool, 4 * MIB)?;
        assert!(!Extent::of(&second).overlaps(place));
        device.finish(ONE);
        let third = take(pool, 4 * MIB)?;
        assert_eq!((Extent::of(&third), device.counts().waits), (place, 0));
        free(pool, [second, third])
    })
}

#[test]
fn a_closed_stream_gets_no_call_and_its_blocks_come_back() -> Result<()> {
    let watch = |call| {
        assert_ne!(call, Call::Record(ONE));
        Ok(())
    };
    each(
        Policy::all(),
        |device| device.manual_fences().on_call(watch),
        |pool, device, _| {
            pool.set_limit(Some(4 * MIB))?;
            let block = take(pool, 4 * MIB)?;
            pool.mark_used(&block, ONE)?;
            device.close_stream(ONE);
            free(pool, [block])?;
            cycle(pool, 4 * MIB)
        },
    )
}

#[test]
fn a_hit_makes_no_device_call() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        free(pool, [take_on(pool, MIB, ONE)?])?;
        let calls = device.counts().calls;
        free(pool, [take_on(pool, MIB, ONE)?])?;
        assert_eq!(device.counts().calls, calls);
        Ok(())
    })
}

#[test]
fn a_host_that_runs_ahead_waits_at_the_limit() -> Result<()> {
    for reuse in [Reuse::SameStream, Reuse::AfterFence] {
        each(
            Policy::all(),
            |device| device.manual_fences().reuse(reuse),
            |pool, device, _| {
                pool.set_limit(Some(64 * MIB))?;
                for _ in 0..1000 {
                    let block = take(pool, 4 * MIB)?;
                    pool.mark_used(&block, ONE)?;
                    free(pool, [block])?;
                }
                assert!(device.counts().peak_reserved <= 64 * MIB && device.counts().waits > 0);
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn one_of_ten_pending_blocks_costs_one_wait() -> Result<()> {
    for streams in [1, 10] {
        each(pools(), NullBuilder::manual_fences, |pool, device, _| {
            pool.set_limit(Some(40 * MIB))?;
            for (n, block) in (0..).zip(take_many(pool, 10, 4 * MIB)?) {
                pool.mark_used(&block, Stream::new(1 + n % streams))?;
                free(pool, [block])?;
            }
            let block = take(pool, 4 * MIB)?;
            assert_eq!((device.counts().waits, pool.stats().pending), (1, 36 * MIB));
            free(pool, [block])
        })?;
    }
    Ok(())
}

#[test]
fn a_third_stream_gets_all_that_two_others_freed() -> Result<()> {
    each(Policy::all(), NullBuilder::manual_fences, |pool, _, _| {
        pool.set_limit(Some(GIB))?;
        let turns = (0..).map_while(|n| take_on(pool, MIB, Stream::new(n % 2)).ok());
        let blocks: Vec<_> = turns.collect();
        assert_eq!(blocks.len(), 1024);
        free(pool, blocks)?;
        free(pool, [take_on(pool, GIB, Stream::new(2))?])
    })
}

#[test]
fn a_small_hole_of_another_stream_serves_at_the_limit() -> Result<()> {
    each(vec![Policy::BestFit], NullBuilder::manual_fences, |pool, _, _| {
        pool.set_limit(Some(2 * MIB))?;
        free(pool, [take(pool, MIB)?, take_on(pool, MIB, ONE)?])
    })
}

#[test]
fn a_device_lost_with_frees_pending_says_so() -> Result<()> {
    each(Policy::all(), NullBuilder::manual_fences, |pool, device, _| {
        pool.set_limit(Some(8 * MIB))?;
        let mut blocks = take_many(pool, 2, 4 * MIB)?;
        blocks.iter().try_for_each(|block| pool.mark_used(block, ONE))?;
        free(pool, blocks.pop())?;
        device.lose();
        free(pool, blocks)?;
        assert!(matches!(take(pool, 8 * MIB), Err(Error::DeviceLost(_))));
        Ok(())
    })
}

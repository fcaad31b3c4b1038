//! Memory that a recorded graph refers to.

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Backend, Capture, Error, Result, Stream};

use crate::support::*;

const MAIN: Stream = Stream::DEFAULT;

#[test]
fn a_scope_neither_releases_nor_waits() -> Result<()> {
    each(
        tight(pools()),
        |device| device.manual_fences().capacity(100 * MIB),
        |pool, device, policy| {
            let other = take(pool, KIB)?;
            pool.mark_used(&other, Stream::new(1))?;
            cycle(pool, 60 * MIB)?;
            let capture = Capture::begin(pool, MAIN)?;
            let before = device.counts();
            let taken = take(pool, 70 * MIB);
            assert_eq!(pool.trim()?, 0);
            std::thread::scope(|scope| {
                scope.spawn(|| free(pool, [other])).join().expect("no panic")
            })?;
            let after = device.counts();
            assert_eq!((after.releases, after.waits), (before.releases, before.waits));
            if is_paged(pool) && fits_best(policy) {
                free(pool, [taken?])?;
            } else {
                assert_out_of_memory(taken);
            }
            drop(capture);
            cycle(pool, 70 * MIB)
        },
    )
}

#[test]
fn a_weight_stays_untouched_until_its_last_capture_is_dropped() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        pool.set_limit(Some(4 * MIB))?;
        let weight = take(pool, 4 * MIB)?;
        let place = Extent::of(&weight);
        let record = || -> Result<Capture> {
            let mut capture = Capture::begin(pool, MAIN)?;
            pool.mark_used(&weight, MAIN)?;
            capture.end();
            Ok(capture)
        };
        let (first, second) = (record()?, record()?);
        free(pool, [weight])?;
        drop(first);
        assert_eq!((pool.trim()?, pool.stats().held), (0, 4 * MIB));
        assert_out_of_memory(take(pool, 4 * MIB));
        assert!(place.is_backed(device));
        drop(second);
        cycle(pool, 4 * MIB)
    })
}

#[test]
fn blocks_freed_inside_are_reused_only_inside() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, _, _| {
        let mut capture = Capture::begin(pool, MAIN)?;
        (0..10).try_for_each(|_| cycle(pool, 4 * MIB))?;
        capture.end();
        assert_eq!((pool.stats().reserved, pool.stats().held), (4 * MIB, 4 * MIB));
        cycle(pool, 4 * MIB)?;
        assert_eq!(pool.stats().reserved, 8 * MIB);
        Ok(())
    })
}

#[test]
fn held_memory_does_not_count_against_the_cache_cap() -> Result<()> {
    each(
        pools(),
        |device| device,
        |pool, _, _| {
            pool.set_max_cached(Some(8 * MIB))?;
            let mut capture = Capture::begin(pool, MAIN)?;
            cycle(pool, 16 * MIB)?;
            capture.end();
            cycle(pool, 4 * MIB)?;
            assert_eq!(pool.stats().cached, 4 * MIB);
            Ok(())
        },
    )
}

#[test]
fn a_block_freed_after_its_capture_outlasts_the_last_launch() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let mut capture = Capture::begin(pool, MAIN)?;
        let output = take(pool, 4 * MIB)?;
        let place = Extent::of(&output);
        capture.end();
        capture.mark_used(device.create_stream()?);
        drop(capture);
        free(pool, [output])?;
        let next = take(pool, 4 * MIB)?;
        assert!(!Extent::of(&next).overlaps(place));
        free(pool, [next])
    })
}

#[test]
fn a_request_that_fails_in_a_scope_releases_no_addresses() -> Result<()> {
    let full = |call| match call {
        Call::Acquire(size) | Call::Commit(size) => Err(Error::DeviceFull(size)),
        _ => Ok(()),
    };
    each(
        pools(),
        |device| device.on_call(full),
        |pool, device, _| {
            let mut capture = Capture::begin(pool, MAIN)?;
            assert_out_of_memory(take(pool, MIB));
            assert_eq!(device.counts().releases, 0);
            capture.end();
            assert_eq!(device.counts().regions, 0);
            Ok(())
        },
    )
}

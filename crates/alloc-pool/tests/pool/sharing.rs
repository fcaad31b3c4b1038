//! Idle memory passes from stream to stream, with no wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Backend, Block, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

fn roomy(device: NullBuilder) -> NullBuilder {
    device.manual_fences().capacity(80 * GIB)
}

fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    [(); N].map(|()| device.create_stream().expect("a stream"))
}

/// Takes blocks with work queued on them.
fn work(pool: &Pool, device: &Device, sizes: &[u64], stream: Stream) -> Result<Vec<Block>> {
    device.queue_work(stream);
    sizes.iter().map(|&size| take_on(pool, size, stream)).collect()
}

fn counting_questions() -> Result<(Device, Arc<AtomicU64>)> {
    let asked = Arc::new(AtomicU64::new(0));
    let counter = asked.clone();
    let count = move |call| {
        let is_question = matches!(call, Call::Query(_) | Call::Record(_) | Call::Poll(_));
        counter.fetch_add(is_question.into(), Relaxed);
        Ok(())
    };
    Ok((roomy(null()).on_call(count).build()?, asked))
}

#[track_caller]
fn assert_took_about(device: &Device, bytes: u64) {
    let counts = device.counts();
    assert!(counts.peak_reserved <= bytes + bytes / 50, "{} for {bytes}", counts.peak_reserved);
    assert_eq!(counts.waits, 0);
}

#[test]
fn requests_that_take_turns_on_four_streams_share_one_memory() -> Result<()> {
    each(pools(), roomy, |pool, device, _| {
        pool.set_max_cached(None)?;
        let mut alone = None;
        for stream in streams::<4>(device).repeat(3) {
            free(pool, work(pool, device, &[256 * MIB; 40], stream)?)?;
            device.finish(stream);
            alone.get_or_insert(device.counts().peak_reserved);
        }
        // Whole regions have ends that even one stream cannot use.
        assert_took_about(device, alone.filter(|_| !is_paged(pool)).unwrap_or(10 * GIB));
        Ok(())
    })
}

#[test]
fn the_scratch_of_a_set_up_stream_serves_the_steps() -> Result<()> {
    each(pools(), roomy, |pool, device, policy| {
        pool.set_max_cached(None)?;
        let [set_up, main] = streams(device);
        // Only pages can be joined into a larger block.
        let size = if is_paged(pool) && fits_best(policy) { 3 * GIB } else { GIB };
        free(pool, work(pool, device, &[GIB; 6], set_up)?)?;
        device.finish(set_up);
        for _ in 0..4 {
            free(pool, work(pool, device, &vec![size; (12 * GIB / size) as usize], main)?)?;
            device.finish(main);
        }
        assert_took_about(device, 12 * GIB);
        Ok(())
    })
}

#[test]
fn two_busy_streams_share_no_bytes_and_neither_waits() -> Result<()> {
    each(pools(), roomy, |pool, device, _| {
        let (streams, mut places) = (streams::<2>(device), [vec![], vec![]]);
        for turn in 0..60 {
            let blocks = work(pool, device, &[(4 + turn as u64 / 2) * MIB], streams[turn % 2])?;
            places[turn % 2].extend(Extent::of(&blocks[0]).memory(device));
            let apart = |a: &std::ops::Range<u128>| {
                places[1].iter().all(|b| a.start.max(b.start) >= a.end.min(b.end))
            };
            assert!(places[0].iter().all(apart));
            free(pool, blocks)?;
        }
        assert!(device.counts().waits == 0 || !is_paged(pool));
        Ok(())
    })
}

/// The stream is never idle, so only a fence can tell what it has passed.
#[test]
fn a_stream_that_stays_busy_gives_up_what_it_has_passed() -> Result<()> {
    each(pools(), roomy, |pool, device, _| {
        let [busy, other] = streams(device);
        free(pool, work(pool, device, &[16 * MIB; 8], busy)?)?;
        let mut kept = work(pool, device, &[16 * MIB], other)?;
        device.finish(busy);
        device.queue_work(busy);
        kept.extend(work(pool, device, &[16 * MIB; 8], other)?);
        assert_took_about(device, 9 * 16 * MIB);
        free(pool, kept)
    })
}

/// Each of its later frees merges with the large hole, which must not make that look new.
#[test]
fn a_busy_stream_gives_up_the_part_of_a_hole_that_it_no_longer_uses() -> Result<()> {
    let device = roomy(null()).build()?;
    let (pool, [busy, other]) = (Pool::builder(&device).build()?, streams(&device));
    free(&pool, work(&pool, &device, &[GIB], busy)?)?;
    let mut kept = work(&pool, &device, &[8 * MIB], other)?;
    device.finish(busy);
    free(&pool, work(&pool, &device, &[8 * MIB], busy)?)?;
    kept.extend(work(&pool, &device, &[GIB - 8 * MIB], other)?);
    assert_took_about(&device, GIB + 8 * MIB);
    free(&pool, kept)
}

/// The main stream is busy again before the other asks for much, and may be on a plan.
#[test]
fn what_is_idle_at_the_end_of_a_step_serves_any_stream_in_the_next() -> Result<()> {
    for policy in pools().into_iter().filter(|&policy| fits_best(policy)) {
        let device = roomy(null()).build()?;
        let (pool, [main, side]) =
            (Pool::builder(&device).policy(policy).build()?, streams(&device));
        for step in 0..9 {
            free(&pool, work(&pool, &device, &[MIB], main)?)?;
            let [large, small] = if step < 8 { [main, side] } else { [side, main] };
            free(&pool, work(&pool, &device, &[64 * MIB; 16], large)?)?;
            free(&pool, work(&pool, &device, &[MIB], small)?)?;
            device.finish_all();
            pool.end_step();
        }
        assert_eq!(pool.stats().planned > 0, is_planned(policy));
        assert_took_about(&device, GIB);
    }
    Ok(())
}

#[test]
fn a_trim_waits_for_no_idle_stream() -> Result<()> {
    each(pools(), roomy, |pool, device, _| {
        for stream in streams::<3>(device) {
            free(pool, work(pool, device, &[8 * MIB], stream)?)?;
        }
        device.finish_all();
        pool.trim()?;
        assert_eq!((device.counts().reserved, device.counts().waits), (0, 0));
        Ok(())
    })
}

#[test]
fn marked_blocks_return_as_their_fences_pass() -> Result<()> {
    each(pools(), roomy, |pool, device, _| {
        pool.set_max_cached(None)?;
        let [own, slow] = streams(device);
        for turn in 1..=170 {
            let block = take_on(pool, 256 * MIB, own)?;
            pool.mark_used(&block, slow)?;
            free(pool, [block])?;
            if turn % 17 == 0 {
                device.finish(slow);
            }
        }
        assert_took_about(device, 17 * 256 * MIB);
        Ok(())
    })
}

#[test]
fn a_miss_asks_no_more_questions_for_more_idle_streams() -> Result<()> {
    for policy in pools() {
        let questions = [32, 512].map(|count| -> Result<u64> {
            let (device, asked) = counting_questions()?;
            let pool = Pool::builder(&device).policy(policy).build()?;
            for stream in (1..=count).map(Stream::new) {
                free(&pool, work(&pool, &device, &[MIB], stream)?)?;
                device.finish(stream);
            }
            asked.store(0, Relaxed);
            free(&pool, take_many(&pool, 20, 8 * MIB)?)?;
            Ok(asked.load(Relaxed))
        });
        let [few, many] = questions;
        assert!(many? <= few?.max(20), "{policy}");
    }
    Ok(())
}

#[test]
fn a_pool_with_one_stream_asks_nothing() -> Result<()> {
    for stream in [Stream::DEFAULT, Stream::new(3)] {
        let (device, asked) = counting_questions()?;
        let pool = Pool::builder(&device).policy(Policy::BestFit).build()?;
        (1..50).try_for_each(|n| free(&pool, work(&pool, &device, &[n * MIB], stream)?))?;
        assert_eq!(asked.load(Relaxed), 0);
    }
    Ok(())
}

#[test]
fn holes_that_a_trim_leaves_go_on_serving_their_busy_stream() -> Result<()> {
    each(vec![Policy::BestFit], roomy, |pool, device, _| {
        let pairs = (0..100).map(|_| Ok((take(pool, MIB / 2)?, take(pool, MIB / 2)?)));
        let (mut kept, holes): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        free(pool, holes)?;
        pool.trim()?;
        let reserved = device.counts().reserved;
        kept.extend(take_many(pool, 100, MIB / 2)?);
        assert_eq!(device.counts().reserved, reserved);
        free(pool, kept)
    })
}

#[test]
fn streams_together_may_keep_more_of_a_size_class_than_one_may() -> Result<()> {
    let device = roomy(null()).build()?;
    let (pool, all) =
        (Pool::builder(&device).policy(Policy::Bucket).build()?, streams::<4>(&device));
    for _ in 0..4 {
        let blocks = all.map(|stream| work(&pool, &device, &[4 * KIB; 50], stream));
        blocks.into_iter().try_for_each(|blocks| free(&pool, blocks?))?;
        device.finish_all();
        pool.end_step();
    }
    assert_eq!(pool.stats().misses, 200);
    Ok(())
}

#[test]
fn many_busy_streams_do_not_hide_the_one_that_has_just_finished() -> Result<()> {
    let device = roomy(null()).build()?;
    let pool = Pool::builder(&device).build()?;
    for busy in streams::<100>(&device) {
        free(&pool, work(&pool, &device, &[2 * MIB], busy)?)?;
    }
    for stream in streams::<8>(&device).repeat(2) {
        free(&pool, work(&pool, &device, &[MIB; 256], stream)?)?;
        device.finish(stream);
    }
    assert_took_about(&device, 456 * MIB);
    Ok(())
}

#[test]
fn a_new_stream_does_not_take_a_share_of_all_the_fixed_regions() -> Result<()> {
    let device = roomy(null().fixed()).build()?;
    let pool = Pool::builder(&device).build()?;
    let mut kept = vec![take(&pool, 8 * GIB)?];
    for stream in streams::<32>(&device) {
        kept.extend(work(&pool, &device, &[KIB], stream)?);
    }
    assert_took_about(&device, 8 * GIB);
    free(&pool, kept)
}

#[test]
fn a_miss_polls_no_more_fences_for_more_busy_streams() -> Result<()> {
    let [few, many] = [32, 512].map(|count| -> Result<u64> {
        let (device, asked) = counting_questions()?;
        let pool = Pool::builder(&device).build()?;
        for user in (1..=count).map(Stream::new) {
            let block = take(&pool, KIB)?;
            pool.mark_used(&block, user)?;
            free(&pool, [block])?;
        }
        asked.store(0, Relaxed);
        free(&pool, take_many(&pool, 20, 8 * MIB)?)?;
        Ok(asked.load(Relaxed))
    });
    assert!(many? <= few?);
    Ok(())
}

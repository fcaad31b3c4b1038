//! Pause and resume, on a device that counts its calls and checks their rules.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Backend, Block, Budget, Capture, Error, Keep, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

fn pause(pool: &Pool, keep: Keep) -> Result<()> {
    // SAFETY: no byte is ever touched.
    unsafe { pool.pause(keep) }
}

/// A device that lists its calls.
fn watched() -> Result<(Device, Arc<Mutex<Vec<Call>>>)> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let list = calls.clone();
    let watch = move |call| {
        list.lock().expect("a lock").push(call);
        Ok(())
    };
    Ok((null().manual_fences().on_call(watch).build()?, calls))
}

fn copied(calls: &[Call]) -> u64 {
    calls.iter().map(|call| if let Call::Transfer(len) = call { *len } else { 0 }).sum()
}

/// Plain, small, stitched, growable and forked blocks, with idle memory between them.
fn assortment(pool: &Pool, unit: u64) -> Result<Vec<Block>> {
    let mut blocks = take_many(pool, 8, 4 * unit)?;
    free(pool, [6, 4, 2, 0].map(|index| blocks.remove(index)))?;
    blocks.extend([take(pool, 12 * unit)?, take(pool, 256)?]);
    let parent = pool.allocate_growable(&Request::new(4 * unit + 512), GIB)?;
    // SAFETY: no byte is ever touched.
    blocks.extend(unsafe { pool.fork(&parent, &Request::new(4 * unit), GIB) });
    blocks.push(parent);
    Ok(blocks)
}

#[test]
fn only_live_bytes_are_copied_and_every_address_has_its_pages_again() -> Result<()> {
    for policy in pools().into_iter().filter(|&policy| fits_best(policy)) {
        let (device, calls) = watched()?;
        let pool = Pool::builder(&device).policy(policy).build()?;
        let blocks = assortment(&pool, MIB)?;
        assert_ne!(Extent::of(&blocks[4]).region, Extent::of(&blocks[0]).region, "no stitch");
        let live = pool.stats().live;
        pause(&pool, Keep::Contents)?;
        let stats = pool.stats();
        assert_eq!((device.counts().reserved, device.counts().mappings), (0, 0));
        assert_eq!((stats.host, stats.active, stats.live), (live, 8, 0));
        balanced(&pool, &device)?;
        assert!(matches!(take(&pool, 256), Err(Error::Paused)));
        assert!(matches!(Capture::begin(&pool, Stream::DEFAULT), Err(Error::Paused)));

        pool.resume()?;
        assert_eq!(copied(&calls.lock().expect("a lock")), 2 * live);
        assert_eq!((Some(pool.stats().reserved), pool.stats().host), (stats.paused, 0));
        assert!(blocks.iter().all(|block| Extent::of(block).is_backed(&device)));
        let [fork, parent] = [6, 7].map(|at| Extent { end: 4 * MIB, ..Extent::of(&blocks[at]) });
        assert_eq!(fork.memory(&device), parent.memory(&device));
        balanced(&pool, &device)?;
        free(&pool, blocks)?;
    }
    Ok(())
}

#[test]
fn copies_run_while_pages_are_unmapped_and_mapped() -> Result<()> {
    let (device, calls) = watched()?;
    let pool = Pool::builder(&device).build()?;
    let block = take(&pool, 4 * GIB)?;
    let taken = || std::mem::take(&mut *calls.lock().expect("a lock"));
    let last_copy =
        |calls: &[Call]| calls.iter().rposition(|call| matches!(call, Call::Transfer(_)));
    taken();
    pause(&pool, Keep::Contents)?;
    let calls = taken();
    let unmapped = |call: &&Call| matches!(call, Call::Decommit(_));
    let early = calls[..last_copy(&calls).unwrap_or(0)].iter().filter(unmapped).count();
    assert!(early * 10 >= 8 * calls.iter().filter(unmapped).count());

    pool.resume()?;
    let calls = taken();
    let last_map = calls.iter().rposition(|call| matches!(call, Call::Map(_))).unwrap_or(0);
    assert!(copied(&calls[..last_map]) >= 4 * GIB / 10 * 9);
    assert!(
        !calls[..last_copy(&calls).unwrap_or(0)].iter().any(|call| matches!(call, Call::Wait(_)))
    );
    free(&pool, [block])
}

#[test]
fn a_block_that_is_freed_while_paused_is_not_mapped_again() -> Result<()> {
    let (device, calls) = watched()?;
    let pool = Pool::builder(&device).build()?;
    let (mut blocks, other) = (assortment(&pool, MIB)?, device.create_stream()?);
    pool.mark_used(&blocks[4], other)?;
    pause(&pool, Keep::Contents)?;
    let kept = blocks.remove(0);
    free(&pool, blocks)?;
    calls.lock().expect("a lock").clear();
    pool.resume()?;
    let calls = calls.lock().expect("a lock").clone();
    let mapped: u64 =
        calls.iter().map(|call| if let Call::Map(len) = call { *len } else { 0 }).sum();
    assert_eq!([mapped, copied(&calls), pool.stats().reserved], [4 * MIB; 3]);
    free(&pool, [kept])
}

#[test]
fn a_resume_with_too_little_room_fails_and_leaves_the_pool_paused_and_whole() -> Result<()> {
    // The device says how much it has only if many handles are wanted.
    for (by_limit, size) in [(true, 64 * MIB), (false, 64 * MIB), (false, 6 * MIB)] {
        let [capacity, limit] = if by_limit { [GIB, size] } else { [size, GIB] };
        let (device, budget) = (null().capacity(capacity).build()?, Budget::new(limit));
        let tag = |name| Pool::builder(&device).budget(&budget).tag(name).build();
        let (weights, other) = (tag("weights")?, tag("other")?);
        let block = take(&weights, size)?;
        pause(&weights, Keep::Contents)?;
        let (before, squatter) = (weights.stats(), take(&other, 2 * MIB)?);
        let error = weights.resume().expect_err("no room").to_string();
        assert!(error.contains("in \"weights\"") && error.contains("to resume"), "{error}");
        let after = weights.stats();
        assert_eq!((after.paused, after.host, after.reserved), (before.paused, size, 0));
        free(&other, [squatter])?;
        weights.resume()?;
        assert!(Extent::of(&block).is_backed(&device) && !weights.is_paused());
        free(&weights, [block])?;
    }
    Ok(())
}

#[test]
fn a_graphs_scratch_is_paused_with_its_pool() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).build()?;
    let mut capture = Capture::begin(&pool, Stream::DEFAULT)?;
    let scratch = take(&pool, 8 * MIB)?;
    let place = Extent::of(&scratch);
    free(&pool, [scratch])?;
    assert!(pause(&pool, Keep::Nothing).is_err() && !pool.is_paused());
    capture.end();
    pause(&pool, Keep::Nothing)?;
    assert_eq!(device.counts().reserved, 0);
    pool.resume()?;
    assert!(place.is_backed(&device) && pool.stats().held == 8 * MIB);
    Ok(())
}

#[test]
fn both_calls_can_be_repeated_and_a_paused_pool_can_be_dropped() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).build()?;
    pool.resume()?;
    let blocks = assortment(&pool, MIB)?;
    for (keep, has_copy) in [
        (Keep::Contents, true),
        (Keep::Contents, true),
        (Keep::Nothing, false),
        (Keep::Contents, false),
    ] {
        pause(&pool, keep)?;
        assert_eq!(pool.stats().host > 0, has_copy);
    }
    pool.resume()?;
    pause(&pool, Keep::Contents)?;
    free(&pool, blocks)?;
    pool.trim()?;
    assert_eq!((pool.stats().host, pool.stats().paused), (0, Some(0)));
    drop(pool);
    assert_eq!(device.counts().regions, 0);
    Ok(())
}

#[test]
fn a_pool_of_whole_regions_says_that_it_cannot_pause() -> Result<()> {
    each(
        Policy::all(),
        |builder| builder,
        |pool, _, policy| {
            let paused = pause(pool, Keep::Nothing);
            assert_eq!(
                matches!(paused, Err(Error::Unsupported(_))),
                !fits_best(policy) || !is_paged(pool)
            );
            pool.resume()
        },
    )
}

#[test]
fn whichever_two_calls_fail_both_can_be_repeated_and_nothing_leaks() -> Result<()> {
    for (anonymous, keeps) in [(false, false), (false, true), (true, false), (true, true)] {
        for (first, gap) in (0..).flat_map(|first| [0, 1, 2, 5, 17].map(|gap| (first, gap))) {
            let calls = Arc::new(AtomicU64::new(1 << 40));
            let counted = calls.clone();
            let fault = move |_| match [first, first + gap].contains(&counted.fetch_add(1, Relaxed))
            {
                true if first % 3 == 0 => Err(Error::DeviceFull(0)),
                true => Err(Error::Device("injected".into())),
                false => Ok(()),
            };
            let builder = null().anonymous(anonymous).page_size(32 * MIB).manual_fences();
            let device = builder.on_call(fault).build()?;
            let pool = Pool::builder(&device).build()?;
            let blocks = assortment(&pool, 16 * MIB)?;
            calls.store(0, Relaxed);
            let keep = || if keeps { Keep::Contents } else { Keep::Nothing };
            let case =
                format!("anonymous {anonymous}, keeps {keeps}, calls {first} and {gap} later");
            let check = || {
                balanced(&pool, &device).expect(&case);
                assert!(
                    pool.is_paused() || blocks.iter().all(|one| Extent::of(one).is_backed(&device)),
                    "{case}"
                );
            };
            assert!(
                (0..3).any(|_| pause(&pool, keep()).inspect_err(|_| check()).is_ok()),
                "{case}"
            );
            assert_eq!(pool.stats().reserved, 0, "{case}");
            assert!((0..3).any(|_| pool.resume().inspect_err(|_| check()).is_ok()), "{case}");
            check();
            let reached = calls.swap(1 << 40, Relaxed) > first;
            free(&pool, blocks)?;
            pool.trim()?;
            assert_eq!((device.counts().reserved, device.counts().regions), (0, 0), "{case}");
            if !reached {
                assert!(first > 20, "{case}: too few calls to mean much");
                break;
            }
        }
    }
    Ok(())
}

#[test]
fn a_fork_gets_its_prefix_back_though_its_parent_went_meanwhile() -> Result<()> {
    for (shrinks, trims) in [(false, false), (false, true), (true, false), (true, true)] {
        let (device, calls) = watched()?;
        let pool = Pool::builder(&device).build()?;
        let mut parent = pool.allocate_growable(&Request::new(10 * MIB), GIB)?;
        // SAFETY: no byte is ever touched.
        let fork = unsafe { pool.fork(&parent, &Request::new(8 * MIB), GIB) }?;
        pause(&pool, Keep::Contents)?;
        if shrinks {
            pool.shrink(&mut parent, 2 * MIB)?
        } else {
            free(&pool, [parent])?
        }
        trims.then(|| pool.trim()).transpose()?;
        calls.lock().unwrap().clear();
        pool.resume()?;
        assert_eq!(copied(&calls.lock().unwrap()), fork.size());
        assert_eq!(pool.stats().reserved, fork.size());
        balanced(&pool, &device)?;
    }
    Ok(())
}

#[test]
fn the_paused_bytes_are_what_a_resume_takes_after_any_frees() -> Result<()> {
    for (anonymous, freed) in (0..9).flat_map(|freed| [(false, freed), (true, freed)]) {
        let pool = Pool::builder(null().anonymous(anonymous).build()?).build()?;
        let mut blocks = assortment(&pool, MIB)?;
        pause(&pool, Keep::Nothing)?;
        free(&pool, blocks.drain(..freed.min(blocks.len())))?;
        let promised = pool.stats().paused;
        pool.resume()?;
        assert_eq!(promised, Some(pool.stats().reserved), "{anonymous} {freed}");
    }
    Ok(())
}

#[test]
fn a_pool_that_has_anothers_copy_cannot_pause() -> Result<()> {
    let (pool, host) =
        (Pool::builder(null().build()?).build()?, Pool::builder(null().build()?).build()?);
    let _block = take(&pool, 8 * MIB)?;
    pause(&pool, Keep::contents_in(&host))?;
    assert!(
        pause(&host, Keep::Contents).is_err_and(|why| why.to_string().contains("paused pools"))
    );
    pool.resume()?;
    pause(&host, Keep::Contents)
}

#[test]
fn a_resume_fails_while_another_thread_is_still_pausing() -> Result<()> {
    let pool = Pool::builder(null().build()?).build()?;
    let (resumed, paused) = (Arc::new(Mutex::new(Vec::new())), pool.clone());
    let seen = resumed.clone();
    let meanwhile = move |call| {
        if let Call::Acquire(_) = call {
            let resume = std::thread::scope(|scope| scope.spawn(|| paused.resume()).join());
            seen.lock().unwrap().push(resume.unwrap().is_ok());
        }
        Ok(())
    };
    let host = Pool::builder(null().fixed().on_call(meanwhile).build()?).build()?;
    let _block = take(&pool, 4 * MIB)?;
    pause(&pool, Keep::contents_in(&host))?;
    assert_eq!(*resumed.lock().unwrap(), [false]);
    pool.resume()
}

#[test]
fn contents_are_not_promised_halfway_through_dropping_them() -> Result<()> {
    let unmaps = Arc::new(AtomicU64::new(0));
    let count = unmaps.clone();
    let fault = move |call| match call {
        Call::Decommit(_) if count.fetch_add(1, Relaxed) == 1 => Err(Error::Device("unmap".into())),
        Call::Map(_) if count.load(Relaxed) == 2 => Err(Error::Device("map".into())),
        _ => Ok(()),
    };
    let pool = Pool::builder(null().on_call(fault).build()?).build()?;
    let _block = pool.allocate_growable(&Request::new(8 * MIB), GIB)?;
    assert!(pause(&pool, Keep::Nothing).is_err() && pool.is_paused());
    unmaps.store(3, Relaxed);
    assert!(pause(&pool, Keep::Contents).is_err_and(|why| why.to_string().contains("resume")));
    pool.resume()?;
    pause(&pool, Keep::Contents)?;
    assert_eq!(pool.stats().host, 8 * MIB);
    Ok(())
}

#[test]
fn turns_of_sleeping_and_training_never_hold_the_memory_of_both() -> Result<()> {
    let ((device, _), budget) = (watched()?, Budget::default());
    let member = || Pool::builder(&device).budget(&budget).build();
    let (server, trainer) = (member()?, member()?);
    let _weights = take(&server, GIB)?;
    for _ in 0..5 {
        pause(&server, Keep::Nothing)?;
        free(&trainer, [take(&trainer, GIB)?])?;
        server.resume()?;
    }
    assert_eq!(budget.peak_reserved(), GIB);
    Ok(())
}

//! Conformance, paging, several devices, and a driver that fails.

use std::collections::HashMap;
use std::{ptr, thread};

use cudarc::driver::CudaContext;
use cudarc::driver::result::ctx;
use millpond::conformance::check_storage;
use millpond::cuda::Cuda;
use millpond::trace::{Event, Trace};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

fn conforms(backend: impl ToBackend) -> Outcome {
    conformance::check_backend(&backend)?;
    for policy in Policy::all() {
        let pool = || Pool::builder(&backend).policy(policy).build();
        conformance::check_allocator(pool).map_err(|report| format!("{policy}: {report}"))?;
        check_storage(pool()?, false).map_err(|report| format!("{policy}: {report}"))?;
    }
    Ok(())
}

#[test]
fn device_memory_conforms_under_every_pool() -> Outcome {
    let _session = start();
    conforms(Cuda::open(0)?)
}

#[test]
fn pinned_memory_conforms_under_every_pool() -> Outcome {
    let _session = start();
    conforms(Cuda::open(0)?.pinned())
}

#[test]
fn without_virtual_memory_it_conforms_on_fixed_regions_and_says_so() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    driver.set_virtual_memory(0, false);
    let device = Cuda::open(0)?;
    assert!(device.paging().is_none() && device.facts().description.contains("fixed regions"));
    conforms(device)
}

#[test]
fn it_conforms_when_the_device_outruns_the_host() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    driver.run_promptly();
    let device = Cuda::open(0)?;
    let _work = filled(&Pool::builder(&device).build()?, Stream::DEFAULT, MIB, 1)?;
    assert!(device.poll(device.record(Stream::DEFAULT)?.ok_or("no fence")?)?);
    conforms(device.pinned())?;
    conforms(device)
}

#[test]
fn a_device_that_is_not_there_is_unavailable() {
    let _session = start();
    assert!(matches!(Device::open("cuda:999"), Err(Error::Unavailable(_))));
}

#[test]
fn pages_move_at_the_limit_only_after_their_queued_work() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?).paging(PagingMode::Move).limit(16 * MIB).build()?;
    let blocks = (0..4).map(|byte| filled(&pool, Stream::DEFAULT, 4 * MIB, byte));
    let kept: Vec<_> = blocks.collect::<Result<Vec<_>>>()?.into_iter().skip(1).step_by(2).collect();
    let large = filled(&pool, Stream::DEFAULT, 8 * MIB, 9)?;
    assert!(holds(&kept[0], 1)? && holds(&kept[1], 3)? && holds(&large, 9)?);
    Ok(())
}

#[test]
fn each_paging_method_is_one_driver_call_and_changes_nothing_if_it_fails() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let paging = device.paging().ok_or("no paging")?;
    let len = 3 * paging.page_size();
    let memory_calls = || -> u64 {
        driver.calls().iter().filter(|(call, _)| call.starts_with("cuMem")).map(|(_, n)| n).sum()
    };
    // Fails it with each code that says "full", and then lets it succeed.
    macro_rules! fail_then_succeed {
        ($call:literal, $codes:expr, $attempt:expr) => {{
            for code in $codes {
                let before = driver.leaks();
                driver.fail_nth($call, 1, code);
                assert!(matches!($attempt, Err(Error::DeviceFull(_))), "{} with {code}", $call);
                assert_eq!(driver.leaks(), before, $call);
            }
            let before = memory_calls();
            let made = $attempt?;
            assert_eq!(memory_calls(), before + 1, $call);
            made
        }};
    }
    let range = fail_then_succeed!("cuMemAddressReserve", [2], paging.reserve(len));
    let handle = fail_then_succeed!("cuMemCreate", [2, 600], paging.create(len));
    // SAFETY: the range holds this one handle, which is written only while it is accessible.
    unsafe {
        fail_then_succeed!("cuMemMap", [2, 600], paging.map(range.at(0), handle));
        fail_then_succeed!("cuMemSetAccess", [2, 600], paging.set_access(range.at(0), len));
        device.write(range.at(0), &vec![1; len as usize], Stream::DEFAULT)?;
        fail_then_succeed!("cuMemUnmap", [2], paging.unmap(range.at(0), len));
        paging.destroy(handle);
        device.release(range);
    }
    Ok(())
}

#[test]
fn a_pool_that_cannot_map_is_out_of_memory_and_keeps_no_pages() -> Outcome {
    for (call, code) in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"]
        .into_iter()
        .flat_map(|call| [(call, 2), (call, 600)])
    {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        let pool = Pool::builder(Cuda::open(0)?).build()?;
        // A pool that has never had a page would take whole regions instead.
        filled(&pool, Stream::DEFAULT, MIB, 1)?;
        pool.trim()?;
        driver.fail_always(call, code);
        let refused = filled(&pool, Stream::DEFAULT, 6 * MIB, 1);
        assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{call}, {code}: {refused:?}");
        assert_eq!((driver.used_bytes(0), pool.stats().reserved), (0, 0), "{call}, {code}");
        driver.clear_faults();
        assert!(holds(&filled(&pool, Stream::DEFAULT, 6 * MIB, 2)?, 2)?);
    }
    Ok(())
}

#[test]
fn a_thousand_growable_buffers_each_reserve_their_own_maximum() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let blocks = (0..1000).map(|_| pool.allocate_growable(&Request::new(0), 64 * MIB));
    for block in blocks.collect::<Result<Vec<_>>>()? {
        let addresses = block.location().ok_or("no range")?.region.size();
        assert!((64 * MIB..=66 * MIB).contains(&addresses));
        pool.deallocate(block)?;
    }
    pool.trim()?;
    Ok(())
}

#[test]
fn two_devices_each_run_in_their_own_context_from_any_thread() -> Outcome {
    let session = start();
    if Cuda::count()? < 2 {
        session.skip("it needs two devices");
        return Ok(());
    }
    // This leaves the second device's context current, as a cudarc program would.
    let _bound = CudaContext::new(1)?;
    let before = ctx::get_current()?;
    let pools = [Pool::builder(Cuda::open(0)?).build()?, Pool::builder(Cuda::open(1)?).build()?];
    let first = filled(&pools[0], Stream::DEFAULT, 3 * MIB, 7)?;
    let second = first.copy_to(&pools[1])?;
    assert!(holds(&second, 7)?);
    assert_eq!(ctx::get_current()?, before);
    let elsewhere = thread::spawn(move || {
        drop((first, second));
        assert!(pools.iter().all(|pool| pool.trim().is_ok_and(|bytes| bytes >= 3 * MIB)));
        drop(pools);
        assert_eq!(ctx::get_current(), Ok(None));
    });
    assert!(elsewhere.join().is_ok());
    if let Some(driver) = session.controls() {
        assert_eq!(driver.count("cuMemcpyPeerAsync"), 1);
        assert_eq!(driver.foreign_context_calls(), Default::default());
    }
    Ok(())
}

#[test]
fn a_device_that_goes_with_frees_pending_is_lost_and_drops_are_silent() -> Outcome {
    for at_exit in [false, true] {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        let pool = Pool::builder(Cuda::open(0)?).build()?;
        let live = filled(&pool, Stream::DEFAULT, MIB, 1)?;
        filled(&pool, Stream::DEFAULT, MIB, 2)?.mark_used(pool.backend().create_stream()?)?;
        if at_exit {
            driver.deinitialize()
        } else {
            driver.lose_device(0)
        }
        assert!(matches!(pool.allocate(&Request::new(64 * MIB)), Err(Error::DeviceLost(_))));
        assert!(matches!(live.to_bytes(), Err(Error::DeviceLost(_))));
    }
    Ok(())
}

#[test]
fn a_forked_child_makes_no_driver_call() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let storage = filled(&pool, pool.backend().create_stream()?, MIB, 1)?;
    let mut status = -1;
    // SAFETY: the child takes no lock that another test's thread can hold, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((storage, pool));
            libc::_exit(0);
        }
        libc::waitpid(child, ptr::from_mut(&mut status), 0);
    }
    // The child cannot ask, since a thread that was ending may have had the driver's lock.
    assert_eq!((status, driver.take_violations()), (0, Vec::new()));
    Ok(())
}

#[test]
fn a_forked_child_gets_device_lost_where_its_parent_hits_the_cache() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    for policy in Policy::all() {
        for backend in [device.to_backend(), device.pinned().to_backend()] {
            let pool = Pool::builder(backend).policy(policy).build()?;
            let take = || AllocGuard::new(&pool, &Request::new(4096)).map(drop);
            (0..3).try_for_each(|_| take())?;
            let mut status = -1;
            // SAFETY: the child takes no lock that another thread can hold, and never returns.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::_exit(i32::from(!matches!(take(), Err(Error::DeviceLost(_)))));
                }
                libc::waitpid(child, ptr::from_mut(&mut status), 0);
            }
            assert_eq!(status, 0, "{policy}");
            take()?;
        }
    }
    Ok(())
}

#[test]
fn a_steady_step_of_a_repeating_trace_makes_no_driver_call() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let recorded = include_bytes!("../../../cli/traces/vit-infer.csv.gz");
    let trace = Trace::read(&recorded[..], "vit-infer.csv.gz")?;
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let (mut live, mut calls) = (HashMap::new(), Vec::new());
    for event in trace.events() {
        match event {
            Event::Alloc { id, demand, .. } => {
                live.insert(id, pool.allocate(&Request::new(demand.size))?);
            }
            Event::Free { id, .. } => pool.deallocate(live.remove(&id).ok_or("not live")?)?,
            Event::Step => {
                pool.end_step();
                calls.push(driver.total_calls());
            }
            _ => {}
        }
    }
    assert!(calls.len() >= 4 && driver.count("cuMemMap") > 0);
    assert_eq!(calls.get(calls.len() / 2), calls.last(), "{calls:?}");
    Ok(live.into_values().try_for_each(|block| pool.deallocate(block))?)
}

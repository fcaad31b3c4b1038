//! Idle memory that passes between streams, and what asking about a stream must never do.

use std::sync::Arc;
use std::thread;

use cudarc::driver::{CudaStream, sys};
use millpond::cuda::{Cuda, Graph};
use millpond::*;
use millpond_cuda_test_driver::harness::Session;

use crate::{MIB, Outcome, filled, holds, start};

fn adopted(device: &Cuda) -> Outcome<(Arc<CudaStream>, Stream)> {
    let stream = device.context().new_stream()?;
    let id = device.adopt_stream(&stream)?;
    Ok((stream, id))
}

/// Takes a block, queues a write at its start, and frees it.
fn touch(pool: &Pool, stream: Stream, size: u64) -> Result<()> {
    // SAFETY: it is never read.
    let mut block =
        unsafe { Storage::builder(pool).stream(stream).uninit(&[size as usize], DType::U8) }?;
    block.view_mut(..64)?.fill(1u8)
}

/// The calls that make the host or a stream wait, except the test's own `cuStreamSynchronize`.
fn waits(session: &Session) -> Option<[u64; 3]> {
    let calls = ["cuEventSynchronize", "cuCtxSynchronize", "cuStreamWaitEvent"];
    session.controls().map(|driver| calls.map(|call| driver.count(call)))
}

/// What stands for 1 GiB: itself on the test driver, and what any GPU has room for on a GPU.
fn gib(session: &Session) -> u64 {
    session.controls().inspect(|driver| driver.set_capacity(0, 80 << 30));
    if session.on_gpu() { 64 * MIB } else { 1024 * MIB }
}

#[test]
fn requests_that_take_turns_on_four_streams_take_what_one_needs() -> Outcome {
    for policy in [Policy::BestFit, Policy::Planned] {
        let session = start();
        let (size, device) = (10 * gib(&session), Cuda::open(0)?);
        let pool = Pool::builder(&device).policy(policy).build()?;
        let streams = (0..4).map(|_| adopted(&device)).collect::<Outcome<Vec<_>>>()?;
        let before = waits(&session);
        for (stream, id) in streams.iter().cycle().take(12) {
            touch(&pool, *id, size)?;
            stream.synchronize()?;
        }
        assert!(pool.stats().peak_reserved <= size + size / 50, "{}", pool.stats());
        assert_eq!(waits(&session), before);
    }
    Ok(())
}

#[test]
fn the_scratch_of_set_up_serves_steps_on_another_stream_whose_hits_make_no_call() -> Outcome {
    for on_default in [false, true] {
        let session = start();
        let (gib, device) = (gib(&session), Cuda::open(0)?);
        let (pool, (_stream, id)) = (Pool::builder(&device).build()?, adopted(&device)?);
        let set_up = match on_default {
            true => device.context().default_stream(),
            false => device.context().new_stream()?,
        };
        let before = waits(&session);
        touch(&pool, device.adopt_stream(&set_up)?, 6 * gib)?;
        set_up.synchronize()?;
        let step = || {
            let take = |size| AllocGuard::new(&pool, &Request::new(size * gib).stream(id));
            [4, 8].map(take).into_iter().try_for_each(|block| block.map(drop))
        };
        step()?;
        let calls = || session.controls().map(|driver| driver.total_calls());
        let warm = calls();
        (0..3).try_for_each(|_| step())?;
        assert!(pool.stats().peak_reserved <= 12 * gib + 12 * gib / 50, "{}", pool.stats());
        assert_eq!((waits(&session), calls()), (before, warm));
    }
    Ok(())
}

#[test]
fn two_busy_streams_share_no_bytes_and_neither_waits() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, streams) = (Pool::builder(&device).build()?, [adopted(&device)?, adopted(&device)?]);
    for (stream, _) in &streams {
        session.controls().inspect(|driver| driver.hold_stream(stream.cu_stream()));
    }
    let (before, mut kept) = (waits(&session), Vec::new());
    for (byte, (_, id)) in (1..=12).zip(streams.iter().cycle()) {
        let scratch = filled(&pool, *id, u64::from(byte) * MIB, byte)?;
        kept.push(filled(&pool, *id, 256, 0)?);
        kept[usize::from(byte) - 1].copy_from(&scratch.view(..256)?)?;
    }
    assert_eq!(waits(&session), before);
    assert!(session.on_gpu() || pool.stats().reserved >= 23 * MIB, "{}", pool.stats());
    // The second stream runs first.
    for (index, copy) in kept.iter().enumerate().rev() {
        assert!(holds(copy, index as u8 + 1)?);
    }
    Ok(())
}

#[test]
fn blocks_marked_on_a_slow_stream_return_as_it_passes_or_are_waited_for_at_a_limit() -> Outcome {
    for limit in [None, Some(68 * MIB)] {
        let session = start();
        let device = Cuda::open(0)?;
        let (pool, (slow, id)) = (Pool::builder(&device).build()?, adopted(&device)?);
        pool.set_limit(limit)?;
        session.controls().inspect(|driver| driver.hold_stream(slow.cu_stream()));
        let (mut sink, before) = (filled(&pool, id, 256, 0)?, waits(&session));
        for turn in 1..=48 {
            let block = AllocGuard::new(&pool, &Request::new(4 * MIB))?;
            pool.mark_used(&block, id)?;
            sink.fill(turn)?;
            drop(block);
            if turn % 16u8 == 0 && limit.is_none() {
                slow.synchronize()?;
            }
        }
        assert!(pool.stats().peak_reserved <= 68 * MIB, "{}", pool.stats());
        assert!(session.on_gpu() || (waits(&session) == before) == limit.is_none());
    }
    Ok(())
}

#[test]
fn a_miss_costs_as_many_calls_among_hundreds_of_idle_streams_as_among_dozens() -> Outcome {
    let mut costs = Vec::new();
    for count in [32, 512] {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        let device = Cuda::open(0)?;
        let pool = Pool::builder(&device).build()?;
        for _ in 0..count {
            let stream = device.create_stream()?;
            touch(&pool, stream, MIB)?;
            device.synchronize(stream)?;
        }
        let before = driver.total_calls();
        touch(&pool, Stream::DEFAULT, 8 * MIB)?;
        costs.push(driver.total_calls() - before);
    }
    assert!(costs[1] <= costs[0], "{costs:?}");
    Ok(())
}

fn end_capture(stream: &CudaStream) -> Outcome {
    let mut graph = std::ptr::null_mut();
    // SAFETY: the stream is alive, the pointer is to a local, and the graph is ours.
    unsafe {
        sys::cuStreamEndCapture(stream.cu_stream(), &mut graph).result()?;
        Ok(sys::cuGraphDestroy(graph).result()?)
    }
}

#[test]
fn a_miss_spoils_no_capture_that_the_pool_was_not_told_of() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    for stream in [device.context().new_stream()?, device.context().per_thread_stream()] {
        let (pool, other) = (Pool::builder(&device).build()?, device.create_stream()?);
        let id = device.adopt_stream(&stream)?;
        [id, Stream::DEFAULT].into_iter().try_for_each(|on| touch(&pool, on, 2 * MIB))?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        touch(&pool, other, 8 * MIB)?;
        let elsewhere = thread::scope(|scope| scope.spawn(|| touch(&pool, other, 16 * MIB)).join());
        assert!(matches!(elsewhere, Ok(Ok(()))) && !device.is_idle(id)?);
        end_capture(&stream)?;
    }
    Ok(())
}

#[test]
fn asking_about_another_threads_stream_spoils_no_capture_that_begins_just_then() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let stream = device.context().new_stream()?;
    let id = thread::scope(|scope| scope.spawn(|| device.adopt_stream(&stream)).join());
    let id = id.map_err(|_| "it panicked")??;
    assert!(device.is_idle(id)?);
    driver.race_a_capture(stream.cu_stream());
    assert!(!device.is_idle(id)? && !device.is_idle(id)?);
    end_capture(&stream)
}

#[test]
fn asking_about_the_default_stream_makes_no_blocking_stream_wait_for_another() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    let set_up = filled(&pool, Stream::DEFAULT, 2 * MIB, 1)?;
    own.context().default_stream().synchronize()?;
    driver.hold_stream(own.cu_stream());
    let id = device.adopt_stream(&own)?;
    touch(&pool, id, 2 * MIB)?;
    drop(set_up);
    touch(&pool, id, 8 * MIB)?;
    let sibling = || -> Result<bool> {
        let id = device.adopt_stream(&own)?;
        touch(&pool, id, 64 * MIB)?;
        Ok((0..3).any(|_| device.is_idle(id).is_ok_and(|is_idle| is_idle)))
    };
    let has_run = thread::scope(|scope| scope.spawn(sibling).join());
    assert!(matches!(has_run, Ok(Ok(true))), "{has_run:?}");
    Ok(())
}

#[test]
fn threads_that_allocate_and_record_graphs_in_one_pool_do_not_disturb_each_other() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, context) = (Pool::builder(&device).build()?, device.context());
    let own = context.per_thread_stream();
    let streams = [context.new_stream()?, context.new_stream()?, own.clone(), own];
    let work = |seed, stream: &Arc<CudaStream>| -> Result<()> {
        let (id, mut rng) = (device.adopt_stream(stream)?, fastrand::Rng::with_seed(seed));
        for byte in 0..100 {
            let size = rng.u64(256..5 * MIB);
            let copy = || {
                let scratch = filled(&pool, id, size, byte)?;
                Storage::builder(&pool).stream(id).copy_of(&scratch.view(..256)?)
            };
            let output = if rng.u8(..4) == 0 {
                // SAFETY: the output is read after a launch.
                let (mut graph, output) = unsafe { Graph::capture(&pool, stream, copy) }?;
                // SAFETY: all its memory is the pool's, and no other stream uses it.
                unsafe { graph.launch() }.map(|()| output)?
            } else {
                copy()?
            };
            assert!(holds(&output, byte)?);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let spawn = |(seed, stream)| scope.spawn(move || work(seed, stream));
        let threads: Vec<_> = (0..).zip(&streams).map(spawn).collect();
        threads
            .into_iter()
            .try_for_each(|thread| Ok(thread.join().map_err(|_| "it panicked")??))
    })
}

//! Captures, and the memory that graphs hold.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use cudarc::driver::{CudaStream, sys};
use millpond::cuda::{Cuda, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

fn setup() -> Outcome<(Pool, Arc<CudaStream>, Stream)> {
    let device = Cuda::open(0)?;
    let stream = device.context().new_stream()?;
    let id = device.adopt_stream(&stream)?;
    Ok((Pool::builder(device).build()?, stream, id))
}

fn capture<R>(
    pool: &Pool,
    stream: &Arc<CudaStream>,
    work: impl FnOnce() -> Result<R>,
) -> Result<(Graph, R)> {
    // SAFETY: no test reads what it made inside before a launch.
    unsafe { Graph::capture(pool, stream, work) }
}

#[test]
fn a_graph_is_launched_again_and_again_while_other_work_uses_the_pool() -> Outcome {
    let _session = start();
    let (pool, stream, id) = setup()?;
    let streams = [stream.clone(), stream.context().new_stream()?];
    let mut input = filled(&pool, Stream::DEFAULT, MIB, 0)?;
    let on_stream = || Storage::builder(&pool).stream(id);
    let (mut graph, output) =
        capture(&pool, &stream, || on_stream().copy_of(&on_stream().copy_of(&input)?))?;
    for round in 1..9 {
        let other = filled(&pool, id, MIB, 0xEE)?;
        input.fill(round)?;
        // SAFETY: all its memory is the pool's, and only its blocks' own streams use it.
        unsafe { graph.launch_on(&streams[usize::from(round % 2)]) }?;
        input.fill(0u8)?;
        assert!(holds(&output, round)? && holds(&other, 0xEE)?);
    }
    Ok(())
}

#[test]
fn a_capture_neither_releases_nor_waits() -> Outcome {
    for paging in [true, false] {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        driver.set_capacity(0, 100 * MIB);
        driver.set_virtual_memory(0, paging);
        let (pool, stream, id) = setup()?;
        let [small, _] = [1, 59].map(|size| filled(&pool, id, size * MIB, 1));
        let forbidden = ["cuMemFree", "cuMemUnmap", "cuEventSynchronize", "cuStreamSynchronize"];
        let graph = capture(&pool, &stream, || {
            let before = forbidden.map(|call| driver.count(call));
            let large = filled(&pool, id, 70 * MIB, 2);
            assert_eq!(matches!(large, Err(Error::OutOfMemory(_))), !paging, "{large:?}");
            assert_eq!(pool.trim()?, 0);
            assert!(thread::spawn(|| drop(small)).join().is_ok());
            assert_eq!(forbidden.map(|call| driver.count(call)), before);
            Ok(())
        })?;
        drop(graph);
        filled(&pool, id, 70 * MIB, 3)?;
    }
    Ok(())
}

#[test]
fn a_freed_weight_stays_until_its_last_graph_is_dropped() -> Outcome {
    let _session = start();
    let (pool, stream, id) = setup()?;
    let weight = filled(&pool, Stream::DEFAULT, MIB, 7)?;
    let read = || Storage::builder(&pool).stream(id).copy_of(&weight);
    let (first, (mut second, output)) =
        (capture(&pool, &stream, read)?, capture(&pool, &stream, read)?);
    drop((weight, first));
    pool.trim()?;
    let _others = [id, Stream::DEFAULT].map(|stream| filled(&pool, stream, MIB, 0));
    // SAFETY: all its memory is the pool's, and no other stream uses it.
    unsafe { second.launch() }?;
    drop(second);
    assert!(holds(&output, 7)?);
    assert_eq!(pool.stats().held, 0);
    Ok(())
}

#[test]
fn a_capture_refuses_host_transfers_and_ends_on_an_error_or_a_panic() -> Outcome {
    let _session = start();
    let (pool, stream, id) = setup()?;
    let mut storage = filled(&pool, id, 4, 1)?;
    let failed = capture(&pool, &stream, || {
        assert!(matches!(pool.backend().record(id), Err(Error::Recording(_))));
        assert!(matches!(storage.to_bytes(), Err(Error::Recording(_))));
        storage.write(&[2u8; 4])
    });
    assert!(matches!(failed, Err(Error::Recording(_))));
    let panics = || capture::<()>(&pool, &stream, || panic!("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert!(holds(&storage, 1)?);
    capture(&pool, &stream, || storage.fill(3u8))?;
    Ok(())
}

#[test]
fn safe_code_cannot_make_zeros_that_wait_for_a_graph() -> Outcome {
    let _session = start();
    let (pool, stream, id) = setup()?;
    let _scope = Capture::begin(&pool, id)?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    pool.deallocate(pool.allocate(&Request::new(MIB).stream(id))?)?;
    let zeros = Storage::builder(&pool).stream(id).zeros(&[4], DType::U8);
    stream.end_capture(sys::CUgraphInstantiate_flags(0))?;
    assert!(matches!(zeros, Err(Error::Recording(_))));
    Ok(())
}

#[test]
fn another_thread_cannot_make_zeros_that_wait_for_a_graph() -> Outcome {
    let _session = start();
    let (pool, stream, id) = setup()?;
    let zeros = || Storage::builder(&pool).stream(id).zeros(&[4], DType::U8);
    let elsewhere = || Ok(thread::scope(|scope| scope.spawn(zeros).join()));
    let (_graph, made) = capture(&pool, &stream, elsewhere)?;
    assert!(matches!(made, Ok(Err(Error::Recording(_)))), "{made:?}");
    Ok(())
}

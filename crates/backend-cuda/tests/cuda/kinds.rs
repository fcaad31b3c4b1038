//! Streams that are not plainly ours: a thread's own, a green context's, and those that vanish.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::thread;

use cudarc::driver::sys::{self, CUstream};
use millpond::cuda::handles::Named;
use millpond::cuda::{Cuda, CudaStorage, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start, zero};

fn elsewhere<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Outcome<T> {
    Ok(thread::scope(|scope| scope.spawn(work).join()).map_err(|_| "it panicked")??)
}

#[test]
fn two_threads_on_the_per_thread_stream_get_a_stream_each() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    let id = device.adopt_stream(&own)?;
    device.context().bind_to_thread()?;
    session.controls().inspect(|driver| driver.hold_stream(own.cu_stream()));
    drop(filled(&pool, id, 2 * MIB, 1)?);
    let (theirs, storage) = elsewhere(|| {
        let theirs = device.adopt_stream(&own)?;
        let storage = filled(&pool, theirs, 2 * MIB, 2)?;
        device.synchronize(theirs).map(|()| (theirs, storage))
    })?;
    own.synchronize()?;
    assert!(theirs != id && device.adopt_stream(&own)? == id && holds(&storage, 2)?);
    Ok(())
}

#[test]
fn storage_on_one_threads_stream_is_used_in_order_by_another() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    let (id, side) = (device.adopt_stream(&own)?, device.create_stream()?);
    let mut storage = filled(&pool, id, MIB, 1)?;
    let copy = elsewhere(|| {
        let copy = Storage::builder(&pool).stream(side).copy_of(&storage)?;
        storage.fill(2u8).map(|()| copy)
    })?;
    assert!(holds(&storage, 2)? && holds(&copy, 1)?);
    storage.fill(3u8)?;
    elsewhere(|| {
        let stream = device.native_stream(id)?;
        zero(&stream, &mut storage.cuda_mut::<u8>()?).map_err(|why| Error::Device(why.to_string()))
    })?;
    assert!(holds(&storage, 0)?);
    Ok(())
}

#[test]
fn the_memory_of_a_thread_that_has_ended_serves_the_next() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    for byte in 0..8 {
        elsewhere(|| filled(&pool, device.adopt_stream(&own)?, 8 * MIB, byte).map(drop))?;
        driver.finish_work();
    }
    assert_eq!((pool.stats().peak_reserved, driver.waits()), (8 * MIB, 0));
    // If the stream cannot be recognised at the thread's end, only a wait gets its memory back.
    driver.fail_nth("cuStreamGetId", 2, 999);
    let last = elsewhere(|| {
        let id = device.adopt_stream(&own)?;
        filled(&pool, id, 8 * MIB, 9).map(|_| id)
    })?;
    assert!(!device.is_idle(last)? && pool.trim()? == 8 * MIB && device.is_finished(last));
    Ok(())
}

#[test]
fn a_graph_is_recorded_on_the_per_thread_stream() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    let id = device.adopt_stream(&own)?;
    // SAFETY: the output is read after a launch.
    let (mut graph, output) = unsafe { Graph::capture(&pool, &own, || filled(&pool, id, MIB, 5)) }?;
    // SAFETY: all its memory is the pool's, and no other stream uses it.
    elsewhere(|| unsafe { graph.launch() })?;
    assert!(holds(&output, 5)?);
    Ok(())
}

/// Takes a block on a bare handle as the C library does, and queues a write to it.
fn written(device: &Cuda, pool: &Pool, raw: CUstream, byte: u8) -> Outcome<Storage> {
    // SAFETY: the test destroys no stream during this call.
    let named = unsafe { Named::new(device, raw) }?.ok_or("it is another device's")?;
    Ok(filled(pool, named.id(), 8 * MIB, byte)?)
}

#[test]
fn a_stream_that_its_owner_destroys_unannounced_is_never_touched_again() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).limit(40 * MIB).build()?;
    session.controls().inspect(|driver| driver.reuse_stream_handles());
    let mut kept = Vec::new();
    for byte in 1..=12 {
        let stream = device.context().new_stream()?;
        kept.push((written(&device, &pool, stream.cu_stream(), byte)?, byte));
        drop((written(&device, &pool, stream.cu_stream(), 0xDD)?, stream));
        drop(filled(&pool, Stream::DEFAULT, 8 * MIB, 0xEE)?);
        if let [(first, _), (second, _)] = &kept[..] {
            // An old driver has no way to tell them apart, if they had one handle.
            assert!(session.on_gpu() || first.span()?.stream() != second.span()?.stream());
            assert!(kept.drain(..).all(|(kept, byte)| holds(&kept, byte).is_ok_and(|does| does)));
        }
    }
    pool.trim()?;
    assert_eq!(pool.stats().reserved, 0);
    Ok(())
}

#[test]
fn a_bare_streams_memory_serves_others_after_the_next_call_that_names_it() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let waits = || session.controls().map(|driver| driver.count("cuCtxSynchronize"));
    let before = waits();
    drop(written(&device, &pool, stream.cu_stream(), 1)?);
    let _first = filled(&pool, Stream::DEFAULT, 8 * MIB, 2)?;
    // SAFETY: the stream is alive.
    drop(unsafe { Named::new(&device, stream.cu_stream()) }?);
    stream.synchronize()?;
    let _second = filled(&pool, Stream::DEFAULT, 8 * MIB, 3)?;
    assert_eq!((pool.stats().reserved, waits()), (16 * MIB, before));
    Ok(())
}

#[test]
fn a_trim_does_not_wait_for_a_bare_stream_while_another_pool_records_a_graph() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let [pool, other] = [Pool::builder(&device).build()?, Pool::builder(&device).build()?];
    let [bare, stream] = [device.context().new_stream()?, device.context().new_stream()?];
    drop(written(&device, &pool, bare.cu_stream(), 1)?);
    // SAFETY: it makes no storage.
    let (_graph, released) = unsafe { Graph::capture(&other, &stream, || pool.trim()) }?;
    assert_eq!((released, pool.trim()?), (0, 8 * MIB));
    Ok(())
}

/// Calls a driver function that cudarc has only for some versions. Each argument is one word.
macro_rules! newer {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($(newer!(@word $argument)),*) -> u32>(
            stringify!($name),
        )?;
        assert_eq!(function($($argument as usize),*), 0, stringify!($name));
    }};
    (@word $argument:expr) => { usize };
}

#[test]
fn a_green_contexts_stream_is_like_any_other() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let name = if session.on_gpu() { "libcuda.so.1" } else { "libcuda.so" };
    // SAFETY: the driver is loaded already.
    let library = unsafe { libloading::Library::new(name) }?;
    // SAFETY: the symbol is not used.
    if unsafe { library.get::<*const c_void>("cuStreamGetCtx_v2") }.is_err() {
        session.skip("it needs a driver for CUDA 12.5 or later");
        return Ok(());
    }
    device.context().bind_to_thread()?;
    let (mut resource, mut description, mut green) = ([0u64; 64], 0usize, 0usize);
    let mut raw: CUstream = null_mut();
    // SAFETY: these follow `cuda.h`, and the resource has room to spare. It is all multiprocessors.
    let stream = unsafe {
        newer!(library.cuDeviceGetDevResource(0, resource.as_mut_ptr(), 1));
        newer!(library.cuDevResourceGenerateDesc(&raw mut description, resource.as_mut_ptr(), 1));
        newer!(library.cuGreenCtxCreate(&raw mut green, description, 0, 1));
        newer!(library.cuGreenCtxStreamCreate(&raw mut raw, green, 1, 0));
        device.context().wrap_borrowed_stream(raw)
    };
    let (pool, id) = (Pool::builder(&device).build()?, device.adopt_stream(&stream)?);
    let copy = Storage::builder(&pool).copy_of(&filled(&pool, id, 8 * MIB, 7)?)?;
    assert!(holds(&copy, 7)?);
    device.close_stream(id);
    let kept = written(&device, &pool, raw, 8)?;
    // SAFETY: neither is used again.
    unsafe {
        sys::cuStreamSynchronize(raw).result()?;
        sys::cuStreamDestroy_v2(raw).result()?;
        newer!(library.cuGreenCtxDestroy(green));
    }
    assert!(holds(&kept, 8)?);
    drop((copy, kept));
    pool.trim()?;
    assert_eq!(pool.stats().reserved, 0);
    Ok(())
}

#[test]
fn a_per_thread_stream_is_busy_with_what_another_thread_has_queued_for_it() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, own) = (Pool::builder(&device).build()?, device.context().per_thread_stream());
    let (id, side) = (device.adopt_stream(&own)?, device.create_stream()?);
    let mut storage = filled(&pool, id, 8 * MIB, 1)?;
    device.synchronize(id)?;
    elsewhere(move || storage.fill(2u8))?;
    let next = filled(&pool, side, 8 * MIB, 3)?;
    device.synchronize(side)?;
    device.synchronize(Stream::DEFAULT)?;
    assert!(holds(&next, 3)?);
    Ok(())
}

//! Fences, adopted streams, and the spans that cudarc takes.

use cudarc::driver::{DevicePtrMut, result};
use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start, zero};

#[test]
fn a_block_is_not_reused_before_another_streams_work_even_if_that_stream_is_dropped() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    for drop_stream in [false, true] {
        let pool = Pool::builder(&device).build()?;
        let stream = device.context().new_stream()?;
        let id = device.adopt_stream(&stream)?;
        let mut copy = filled(&pool, id, MIB, 0)?;
        let first = filled(&pool, Stream::DEFAULT, MIB, 1)?;
        copy.copy_from(&first)?;
        let _stream = (!drop_stream).then_some(stream);
        drop(first);
        assert!(holds(&filled(&pool, Stream::DEFAULT, MIB, 2)?, 2)? && holds(&copy, 1)?);
        assert_eq!(device.is_finished(id), drop_stream);
        drop(copy);
        pool.trim()?;
        assert_eq!(pool.stats().reserved, 0);
    }
    Ok(())
}

#[test]
fn at_its_limit_a_pool_waits_for_fences_and_neither_grows_nor_fails() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).limit(64 * MIB).build()?;
    let stream = device.context().new_stream()?;
    session.controls().inspect(|driver| driver.hold_stream(stream.cu_stream()));
    for _ in 0..1000 {
        // SAFETY: it is never read.
        let mut block = unsafe { Storage::uninit(&pool, &[4 << 20], DType::U8) }?;
        zero(&stream, &mut block.view_mut(..64)?.cuda_mut_on::<u8>(&stream)?)?;
        assert!(pool.stats().reserved <= 64 * MIB);
    }
    Ok(())
}

#[test]
fn a_full_pool_waits_for_one_fence_of_ten() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).limit(20 * MIB).build()?;
    let stream = device.context().new_stream()?;
    driver.hold_stream(stream.cu_stream());
    for _ in 0..10 {
        let mut block = filled(&pool, Stream::DEFAULT, 2 * MIB, 1)?;
        zero(&stream, &mut block.cuda_mut_on::<u8>(&stream)?)?;
    }
    filled(&pool, Stream::DEFAULT, 2 * MIB, 2)?;
    assert_eq!(driver.count("cuEventSynchronize"), 1);
    Ok(())
}

#[test]
fn memory_freed_on_two_streams_serves_one_block_on_a_third() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?).limit(1 << 30).build()?;
    let streams = [Stream::DEFAULT, pool.backend().create_stream()?];
    let blocks = (0..16).map(|at| pool.allocate(&Request::new(64 * MIB).stream(streams[at % 2])));
    blocks.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|block| pool.deallocate(block))?;
    let whole = pool.allocate(&Request::new(1 << 30).stream(pool.backend().create_stream()?))?;
    Ok(pool.deallocate(whole)?)
}

#[test]
fn events_stay_few_and_no_fence_passes_early() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let stream = device.create_stream()?;
    driver.hold_stream(device.native_stream(stream)?.cu_stream());
    let _work = filled(&pool, stream, 64, 1)?;
    let fences = (0..2000).filter_map(|_| device.record(stream).transpose());
    let fences = fences.collect::<Result<Vec<_>>>()?;
    assert!(driver.count("cuEventCreate") <= 256);
    assert!(fences.iter().all(|&fence| matches!(device.poll(fence), Ok(false))));
    device.wait(fences[1000])?;
    assert!(device.poll(fences[999])?);
    Ok(())
}

#[test]
fn a_span_is_safe_on_a_stream_that_it_was_not_made_for() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    for adopted in [false, true] {
        let other = device.context().new_stream()?;
        if adopted {
            device.adopt_stream(&other)?;
        }
        let mut storage = filled(&pool, Stream::DEFAULT, 100, 5)?;
        assert!(matches!(storage.cuda::<f32>(), Err(Error::WrongDType { .. })));
        // SAFETY: it copies the span's own elements, on this stream.
        assert_eq!(unsafe { other.clone_dtoh(storage.cuda::<u8>()?.raw()) }?, [5; 100]);
        zero(&other, &mut storage.cuda_mut::<u8>()?)?;
        assert!(holds(&storage, 0)?);
    }
    Ok(())
}

#[test]
fn a_stream_is_not_closed_between_a_spans_loan_and_its_work() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    for made_for_it in [true, false] {
        let stream = device.context().new_stream()?;
        let id = device.adopt_stream(&stream)?;
        let mut storage = filled(&pool, Stream::DEFAULT, 100, 5)?;
        let own = if made_for_it { stream.clone() } else { device.context().default_stream() };
        let mut span = storage.cuda_mut_on::<u8>(&own)?;
        // The steps of cudarc's safe `memset_zeros`, with another thread's call between them.
        // SAFETY: the work below is on this stream, and inside the span.
        let (address, guard) = unsafe { span.raw_mut() }.device_ptr_mut(&stream);
        device.close_stream(id);
        // SAFETY: these are the span's bytes.
        unsafe { result::memset_d8_async(address, 0, 100, stream.cu_stream()) }?;
        drop(guard);
        drop(span);
        assert!(holds(&storage, 0)?);
        assert!(device.native_stream(id).is_err(), "it closes once the span is gone");
    }
    Ok(())
}

#[test]
fn a_created_stream_keeps_its_number_and_its_order_when_cudarc_is_given_it() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, id) = (Pool::builder(&device).build()?, device.create_stream()?);
    let storage = filled(&pool, id, MIB, 7)?;
    let native = device.native_stream(id)?;
    assert_eq!(device.adopt_stream(&native)?, id);
    assert!(holds(&storage, 7)? && device.context().is_in_multi_stream_mode());
    drop((storage, pool, device));
    Ok(native.synchronize()?)
}

#[test]
fn a_write_in_place_under_other_handles_is_seen_on_every_stream() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let (writer, reader) = (device.context().new_stream()?, device.context().new_stream()?);
    let first = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    let (second, on_reader) = (first.clone(), device.adopt_stream(&reader)?);
    let before = Storage::builder(&pool).stream(on_reader).copy_of(&second)?;
    session.controls().inspect(|driver| driver.hold_stream(writer.cu_stream()));
    // SAFETY: nothing else touches the bytes meanwhile.
    let mut view = unsafe { first.view_mut_unchecked(..) }?;
    zero(&writer, &mut view.cuda_mut_on::<u8>(&writer)?)?;
    let after = Storage::builder(&pool).stream(on_reader).copy_of(&second)?;
    assert!(holds(&after, 0)? && holds(&second, 0)? && holds(&before, 1)?);
    Ok(())
}

#[test]
fn a_stream_that_read_beside_a_write_in_place_still_waits_for_that_write() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let (writer, reader) = (device.context().new_stream()?, device.context().new_stream()?);
    let on_reader = Storage::builder(&pool).stream(device.adopt_stream(&reader)?);
    let all = filled(&pool, Stream::DEFAULT, 128, 1)?;
    session.controls().inspect(|driver| driver.hold_stream(writer.cu_stream()));
    // SAFETY: only the other half is touched meanwhile.
    let mut head = unsafe { all.view_mut_unchecked(..64) }?;
    let mut span = head.cuda_mut_on::<u8>(&writer)?;
    let tail = on_reader.clone().copy_of(&all.view(64..)?)?;
    zero(&writer, &mut span)?;
    drop(span);
    assert!(holds(&on_reader.copy_of(&all.view(..64)?)?, 0)? && holds(&tail, 1)?);
    Ok(())
}

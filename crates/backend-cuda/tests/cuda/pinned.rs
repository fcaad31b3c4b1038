//! Pinned memory and asynchronous copies.

use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

#[test]
fn pinning_does_not_round_to_a_power_of_two() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?.pinned()).build()?;
    let block = pool.allocate(&Request::new(129 * MIB + MIB / 2))?;
    assert!(pool.stats().reserved <= block.size() + 2 * MIB);
    Ok(pool.deallocate(block)?)
}

#[test]
fn a_pinned_block_is_not_reused_before_its_copy_ends() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    for stream in [device.context().default_stream(), device.context().new_stream()?] {
        let mut target = filled(&pool, Stream::DEFAULT, MIB, 0)?;
        drop(target.upload(filled(&pinned, Stream::DEFAULT, MIB, 1)?, &stream)?);
        let next = filled(&pinned, Stream::DEFAULT, MIB, 2)?;
        assert!(holds(&target.download(next, &stream)?.wait()?, 1)?);
    }
    Ok(())
}

#[test]
fn a_plain_write_from_pinned_memory_is_over_when_it_returns() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let mut source = filled(&pinned, Stream::DEFAULT, MIB, 1)?;
    let copy = source.copy_to(&pool)?;
    source.fill(2u8)?;
    assert!(holds(&copy.copy_to(&pinned)?, 1)?);
    Ok(())
}

#[test]
fn a_copy_whose_wait_fails_does_not_outlast_its_call() -> Outcome {
    const UNKNOWN: u32 = 999;
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let source = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    let mut target = filled(&pinned, Stream::DEFAULT, MIB, 0)?;
    driver.fail_nth("cuStreamSynchronize", 1, UNKNOWN);
    assert!(target.copy_from(&source).is_err());
    drop(target);
    let next = filled(&pinned, Stream::DEFAULT, MIB, 2)?;
    driver.finish_work();
    assert!(holds(&next, 2)?);
    Ok(())
}

#[test]
fn cudarcs_upload_from_a_pinned_slice_misses_a_later_write() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pinned, stream) =
        (Pool::builder(device.pinned()).build()?, device.context().new_stream()?);
    let made = || filled(&pinned, Stream::DEFAULT, MIB, 1);
    let exported = made()?.into_dlpack(&[MIB as usize], Stream::DEFAULT)?;
    let imported = Storage::from_dlpack(exported, cpu::open()?, Stream::DEFAULT)?;
    for mut source in [made()?, imported] {
        let by_slice = stream.clone_htod(source.as_slice::<u8>()?)?;
        let by_span = stream.clone_htod(source.span()?.into_host_slice()?)?;
        let bytes = source.as_mut_slice::<u8>()?;
        let by_mut_slice = stream.clone_htod(bytes)?;
        bytes.fill(2);
        for copy in [by_slice, by_span, by_mut_slice] {
            assert!(stream.clone_dtoh(&copy)? == vec![1; MIB as usize]);
        }
    }
    Ok(())
}

#[test]
fn cudarcs_download_into_a_pinned_slice_is_over_when_it_returns() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pinned, stream) =
        (Pool::builder(device.pinned()).build()?, device.context().new_stream()?);
    let source = stream.clone_htod(&vec![1u8; MIB as usize])?;
    let mut target = filled(&pinned, Stream::DEFAULT, MIB, 0)?;
    stream.memcpy_dtoh(&source, target.as_mut_slice::<u8>()?)?;
    let arrived = holds(&target, 1)?;
    drop(target);
    let next = filled(&pinned, Stream::DEFAULT, MIB, 2)?;
    stream.synchronize()?;
    assert!(arrived && holds(&next, 2)?);
    Ok(())
}

#[test]
fn transfers_use_the_locked_pages_and_do_not_wait() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let (source, stream) = (filled(&pool, Stream::DEFAULT, 4, 1)?, device.context().new_stream()?);
    let target = filled(&pinned, Stream::DEFAULT, 4, 0)?;
    let first = target.host_ptr().ok_or("no pointer")?;
    driver.hold_stream(stream.cu_stream());
    let transfer = source.download(target, &stream)?;
    // SAFETY: the transfer keeps the byte alive, and the test driver runs no work meanwhile.
    assert_eq!(unsafe { first.read() }, 0);
    assert!(holds(&transfer.wait()?, 1)?);
    Ok(())
}

#[test]
fn both_addresses_of_a_pinned_block_are_aligned() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?.pinned()).build()?;
    let blocks =
        (6..23).map(|bits| Ok((1 << bits, pool.allocate(&Request::new(100).align(1 << bits))?)));
    for (align, block) in blocks.collect::<Result<Vec<_>>>()? {
        let host = block.host().map(|host| host.addr().get() as u64);
        assert_eq!([host, block.address()].map(|at| at.map(|at| at % align)), [Some(0); 2]);
        pool.deallocate(block)?;
    }
    Ok(())
}

#[test]
fn small_uploads_do_not_wait_and_arrive_whole_as_the_ring_goes_round() -> Outcome {
    let session = start();
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let upload = |n: usize| Storage::from_slice(&pool, &vec![n as u8; 1 + n * 7919 % 200_000]);
    let mut all = (0..20).map(upload).collect::<Result<Vec<_>>>()?;
    assert!(session.controls().is_none_or(|driver| driver.waits() == 0));
    all.extend((20..400).map(upload).collect::<Result<Vec<_>>>()?);
    for (n, one) in all.iter().enumerate() {
        assert!(holds(one, n as u8)?, "{n}");
    }
    Ok(())
}

#[test]
fn with_no_pinned_memory_to_be_had_an_upload_waits_instead() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    driver.fail_always("cuMemHostAlloc", 2);
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let one = Storage::from_slice(&pool, &[7u8; 100])?;
    assert!(driver.waits() > 0 && holds(&one, 7)?);
    Ok(())
}

#[test]
fn a_transfer_is_a_future_that_is_pending_until_its_copy_has_run() -> Outcome {
    use std::task::{Context, Waker};

    let session = start();
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let stream = device.context().new_stream()?;
    let source = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    let mut transfer = source.download(filled(&pinned, Stream::DEFAULT, MIB, 0)?, &stream)?;
    if let Some(driver) = session.controls() {
        driver.hold_stream(stream.cu_stream());
        let polled =
            std::pin::Pin::new(&mut transfer).poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.is_pending());
        driver.release_stream(stream.cu_stream());
    }
    assert!(holds(&pollster::block_on(transfer)?, 1)?);
    Ok(())
}

//! Storage on the host and on null devices: the common checks, faults and streams.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Backend, DType, Direct, Error, NullDevice, Result};
use millpond_alloc_pool::{Policy, Pool};
use millpond_backend_cpu::{Heap, open};
use millpond_storage::{AnyBuffer, GrowableBuffer, Growth, HostBuffer, Storage, check_storage};

#[test]
fn every_policy_passes_the_common_checks_with_and_without_paging() -> Result<()> {
    for policy in Policy::all() {
        for device in [open()?, Arc::new(Heap::natural())] {
            let pool = Pool::builder(device).policy(policy).build()?;
            let report =
                check_storage(&pool, false).unwrap_or_else(|why| panic!("{policy}: {why}"));
            assert!(report.skipped().map(|(check, _)| check).eq(["4 GiB"]), "{policy}: {report}");
        }
    }
    Ok(())
}

#[test]
fn four_gib_is_exact_on_untouched_pages() -> Result<()> {
    for (check, why) in check_storage(Pool::builder(open()?).build()?, true).unwrap().skipped() {
        eprintln!("skipped {check}: {why}");
    }
    Ok(())
}

#[test]
fn the_common_checks_fail_a_device_that_drops_what_is_written() -> Result<()> {
    let report = check_storage(Direct::new(NullDevice::builder().build()?), false).unwrap_err();
    assert!(report.failed().any(|(check, _)| check == "partial writes"), "{report}");
    assert!(report.passed().any(|check| check == "overflow"), "{report}");
    Ok(())
}

#[test]
fn four_gib_is_exact_or_too_large_for_a_small_region() -> Result<()> {
    let device = NullDevice::builder().fixed().alignment(4).max_region((1 << 32) - 4).build()?;
    let take = |len| Storage::zeros(Direct::new(&device), &[len], DType::U32);
    assert_eq!(take((1 << 30) - 1)?.size_bytes(), (1 << 32) - 4);
    assert!(matches!(take(1 << 30), Err(Error::TooLarge { size: 0x1_0000_0000, .. })));
    assert!(matches!(take((1 << 30) + 1), Err(Error::TooLarge { size: 0x1_0000_0004, .. })));
    Ok(())
}

#[test]
fn a_failed_transfer_loses_nothing() -> Result<()> {
    let failing = Arc::new(AtomicBool::new(false));
    let fail = failing.clone();
    let device = NullDevice::builder().on_call(move |call| match call {
        Call::Transfer(_) if fail.load(SeqCst) => Err(Error::Device("bus".into())),
        _ => Ok(()),
    });
    let pool = Pool::builder(device.build()?).build()?;
    let kept = Storage::from_slice(&pool, &[1u32])?;
    let mut cache = GrowableBuffer::new(&pool, 100, DType::U8)?;
    failing.store(true, SeqCst);
    assert!(matches!(Storage::from_slice(&pool, &[1u32]), Err(Error::Device(_))));
    assert!(matches!(Storage::zeros(&pool, &[1], DType::U8), Err(Error::Device(_))));
    assert!(kept.to_vec::<u32>().is_err() && kept.deep_copy().is_err());
    assert!(cache.grow_to(10).is_err() && cache.is_empty());
    drop((kept, cache));
    assert_eq!((pool.stats().live, pool.stats().active), (0, 0));
    Ok(())
}

#[test]
fn a_block_is_reused_zeroed_once_its_last_view_drops() -> Result<()> {
    let pool = Pool::builder(open()?).build()?;
    let first = Storage::from_slice(&pool, &[0xABu8; 1000])?;
    let (address, view) = (first.address(), first.view(10..)?);
    assert_eq!(view.ref_count(), 2);
    drop(first);
    assert_ne!(Storage::zeros(&pool, &[1000], DType::U8)?.address(), address);
    drop(view);
    let again = Storage::zeros(&pool, &[1000], DType::U8)?;
    assert_eq!((again.address(), again.as_slice::<u8>()?), (address, &[0; 1000][..]));
    Ok(())
}

#[test]
fn a_reader_follows_the_writers_of_both_halves() -> Result<()> {
    let recorded = Arc::new(Mutex::new(Vec::new()));
    let log = recorded.clone();
    let device = NullDevice::builder().manual_fences().on_call(move |call| {
        log.lock().unwrap().push(call);
        Ok(())
    });
    let device = device.build()?;
    let (left, right) = (device.create_stream()?, device.create_stream()?);
    let mut storage = Storage::zeros(Pool::builder(&device).build()?, &[8], DType::F32)?;
    let (mut head, mut tail) = storage.split_at_mut(4)?;
    head.span_mut()?.write_on(left)?;
    tail.span_mut()?.write_on(right)?;
    recorded.lock().unwrap().clear();
    storage.span()?.read_on(right)?;
    assert!(recorded.lock().unwrap().contains(&Call::Record(left)));
    Ok(())
}

#[test]
fn growth_is_in_place_with_paging_and_doubles_without() -> Result<()> {
    for (device, expected) in [(NullDevice::builder(), 0), (NullDevice::builder().fixed(), 7)] {
        let pool = Pool::builder(device.build()?).limit(1 << 30).build()?;
        let mut cache = GrowableBuffer::new(&pool, 1 << 31, DType::F16)?;
        let grown = (1..=64).map(|step| cache.grow_to(step << 20).unwrap());
        assert_eq!(grown.filter(|&growth| growth == Growth::Copied).count(), expected);
        assert!(matches!(cache.grow_to(1 << 31), Err(Error::OutOfMemory(_))));
        assert_eq!(cache.len(), 64 << 20);
    }
    Ok(())
}

#[test]
fn a_host_buffer_is_a_slice_that_returns_to_its_pool() -> Result<()> {
    let pool = Pool::builder(open()?).build()?;
    let mut buffer = HostBuffer::from_slice(&pool, &[half::f16::ONE, half::f16::ZERO])?;
    buffer.reverse();
    let any: Box<dyn AnyBuffer> = Box::new(buffer);
    assert_eq!(any.dtype(), DType::F16);
    assert_eq!(any.as_view().to_vec::<half::f16>()?, [half::f16::ZERO, half::f16::ONE]);
    drop(any);
    assert_eq!(pool.stats().live, 0);
    let null = Direct::new(NullDevice::builder().build()?);
    assert!(matches!(HostBuffer::<f32>::zeros(null, 1), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
fn the_builder_sets_stream_and_alignment_and_storage_outlives_its_pool() -> Result<()> {
    let device = NullDevice::builder().build()?;
    let stream = device.create_stream()?;
    let builder = Storage::builder(Pool::builder(&device).build()?).stream(stream).align(4096);
    let storage = builder.label("weights").long_lived().zeros(&[96], DType::Q8_0)?;
    let part = storage.view(32..)?.descriptor();
    assert_eq!((part.address % 4096, part.len, part.size_bytes), (34, 64, 68));
    assert_eq!((part.stream, part.block_len, part.host.is_null()), (stream.id(), 32, true));
    std::thread::spawn(move || drop(storage)).join().unwrap();
    assert_eq!(device.counts().reserved, 0);
    Ok(())
}

/// Under Miri, this also finds a write that is not ordered after the other thread's read.
#[test]
fn a_host_buffer_takes_over_storage_that_another_thread_has_just_let_go() -> Result<()> {
    let storage = Storage::from_vec(vec![1u32])?;
    let (address, other) = (storage.address(), storage.clone());
    let reader = std::thread::spawn(move || other.to_vec::<u32>());
    while !storage.is_unique() {
        std::thread::yield_now();
    }
    let mut buffer = HostBuffer::<u32>::from_storage(storage)?;
    buffer[0] = 2;
    assert_eq!((reader.join().unwrap()?, buffer.as_view().address()), (vec![1], address));
    Ok(())
}

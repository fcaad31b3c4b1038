//! DLPack on CUDA memory, with dlpark and the bare driver as the other library.

use dlpark::ffi::DLDeviceType;
use dlpark::versioned::Dlpack;
use millpond::cuda::Cuda;
use millpond::cuda::cudarc::driver::{CudaStream, result};
use millpond::{Backend, DType, Pool, Storage, Stream};

use crate::{MIB, Outcome, filled, holds, start};

fn export(storage: Storage, stream: Stream) -> Outcome<Dlpack> {
    let len = storage.len();
    let raw = storage.into_dlpack(&[len], stream)?.into_raw();
    // SAFETY: we own the tensor.
    Ok(unsafe { Dlpack::from_raw(raw.as_ptr().cast()) }?)
}

fn read(tensor: &Dlpack, stream: &CudaStream) -> Outcome<Vec<u8>> {
    let tensor = tensor.validate_export()?;
    let mut bytes = vec![0u8; tensor.num_bytes()];
    stream.context().bind_to_thread()?;
    // SAFETY: the tensor is alive, and the copy is waited for.
    unsafe { result::memcpy_dtoh_async(&mut bytes, tensor.data_ptr() as u64, stream.cu_stream()) }?;
    stream.synchronize()?;
    Ok(bytes)
}

#[test]
fn a_consumer_sees_work_that_was_queued_on_another_stream() -> Outcome {
    let _cuda = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let (ours, theirs) = (device.create_stream()?, device.create_stream()?);
    for (byte, shared) in [(7, false), (8, true)] {
        let storage = filled(&pool, ours, MIB, byte)?;
        let _kept = shared.then(|| storage.clone());
        let tensor = export(storage, theirs)?;
        let place = tensor.validate()?.device();
        assert_eq!((place.device_type, place.device_id), (DLDeviceType::CUDA, 0));
        assert!(read(&tensor, &*device.native_stream(theirs)?)? == vec![byte; MIB as usize]);
    }
    Ok(())
}

#[test]
fn a_deleted_export_waits_for_its_consumers_stream() -> Outcome {
    let cuda = start();
    let Some(controls) = cuda.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, theirs) = (Pool::builder(&device).build()?, device.create_stream()?);
    let native = device.native_stream(theirs)?;
    controls.hold_stream(native.cu_stream());
    let tensor = export(filled(&pool, Stream::DEFAULT, MIB, 1)?, theirs)?;
    let address = tensor.validate()?.data_ptr() as u64;
    device.context().bind_to_thread()?;
    // SAFETY: the tensor is ours to write, on the stream that it was exported for.
    unsafe { result::memset_d8_async(address, 2, MIB as usize, native.cu_stream()) }?;
    drop(tensor);
    assert_eq!((pool.stats().live, pool.stats().pending), (0, MIB));
    let next = filled(&pool, Stream::DEFAULT, MIB, 3)?;
    native.synchronize()?;
    assert!(holds(&next, 3)?);
    Ok(())
}

#[test]
fn an_import_is_in_place_and_only_on_its_own_device() -> Outcome {
    let _cuda = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.create_stream()?);
    let storage = filled(&pool, Stream::DEFAULT, MIB, 5)?;
    let address = storage.address();
    let tensor = storage.into_dlpack(&[1024, 1024], stream)?;
    assert_eq!(tensor.device_name()?, "cuda:0");
    let refused = Storage::from_dlpack(tensor, millpond::cpu::open()?, stream).expect_err("cpu");
    let mut imported = Storage::from_dlpack(*refused.value, &device, stream)?;
    assert!(imported.address() == address && holds(&imported, 5)?);
    imported.fill(6u8)?;
    assert!(holds(&imported.deep_copy()?, 6)?);
    drop(imported);
    assert_eq!(pool.stats().live, 0);

    let empty = Storage::zeros(&pool, &[0], DType::F32)?.into_dlpack(&[0, 3], stream)?;
    assert!(Storage::from_dlpack(empty, &device, stream)?.to_vec::<f32>()?.is_empty());
    Ok(())
}

#[test]
fn pinned_storage_is_exported_once_its_download_has_ended() -> Outcome {
    let _cuda = start();
    let device = Cuda::open(0)?;
    let source = filled(&Pool::builder(&device).build()?, Stream::DEFAULT, 64, 9)?;
    let mut pinned = Storage::zeros(Pool::builder(device.pinned()).build()?, &[64], DType::U8)?;
    let stream = device.context().new_stream()?;
    // SAFETY: the pinned bytes are not touched before the export has waited.
    unsafe { millpond::cuda::copy_async(&source.span()?, &mut pinned.span_mut()?, &stream) }?;
    let tensor = export(pinned, Stream::DEFAULT)?;
    let seen = tensor.validate()?;
    assert_eq!(seen.device().device_type, DLDeviceType::CUDAHOST);
    // SAFETY: the tensor holds 64 bytes of host memory.
    assert_eq!(unsafe { *seen.data_ptr().cast::<[u8; 64]>() }, [9; 64]);
    Ok(())
}

#[test]
fn an_export_on_an_unknown_stream_is_refused_and_leaves_the_storage_usable() -> Outcome {
    let _cuda = start();
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let storage = filled(&pool, Stream::DEFAULT, MIB, 4)?;
    let refused = storage.into_dlpack(&[1024, 1024], Stream::new(u64::MAX)).expect_err("unknown");
    assert!(refused.to_string().contains("not a stream of this device"), "{refused}");
    assert!(holds(&refused.value, 4)?);
    drop(refused);
    pool.trim()?;
    assert_eq!(pool.stats().reserved, 0);
    Ok(())
}

#[test]
fn an_import_on_an_unknown_stream_is_refused_and_leaks_nothing() -> Outcome {
    let _cuda = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let tensor =
        filled(&pool, Stream::DEFAULT, MIB, 4)?.into_dlpack(&[1024, 1024], Stream::DEFAULT)?;
    let outcome = Storage::from_dlpack(tensor, &device, Stream::new(u64::MAX));
    let why = outcome.err().map(|refused| refused.to_string());
    assert_eq!(pool.stats().live, 0);
    assert!(why.is_some_and(|why| why.contains("not a stream of this device")));
    Ok(())
}

#[test]
fn pinned_memory_leaves_at_its_page_locked_address() -> Outcome {
    let _cuda = start();
    let pool = Pool::builder(Cuda::open(0)?.pinned()).build()?;
    let storage = filled(&pool, Stream::DEFAULT, MIB, 5)?.view(64..)?;
    let (locked, host) = (storage.address(), storage.host_ptr().ok_or("no pointer")?);
    let exported = export(storage, Stream::DEFAULT)?;
    let pointer = exported.validate_export()?.data_ptr() as u64;
    assert_eq!(Some(pointer), locked);
    assert_ne!(pointer, host.addr().get() as u64);
    Ok(())
}

//! DLPack on the CPU, with dlpark as the other library.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::ffi::{DLManagedTensorVersioned, DLTensor};
use dlpark::metadata::Fixed;
use dlpark::{DlpackFlags, versioned::Dlpack};
use millpond_alloc_core::{
    Allocator, Backend, DType, Direct, Error, Facts, MemoryKind, NullDevice, Region, Stream,
};
use millpond_backend_cpu::open as cpu;
use millpond_storage::Storage;
use millpond_storage::dlpack::Tensor;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn export(storage: Storage, shape: &[usize]) -> Outcome<Dlpack> {
    let raw = storage.into_dlpack(shape, Stream::DEFAULT)?.into_raw();
    // SAFETY: we own the tensor.
    Ok(unsafe { Dlpack::from_raw(raw.as_ptr().cast()) }?)
}

/// dlpark's 2 x 3 tensor of 0 to 5 after `change`, and a count that is 1 once it is deleted.
fn produce(change: impl FnOnce(&mut DLManagedTensorVersioned)) -> Outcome<(Tensor, Arc<()>)> {
    let (mut values, alive) = (vec![0f32, 1.0, 2.0, 3.0, 4.0, 5.0], Arc::new(()));
    let data = values.as_mut_ptr().cast();
    let mut made = Fixed::new([2, 3], [3, 1]).initialize(Box::new((values, alive.clone())))?;
    made.set_data(data).set_dtype(DLDataType::F32).set_device(DLDevice::CPU);
    // SAFETY: the context keeps the values, and a change that lies is refused before any access.
    unsafe {
        let made: Dlpack = made.finish();
        let mut raw = NonNull::new(made.into_raw()).ok_or("no tensor")?;
        change(raw.as_mut());
        Ok((Tensor::from_raw(raw.cast()), alive))
    }
}

fn reshape(tensor: &mut DLTensor, shape: [i64; 2], strides: [i64; 2]) {
    // SAFETY: the tensors of `produce` have two axes.
    unsafe { (*tensor.shape.cast(), *tensor.strides.cast()) = (shape, strides) };
}

#[test]
fn an_exported_view_is_written_in_place_and_freed_by_its_consumer() -> Outcome {
    let pool = Direct::new(cpu()?);
    let view = Storage::from_slice(&pool, &[9i32, 1, 2, 3, 4, 5, 6])?.view(1..)?;
    let first = view.address();
    let mut theirs = export(view, &[3, 2])?;
    assert_eq!((theirs.flags(), theirs.version().major), (DlpackFlags::empty(), 1));
    // SAFETY: the tensor is ours alone.
    unsafe { theirs.validate_mut()?.cpu_slice_mut::<i32>()?[0] = 7 };
    let seen = theirs.validate_export()?;
    assert_eq!((seen.shape(), seen.strides()), (&[3, 2][..], Some(&[2, 1][..])));
    assert_eq!(Some(seen.data_ptr().addr() as u64), first);
    // SAFETY: as above.
    assert_eq!(unsafe { seen.cpu_slice::<i32>() }?, [7, 2, 3, 4, 5, 6]);
    assert_eq!(pool.stats().active, 1);
    drop(theirs);
    assert_eq!(pool.stats().active, 0);
    Ok(())
}

#[test]
fn shared_and_read_only_storage_is_exported_read_only() -> Outcome {
    let mut kept = Storage::from_vec(vec![1u8, 2])?;
    let theirs = export(kept.clone(), &[2])?;
    assert_eq!(theirs.flags(), DlpackFlags::READ_ONLY);
    assert!(matches!(kept.fill(0u8), Err(Error::Shared)));
    drop(theirs);
    kept.fill(0u8)?;
    let lent = export(Storage::from_owner([1u8], DType::U8)?, &[])?;
    assert_eq!((lent.flags(), lent.validate()?.num_elements()), (DlpackFlags::READ_ONLY, 1));
    Ok(())
}

#[test]
fn every_plain_dtype_has_its_code_and_comes_back() -> Outcome {
    use DType::*;
    let codes: [(Code, &[DType]); 8] = [
        (Code::INT, &[I8, I16, I32, I64]),
        (Code::UINT, &[U8, U16, U32, U64]),
        (Code::FLOAT, &[F16, F32, F64]),
        (Code::BFLOAT, &[BF16]),
        (Code::COMPLEX, &[C64, C128]),
        (Code::BOOL, &[Bool]),
        (Code::FLOAT8_E4M3FN, &[F8E4M3]),
        (Code::FLOAT8_E5M2, &[F8E5M2]),
    ];
    let pool = Direct::new(cpu()?);
    for (code, dtypes) in codes {
        for &dtype in dtypes {
            let storage = Storage::zeros(&pool, &[3], dtype)?;
            let theirs = export(storage.clone(), &[3])?;
            let seen = theirs.validate()?;
            assert_eq!((seen.dtype().code, seen.num_bytes() as u64), (code, storage.size_bytes()));
            let tensor = storage.into_dlpack(&[3], Stream::DEFAULT)?;
            let back = Storage::from_dlpack(tensor, cpu()?, Stream::DEFAULT)?;
            assert_eq!((back.dtype(), back.len()), (dtype, 3));
        }
    }
    Ok(())
}

#[test]
fn empty_tensors_cross_with_a_null_pointer() -> Outcome {
    let theirs = export(Storage::from_vec(Vec::<f64>::new())?, &[4, 0, 2])?;
    let seen = theirs.validate_export()?;
    assert_eq!((seen.shape(), seen.data_ptr()), (&[4, 0, 2][..], ptr::null()));

    let (tensor, alive) = produce(|made| {
        reshape(&mut made.dl_tensor, [0, 3], [1, 0]);
        made.dl_tensor.data = ptr::null_mut();
    })?;
    let storage = Storage::from_dlpack(tensor, cpu()?, Stream::DEFAULT)?;
    assert!(storage.as_slice::<f32>()?.is_empty());
    drop(storage);
    assert_eq!(Arc::strong_count(&alive), 1);
    Ok(())
}

#[test]
fn a_refused_export_gives_the_storage_back() -> Outcome {
    let (pool, null) = (Direct::new(cpu()?), Direct::new(NullDevice::builder().build()?));
    let cases: [(_, _, _, &[usize], _); 5] = [
        (&pool, 6, DType::F32, &[2, 2], "has 4 elements"),
        (&pool, 6, DType::F32, &[usize::MAX, 2], "too many"),
        (&pool, 0, DType::F32, &[usize::MAX, 0], "too large for DLPack"),
        (&pool, 32, DType::Q4_0, &[32], "no type for q4_0"),
        (&null, 6, DType::F32, &[6], "not null"),
    ];
    for (pool, len, dtype, shape, why) in cases {
        let storage = Storage::zeros(pool, &[len], dtype)?;
        let refused = storage.into_dlpack(shape, Stream::DEFAULT).expect_err(why);
        assert!(refused.to_string().contains(why), "{refused}");
        assert!(refused.value.is_unique() && refused.value.len() == len);
    }
    Ok(())
}

#[test]
fn an_import_is_in_place_and_is_deleted_with_its_last_view() -> Outcome {
    let mut first = 0;
    let (tensor, alive) = produce(|made| {
        // The stride of an axis with one element says nothing.
        reshape(&mut made.dl_tensor, [1, 4], [99, 1]);
        made.dl_tensor.byte_offset = 8;
        first = made.dl_tensor.data.addr() as u64 + 8;
    })?;
    assert_eq!((tensor.shape()?, tensor.device_name()?), (vec![1, 4], "cpu".into()));
    let mut storage = Storage::from_dlpack(tensor, cpu()?, Stream::DEFAULT)?;
    storage.view_mut(..1)?.fill(7f32)?;
    assert_eq!((storage.address(), storage.to_vec()?), (Some(first), vec![7f32, 3.0, 4.0, 5.0]));
    let view = storage.view(2..)?;
    drop(storage);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&alive), 1);
    Ok(())
}

#[test]
fn a_read_only_import_with_no_strides_is_read_and_not_written() -> Outcome {
    let (tensor, _) = produce(|made| {
        (made.version.minor, made.flags) = (0, DlpackFlags::READ_ONLY);
        made.dl_tensor.strides = ptr::null_mut();
    })?;
    let mut storage = Storage::from_dlpack(tensor, cpu()?, Stream::DEFAULT)?;
    assert!(matches!(storage.fill(0f32), Err(Error::ReadOnly)));
    assert_eq!(storage.as_slice::<f32>()?[5], 5.0);
    Ok(())
}

#[test]
fn a_refused_import_gives_the_tensor_back_to_be_deleted_once() -> Outcome {
    type Change = fn(&mut DLManagedTensorVersioned);
    let cases: [(Change, &str); 14] = [
        (|made| made.version.major = 2, "DLPack 2"),
        (|made| reshape(&mut made.dl_tensor, [3, 2], [1, 3]), "not contiguous"),
        (|made| reshape(&mut made.dl_tensor, [2, 3], [0, 1]), "not contiguous"),
        (|made| reshape(&mut made.dl_tensor, [-2, 3], [3, 1]), "out of range"),
        (|made| reshape(&mut made.dl_tensor, [i64::MAX, 3], [3, 1]), "too many"),
        (|made| made.dl_tensor.ndim = -1, "-1 axes"),
        (|made| made.dl_tensor.shape = ptr::null_mut(), "no shape"),
        (|made| made.dl_tensor.data = ptr::null_mut(), "null pointer"),
        (|made| made.dl_tensor.byte_offset = 1, "not aligned"),
        (|made| made.dl_tensor.byte_offset = u64::MAX - 3, "overflow"),
        (|made| made.dl_tensor.dtype.lanes = 4, "4 lanes"),
        (|made| made.dl_tensor.dtype.code = Code::OPAQUEHANDLE, "code 3"),
        (|made| made.dl_tensor.device.device_type = DLDeviceType::CUDA, "on cuda:0, not cpu"),
        (|made| made.dl_tensor.device.device_type = DLDeviceType::METAL, "device type 8"),
    ];
    for (change, why) in cases {
        let (tensor, alive) = produce(change)?;
        let refused = Storage::from_dlpack(tensor, cpu()?, Stream::DEFAULT).expect_err(why);
        assert!(refused.to_string().contains(why), "{refused}");
        assert_eq!(Arc::strong_count(&alive), 2, "{why}");
        drop(refused);
        assert_eq!(Arc::strong_count(&alive), 1, "{why}");
    }
    Ok(())
}

/// A null device that DLPack takes for a GPU.
#[derive(Debug)]
struct Gpu {
    null: Arc<NullDevice>,
    facts: Facts,
}

impl Gpu {
    fn open() -> Outcome<Arc<Self>> {
        let null = NullDevice::builder().manual_fences().build()?;
        Ok(Arc::new(Self { null, facts: Facts::new("cuda:0", MemoryKind::Device, 256) }))
    }
}

// SAFETY: its regions, transfers and fences are the null device's.
unsafe impl Backend for Gpu {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region, Error> {
        self.null.acquire(size, align)
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.null.release(region) };
    }

    millpond_alloc_core::forward_backend!(null);
}

#[test]
fn our_own_export_is_followed_by_whichever_stream_imports_it() -> Outcome {
    let (gpu, twin) = (Gpu::open()?, Gpu::open()?);
    let (ready, other) = (gpu.null.create_stream()?, gpu.null.create_stream()?);
    for (device, stream, waits) in [(&gpu, ready, false), (&gpu, other, true), (&twin, ready, true)]
    {
        // SAFETY: no element is read.
        let storage = unsafe { Storage::uninit(Direct::new(&gpu), &[4], DType::U8) }?;
        let tensor = storage.into_dlpack(&[4], ready)?;
        let queued = gpu.record(ready)?.ok_or("no fence")?;
        let _imported = Storage::from_dlpack(tensor, device, stream)?;
        assert_eq!(gpu.null.poll(queued)?, waits);
    }
    Ok(())
}

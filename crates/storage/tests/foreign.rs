//! Storage over vectors, owners and foreign pointers.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Backend, DType, Error, NullDevice, Region, Result, Stream};
use millpond_storage::{Buffer, ForeignMemory, Storage};

#[test]
fn a_vector_is_taken_without_a_copy() -> Result<()> {
    let values = vec![1.0f64, 2.0];
    let first = values.as_ptr();
    let mut buffer = Buffer::<f64>::from_storage(Storage::from_vec(values)?)?;
    buffer.as_mut_slice()?[1] = 5.0;
    assert_eq!((buffer.as_slice()?.as_ptr(), buffer.to_vec()?), (first, vec![1.0, 5.0]));
    assert!(Storage::from_vec(Vec::<u8>::new())?.reinterpret(DType::F64)?.is_empty());
    Ok(())
}

#[test]
fn a_read_only_owner_is_copied_on_write_and_then_dropped() -> Result<()> {
    let bytes: Arc<[u8]> = Arc::new([1, 2, 3]);
    let mut storage = Storage::from_owner(bytes.clone(), DType::U8)?;
    assert!(matches!(storage.fill(0u8), Err(Error::ReadOnly)));
    assert!(matches!(storage.split_at_mut(1), Err(Error::ReadOnly)));
    storage.make_mut()?.view_mut(2..)?.fill(0u8)?;
    assert_eq!((storage.to_bytes()?, &*bytes), (vec![1, 2, 0], &[1, 2, 3][..]));
    assert!(matches!(Storage::from_owner(bytes.clone(), DType::U16), Err(Error::Length(_))));
    assert_eq!(Arc::strong_count(&bytes), 1);
    Ok(())
}

#[test]
fn a_byte_that_is_no_bool_is_never_seen_as_one() -> Result<()> {
    let mut flags = Storage::from_owner_mut([1u8, 2], DType::Bool)?;
    let mut into = [false; 2];
    assert!(flags.as_slice::<bool>().is_err() && flags.as_mut_slice::<bool>().is_err());
    assert!(flags.read(&mut into).is_err());
    assert_eq!(into, [false; 2]);
    flags.reinterpret_mut(DType::U8)?.view_mut(1..)?.fill(0u8)?;
    flags.read(&mut into)?;
    assert_eq!(into, [true, false]);
    Ok(())
}

#[test]
fn a_borrowed_pointer_is_written_in_place_and_checked_for_alignment() -> Result<()> {
    let mut values = [0u32; 2];
    let start = NonNull::from(&mut values).cast::<u8>();
    // SAFETY: the bytes lie in `values`, which is left alone until the storage has dropped.
    let wrap = |skip| unsafe {
        Storage::from_foreign(ForeignMemory::host(start.add(skip), 4), DType::U32)
    };
    assert!(matches!(wrap(1), Err(Error::Invalid(_))));
    assert!(!wrap(0)?.is_owned());
    wrap(4)?.fill(7u32)?;
    assert_eq!(values, [0, 7]);
    Ok(())
}

#[test]
fn a_deleter_runs_after_queued_work_and_its_panic_is_contained() -> Result<()> {
    let device = NullDevice::builder().manual_fences().build()?;
    let (watched, (sender, deleted)) = (device.clone(), mpsc::channel());
    let memory = ForeignMemory::region(&device, Region::new(64, ()).with_address(4096));
    let memory = memory.deleter(move || {
        sender.send(watched.counts().waits).unwrap();
        panic!("a careless deleter");
    });
    // SAFETY: a null device touches no bytes.
    let view = unsafe { Storage::from_foreign(memory, DType::F32) }?.view(4..)?;
    view.mark_used(device.create_stream()?)?;
    assert_eq!(view.address(), Some(4112));
    assert!(view.is_owned() && deleted.try_recv().is_err());
    drop(view);
    assert_eq!(deleted.try_recv(), Ok(2), "one wait for each stream");
    Ok(())
}

#[test]
fn a_deleters_panic_is_contained_even_if_dropping_it_panics() -> Result<()> {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    let memory = ForeignMemory::host(NonNull::dangling(), 0).deleter(|| panic_any(Bomb));
    // SAFETY: there are no bytes.
    let storage = unsafe { Storage::from_foreign(memory, DType::U8) }?;
    assert!(catch_unwind(AssertUnwindSafe(|| drop(storage))).is_ok());
    Ok(())
}

#[test]
fn memory_that_cannot_be_waited_for_keeps_its_native_handle_and_its_owner() -> Result<()> {
    type Wait = fn(Call) -> Result<()>;
    let waits: [(Wait, usize); 3] =
        [(|_| Ok(()), 1), (|_| Err(Error::Device("no".into())), 3), (|_| panic!("on purpose"), 3)];
    for (wait, holders) in waits {
        let (device, alive) = (NullDevice::builder().on_call(wait).build()?, Arc::new(()));
        let (region, owner) = (Region::new(64, alive.clone()).with_address(4096), alive.clone());
        let memory = ForeignMemory::region(&device, region).deleter(move || drop(owner));
        // SAFETY: a null device touches no bytes.
        let storage = unsafe { Storage::from_foreign(memory, DType::U8) }?;
        drop(catch_unwind(AssertUnwindSafe(|| drop(storage))));
        assert_eq!(Arc::strong_count(&alive), holders);
    }
    Ok(())
}

#[test]
fn memory_that_is_dropped_during_a_recording_is_deleted_after_it() -> Result<()> {
    let recording = Arc::new(AtomicBool::new(false));
    let (seen, alive) = (recording.clone(), Arc::new(()));
    let device = NullDevice::builder().on_call(move |_| match seen.load(Relaxed) {
        true => Err(Error::Recording(Stream::DEFAULT)),
        false => Ok(()),
    });
    let device = device.build()?;
    let wrap = || {
        let (region, owner) = (Region::new(64, ()).with_address(4096), alive.clone());
        let memory = ForeignMemory::region(&device, region).deleter(move || drop(owner));
        // SAFETY: a null device touches no bytes.
        unsafe { Storage::from_foreign(memory, DType::U8) }
    };
    let undeleted = || Arc::strong_count(&alive) - 1;
    let drop_while_recording = |storage| {
        recording.store(true, Relaxed);
        drop(storage);
        recording.store(false, Relaxed);
    };

    drop_while_recording(vec![wrap()?, wrap()?]);
    assert_eq!(undeleted(), 2);
    let next = wrap()?;
    assert_eq!(undeleted(), 1);
    drop_while_recording(vec![wrap()?]);
    assert_eq!(undeleted(), 2);
    drop(next);
    assert_eq!(undeleted(), 0);
    Ok(())
}

//! Storage to and from blocks, vectors and pointers, and the pool of foreign memory.

use millpond::{AllocGuard, DType, Device, Error, Pool, Request, Result, Storage};

fn pool() -> Result<Pool> {
    Pool::builder(Device::open("cpu")?).limit(4 << 20).build()
}

#[test]
fn a_block_becomes_storage_and_comes_back_from_the_only_handle() -> Result<()> {
    let pool = pool()?;
    let block = |size| AllocGuard::zeroed(&pool, &Request::new(size));
    // SAFETY: the pool made both blocks, and zeroed them.
    let (storage, odd) = unsafe {
        (Storage::from_block(block(40)?, DType::F32)?, Storage::from_block(block(7)?, DType::F32))
    };
    assert!(odd.is_err() && pool.stats().live == 40);
    let view = storage.view(2..5)?;
    assert_eq!((storage.capacity(), view.len(), view.capacity()), (10, 3, 8));
    drop(storage.into_block().expect_err("a view is alive"));
    assert_eq!(view.into_block().map(|block| block.size()).ok(), Some(40));
    assert_eq!(pool.stats().live, 0);
    assert!(Storage::from_vec(vec![1u8])?.into_block().is_err());
    Ok(())
}

#[test]
fn a_vector_comes_back_with_no_copy_only_when_whole_and_unshared() -> Result<()> {
    let values = vec![1usize, 2, 3];
    let (first, storage) = (values.as_ptr(), Storage::from_vec(values)?);
    assert!(matches!(storage.clone().into_vec::<isize>(), Err(Error::WrongDType { .. })));
    let copy = storage.clone().into_vec::<usize>()?;
    let same = storage.into_vec::<usize>()?;
    assert!(copy == same && copy.as_ptr() != first && same.as_ptr() == first);
    let part = Storage::from_vec(same)?.view(1..)?;
    assert_eq!(part.into_vec::<usize>()?, [2, 3]);
    assert_eq!(Storage::from_slice(&pool()?, &[-1isize])?.into_vec::<isize>()?, [-1]);
    Ok(())
}

#[test]
fn a_raw_handle_keeps_its_block() -> Result<()> {
    let pool = pool()?;
    let raw = Storage::from_slice(&pool, &[5u8, 6])?.view(1..)?.into_raw();
    assert_eq!(pool.stats().live, 2);
    // SAFETY: it came from `into_raw`, and is used once.
    assert_eq!(unsafe { Storage::from_raw(raw) }.into_vec::<u8>()?, [6]);
    assert_eq!(pool.stats().live, 0);
    Ok(())
}

#[test]
fn results_of_foreign_memory_go_to_the_pool_that_it_was_given() -> Result<()> {
    let pool = pool()?;
    let mut weights = Storage::from_owner(vec![1u8; 100], DType::U8)?;
    weights.set_allocator(&pool)?;
    assert_eq!(Device::new(weights.device()), Device::open("cpu")?);
    assert!(Storage::zeros(weights.allocator(), &[5 << 20], DType::U8).is_err());
    // SAFETY: the view is not used.
    assert!(matches!(unsafe { weights.view_mut_unchecked(..) }, Err(Error::ReadOnly)));
    assert_eq!(pool.stats().live, 0);
    weights.make_mut()?;
    assert_eq!(pool.stats().live, 100);

    assert!(weights.set_allocator(&pool).is_err());
    let elsewhere = Device::open("null")?.default_pool()?;
    assert!(Storage::from_vec(vec![1u8])?.set_allocator(elsewhere).is_err());
    Ok(())
}

#[test]
fn a_default_pool_outlives_the_handle_that_gave_it() -> Result<()> {
    let pool = Device::open("cpu")?.default_pool()?;
    assert_eq!(Storage::from_slice(pool, &[1u8])?.to_bytes()?, [1]);
    Ok(())
}

#[test]
fn an_adopted_devices_pool_caches_until_a_device_that_used_it_is_dropped() -> Result<()> {
    let adopt = || Device::new(std::sync::Arc::new(millpond_backend_cpu::Heap::aligned()));
    let (device, alone) = (adopt(), adopt().default_pool()?);
    let pool = device.default_pool()?;
    for pool in [alone, pool] {
        Storage::zeros(pool, &[1 << 20], DType::U8)?;
        assert!(pool.stats().cached > 0);
    }
    drop(device);
    assert_eq!(pool.stats().reserved, 0);
    Ok(())
}

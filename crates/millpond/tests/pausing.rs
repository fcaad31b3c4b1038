//! Tags, and what safe code can do with a paused one, on the CPU.
#![cfg(all(test, target_os = "linux"))]

use millpond::*;

fn pause(pool: &dyn Allocator, keep: Keep) -> Result<()> {
    // SAFETY: there is no other thread, and the tests keep no slice.
    unsafe { pool.pause(keep) }
}

fn cpu() -> Device {
    Device::new(std::sync::Arc::new(cpu::Mapped::new()))
}

fn is_resident(storage: &Storage) -> bool {
    let smaps = std::fs::read_to_string("/proc/self/smaps").expect("Linux has it");
    let holds = |line: &str| {
        let ends = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [ends.0, ends.1].map(|end| u64::from_str_radix(end, 16).ok());
        Some((start?..end?).contains(&storage.address()?))
    };
    let mut lines = smaps.lines().skip_while(|line| holds(line) != Some(true));
    let kib =
        lines.find_map(|line| line.strip_prefix("Rss:")?.trim().strip_suffix(" kB")?.parse().ok());
    kib.is_some_and(|kib: u64| kib << 10 >= storage.size_bytes())
}

#[test]
fn a_tag_is_one_pool_under_the_default_pools_limit() -> Result<()> {
    let device = Device::open("null")?;
    device.default_pool()?.set_limit(Some(8 << 20))?;
    let _weights = Storage::zeros(device.tag("weights")?, &[6 << 20], DType::U8)?;
    assert_eq!(
        (device.tag("weights")?.stats().live, device.budget()?.limit()),
        (6 << 20, Some(8 << 20))
    );
    let error = Storage::zeros(device.default_pool()?, &[4 << 20], DType::U8).unwrap_err();
    assert!(error.to_string().contains("beside \"weights\": reserved 6 MiB"), "{error}");
    assert!(matches!(device.tag(""), Err(Error::Invalid(_))));

    let spare = std::sync::Mutex::new(Some(_weights));
    device.default_pool()?.on_out_of_memory(move |_| spare.lock().unwrap().take().is_some())?;
    Storage::zeros(device.default_pool()?, &[4 << 20], DType::U8).map(drop)
}

#[test]
fn memory_leaves_the_process_and_its_bytes_or_zeros_come_back() -> Result<()> {
    let pool = cpu().tag("weights")?;
    let values: Vec<u32> = (0..70 << 20).collect();
    let (small, large) =
        (Storage::from_slice(&pool, &[5u8])?, Storage::from_slice(&pool, &values)?);
    assert!(is_resident(&large));
    pause(&*pool, Keep::Contents)?;
    pool.resume()?;
    assert!(large.as_slice::<u32>()? == values && small.to_bytes()? == [5]);
    assert_eq!(pool.stats().host, 0);
    drop(values);
    pause(&*pool, Keep::Nothing)?;
    assert!(!is_resident(&large));
    pool.resume()?;
    assert!(large.as_slice::<u32>()?.iter().all(|&value| value == 0) && small.to_bytes()? == [0]);
    Ok(())
}

#[test]
fn every_safe_use_of_paused_storage_is_an_error_through_any_adaptor() -> Result<()> {
    let wraps: [fn(Pool) -> Pool; 3] = [
        |pool| pool,
        |pool| Pool::from_allocator(Tracking::new(pool)),
        |pool| Pool::from_allocator(Debugging::new(pool)),
    ];
    for wrap in wraps {
        let device = cpu();
        let (pool, awake) = (wrap(device.tag("weights")?), device.default_pool()?);
        let (mut storage, mut other) =
            (Storage::from_slice(&pool, &[1u8; 8])?, Storage::from_slice(awake, &[2u8; 8])?);
        let mut cache = GrowableBuffer::new(&pool, 1 << 30, DType::U8)?;
        cache.grow_to(8)?;
        let (freed, lent) = (storage.deep_copy()?, storage.deep_copy()?);
        let span = lent.span()?;
        pause(&*pool, Keep::Nothing)?;
        drop(freed);
        let results = [
            span.read(&mut [0; 8]),
            span.into_host_slice().map(drop),
            storage.to_vec::<u8>().map(drop),
            storage.as_slice::<u8>().map(drop),
            storage.as_mut_slice::<u8>().map(drop),
            storage.write(&[3u8; 8]),
            storage.view_mut(2..)?.fill(3u8),
            storage.copy_from(&other),
            other.copy_from(&storage),
            storage.copy_to(awake).map(drop),
            storage.deep_copy().map(drop),
            storage.clone().into_dlpack(&[8], Stream::DEFAULT).map(drop).map_err(Error::from),
            HostBuffer::<u8>::from_storage(storage.clone()).map(drop),
            cache.grow_to(9).map(drop),
            cache.fork().map(drop),
        ];
        for (index, result) in results.iter().enumerate() {
            assert!(matches!(result, Err(Error::Paused)), "{index}: {result:?}");
        }
        let stats = pool.stats();
        assert_eq!([stats.reserved, stats.live, stats.padding, stats.cached], [0; 4]);
        pool.resume()?;
        assert_eq!((storage.to_bytes()?, cache.len()), (vec![0; 8], 8));
        pool.verify()?;
    }
    Ok(())
}

#[test]
fn what_could_not_refuse_a_touch_keeps_its_pool_from_pausing() -> Result<()> {
    let pool = cpu().tag("weights")?;
    let storage = || Storage::from_slice(&pool, &[1u8; 8]);
    let holders: [&dyn Fn() -> Result<Box<dyn std::any::Any>>; 3] = [
        &|| Ok(Box::new(HostBuffer::<u8>::from_storage(storage()?)?)),
        &|| Ok(Box::new(storage()?.into_dlpack(&[8], Stream::DEFAULT)?)),
        &|| Ok(Box::new(allocator_api2::boxed::Box::new_in(1u8, host::InPool::new(&pool)?))),
    ];
    for holder in holders {
        let holder = holder()?;
        let error = pause(&*pool, Keep::Nothing).unwrap_err();
        assert!(error.to_string().contains("1 of its blocks are lent"), "{error}");
        assert_eq!(storage()?.to_bytes()?, [1; 8]);
        drop(holder);
        pause(&*pool, Keep::Nothing)?;
        pool.resume()?;
    }
    let _shared = HostBuffer::<u8>::from_storage(storage()?)?.into_storage();
    pause(&*pool, Keep::Nothing)
}

#[test]
fn a_fork_has_its_parents_elements_on_a_device_that_must_copy() -> Result<()> {
    let pool = cpu().tag("cache")?;
    let mut parent = GrowableBuffer::new(&pool, 1 << 30, DType::U32)?;
    parent.extend_from_slice(&(0..1 << 20).collect::<Vec<u32>>())?;
    let mut fork = parent.fork_at(1000)?;
    fork.extend_from(&parent.as_view().view(5..7)?)?;
    parent.as_view_mut()?.fill(0u32)?;
    assert_eq!(fork.as_view().to_vec::<u32>()?[998..], [998, 999, 5, 6]);
    assert!(matches!(parent.fork_at(1 << 21), Err(Error::OutOfBounds { .. })));
    parent.truncate(1 << 19)?;
    assert_eq!(pool.trim()?, 2 << 20);
    Ok(())
}

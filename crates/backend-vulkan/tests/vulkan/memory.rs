//! Limits, atoms, staging and adoption.

use millpond::vulkan::{Adopted, Usage, Vulkan, VulkanStorage};
use millpond::{Backend, DType, Error, Pool, Request, Storage, Stream};

use crate::harness::{on, paths};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn twenty_thousand_blocks_fit_in_4096_allocations() {
    on([Vulkan::builder().max_allocations(4096)], |vulkan| {
        assert_eq!(vulkan.facts().max_regions, 4093);
        let pool = Pool::builder(vulkan).build()?;
        let blocks = (0..20_000).map(|at| pool.allocate(&Request::new(256 + at % 64 * 100)));
        let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        let regions = blocks.iter().map(|block| block.location().unwrap().region.id());
        assert!(std::collections::BTreeSet::from_iter(regions).len() <= 4093);
        blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
        Ok(())
    });
}

#[test]
fn all_usages_share_the_allocation_count_and_transfers_keep_theirs() {
    on([Vulkan::builder().max_allocations(5).force_staging()], |vulkan| {
        let upload = vulkan.memory(Usage::Upload)?;
        let (first, second) = (vulkan.acquire(1024, 64)?, upload.acquire(1024, 64)?);
        assert!(matches!(vulkan.acquire(1024, 64), Err(Error::DeviceFull(1024))));
        let mut back = [0; 3];
        // SAFETY: the regions are ours, and each read waits for the work before it.
        unsafe {
            vulkan.write(first.at(1), &[7, 8, 9], Stream::DEFAULT)?;
            vulkan.read(first.at(1), &mut back, Stream::DEFAULT)?;
            upload.release(second);
            vulkan.release(vulkan.acquire(1024, 64)?);
            vulkan.release(first);
        }
        assert_eq!(back, [7, 8, 9]);
        Ok(())
    });
}

#[test]
fn a_heap_is_never_overcommitted() {
    on([Vulkan::builder()], |vulkan| {
        let facts = vulkan.facts();
        let size = facts.max_region.min(facts.total / 8).next_multiple_of(facts.alignment);
        let mut regions = Vec::new();
        let refusal = loop {
            match vulkan.acquire(size, facts.alignment) {
                Ok(region) => regions.push(region),
                Err(error) => break error,
            }
            assert!(regions.len() as u64 * size <= facts.total);
        };
        // SAFETY: they were never used.
        regions.into_iter().for_each(|region| unsafe { vulkan.release(region) });
        assert!(matches!(refusal, Error::DeviceFull(_)), "{refusal}");
        Ok(())
    });
}

#[test]
fn non_coherent_blocks_share_no_atom_and_lend_no_pointer() {
    on([Vulkan::builder().force_non_coherent()], |vulkan| {
        // SAFETY: a query of a live device.
        let device =
            unsafe { vulkan.instance().get_physical_device_properties(vulkan.physical_device()) };
        let atom = device.limits.non_coherent_atom_size;
        let pool = Pool::builder(vulkan.memory(Usage::Readback)?).build()?;
        let a = Storage::from_slice(&pool, &[1u8; 10])?;
        let b = Storage::from_slice(&pool, &[2u8; 10])?;
        let mut submission = vulkan.submission();
        let (at_a, at_b) = (a.vulkan(&mut submission)?, b.vulkan(&mut submission)?);
        drop(submission);
        assert_eq!(at_a.buffer, at_b.buffer);
        assert_ne!(at_a.offset / atom, at_b.offset / atom);
        assert_eq!((a.to_bytes()?, b.to_bytes()?), (vec![1; 10], vec![2; 10]));
        assert!(a.host_ptr().is_none() && a.as_slice::<u8>().is_err());
        Ok(())
    });
}

#[test]
fn transfers_far_larger_than_staging_are_exact() {
    on(paths().map(|path| path.staging(4096)), |vulkan| {
        let pool = Pool::builder(vulkan).build()?;
        let mut storage = Storage::zeros(&pool, &[100_003], DType::U8)?;
        let mut model = pattern(100_003);
        model[0] = 0;
        storage.view_mut(1..)?.write(&model[1..])?;
        // More small writes than one batch holds.
        for at in (5..3000).step_by(5) {
            storage.view_mut(at..at + 3)?.fill(at as u8)?;
            model[at..at + 3].fill(at as u8);
        }
        assert!(storage.view(3..)?.to_bytes()? == model[3..]);
        Ok(())
    });
}

#[test]
fn storage_moves_between_usages_and_between_devices() {
    on(paths(), |vulkan| {
        let pool = |usage| Pool::builder(vulkan.memory(usage)?).build();
        let upload = Storage::from_slice(pool(Usage::Upload)?, &pattern(70_001))?;
        let back = upload.copy_to(pool(Usage::Device)?)?.copy_to(pool(Usage::Readback)?)?;
        let elsewhere = back.copy_to(Pool::builder(Vulkan::open(0)?).build()?)?;
        assert!(elsewhere.to_bytes()? == pattern(70_001));
        assert!(matches!(elsewhere.vulkan(&mut vulkan.submission()), Err(Error::Invalid(_))));
        Ok(())
    });
}

#[test]
fn an_adopted_device_works_and_is_left_alive() {
    on([Vulkan::builder()], |owner| {
        let (physical, family) = (owner.physical_device(), owner.queue_family());
        let queue = owner.with_queue(|queue| queue)?;
        let handles = Adopted::new(owner.instance(), physical, owner.device(), family, queue);
        // SAFETY: the owner outlives it, and leaves the queue alone until it is gone.
        let adopted = unsafe { Vulkan::builder().force_staging().adopt(handles) }?;
        let storage = Storage::from_slice(Pool::builder(&adopted).build()?, &[1u32, 2, 3])?;
        assert_eq!(storage.vulkan(&mut adopted.submission())?.address, None);
        assert_eq!(storage.to_vec::<u32>()?, [1, 2, 3]);
        drop((storage, adopted));
        let zeros = Storage::zeros(Pool::builder(owner).build()?, &[2], DType::U32)?;
        assert_eq!(zeros.to_vec::<u32>()?, [0, 0]);
        Ok(())
    });
}

#[test]
fn bad_settings_and_missing_devices_are_errors() {
    assert!(matches!(Vulkan::builder().staging(100).open(0), Err(Error::Invalid(_))));
    assert!(matches!(Vulkan::builder().max_allocations(3).open(0), Err(Error::Invalid(_))));
    assert!(matches!(Vulkan::open(999), Err(Error::Unavailable(_))));
}

#[test]
fn the_host_never_flushes_an_atom_that_it_shares_with_other_bytes() {
    on([Vulkan::builder().force_non_coherent()], |vulkan| {
        // SAFETY: a query of a live device.
        let device =
            unsafe { vulkan.instance().get_physical_device_properties(vulkan.physical_device()) };
        let atom = device.limits.non_coherent_atom_size as usize;
        let pool = Pool::builder(vulkan.memory(Usage::Readback)?).build()?;
        let mut storage = Storage::from_slice(pool, &vec![1u8; 2 * atom])?;
        assert_eq!(vulkan.record(Stream::DEFAULT)?, None, "whole atoms use the mapping");
        storage.view_mut(..1)?.write(&[2u8])?;
        assert_eq!(vulkan.record(Stream::DEFAULT)?.is_some(), atom > 1, "parts are queued");
        assert_eq!(storage.to_bytes()?[..2], [2, 1]);
        Ok(())
    });
}

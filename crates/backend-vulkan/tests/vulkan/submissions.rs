//! Users' submissions, and the lifetime of the blocks that they bind.

use millpond::vulkan::{Vulkan, VulkanStorage, ash::vk};
use millpond::{Backend, DType, Error, Policy, Pool, Storage, Stream};

use crate::harness::{messages_of, on, paths};
use crate::work::Work;

#[test]
fn nothing_is_reused_while_the_queue_is_held() {
    // The direct pool's free would wait for the gate.
    let caching = || Policy::all().into_iter().filter(|&policy| policy != Policy::Direct);
    on(paths(), |vulkan| {
        for policy in caching() {
            let pool = Pool::builder(vulkan).policy(policy).build()?;
            let input = Storage::from_slice(&pool, &[7u8; 4096])?;
            let mut output = Storage::zeros(&pool, &[4096], DType::U8)?;
            let (work, mut submission) = (Work::new(vulkan)?, vulkan.submission());
            let (from, to) = (input.vulkan(&mut submission)?, output.vulkan_mut(&mut submission)?);
            let fence = work.held_copy(submission, from, to)?;
            drop(input);

            let others = (0..8).map(|_| Storage::from_slice(&pool, &[9u8; 4096]));
            let others = others.collect::<Result<Vec<_>, _>>()?;
            for other in &others {
                let at = other.vulkan(&mut vulkan.submission())?;
                assert_ne!((at.buffer, at.offset), (from.buffer, from.offset), "{policy}");
            }
            assert_eq!(pool.stats().pending, 4096, "{policy}");
            assert!(!vulkan.poll(fence)? && !vulkan.is_idle(fence.stream())?);

            work.open();
            assert_eq!(output.to_bytes()?, [7; 4096], "{policy}");
            assert!(vulkan.poll(fence)? && vulkan.is_finished(fence.stream()));
            assert!(vulkan.is_idle(fence.stream())? && vulkan.is_idle(Stream::DEFAULT)?);
            pool.trim()?;
            assert_eq!(pool.stats().pending, 0, "{policy}");
        }
        Ok(())
    });
}

#[test]
fn a_write_does_not_overtake_a_held_reader() {
    on(paths(), |vulkan| {
        let pool = Pool::builder(vulkan).build()?;
        let mut input = Storage::from_slice(&pool, &[1u8; 64])?;
        let mut output = Storage::from_slice(&pool, &[0u8; 64])?;
        let (work, mut submission) = (Work::new(vulkan)?, vulkan.submission());
        let (from, to) = (input.vulkan(&mut submission)?, output.vulkan_mut(&mut submission)?);
        submission.signal(work.gate, 2);
        work.held_copy(submission, from, to)?;
        input.write(&[2u8; 64])?;
        work.open();
        assert_eq!((output.to_bytes()?, input.to_bytes()?), (vec![1; 64], vec![2; 64]));
        assert_eq!(work.value(), 2);
        Ok(())
    });
}

#[test]
fn waiting_for_an_unsubmitted_submission_is_an_error_until_it_is_dropped() {
    on(paths(), |vulkan| {
        let mut storage = Storage::from_slice(Pool::builder(vulkan).build()?, &[5u8; 9])?;
        let mut submission = vulkan.submission();
        storage.vulkan_mut(&mut submission)?;
        assert!(matches!(storage.to_bytes(), Err(Error::Recording(_))));
        assert!(matches!(storage.vulkan(&mut vulkan.submission()), Err(Error::Recording(_))));
        drop(submission);
        assert_eq!(storage.to_bytes()?, [5; 9]);
        assert_eq!(vulkan.record(Stream::DEFAULT)?, None);
        Ok(())
    });
}

#[test]
fn a_block_freed_before_the_submit_stays_pending() {
    on(paths(), |vulkan| {
        let pool = Pool::builder(vulkan).build()?;
        let mut submission = vulkan.submission();
        let first = Storage::from_slice(&pool, &[1u8; 4096])?.vulkan(&mut submission)?;
        let second = Storage::from_slice(&pool, &[2u8; 4096])?.vulkan(&mut submission)?;
        assert_ne!((first.buffer, first.offset), (second.buffer, second.offset));
        assert_eq!(pool.stats().pending, 8192);
        drop(submission);
        pool.trim()?;
        assert_eq!(pool.stats().reserved, 0);
        Ok(())
    });
}

#[test]
fn views_and_empty_storage_bind() {
    on([Vulkan::builder()], |vulkan| {
        let pool = Pool::builder(vulkan).build()?;
        let storage = Storage::zeros(&pool, &[1000], DType::U8)?;
        let mut submission = vulkan.submission();
        let whole = storage.vulkan(&mut submission)?;
        let view = storage.view(256..356)?.vulkan(&mut submission)?;
        assert_eq!((view.offset, view.descriptor()?.range), (whole.offset + 256, 100));
        assert_eq!(view.address, whole.address.map(|address| address + 256));
        let empty = Storage::zeros(&pool, &[5, 0, 5], DType::F32)?.vulkan(&mut submission)?;
        assert_eq!((empty.range, empty.descriptor()?.range), (0, 4));
        assert_ne!(empty.buffer, vk::Buffer::null());

        // SAFETY: a query of a live device.
        let device =
            unsafe { vulkan.instance().get_physical_device_properties(vulkan.physical_device()) };
        let odd = storage.view(1..)?.vulkan(&mut submission)?.descriptor();
        assert_eq!(odd.is_ok(), device.limits.min_storage_buffer_offset_alignment == 1);
        let on_cpu = Storage::from_vec(vec![1u8])?;
        assert!(matches!(on_cpu.vulkan(&mut submission), Err(Error::Invalid(_))));
        Ok(())
    });
}

/// Early reuse would look like this, so the other tests' silence means something.
#[test]
fn validation_reports_a_hazard_between_two_submits() {
    let messages = messages_of(Vulkan::builder(), |vulkan| {
        let mut storage = Storage::zeros(Pool::builder(vulkan).build()?, &[64], DType::U8)?;
        let at = storage.vulkan_mut(&mut vulkan.submission())?;
        let work = Work::new(vulkan)?;
        for word in 0..2 {
            // SAFETY: the storage outlives the work, and the racing bytes are never read.
            unsafe {
                let commands = [work.record(|device, commands| {
                    device.cmd_fill_buffer(commands, at.buffer, at.offset, at.range, word);
                })?];
                let submit = [vk::SubmitInfo::default().command_buffers(&commands)];
                let device = vulkan.device();
                // The layer may refuse the call as well as report it.
                let _ = vulkan
                    .with_queue(|queue| device.queue_submit(queue, &submit, vk::Fence::null()))?;
            }
        }
        Ok(())
    });
    if let Some(messages) = messages {
        assert!(messages.iter().any(|text| text.contains("WRITE-AFTER-WRITE")), "{messages:?}");
    }
}

#[test]
fn a_borrower_of_the_queue_gets_errors_and_never_waits_for_itself() {
    on(paths(), |vulkan| {
        for policy in Policy::all() {
            let pool = Pool::builder(vulkan).policy(policy).build()?;
            let dropped = Storage::zeros(&pool, &[4096], DType::U8)?;
            vulkan.with_queue(|_| {
                drop(dropped);
                let zeros = Storage::zeros(&pool, &[4096], DType::U8);
                assert!(matches!(zeros, Err(Error::Recording(_))), "{policy}: {zeros:?}");
                assert!(matches!(vulkan.with_queue(drop), Err(Error::Recording(_))));
            })?;
            assert_eq!(Storage::from_slice(&pool, &[7u8])?.to_vec::<u8>()?, [7]);
        }
        Ok(())
    });
}

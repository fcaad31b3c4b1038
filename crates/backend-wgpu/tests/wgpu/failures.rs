//! What wgpu reports comes back as errors, and an adopted device keeps its handlers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use millpond::wgpu::{Wgpu, WgpuStorage};
use millpond::{Backend, Error, Policy, Pool, Request, Storage, Stream};

use crate::harness::{MESSAGES, lock, note_skip, on_gpu};
use crate::{instance, own_device};

#[test]
fn out_of_memory_is_an_error_and_the_invalid_buffer_is_not_kept() {
    on_gpu(|gpu| {
        // wgpu refuses buffers past a share of the budget. Take the least that lets a device work.
        let tight = (1..100).find_map(|percent| {
            let mut instance = instance();
            instance.memory_budget_thresholds.for_resource_creation = Some(percent);
            let (device, queue) = own_device(&gpu, instance, gpu.device().limits()).ok()?;
            let pool = Pool::builder(Wgpu::adopt(device, queue).ok()?).build().ok()?;
            pool.deallocate(pool.allocate(&Request::new(512 << 20)).ok()?).ok()?;
            Some(pool)
        });
        let pool = tight.ok_or("no budget lets a device work")?;
        pool.trim()?;
        // One block must be past the margin, since a software device counts only touched memory.
        let size = (3 << 29).min(gpu.facts().max_region);
        let (request, mut blocks) = (Request::new(size), Vec::new());
        let refusal = (0..32).find_map(|_| pool.allocate(&request).map(|b| blocks.push(b)).err());
        match refusal {
            None => note_skip("the driver enforces no budget"),
            Some(error) => {
                assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
                assert_eq!(pool.stats().reserved, blocks.len() as u64 * size);
            }
        }
        blocks.into_iter().try_for_each(|block| pool.deallocate(block))?;
        pool.trim()?;
        assert_eq!(Storage::from_slice(&pool, &[7u32])?.to_vec::<u32>()?, [7]);
        // wgpu logs each refusal that this test asked for.
        lock(&MESSAGES).retain(|line| !line.starts_with("Allocation would result in an OOM"));
        Ok(())
    });
}

#[test]
fn a_lost_device_gives_errors_and_its_owner_hears_of_it() {
    on_gpu(|gpu| {
        let (device, queue) = own_device(&gpu, instance(), Default::default())?;
        let heard = Arc::new(AtomicU32::new(0));
        let count = Arc::clone(&heard);
        device.set_device_lost_callback(move |_, _| _ = count.fetch_add(1, SeqCst));
        let gpu = Wgpu::adopt(device.clone(), queue)?;
        let mut x = Storage::from_slice(Pool::builder(&gpu).build()?, &[1u8; 9])?;
        let (encoder, bytes) = (gpu.encoder()?, x.read_back()?);
        device.destroy();
        let results = [
            bytes.wait().map(drop),
            x.write(&[2u8; 9]),
            x.fill(0u8),
            x.to_bytes().map(drop),
            x.deep_copy().map(drop),
            encoder.submit(),
            gpu.synchronize(Stream::DEFAULT),
        ];
        assert!(results.iter().all(|r| matches!(r, Err(Error::DeviceLost(_)))), "{results:?}");
        assert_eq!(heard.load(SeqCst), 1);
        Ok(())
    });
}

#[test]
fn invalid_commands_fail_their_submit_and_the_owners_handler_stays() {
    on_gpu(|gpu| {
        let (device, queue) = own_device(&gpu, instance(), Default::default())?;
        let heard = Arc::new(AtomicU32::new(0));
        let count = Arc::clone(&heard);
        device.on_uncaptured_error(Arc::new(move |_| _ = count.fetch_add(1, SeqCst)));
        assert!(matches!(Wgpu::adopt(device.clone(), gpu.queue().clone()), Err(Error::Invalid(_))));
        let gpu = Wgpu::adopt(device, queue)?;
        let pool = Pool::builder(&gpu).policy(Policy::BestFit).build()?;
        let mut x = Storage::from_slice(&pool, &[1u32])?;
        let mut encoder = gpu.encoder()?;
        let binding = x.bind_mut(&encoder)?;
        // SAFETY: wgpu refuses this call, so it touches nothing.
        encoder.clear_buffer(unsafe { binding.range() }?.buffer, 1, Some(2));
        assert!(matches!(encoder.submit(), Err(Error::Device(_))));
        assert_eq!((x.to_vec::<u32>()?, heard.load(SeqCst)), (vec![1], 0));
        // SAFETY: wgpu refuses this call, so it touches nothing.
        gpu.queue().write_buffer(unsafe { binding.range() }?.buffer, 1, &[0]);
        assert_eq!(heard.load(SeqCst), 1);
        Ok(())
    });
}

//! What wgpu reports comes back as errors, and an adopted device keeps its handlers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::api::{Readback, Wgpu, WgpuStorage, wgpu};
use millpond::{Backend, Error, Policy, Pool, Request, Storage, Stream};

use crate::harness::{MESSAGES, Outcome, lock, note_skip, on_gpu};
use crate::{instance, own_device};

#[test]
fn out_of_memory_is_an_error_and_the_invalid_buffer_is_not_kept() {
    on_gpu(|gpu| {
        // wgpu refuses buffers past a share of the budget. Take the least that lets a device work.
        let tight = (1..100).find_map(|percent| {
            let mut instance = instance();
            instance.memory_budget_thresholds.for_resource_creation = Some(percent);
            // wgpu 30 leaks a semaphore when it fails to open a device, before any call of ours.
            let opened = own_device(&gpu, instance, gpu.device().limits());
            let (device, queue) = opened.inspect_err(|_| lock(&MESSAGES).clear()).ok()?;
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

/// Fails, where the test itself would hang.
fn in_time(test: impl FnOnce() -> millpond::Result<()> + Send + 'static) -> Outcome {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(test()));
    Ok(result.recv_timeout(Duration::from_secs(120))??)
}

/// Has wgpu call `callback` at its next poll, before any callback that is registered later.
fn at_next_poll(gpu: &Wgpu, callback: impl FnOnce() + Send + 'static) -> wgpu::Buffer {
    let usage = wgpu::BufferUsages::MAP_READ;
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: false };
    let buffer = gpu.device().create_buffer(&descriptor);
    buffer.map_async(wgpu::MapMode::Read, .., |_| callback());
    buffer
}

#[test]
fn a_read_back_ends_although_a_callback_before_its_own_panics_or_waits_for_it() {
    on_gpu(|gpu| {
        in_time(move || {
            let x = Storage::from_slice(Pool::builder(&gpu).build()?, &[7u8; 4])?;
            for panics in [true, false] {
                let (send, later) = mpsc::channel::<Readback>();
                let (answer, heard) = mpsc::channel();
                let bytes = x.read_back()?;
                let _buffer = at_next_poll(&gpu, move || {
                    assert!(!panics, "a bug of the user's");
                    let _ = later.try_recv().map(|bytes| answer.send(bytes.wait()));
                });
                let mut bytes = Some(bytes);
                let _ = bytes.take_if(|_| !panics).map(|bytes| send.send(bytes));
                let wait = || gpu.device().poll(wgpu::PollType::wait_indefinitely());
                assert_eq!(catch_unwind(AssertUnwindSafe(wait)).is_err(), panics);
                let bytes = bytes.map(Readback::wait).or_else(|| heard.try_recv().ok());
                assert_eq!(bytes.transpose()?, Some(vec![7; 4]));
            }
            Ok(())
        })
    });
}

#[test]
fn reads_that_a_callback_panics_in_do_not_use_up_the_staging() {
    on_gpu(|gpu| {
        in_time(move || {
            let x = Storage::from_slice(Pool::builder(&gpu).build()?, &vec![7u8; 8 << 20])?;
            for _ in 0..5 {
                gpu.synchronize(Stream::DEFAULT)?;
                let _buffer = at_next_poll(&gpu, || panic!("a bug of the user's"));
                assert!(catch_unwind(AssertUnwindSafe(|| x.to_bytes())).is_err());
            }
            assert!(x.to_bytes()? == vec![7; 8 << 20]);
            Ok(())
        })
    });
}

#[test]
fn callbacks_may_read_inside_one_another() {
    fn read_inside(gpu: Arc<Wgpu>, x: Storage, depth: u32, reads: Arc<AtomicU32>) {
        let (inner, count) = ((Arc::clone(&gpu), x.clone()), Arc::clone(&reads));
        let next = move || read_inside(inner.0, inner.1, depth - 1, count);
        let _buffer = (depth > 0).then(|| at_next_poll(&gpu, next));
        reads.fetch_add(x.to_bytes().is_ok().into(), SeqCst);
    }
    on_gpu(|gpu| {
        in_time(move || {
            let x = Storage::from_slice(Pool::builder(&gpu).build()?, &vec![7u8; 8 << 20])?;
            gpu.synchronize(Stream::DEFAULT)?;
            let reads = Arc::new(AtomicU32::new(0));
            read_inside(gpu, x, 5, Arc::clone(&reads));
            assert_eq!(reads.load(SeqCst), 6);
            Ok(())
        })
    });
}

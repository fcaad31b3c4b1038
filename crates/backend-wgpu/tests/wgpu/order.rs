//! Nothing overtakes a kernel, and no block is reused before its kernel has run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::api::{Wgpu, WgpuStorage};
use millpond::{
    AllocGuard, Backend, DType, Direct, Error, Policy, Pool, PoolBuilder, Request, Storage, Stream,
};

use crate::harness::{Outcome, on_gpu};
use crate::kernel::add_one;

const PATIENCE: Duration = Duration::from_secs(60);

fn is_recording<T>(result: millpond::Result<T>) -> bool {
    matches!(result, Err(Error::Recording(_)))
}

fn region_of(storage: &Storage) -> Outcome<u64> {
    Ok(storage.span()?.location().ok_or("it is empty")?.region.id())
}

#[test]
fn a_kernel_sees_its_input_although_it_was_dropped_before_the_submit() {
    on_gpu(|gpu| {
        for policy in Policy::all() {
            // Separate pools, since best fit would put both in one buffer.
            let pool = Pool::builder(&gpu).policy(policy).build()?;
            let x = Storage::from_slice(&pool, &[41u32; 64])?;
            let mut y = Storage::zeros(Pool::builder(&gpu).build()?, &[64], DType::U32)?;
            let mut encoder = gpu.encoder()?;
            let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
            add_one(&gpu, &mut encoder, (&from, &to), 1)?;
            drop(x);
            assert!(pool.stats().pending > 0, "{policy}");
            let next = Storage::from_slice(&pool, &[7u32; 64])?;
            encoder.submit()?;
            assert_eq!(y.to_vec::<u32>()?, [42; 64], "{policy}");
            assert_eq!(next.to_vec::<u32>()?, [7; 64], "{policy}");
            drop(next);
            pool.trim()?;
            assert_eq!(pool.stats().reserved, 0, "{policy}");
        }
        Ok(())
    });
}

#[test]
fn a_block_is_not_reused_while_the_queue_is_busy_with_it() {
    const LEN: usize = 1 << 22;
    on_gpu(|gpu| {
        // wgpu cannot hold a queue, so the work grows until it is caught unfinished.
        for times in [16, 256, 4096] {
            let pool = Pool::builder(&gpu).build()?;
            let x = Storage::from_slice(&pool, &vec![1u32; LEN])?;
            let (region, mut y) = (region_of(&x)?, x.deep_copy()?);
            let (mut encoder, done) = (gpu.encoder()?, Arc::new(AtomicBool::new(false)));
            let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
            add_one(&gpu, &mut encoder, (&from, &to), times)?;
            let flag = Arc::clone(&done);
            encoder.on_submitted_work_done(move || flag.store(true, Ordering::SeqCst));
            encoder.submit()?;
            drop(x);
            let next = Storage::zeros(&pool, &[LEN], DType::U32)?;
            let busy = !done.load(Ordering::SeqCst);
            assert!(!busy || region_of(&next)? != region);
            assert_eq!(y.view(LEN - 2..)?.to_vec::<u32>()?, [2, 2]);
            if busy {
                assert_eq!(region_of(&y.deep_copy()?)?, region);
                return Ok(());
            }
        }
        Err("the queue was never caught busy".into())
    });
}

#[test]
fn transfers_cannot_overtake_an_open_encoder() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).build()?;
        let mut x = Storage::from_slice(&pool, &[1u32])?;
        let mut y = x.deep_copy()?;
        let mut encoder = gpu.encoder()?;
        let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
        add_one(&gpu, &mut encoder, (&from, &to), 1)?;
        assert!(is_recording(x.write(&[9u32])) && is_recording(x.fill(0u32)));
        assert!(is_recording(y.to_vec::<u32>()) && is_recording(y.read_back()));
        assert!(is_recording(y.span()?.synchronize()));
        encoder.submit()?;
        x.write(&[9u32])?;
        assert_eq!((x.to_vec::<u32>()?, y.to_vec::<u32>()?), (vec![9], vec![2]));
        Ok(())
    });
}

#[test]
fn open_encoders_share_a_tensor_only_to_read_it() {
    on_gpu(|gpu| {
        let mut x = Storage::from_slice(Pool::builder(&gpu).build()?, &[1u32])?;
        let mut y = x.deep_copy()?;
        let (mut first, mut second) = (gpu.encoder()?, gpu.encoder()?);
        let (from, to) = (x.bind(&first)?, y.bind_mut(&first)?);
        add_one(&gpu, &mut first, (&from, &to), 1)?;
        x.bind(&second)?;
        assert!(is_recording(x.bind_mut(&second)) && is_recording(y.bind(&second)));
        first.submit()?;
        let (from, to) = (y.bind(&second)?, x.bind_mut(&second)?);
        add_one(&gpu, &mut second, (&from, &to), 1)?;
        second.submit()?;
        assert_eq!(x.to_vec::<u32>()?, [3]);
        Ok(())
    });
}

#[test]
fn a_dropped_guard_lets_its_blocks_go_and_a_forgotten_one_never_does() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).limit(4096).build()?;
        let take = || Storage::zeros(&pool, &[4096], DType::U8);
        let encoder = gpu.encoder()?;
        take()?.bind(&encoder)?;
        assert!(matches!(take(), Err(Error::OutOfMemory(_))));
        drop(encoder);

        let encoder = gpu.encoder()?;
        take()?.bind(&encoder)?;
        std::mem::forget(encoder);
        gpu.synchronize(Stream::DEFAULT)?;
        assert!(matches!(take(), Err(Error::OutOfMemory(_))));
        assert_eq!(pool.stats().pending, 4096);
        Ok(())
    });
}

/// Runs `test` on every pool, with its default cache and with none. A deadlock fails it.
fn on_every_pool(test: fn(&Arc<Wgpu>, &Pool) -> Outcome) {
    on_gpu(|gpu| {
        for (policy, cap) in Policy::all().into_iter().flat_map(|p| [(p, None), (p, Some(0))]) {
            let (gpu, (done, outcome)) = (Arc::clone(&gpu), mpsc::channel());
            let run = move || -> Outcome {
                let builder = Pool::builder(&gpu).policy(policy);
                let pool = cap.into_iter().fold(builder, PoolBuilder::max_cached).build()?;
                test(&gpu, &pool)?;
                gpu.synchronize(Stream::DEFAULT)?;
                pool.trim()?;
                assert_eq!(pool.stats().reserved, 0);
                Ok(())
            };
            thread::spawn(move || done.send(run().map_err(|why| why.to_string())));
            let outcome = outcome.recv_timeout(PATIENCE).unwrap_or_else(|why| Err(why.to_string()));
            outcome.map_err(|why| format!("{policy}, with max_cached {cap:?}: {why}"))?;
        }
        Ok(())
    });
}

#[test]
fn a_callback_of_the_user_may_free_blocks() {
    on_every_pool(|gpu, pool| {
        let (x, encoder) = (Storage::from_slice(pool, &[1u32])?, gpu.encoder()?);
        x.bind(&encoder)?;
        encoder.submit()?;
        gpu.queue().on_submitted_work_done(move || drop(x));
        Ok(())
    });
}

#[test]
fn a_callback_may_wait_for_the_submission_that_it_reports() {
    on_every_pool(|gpu, pool| {
        let x = Storage::from_slice(pool, &vec![1u32; 1 << 20])?;
        // Another pool's, since best fit would put both in one buffer.
        let (mut y, mut encoder) = (x.copy_to(Direct::new(gpu))?, gpu.encoder()?);
        let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
        add_one(gpu, &mut encoder, (&from, &to), 16)?;
        // wgpu calls this before the back end's own callback, and a direct pool's free waits.
        encoder.on_submitted_work_done(move || drop((x, y)));
        encoder.submit()?;
        Ok(())
    });
}

#[test]
fn a_callback_that_the_pool_itself_sets_off_may_free_blocks() {
    // Larger than any block that a thread's cache or a shared buffer would take.
    const SIZE: u64 = 64 << 20;
    on_every_pool(|gpu, pool| {
        let take = || AllocGuard::new(pool, &Request::new(SIZE));
        let (first, second, called) = (take()?, take()?, Arc::new(AtomicBool::new(false)));
        let flag = Arc::clone(&called);
        // Its callback runs in wgpu's next submit or poll, even if the queue is idle.
        let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4,
            usage: wgpu::BufferUsages::MAP_READ,
            mapped_at_creation: false,
        });
        buffer.map_async(wgpu::MapMode::Read, .., move |_| {
            drop(second);
            flag.store(true, Ordering::SeqCst);
        });
        assert!(!called.load(Ordering::SeqCst));
        // From here on, only the pool calls wgpu: past `max_cached` to free, and else to trim.
        drop(first);
        while !called.load(Ordering::SeqCst) {
            match pool.stats().max_cached {
                Some(0) => drop(take()?),
                _ => drop(pool.trim()?),
            }
        }
        assert_eq!(pool.stats().live, 0);
        Ok(())
    });
}

#[test]
fn a_callback_that_panics_inside_a_submit_leaves_fences_working() {
    on_gpu(|gpu| {
        let fence = gpu.record(Stream::DEFAULT)?.ok_or("there is no fence")?;
        let encoder = gpu.encoder()?;
        gpu.queue().on_submitted_work_done(|| panic!("a bug of the user's"));
        let outcome = catch_unwind(AssertUnwindSafe(|| (encoder.submit(), gpu.wait(fence))));
        assert!(outcome.is_err());
        gpu.wait(fence)?;
        let x = Storage::from_slice(Pool::builder(&gpu).build()?, &[3u32])?;
        assert_eq!(x.to_vec::<u32>()?, [3]);
        Ok(())
    });
}

#[test]
fn an_encoders_stream_is_idle_only_once_its_commands_have_run() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).build()?;
        let (block, encoder) = (AllocGuard::zeroed(&pool, &Request::new(256))?, gpu.encoder()?);
        // SAFETY: the block is the pool's, is initialised, and nothing writes it.
        let span = unsafe { millpond::kit::Span::new(&*pool, &block) };
        encoder.bind(&span, DType::U32)?;
        let stream = block.other_streams()[0];
        assert!(!gpu.is_idle(stream)?);
        encoder.submit()?;
        gpu.synchronize(stream)?;
        assert!(gpu.is_idle(stream)?);
        Ok(())
    });
}

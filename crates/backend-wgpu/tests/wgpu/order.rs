//! Nothing overtakes a kernel, and no block is reused before its kernel has run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use millpond::wgpu::WgpuStorage;
use millpond::{Backend, DType, Error, Policy, Pool, Storage, Stream};

use crate::harness::{Outcome, on_gpu};
use crate::kernel::add_one;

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

#[test]
fn a_callback_of_the_user_may_free_blocks() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).policy(Policy::Direct).build()?;
        let (x, encoder) = (Storage::from_slice(&pool, &[1u32])?, gpu.encoder()?);
        x.bind(&encoder)?;
        encoder.submit()?;
        gpu.queue().on_submitted_work_done(move || drop(x));
        gpu.synchronize(Stream::DEFAULT)?;
        pool.trim()?;
        assert_eq!(pool.stats().reserved, 0);
        Ok(())
    });
}

#[test]
fn a_callback_may_wait_for_the_submission_that_it_reports() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).policy(Policy::Direct).build()?;
        let x = Storage::from_slice(&pool, &vec![1u32; 1 << 20])?;
        let (mut y, mut encoder) = (x.deep_copy()?, gpu.encoder()?);
        let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
        add_one(&gpu, &mut encoder, (&from, &to), 16)?;
        // wgpu calls this before the back end's own callback, and a direct pool's free waits.
        encoder.on_submitted_work_done(move || drop((x, y)));
        encoder.submit()?;
        gpu.synchronize(Stream::DEFAULT)?;
        pool.trim()?;
        assert_eq!(pool.stats().reserved, 0);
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

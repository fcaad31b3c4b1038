//! Several threads on one pool.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Error, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

#[test]
fn racing_threads_share_no_byte_and_keep_the_limit() -> Result<()> {
    const LIMIT: u64 = 32 * MIB;
    let slow = |_| {
        thread::yield_now();
        Ok(())
    };
    each(
        Policy::all(),
        |device| device.manual_fences().on_call(slow),
        |pool, device, _| {
            pool.set_limit(Some(LIMIT))?;
            let places = Mutex::new(Vec::<Extent>::new());
            let places = || places.lock().expect("not poisoned");
            let work = |seed| -> Result<()> {
                let (mut rng, mut mine) = (fastrand::Rng::with_seed(seed), Vec::new());
                for _ in 0..1500 {
                    match take_on(pool, rng.u64(1..4 * MIB), Stream::new(seed)) {
                        Ok(block) => {
                            let (place, mut places) = (Extent::of(&block), places());
                            assert!(!places.iter().any(|other| other.collides(place, device)));
                            places.push(place);
                            mine.push(block);
                        }
                        Err(Error::OutOfMemory(_)) => {}
                        Err(error) => return Err(error),
                    }
                    while mine.len() > rng.usize(..6) {
                        let block = mine.swap_remove(rng.usize(..mine.len()));
                        assert!(Extent::of(&block).is_backed(device));
                        places().retain(|&place| place != Extent::of(&block));
                        match rng.u8(..40) {
                            0 => drop(pool.trim()?),
                            1 => pool.set_max_cached(rng.bool().then_some(4 * MIB))?,
                            2..10 => pool.mark_used(&block, Stream::new(rng.u64(..4)))?,
                            _ => {}
                        }
                        free(pool, [block])?;
                    }
                }
                places().retain(|&place| mine.iter().all(|block| Extent::of(block) != place));
                free(pool, mine)
            };
            thread::scope(|scope| {
                let threads = [0, 1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
                threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
            })?;
            pool.trim()?;
            assert!(device.counts().peak_reserved <= LIMIT);
            assert_eq!(device.counts().regions, 0);
            Ok(())
        },
    )
}

#[test]
fn hits_go_on_during_a_slow_device_call() -> Result<()> {
    for policy in pools() {
        let ((entered, has_entered), (resume, may_resume)) = (channel(), channel());
        let may_resume = Mutex::new(may_resume);
        let stall = move |call| match call {
            Call::Acquire(size) | Call::SetAccess(size) if size >= 64 * MIB => {
                entered.send(()).expect("the test waits");
                let receiver = may_resume.lock().expect("not poisoned");
                let resumed = receiver.recv_timeout(Duration::from_secs(30));
                resumed.map_err(|_| Error::Device("the hits were held up".into()))
            }
            _ => Ok(()),
        };
        let pool = Pool::builder(null().on_call(stall).build()?).policy(policy).build()?;
        let (cached, wall) = (take(&pool, MIB)?, take(&pool, MIB)?);
        free(&pool, [cached])?;
        thread::scope(|scope| {
            let miss = scope.spawn(|| cycle(&pool, 128 * MIB));
            has_entered.recv().expect("the miss reaches the device");
            (0..100).try_for_each(|_| cycle(&pool, MIB))?;
            resume.send(()).expect("the device waits");
            miss.join().expect("no panic")
        })?;
        free(&pool, [wall])?;
    }
    Ok(())
}

#[test]
fn threads_whose_blocks_always_fit_never_run_out_of_memory() -> Result<()> {
    let slow = |_| {
        thread::yield_now();
        Ok(())
    };
    each(
        Policy::all(),
        |device| device.manual_fences().on_call(slow),
        |pool, _, _| {
            // Twice what is ever live, and little enough that streams must take over others' cache.
            pool.set_limit(Some(32 * MIB))?;
            let work = |seed| {
                let mut rng = fastrand::Rng::with_seed(seed);
                (0..1500).try_for_each(|_| {
                    free(pool, [take_on(pool, 4 * MIB, Stream::new(rng.u64(..16)))?])
                })
            };
            thread::scope(|scope| {
                let threads = [0, 1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
                threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
            })
        },
    )
}

#[test]
fn a_request_survives_a_rival_that_takes_what_it_gathered() -> Result<()> {
    let rival = Arc::new(Mutex::new(None::<(Pool, Device)>));
    let shared = rival.clone();
    // No lock is held during a wait, so another thread could do just this.
    let cut_in = move |call| {
        let waiting = matches!(call, Call::Wait(_));
        let rival = shared.lock().expect("not poisoned").take_if(|_| waiting);
        let Some((pool, device)) = rival else { return Ok(()) };
        device.finish_all();
        free(&pool, [take_on(&pool, KIB, Stream::new(2))?])
    };
    let device = null().manual_fences().on_call(cut_in).build()?;
    let pool = Pool::builder(&device).policy(Policy::BestFit).limit(2 * MIB).build()?;
    let kept = take(&pool, KIB)?;
    *rival.lock().expect("not poisoned") = Some((pool.clone(), device));
    let block = take_on(&pool, MIB, Stream::new(1))?;
    assert!(rival.lock().expect("not poisoned").is_none());
    free(&pool, [kept, block])
}

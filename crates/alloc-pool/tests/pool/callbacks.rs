//! A back end may run its user's callbacks, as wgpu's `poll` does, and those may use the pool.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{Block, Capture, Error, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

/// Frees a block from inside each call that `when` accepts, in a pool that may cache nothing.
fn free_from(policy: Policy, when: fn(Call) -> bool) -> Result<()> {
    let late = Arc::new(Mutex::new(Vec::<(Pool, Block)>::new()));
    let waiting = late.clone();
    let callback = move |call| {
        let next = when(call).then(|| waiting.lock().expect("a lock").pop()).flatten();
        next.map_or(Ok(()), |(pool, block)| free(&pool, [block]))
    };
    let device = null().manual_fences().on_call(callback).build()?;
    let pool = Pool::builder(&device).policy(policy).max_cached(0).build()?;
    let blocks = take_many(&pool, 3, 4 * MIB)?;
    late.lock().expect("a lock").extend(blocks.into_iter().map(|block| (pool.clone(), block)));
    for _ in 0..3 {
        let block = take(&pool, 4 * MIB)?;
        pool.mark_used(&block, Stream::new(1))?;
        free(&pool, [block])?;
        pool.trim()?;
    }
    assert!(late.lock().expect("a lock").is_empty(), "the callback never ran");
    assert_eq!((pool.stats().active, pool.stats().reserved), (0, 0));
    balanced(&pool, &device)
}

#[test]
fn a_callback_may_free_a_block_past_max_cached() {
    let calls: [fn(Call) -> bool; 4] = [
        |call| matches!(call, Call::Poll(_)),
        |call| matches!(call, Call::Wait(_)),
        |call| matches!(call, Call::Record(_)),
        |call| matches!(call, Call::Acquire(_) | Call::Commit(_)),
    ];
    for (policy, when) in Policy::all().into_iter().flat_map(|p| calls.map(|when| (p, when))) {
        let (done, result) = channel();
        std::thread::spawn(move || done.send(free_from(policy, when)));
        let outcome = result.recv_timeout(Duration::from_secs(60));
        outcome.unwrap_or_else(|_| panic!("{policy} hangs")).unwrap();
    }
}

#[test]
fn a_callback_may_end_the_capture_whose_scratch_a_request_is_growing() -> Result<()> {
    let open = Arc::new(Mutex::new(None::<Capture>));
    let ending = open.clone();
    let callback = move |call| match call {
        Call::Commit(_) => {
            let capture = ending.lock().expect("a lock").take();
            capture.map_or(Ok(()), |_dropped| Err(Error::Device("injected".into())))
        }
        _ => Ok(()),
    };
    let device = null().on_call(callback).build()?;
    let pool = Pool::builder(&device).policy(Policy::BestFit).build()?;
    let capture = Capture::begin(&pool, Stream::DEFAULT)?;
    cycle(&pool, 4 * MIB)?;
    *open.lock().expect("a lock") = Some(capture);
    assert!(matches!(take(&pool, 8 * MIB), Err(Error::Device(_))));
    balanced(&pool, &device)?;
    assert_eq!((pool.trim()?, pool.stats().reserved), (4 * MIB, 0));
    Ok(())
}

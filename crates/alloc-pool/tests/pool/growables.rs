//! Growable blocks that come and go, shrink and fork.

use millpond_alloc_core::{Backend, Block, Capture, Error, Request, Result, Stream};
use millpond_alloc_pool::Pool;

use crate::support::*;

const PAGE: u64 = 2 * MIB;

fn growable(pool: &Pool, size: u64, max_size: u64) -> Result<Block> {
    pool.allocate_growable(&Request::new(size), max_size)
}

fn fork(pool: &Pool, from: &Block) -> Result<Block> {
    // SAFETY: no byte is ever touched.
    let mut fork = unsafe { pool.fork(from, &Request::new(from.size()), 4 * GIB) }?;
    pool.grow(&mut fork, from.size()).map(|()| fork)
}

#[test]
fn requests_of_twelve_buffers_make_no_device_call_once_warm() -> Result<()> {
    for (policy, anonymous) in pools().into_iter().flat_map(|p| [(p, false), (p, true)]) {
        let device = null().anonymous(anonymous).manual_fences().build()?;
        let (pool, mut rng) =
            (Pool::builder(&device).policy(policy).build()?, fastrand::Rng::with_seed(1));
        let (mut running, mut warm) = (Vec::new(), 0);
        for request in 0..600 {
            let mut buffers =
                (0..12).map(|_| growable(&pool, 0, GIB)).collect::<Result<Vec<_>>>()?;
            let size = rng.u64(1..2 * PAGE);
            for part in 1..=4 {
                buffers.iter_mut().try_for_each(|block| pool.grow(block, size * part / 4))?;
            }
            running.push(buffers);
            if running.len() > 4 {
                free(&pool, running.swap_remove(rng.usize(..4)))?;
                device.finish_all();
            }
            if request == 200 {
                warm = device.counts().calls;
            }
        }
        assert_eq!((device.counts().calls, device.counts().waits), (warm, 0), "{policy}");
        balanced(&pool, &device)?;
        free(&pool, running.into_iter().flatten())?;
    }
    Ok(())
}

#[test]
fn buffers_of_very_unlike_lengths_pass_their_pages_on() -> Result<()> {
    let device = null().build()?;
    let (pool, mut rng) = (Pool::builder(&device).build()?, fastrand::Rng::with_seed(2));
    let mut running = Vec::new();
    for _ in 0..2000 {
        running.push(growable(&pool, PAGE << rng.u32(..8), GIB << rng.u32(..3))?);
        if running.len() == 16 {
            free(&pool, [running.swap_remove(rng.usize(..16))])?;
        }
    }
    let stats = pool.stats();
    assert!(stats.peak_reserved <= stats.peak_live + 16 * PAGE, "{stats}");
    assert!(device.counts().regions <= 3 * 16);
    free(&pool, running)
}

#[test]
fn a_thousand_small_buffers_share_pages() -> Result<()> {
    for policy in pools() {
        let pool = Pool::builder(null().build()?).policy(policy).build()?;
        let mut all =
            (0..1000).map(|_| growable(&pool, KIB, 128 * KIB)).collect::<Result<Vec<_>>>()?;
        assert_eq!(pool.stats().live, 1000 * KIB);
        let address = all[500].address();
        all.iter_mut().try_for_each(|block| pool.grow(block, 128 * KIB))?;
        all.iter_mut().try_for_each(|block| pool.shrink(block, 100))?;
        let stats = pool.stats();
        assert_eq!((all[500].address(), stats.live), (address, 100_000));
        assert!(stats.peak_reserved <= 126 * MIB, "{policy}: {stats}");
        free(&pool, all)?;
        pool.verify()?;
    }
    Ok(())
}

#[test]
fn the_pages_that_a_block_shrinks_from_serve_others_or_go_back() -> Result<()> {
    let device = null().manual_fences().build()?;
    let pool = Pool::builder(&device).limit(64 * MIB).build()?;
    let mut block = growable(&pool, 64 * MIB, GIB)?;
    pool.shrink(&mut block, 32 * MIB - 1)?;
    assert_eq!((pool.stats().cached, pool.stats().padding), (32 * MIB, 1));
    let calls = device.counts().calls;
    pool.grow(&mut block, 64 * MIB)?;
    assert_eq!(device.counts().calls, calls);
    for other in [take as fn(&Pool, u64) -> _, |pool, size| growable(pool, size, GIB)] {
        pool.shrink(&mut block, 32 * MIB)?;
        free(&pool, [other(&pool, 32 * MIB)?])?;
        pool.grow(&mut block, 64 * MIB)?;
    }
    pool.shrink(&mut block, 32 * MIB)?;
    assert_eq!(pool.trim()?, 32 * MIB);
    assert!(matches!(pool.shrink(&mut block, 33 * MIB), Err(Error::Invalid(_))));
    balanced(&pool, &device)?;
    free(&pool, [block])
}

#[test]
fn shrinking_leaves_pages_to_another_stream_or_a_graph_that_may_touch_them() -> Result<()> {
    let device = null().manual_fences().build()?;
    let (pool, other) = (Pool::builder(&device).build()?, device.create_stream()?);
    let [mut marked, mut captured] =
        [growable(&pool, 4 * PAGE, GIB)?, growable(&pool, 2 * PAGE, GIB)?];
    let mut capture = Capture::begin(&pool, Stream::DEFAULT)?;
    pool.mark_used(&captured, Stream::DEFAULT)?;
    capture.end();
    pool.mark_used(&marked, other)?;
    [&mut marked, &mut captured].into_iter().try_for_each(|block| pool.shrink(block, PAGE))?;
    assert_eq!((pool.stats().pending, pool.stats().held), (3 * PAGE, PAGE));
    assert_eq!(pool.trim()?, 3 * PAGE);
    drop(capture);
    assert_eq!(pool.trim()?, PAGE);
    free(&pool, [marked, captured])
}

#[test]
fn sixty_four_forks_of_a_gibibyte_add_a_page_each_and_outlive_their_parent() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).build()?;
    let parent = growable(&pool, GIB + 100, 4 * GIB)?;
    let forks = (0..64).map(|_| fork(&pool, &parent)).collect::<Result<Vec<_>>>()?;
    assert_eq!((pool.stats().reserved, pool.stats().live), (GIB + 65 * PAGE, GIB + 6500));
    let prefix = |block| Extent { end: GIB, ..Extent::of(block) }.memory(&device);
    let tail = |block| Extent { start: GIB, ..Extent::of(block) };
    assert!(forks.iter().all(|fork| prefix(fork) == prefix(&parent)));
    assert!(forks.iter().all(|fork| !tail(fork).collides(tail(&parent), &device)));
    free(&pool, [parent])?;
    assert_eq!((pool.trim()?, pool.stats().live), (PAGE, GIB + 6400));
    assert!(forks.iter().all(|fork| Extent::of(fork).is_backed(&device)));
    balanced(&pool, &device)?;
    free(&pool, forks)?;
    pool.trim()?;
    assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
    Ok(())
}

#[test]
fn beams_of_one_prompt_after_another_make_no_device_call_once_warm() -> Result<()> {
    let device = null().manual_fences().build()?;
    let pool = Pool::builder(&device).build()?;
    let request = || {
        let mut all = Vec::new();
        for _layer in 0..3 {
            let prompt = growable(&pool, 5 * PAGE + 7, 4 * GIB)?;
            all.extend((0..4).map(|_| fork(&pool, &prompt)).collect::<Result<Vec<_>>>()?);
            all.push(prompt);
        }
        all.iter_mut().try_for_each(|block| pool.grow(block, 7 * PAGE))?;
        free(&pool, all)
    };
    request()?;
    let warm = device.counts();
    (0..10).try_for_each(|_| request())?;
    assert_eq!((device.counts().calls, warm.reserved), (warm.calls, 3 * (5 + 5 * 2) * PAGE));
    Ok(())
}

#[test]
fn a_block_that_has_shrunk_into_shared_pages_cannot_grow_over_them() -> Result<()> {
    let pool = Pool::builder(null().build()?).build()?;
    let parent = growable(&pool, 3 * PAGE, 4 * GIB)?;
    let child = fork(&pool, &parent)?;
    for mut block in [parent, child] {
        pool.shrink(&mut block, 2 * PAGE + 1)?;
        assert!(matches!(pool.grow(&mut block, 2 * PAGE + 2), Err(Error::Unsupported(_))));
        free(&pool, [fork(&pool, &block)?, block])?;
        pool.verify()?;
    }
    Ok(())
}

#[test]
fn idle_pages_and_idle_blocks_give_way_to_each_other_with_no_limit() -> Result<()> {
    let pool = Pool::builder(null().build()?).build()?;
    cycle(&pool, GIB)?;
    free(&pool, [growable(&pool, GIB, GIB)?])?;
    cycle(&pool, GIB)?;
    assert_eq!(pool.stats().peak_reserved, GIB);
    Ok(())
}

//! Plans against steps that are changed at random, and against other threads.

use std::sync::Mutex;

use fastrand::Rng;
use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Backend, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::script::*;
use crate::support::*;

fn random_step(rng: &mut Rng) -> Vec<Op> {
    let mut ops = Vec::new();
    for name in 0..rng.usize(4..14) {
        let at = rng.usize(..=ops.len());
        let most = [64 * KIB, 8 * MIB][rng.usize(..2)];
        ops.insert(at, Take(name, rng.u64(1..most)));
        ops.insert(rng.usize(at + 1..=ops.len()), Free(name));
    }
    ops
}

fn mutate(rng: &mut Rng, ops: &mut Vec<Op>) {
    let (at, other) = (rng.usize(..ops.len()), rng.usize(..ops.len()));
    match rng.u8(..6) {
        0 => drop(ops.remove(at)),
        1 => ops.swap(at, other),
        2 => ops[at.min(other)..=at.max(other)].rotate_left(1),
        3 => {
            ops.insert(at.max(other), Free(50));
            ops.insert(at.min(other), Take(50, rng.u64(1..8 * MIB)));
        }
        4 => *ops = resized(ops, |size| size + size * u64::from(rng.u8(..8) == 0)),
        _ => *ops = resized(ops, |size| rng.u64(1..=size)),
    }
}

#[test]
fn steps_changed_at_random_never_make_live_blocks_overlap() -> Result<()> {
    let (mut planned, mut all) = (0, 0);
    for seed in 0..48 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let max_region = [32 * MIB, GIB][rng.usize(..2)];
        let device = if seed % 2 == 0 { null() } else { null().fixed() };
        let device = device.max_region(max_region).build()?;
        let mut step = random_step(&mut rng);
        let mut builder = Pool::builder(&device).policy(Policy::Planned);
        if seed % 4 < 2 {
            builder = builder.plan(plan_ahead(&SET_UP, &step, max_region));
        }
        let pool = builder.build()?;
        let mut program = Program::new(&pool, &device);
        program.step(&SET_UP)?;
        for _ in 0..40 {
            let mut ops = step.clone();
            match rng.u8(..40) {
                0..8 => (0..rng.u8(1..4)).for_each(|_| mutate(&mut rng, &mut ops)),
                8 => step = random_step(&mut rng),
                9 => drop(pool.trim()?),
                10..20 => program.free_lost()?,
                _ => {}
            }
            program.step(&ops)?;
        }
        drop(program);
        let stats = pool.stats();
        (planned, all) = (planned + stats.planned, all + stats.allocations);
        pool.reset()?;
        assert_eq!(device.counts().regions, 0);
    }
    println!("{planned} of {all} requests were served from a plan");
    assert!(planned > all * 2 / 5);
    Ok(())
}

/// The device is slow, so that the other thread comes in while the plan has only some regions.
#[test]
fn a_plan_that_is_still_taking_its_memory_keeps_the_stats_and_yields() -> Result<()> {
    let step: Vec<_> = (0..16).map(|name| Take(name, 2 * MIB)).chain((0..16).map(Free)).collect();
    let plan = plan_ahead(&[], &step, 2 * MIB);
    for _ in 0..40 {
        let (started, has_started) = std::sync::mpsc::channel();
        let slow = move |call| {
            if matches!(call, Call::Acquire(_)) {
                let _ = started.send(());
                std::thread::yield_now();
            }
            Ok(())
        };
        let device = null().fixed().capacity(32 * MIB).on_call(slow).build()?;
        let pool = Pool::builder(&device).plan(plan.clone()).build()?;
        std::thread::scope(|scope| {
            let first = scope.spawn(|| cycle(&pool, 2 * MIB));
            has_started.iter().take(2).for_each(drop);
            pool.verify()?;
            cycle(&pool, 30 * MIB)?;
            first.join().expect("no panic")
        })?;
        balanced(&pool, &device)?;
    }
    Ok(())
}

#[test]
fn threads_that_allocate_trim_and_end_steps_share_no_bytes_and_never_run_out() -> Result<()> {
    let shape = |device: NullBuilder| device.max_region(8 * MIB);
    each(vec![Policy::Planned], shape, |pool, device, _| {
        Program::new(pool, device).settles_on(&STEP, 2)?;
        let live = Mutex::new(Vec::<Extent>::new());
        let work = |seed: u64| -> Result<()> {
            let mut rng = Rng::with_seed(seed);
            let stream = if seed == 2 { device.create_stream()? } else { Stream::DEFAULT };
            for _ in 0..200 {
                let mut blocks = Vec::new();
                for size in [8 * MIB, 4 * MIB, 4 * MIB] {
                    let block = take_on(pool, size, stream)?;
                    let (place, mut live) = (Extent::of(&block), live.lock().expect("a lock"));
                    assert!(place.is_backed(device));
                    assert!(!live.iter().any(|other| other.collides(place, device)), "two owners");
                    live.push(place);
                    blocks.push(block);
                }
                let places: Vec<_> = blocks.iter().map(Extent::of).collect();
                live.lock().expect("a lock").retain(|place| !places.contains(place));
                free(pool, blocks)?;
                pool.end_step();
                match rng.u8(..30) {
                    0 => drop(pool.trim()?),
                    1..15 => pool.verify()?,
                    _ => std::thread::yield_now(),
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|seed| scope.spawn(move || work(seed)));
            threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
        })
    })
}

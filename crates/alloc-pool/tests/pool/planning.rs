//! Learning a plan, following it, and leaving it.

use millpond_alloc_core::null::NullBuilder;
use millpond_alloc_core::{Backend, Capture, Error, PagingMode, PlanExit, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::script::*;
use crate::support::*;

#[test]
fn a_repeating_step_is_learnt_and_then_needs_no_device() -> Result<()> {
    each(vec![Policy::Planned], same, |pool, device, _| {
        let mut program = Program::new(pool, device);
        assert_eq!((program.step(&STEP)?, program.step(&STEP)?), (0, 0));
        let calls = device.counts().calls;
        for _ in 0..20 {
            assert_eq!(program.step(&STEP)?, REQUESTS);
        }
        let stats = pool.stats();
        assert_eq!(device.counts().calls, calls);
        assert_eq!((stats.planned, stats.plan_exit), (20 * REQUESTS, None));
        assert_eq!(stats.planned_share(), 20.0 / 22.0);
        assert_eq!((stats.reserved, stats.peak_live), (PEAK, PEAK));
        assert_eq!(pool.plan().map(|plan| plan.size()), Some(PEAK));
        pool.reset()?;
        let stats = pool.stats();
        assert_eq!((stats.planned, stats.plan_exit, stats.reserved), (0, None, 0));
        Ok(())
    })
}

#[test]
fn a_plan_made_ahead_serves_the_first_request() -> Result<()> {
    for builder in [null(), null().fixed()] {
        let device = builder.build()?;
        let pool = Pool::builder(&device).plan(plan_ahead(&SET_UP, &STEP, GIB)).build()?;
        let mut program = Program::new(&pool, &device);
        assert_eq!((program.step(&SET_UP)?, program.step(&STEP)?), (1, REQUESTS));
        assert_eq!(pool.stats().peak_reserved, pool.stats().peak_live);
    }
    Ok(())
}

#[test]
fn blocks_that_outlive_a_step_are_served_beside_the_plan() -> Result<()> {
    each(vec![Policy::Planned], same, |pool, device, _| {
        let mut program = Program::new(pool, device);
        program.step(&[Take(20, 3 * MIB)])?;
        let mut served = Vec::new();
        for step in 0..12 {
            let loss = [Take(10 + step % 2, KIB), Free(10 + (step + 1) % 2)];
            served.push(program.step(&[&STEP[..3], &loss, &STEP[3..]].concat())?);
        }
        assert_eq!(served[6..], [REQUESTS; 6], "{served:?}");
        Ok(())
    })
}

#[test]
fn the_plan_for_the_largest_step_serves_smaller_ones() -> Result<()> {
    on_plan(same, |program| {
        for divisor in [2, 7, 1, 3] {
            assert_eq!(program.step(&resized(&STEP, |size| size / divisor))?, REQUESTS);
        }
        assert_eq!(program.pool.stats().plan_exit, None);
        Ok(())
    })
}

#[test]
fn a_late_or_lost_block_is_never_given_away() -> Result<()> {
    for lost in [false, true] {
        on_plan(same, |program| {
            let mut step = STEP.to_vec();
            let late = step.remove(3);
            step.extend((!lost).then_some(late));
            assert_eq!(program.step(&step)?, 3);
            assert!(program.pool.stats().plan_exit.is_some());
            let next = program.step(&STEP)?;
            assert!(lost || next == REQUESTS);
            recovers_from_a_lost_block(program)
        })?;
    }
    Ok(())
}

#[test]
fn a_block_that_is_late_at_the_end_of_a_step_is_never_given_away() -> Result<()> {
    on_plan(same, |program| {
        program.step(&STEP[..STEP.len() - 1])?;
        assert!(program.pool.stats().plan_exit.is_some());
        recovers_from_a_lost_block(program)
    })
}

/// Without paging the block pins the plan's region, and a second one would not pay.
fn recovers_from_a_lost_block(program: &mut Program<'_>) -> Result<()> {
    if is_paged(program.pool) {
        return program.settles_on(&STEP, 6);
    }
    (0..4).try_for_each(|_| program.step(&STEP).map(drop))?;
    program.free_lost()?;
    program.settles_on(&STEP, 8)
}

/// Each odd step comes several times, as an evaluation does between steps of training.
#[test]
fn one_odd_request_costs_no_more_than_its_own_step() -> Result<()> {
    let extra = [&STEP[..2], &[Take(9, 2 * MIB), Free(9)], &STEP[2..]].concat();
    let missing: Vec<_> =
        STEP.into_iter().filter(|op| !matches!(op, Take(2, _) | Free(2))).collect();
    let mut larger = STEP.to_vec();
    larger[2] = Take(2, 6 * MIB);
    for odd in [extra, missing, larger] {
        on_plan(same, |program| {
            for _ in 0..4 {
                program.step(&odd)?;
                assert!(program.pool.stats().plan_exit.is_some());
                assert_eq!([program.step(&STEP)?, program.step(&STEP)?], [REQUESTS; 2], "{odd:?}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn stats_say_why_the_plan_was_left() -> Result<()> {
    let extra = [&STEP[..], &[Take(9, KIB)]].concat();
    for (ops, why) in [
        (&extra[..], PlanExit::ExtraRequest),
        (&[Take(0, KIB), Take(1, 9 * MIB)], PlanExit::LargerRequest),
        (&[Take(0, KIB), Take(1, KIB), Take(2, KIB), Take(3, KIB)], PlanExit::LateFree),
    ] {
        on_plan(same, |program| {
            program.run(ops)?;
            assert_eq!(program.pool.stats().plan_exit, Some(why));
            Ok(())
        })?;
    }
    on_plan(same, |program| {
        program.step(&[Take(0, KIB), Free(0)])?;
        assert_eq!(program.pool.stats().plan_exit, Some(PlanExit::MissingRequest));
        Ok(())
    })
}

#[test]
fn a_second_thread_costs_no_more_than_one_step() -> Result<()> {
    for at in 0..=STEP.len() {
        on_plan(same, |program| {
            program.run(&STEP[..at])?;
            std::thread::scope(|scope| {
                scope.spawn(|| program.run(&[Take(9, MIB), Free(9)])).join().expect("no panic")
            })?;
            program.step(&STEP[at..])?;
            assert_eq!(program.step(&STEP)?, REQUESTS, "after {at} calls");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_plan_is_split_over_regions_of_bounded_size() -> Result<()> {
    let step: Vec<_> = (0..6).map(|name| Take(name, 900 * MIB)).chain((0..6).map(Free)).collect();
    for (builder, ahead) in
        [false, true].into_iter().flat_map(|a| [(null(), a), (null().fixed(), a)])
    {
        let device = builder.capacity(16 * GIB).max_region(2 * GIB).build()?;
        let builder = Pool::builder(&device).policy(Policy::Planned);
        let pool = if ahead { builder.plan(plan_ahead(&[], &step, 2 * GIB)) } else { builder };
        let pool = pool.build()?;
        Program::new(&pool, &device).settles_on(&step, if ahead { 0 } else { 2 })?;
        let plan = pool.plan().expect("a plan");
        assert!(plan.regions().iter().all(|&size| size <= 2 * GIB));
        assert_eq!(plan.size(), 5400 * MIB);
    }
    Ok(())
}

#[test]
fn a_changed_program_is_planned_again() -> Result<()> {
    on_plan(same, |program| {
        let other = [Take(0, 20 * MIB), Take(1, 30 * MIB), Free(0), Take(2, MIB), Free(2), Free(1)];
        program.settles_on(&other, 4)?;
        assert_eq!(program.pool.plan().map(|plan| plan.size()), Some(50 * MIB));
        Ok(())
    })
}

#[test]
fn a_plan_that_is_always_left_is_tried_ever_more_rarely() -> Result<()> {
    on_plan(same, |program| {
        let mut tries = Vec::new();
        for step in 0..100 {
            let tail = [Take(9, KIB), Free(9)].repeat(1 + step % 7);
            tries.push(program.step(&[&STEP[..], &tail].concat())? > 0);
        }
        let count = |tries: &[bool]| tries.iter().filter(|&&tried| tried).count();
        assert!(count(&tries[..10]) >= 3 && count(&tries[50..]) <= 1, "{tries:?}");
        program.settles_on(&STEP, 70)
    })
}

#[test]
fn a_step_too_long_to_record_is_not_planned() -> Result<()> {
    let pool = Pool::builder(null().build()?).policy(Policy::Planned).build()?;
    cycle(&pool, MIB)?;
    pool.end_step();
    for _ in 0..2 {
        (0..140_000).try_for_each(|_| cycle(&pool, KIB))?;
        pool.end_step();
    }
    assert_eq!((pool.plan(), pool.stats().plan_exit), (None, None));
    Ok(())
}

#[test]
fn idle_plan_memory_goes_to_a_request_that_would_run_out() -> Result<()> {
    on_plan(same, |program| {
        let (pool, stream) = (program.pool, program.device.create_stream()?);
        pool.set_limit(Some(pool.stats().reserved))?;
        free(pool, [take_on(pool, PEAK, stream)?])?;
        assert_eq!(pool.stats().plan_exit, Some(PlanExit::MemoryNeeded));
        program.settles_on(&STEP, 6)
    })
}

#[test]
fn idle_plan_memory_goes_to_trim_and_the_caps() -> Result<()> {
    let ways: [fn(&Pool) -> Result<()>; 3] = [
        |pool| pool.trim().map(drop),
        |pool| pool.set_limit(Some(0)),
        |pool| pool.set_max_cached(Some(0)),
    ];
    for way in ways {
        on_plan(same, |program| {
            program.run(&[Free(WEIGHT)])?;
            way(program.pool)?;
            let stats = program.pool.stats();
            assert_eq!((stats.reserved, stats.plan_exit), (0, Some(PlanExit::MemoryNeeded)));
            program.pool.set_limit(None)?;
            program.pool.set_max_cached(None)?;
            program.settles_on(&STEP, 4)
        })?;
    }
    Ok(())
}

#[test]
fn a_plan_that_returns_to_a_new_region_keeps_its_alignment() -> Result<()> {
    const ALIGN: u64 = 1 << 30;
    let device = null().fixed().build()?;
    let pool = Pool::builder(&device).policy(Policy::Planned).build()?;
    let step = || -> Result<()> {
        let mut request = Request::new(MIB);
        request.align = ALIGN;
        let block = pool.allocate(&request)?;
        assert_eq!(block.address().map(|at| at % ALIGN), Some(0));
        free(&pool, [block])?;
        pool.end_step();
        Ok(())
    };
    (0..3).try_for_each(|_| step())?;
    assert_eq!(pool.stats().planned, 1);
    pool.trim()?;
    cycle(&pool, 8 * MIB)?;
    cycle(&pool, 8 * MIB)?;
    pool.end_step();
    step()
}

#[test]
fn a_capture_keeps_its_planned_blocks_from_later_steps() -> Result<()> {
    on_plan(NullBuilder::manual_fences, |program| {
        let block = take(program.pool, 8 * MIB)?;
        let mut capture = Capture::begin(program.pool, Stream::DEFAULT)?;
        assert_eq!(program.pool.stats().plan_exit, Some(PlanExit::OtherUse));
        program.pool.mark_used(&block, Stream::DEFAULT)?;
        program.forbidden = Some(Extent::of(&block));
        free(program.pool, [block])?;
        assert_eq!((program.step(&STEP)?, program.step(&STEP)?), (0, 0));
        capture.end();
        (0..4).try_for_each(|_| program.step(&STEP).map(drop))?;
        drop(capture);
        program.forbidden = None;
        program.device.finish_all();
        program.settles_on(&STEP, 12)
    })
}

#[test]
fn a_freeze_refuses_planned_requests_and_keeps_the_position() -> Result<()> {
    on_plan(same, |program| {
        program.run(&STEP[..2])?;
        program.pool.freeze()?;
        assert!(matches!(take(program.pool, MIB), Err(Error::Frozen)));
        program.pool.unfreeze();
        assert_eq!(program.step(&STEP[2..])?, REQUESTS - 2);
        Ok(())
    })
}

#[test]
fn a_planned_block_grows_without_meeting_another() -> Result<()> {
    on_plan(same, |program| {
        let mut block = take(program.pool, MIB)?;
        program.pool.grow(&mut block, 2 * MIB)?;
        assert_eq!(program.pool.stats().plan_exit, Some(PlanExit::OtherUse));
        program.forbidden = Some(Extent::of(&block));
        program.run(&STEP[1..])?;
        program.forbidden = None;
        free(program.pool, [block])?;
        program.pool.end_step();
        program.settles_on(&STEP, 1)
    })
}

#[test]
fn a_planned_block_that_another_stream_uses_waits_for_it() -> Result<()> {
    on_plan(NullBuilder::manual_fences, |program| {
        let block = take(program.pool, 8 * MIB)?;
        program.pool.mark_used(&block, program.device.create_stream()?)?;
        program.forbidden = Some(Extent::of(&block));
        free(program.pool, [block])?;
        program.run(&STEP[1..])?;
        assert_eq!(program.pool.stats().plan_exit, Some(PlanExit::LateFree));
        Ok(())
    })
}

#[test]
fn another_streams_requests_do_not_move_the_position() -> Result<()> {
    on_plan(same, |program| {
        let stream = program.device.create_stream()?;
        for _ in 0..3 {
            program.run(&STEP[..2])?;
            free(program.pool, [take_on(program.pool, KIB, stream)?])?;
            assert_eq!(program.step(&STEP[2..])?, REQUESTS - 2);
        }
        Ok(())
    })
}

#[test]
fn the_plan_follows_the_busiest_stream_until_it_ends() -> Result<()> {
    each(vec![Policy::Planned], same, |pool, device, _| {
        let mut program = Program::new(pool, device);
        program.stream = device.create_stream()?;
        program.settles_on(&STEP, 3)?;
        device.close_stream(program.stream);
        program.stream = device.create_stream()?;
        program.settles_on(&STEP, 5)
    })
}

#[test]
fn a_new_plan_that_does_not_pay_does_not_hide_why_the_kept_one_was_left() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).policy(Policy::Planned).max_cached(2 * PEAK).build()?;
    let mut program = Program::new(&pool, &device);
    program.settles_on(&STEP, 2)?;
    let mut larger = STEP;
    larger[2] = Take(2, 2 * PEAK);
    program.step(&larger)?;
    assert_eq!(pool.plan().map(|plan| plan.size()), Some(PEAK));
    assert_eq!(pool.stats().plan_exit, Some(PlanExit::LargerRequest));
    Ok(())
}

#[test]
fn a_rest_ends_though_two_streams_are_equally_busy() -> Result<()> {
    let device = null().build()?;
    let pool = Pool::builder(&device).policy(Policy::Planned).max_cached(MIB).build()?;
    let other = device.create_stream()?;
    let run = |steps| {
        (0..steps).try_for_each(|_| {
            free(&pool, [take(&pool, 2 * MIB)?, take_on(&pool, 2 * MIB, other)?])?;
            pool.end_step();
            Ok::<_, Error>(())
        })
    };
    run(20)?;
    assert_eq!((pool.stats().planned, pool.stats().plan_exit), (0, Some(PlanExit::DoesNotPay)));
    pool.set_max_cached(None)?;
    run(70)?;
    assert!(pool.stats().planned > 0);
    Ok(())
}

/// Steps that repeat on three streams, with a few waits for the device, and one larger step.
fn peak_of_a_random_job(policy: Policy, mode: PagingMode, seed: u64) -> Result<(u64, u64)> {
    let device = null().manual_fences().build()?;
    let pool = Pool::builder(&device).policy(policy).paging(mode).build()?;
    for step in 0..10 {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
        for index in 0..60 {
            let stream = Stream::new(if rng.u8(..4) == 0 { rng.u64(..=seed % 3) } else { 0 });
            let size = rng.u64(1..400) * MIB * if (step, index % 5) == (7, 0) { 2 } else { 1 };
            device.queue_work(stream);
            live.push(take_on(&pool, size, stream)?);
            while !live.is_empty() && rng.u8(..100) < 47 {
                free(&pool, [live.swap_remove(rng.usize(..live.len()))])?;
            }
            if rng.u8(..20) == 0 {
                device.finish_all();
            }
        }
        free(&pool, live)?;
        device.finish_all();
        pool.end_step();
    }
    Ok((pool.stats().peak_reserved, pool.stats().peak_live))
}

#[test]
fn with_paging_it_wastes_at_most_a_point_more_than_best_fit() -> Result<()> {
    for (mode, seed) in [PagingMode::Stitch, PagingMode::Move]
        .into_iter()
        .flat_map(|mode| (0..30).map(move |seed| (mode, seed)))
    {
        let (fit, live) = peak_of_a_random_job(Policy::BestFit, mode, seed)?;
        let (planned, _) = peak_of_a_random_job(Policy::Planned, mode, seed)?;
        assert!(planned <= fit + live / 100, "{mode}, seed {seed}: {planned} for {fit}");
    }
    Ok(())
}

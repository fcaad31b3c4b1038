//! Finding the step that a run settles into.

use millpond_alloc_plan::{Plan, Run, Solver};

/// Weights, then for each size a step of two passing blocks and one that is kept.
fn training(sizes: &[u64]) -> Plan {
    let mut run = Run::default();
    run.allocate(1000, 1);
    run.end_step();
    for &size in sizes {
        let passing = [run.allocate(size, 1), run.allocate(256, 1)];
        run.allocate(4, 1);
        passing.into_iter().for_each(|index| run.free(index));
        run.end_step();
    }
    run.plan(256, Solver::new()).unwrap()
}

#[test]
fn steps_in_the_same_order_become_one_of_the_largest_sizes() {
    let plan = training(&[512, 2000, 256]);
    assert_eq!((plan.step_count(), plan.step(0), plan.step(99)), (2, 0..1, 1..4));
    assert_eq!((plan.entries()[1].size, plan.size()), (2048, 1024 + 2048 + 256));
    assert_eq!(plan.entries()[3].place, None, "a kept block would be overwritten next step");
}

#[test]
fn a_run_that_never_repeats_just_ends() {
    let plan = training(&[512]);
    assert!(plan.step(99).is_empty());
    assert!(plan.entries().iter().all(|entry| entry.place.is_some()));
    assert_eq!(training(&[]).size(), 1024);
    assert_eq!(Run::default().plan(256, Solver::new()).unwrap().size(), 0);
}

#[test]
fn random_runs_are_planned_under_a_misaligned_largest_region_and_survive_their_file() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut run, mut live) = (Run::default(), Vec::new());
        for _ in 0..random.usize(..60) {
            match random.u8(..3) {
                0 => run.end_step(),
                1 if !live.is_empty() => run.free(live.swap_remove(random.usize(..live.len()))),
                _ => live.push(run.allocate(random.u64(1..600), 1 << random.u8(..9))),
            }
        }
        let plan = run.plan(64, Solver::new().work(200).max_region(1001)).unwrap();
        assert!(plan.regions().iter().all(|&size| size <= 1001), "seed {seed}");
        assert_eq!(Plan::read(&*plan.to_bytes()), Ok(plan), "seed {seed}");
    }
}

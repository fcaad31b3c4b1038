//! The solver against the checker, and the checker against brute force.

use std::time::Duration;

use fastrand::Rng;
use millpond_alloc_plan::{Buffer, Packing, Place, PlanError, Solver, peak_load};

fn problem(random: &mut Rng, count: usize) -> Vec<Buffer> {
    let mut buffer = |_| {
        let (start, align) = (random.u64(..30), [1, 1, 3, 8, 24, 64][random.usize(..6)]);
        Buffer::new(start..start + random.u64(..12), random.u64(..100)).align(align)
    };
    (0..count).map(&mut buffer).collect()
}

fn is_sound(buffers: &[Buffer], packing: &Packing) -> bool {
    let all = buffers.iter().zip(&packing.places);
    let real: Vec<_> = all.filter(|(b, _)| b.size > 0 && !b.live.is_empty()).collect();
    real.iter().enumerate().all(|(index, (a, p))| {
        let clashes = |(b, q): &(&Buffer, &Place)| {
            let meet = a.live.start < b.live.end && b.live.start < a.live.end;
            meet && p.region == q.region
                && p.offset < q.offset + b.size
                && q.offset < p.offset + a.size
        };
        packing.regions.get(p.region as usize).is_some_and(|&room| p.offset + a.size <= room)
            && p.offset % a.align == 0
            && !real[..index].iter().any(clashes)
    })
}

#[test]
fn packings_are_sound_with_any_alignments_and_regions() {
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let buffers = problem(random, seed as usize % 50);
        let max_region = if random.bool() { random.u64(99..400) } else { u64::MAX };
        let solver = Solver::new().seed(seed).work(500).max_region(max_region);
        let packing = solver.solve(&buffers).unwrap();
        assert!(is_sound(&buffers, &packing), "seed {seed}");
        assert_eq!(packing.check(&buffers), Ok(()), "seed {seed}");
        assert!(packing.size() >= peak_load(&buffers), "seed {seed}");
        assert!(packing.regions.iter().all(|size| (1..=max_region).contains(size)), "seed {seed}");
    }
}

#[test]
fn the_checker_agrees_with_brute_force_on_disturbed_packings() {
    let mut rejected = 0;
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let buffers = problem(random, 12);
        let mut packing = Solver::new().work(0).max_region(200).solve(&buffers).unwrap();
        packing.places[random.usize(..12)] =
            Place { region: random.u32(..2), offset: random.u64(..150) };
        let passed = packing.check(&buffers).is_ok();
        assert_eq!(passed, is_sound(&buffers, &packing), "seed {seed}");
        rejected += u32::from(!passed);
    }
    assert!((100..990).contains(&rejected), "{rejected}");
}

#[test]
fn the_checker_names_the_buffers_that_share_one_byte() {
    let buffers = [Buffer::new(0..2, 10), Buffer::new(1..3, 10)];
    let at = |offset| Packing::new(vec![20], vec![Place::default(), Place { region: 0, offset }]);
    assert_eq!(at(10).check(&buffers), Ok(()));
    assert_eq!(at(9).check(&buffers), Err(PlanError::Overlap(0, 1)));
    assert!(at(u64::MAX).check(&buffers).is_err());
    assert!(at(10).check(&buffers[..1]).is_err());
}

#[test]
fn the_same_seed_and_work_repeat_and_more_work_helps() {
    let buffers = problem(&mut Rng::with_seed(1), 150);
    let solve = |work| Solver::new().seed(5).work(work).solve(&buffers).unwrap();
    assert_eq!(solve(20_000), solve(20_000));
    assert!(solve(20_000).size() < solve(0).size());
}

#[test]
fn no_time_or_an_easy_goal_gives_the_greedy_answer() {
    let buffers = problem(&mut Rng::with_seed(2), 150);
    let greedy = Solver::new().work(0).solve(&buffers);
    assert_eq!(Solver::new().time_limit(Duration::ZERO).solve(&buffers), greedy);
    assert_eq!(Solver::new().time_limit(Duration::MAX).goal(u64::MAX).solve(&buffers), greedy);
}

#[test]
fn large_tensors_are_split_over_regions() {
    let buffers = vec![Buffer::new(0..1, 900 << 20); 6];
    let packing = Solver::new().max_region(2 << 30).solve(&buffers).unwrap();
    assert_eq!(packing.regions, [1800 << 20; 3]);
    assert!(is_sound(&buffers, &packing));
}

#[test]
fn senseless_problems_are_refused() {
    let backwards = std::ops::Range { start: 2, end: 1 };
    for (buffer, max_region, word) in [
        (Buffer::new(0..1, 8).align(0), 64, "alignment of 0"),
        (Buffer::new(backwards, 8), 64, "before it starts"),
        (Buffer::new(0..1, 8), 0, "largest region"),
        (Buffer::new(0..1, u64::MAX), u64::MAX, "too large"),
        (Buffer::new(0..1, 1).align(u64::MAX), u64::MAX, "too large"),
    ] {
        let error = Solver::new().max_region(max_region).solve(&[buffer]).unwrap_err();
        assert!(error.to_string().contains(word), "{error}");
    }
}

#[test]
fn published_problems_pack_tightly_with_little_work() {
    let Some(data) = std::env::var_os("MILLPOND_TEST_DATA") else {
        return eprintln!("skipped: MILLPOND_TEST_DATA does not name the test data");
    };
    for (name, bound) in
        [("somas-resnet50", 1.02), ("iopddl-G_1", 1.02), ("A.1048576", 1.15), ("K.1048576", 1.15)]
    {
        let path = std::path::Path::new(&data).join(format!("packing/{name}.csv"));
        let buffer = |line: &str| {
            let cells: Vec<u64> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
            Buffer::new(cells[1]..cells[2], cells[3])
        };
        let buffers: Vec<_> =
            std::fs::read_to_string(path).unwrap().lines().skip(1).map(buffer).collect();
        let goal = (peak_load(&buffers) as f64 * bound) as u64;
        let packing = Solver::new().work(500_000).goal(goal).solve(&buffers).unwrap();
        packing.check(&buffers).unwrap();
        assert!(packing.size() <= goal, "{name}: {} > {goal}", packing.size());
    }
}

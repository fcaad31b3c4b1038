//! Plans a program ahead of time from a dry run, and compares the result with best fit.
//!
//! Run it with `cargo run -p millpond --example planning`.

use millpond::plan::Solver;
use millpond::trace::Recorder;
use millpond::{Allocator, Bytes, Device, Policy, Pool, Request};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: u64 = 1 << 20;
const LAYERS: [u64; 6] = [3, 17, 9, 40, 5, 26];

/// The allocations of a training loop: weights, then a forward and a backward pass each step.
fn train(pool: &dyn Allocator, steps: usize) -> Result<()> {
    let take = |mib: u64| pool.allocate(&Request::new(mib * MIB));
    let weights = take(64)?;
    pool.end_step();
    for _ in 0..steps {
        let mut activations = Vec::new();
        for size in LAYERS {
            let scratch = take(2 * size)?;
            activations.push(take(size)?);
            pool.deallocate(scratch)?;
        }
        for (activation, size) in activations.into_iter().zip(LAYERS).rev() {
            let gradient = take(size + 1)?;
            pool.deallocate(activation)?;
            pool.deallocate(gradient)?;
        }
        pool.end_step();
    }
    Ok(pool.deallocate(weights)?)
}

/// Returns the pools after a run: best fit, and planned.
fn compare() -> Result<[Pool; 2]> {
    // This stands for a GPU with no paging. The dry run holds no memory, and three steps are enough.
    let device = Device::open("null-fixed")?;
    let dry_run = Recorder::to_ring(Pool::builder(Device::open("null")?).build()?, 10_000);
    train(&*dry_run, 3)?;
    let plan = millpond::plan::from_trace(&dry_run.trace()?, &device, Solver::new())?;

    let best_fit = Pool::builder(&device).policy(Policy::BestFit).build()?;
    let planned = Pool::builder(&device).plan(plan).build()?;
    train(&*best_fit, 100)?;
    train(&*planned, 100)?;
    Ok([best_fit, planned])
}

fn main() -> Result<()> {
    for (name, pool) in ["best fit", "planned"].into_iter().zip(compare()?) {
        let stats = pool.stats();
        let (reserved, live) = (Bytes(stats.peak_reserved), Bytes(stats.peak_live));
        let share = 100.0 * stats.planned_share();
        println!("{name:>8}: {reserved} reserved for {live} live, {share:.0}% from a plan");
    }
    Ok(())
}

#[test]
fn a_dry_run_plans_every_request_with_no_waste() -> Result<()> {
    let [_, planned] = compare()?.map(|pool| pool.stats());
    assert_eq!(planned.planned, planned.allocations);
    assert_eq!(planned.peak_reserved, planned.peak_live);
    Ok(())
}

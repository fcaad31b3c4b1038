//! Our pool and copies on a CUDA device beside the driver's own, as one Markdown report.

mod allocation;
mod rivals;
mod transfer;

use std::time::Duration;

use anyhow::Result;
use millpond::{Backend, Error};
use millpond_backend_cuda::Cuda;

/// How many times faster than `cuMemAllocAsync` a hit should be.
const HIT_AIM: f64 = 10.0;
/// The share of raw pinned bandwidth that ours should reach.
const BANDWIDTH_AIM: f64 = 0.9;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let device = match Cuda::open(0) {
        Err(Error::Unavailable(why)) => {
            eprintln!("SKIPPED the CUDA benchmarks: {why}");
            return Ok(());
        }
        device => device?,
    };
    device.context().bind_to_thread()?;
    let model = &device.facts().description;
    let on_gpu = !model.contains("test driver");
    println!("Device: {model}. Each figure is the best of {ROUNDS} rounds.");
    if !on_gpu {
        println!("These figures are NOT a GPU's: they time a test driver over host memory.");
    }

    let speed_up = allocation::allocate_and_free(&device)?;
    allocation::replay(&device)?;
    let share = transfer::bandwidth(&device)?;

    let verdict = |met| match (on_gpu, met) {
        (false, _) => "not judged, since this is not a GPU",
        (true, true) => "met",
        (true, false) => "MISSED",
    };
    println!(
        "\nAim: a hit is {HIT_AIM} times faster than cuMemAllocAsync: {} (worst size: {speed_up:.1})",
        verdict(speed_up >= HIT_AIM)
    );
    println!(
        "Aim: {:.0}% of raw pinned bandwidth: {} (worst case: {:.0}%)",
        BANDWIDTH_AIM * 100.0,
        verdict(share >= BANDWIDTH_AIM),
        share * 100.0
    );
    Ok(())
}

/// The seconds that one iteration takes. `run` times as many as it is asked for.
fn seconds_each(mut run: impl FnMut(u64) -> Result<Duration>) -> Result<f64> {
    // Finding a count that takes long enough also warms every cache.
    run(1)?;
    let mut count = 1;
    while run(count)? < Duration::from_millis(30) {
        count *= 2;
    }
    let best = (0..ROUNDS).try_fold(Duration::MAX, |best, _| run(count).map(|time| best.min(time)));
    Ok(best?.as_secs_f64() / count as f64)
}

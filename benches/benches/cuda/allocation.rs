//! The host's time to allocate and free, in simple patterns and in recorded traces.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use millpond::trace::Trace;
use millpond::{Backend, Bytes, Pool};
use millpond_backend_cuda::Cuda;
use millpond_benches::{Script, Subject, Workload};

use crate::rivals::{MemAlloc, MemAllocAsync};
use crate::{ROUNDS, seconds_each};

/// Something to time on each allocator.
trait Job {
    fn nanoseconds<S: Subject + ?Sized>(&self, subject: &S, device: &Cuda) -> Result<f64>;
}

impl Job for Workload {
    fn nanoseconds<S: Subject + ?Sized>(&self, subject: &S, device: &Cuda) -> Result<f64> {
        let seconds = seconds_each(|count| {
            device.context().synchronize()?;
            self.time(subject, 1, count)
        });
        Ok(seconds? * 1e9)
    }
}

impl Job for Script {
    fn nanoseconds<S: Subject + ?Sized>(&self, subject: &S, device: &Cuda) -> Result<f64> {
        let mut best = f64::INFINITY;
        for _ in 0..ROUNDS {
            best = best.min(self.play(subject)?);
            device.context().synchronize()?;
        }
        Ok(best)
    }
}

fn heading(what: &str) {
    println!("\n| {what} | millpond | cuMemAllocAsync | cuMemAlloc | Times faster than Async |");
    println!("|---|--:|--:|--:|--:|");
}

/// Prints one row, and returns how many times faster than `cuMemAllocAsync` we are.
fn compare(name: &str, job: &impl Job, device: &Arc<Cuda>) -> Result<f64> {
    let ours = job.nanoseconds(&*Pool::builder(device.clone()).build()?, device)?;
    let rival = MemAllocAsync::new(device.context())?;
    let ordered = job.nanoseconds(&rival, device)?;
    rival.trim()?;
    let plain = job.nanoseconds(&MemAlloc(device.context().clone()), device)?;
    println!("| {name} | {ours:.0} | {ordered:.0} | {plain:.0} | {:.1} |", ordered / ours);
    Ok(ordered / ours)
}

/// Returns the smallest speed-up among the fixed sizes, where every allocation is a hit.
pub(crate) fn allocate_and_free(device: &Arc<Cuda>) -> Result<f64> {
    heading("Allocate and free, ns");
    let mut worst = f64::INFINITY;
    for workload in Workload::ALL {
        let speed_up = compare(&workload.to_string(), &workload, device)?;
        if matches!(workload, Workload::Fixed(_)) {
            worst = worst.min(speed_up);
        }
    }
    Ok(worst)
}

pub(crate) fn replay(device: &Arc<Cuda>) -> Result<()> {
    let folder = std::env::var_os("MILLPOND_TRACES").map(PathBuf::from);
    let folder = folder.unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("traces"));
    let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
    let mut names = Vec::new();
    for entry in entries {
        let name = entry?.file_name();
        names.extend(name.to_string_lossy().strip_suffix(".csv.gz").map(str::to_owned));
    }
    ensure!(!names.is_empty(), "{} holds no .csv.gz trace", folder.display());
    names.sort();

    heading("Replay, ns an event");
    for name in names {
        let trace = Trace::open(folder.join(format!("{name}.csv.gz")))?;
        // Room for the rivals' waste too.
        let needed = trace.peak_live() + trace.peak_live() / 2;
        if device.free_bytes()?.is_some_and(|free| free < needed) {
            println!("| {name} | SKIPPED: it needs {} free | | | |", Bytes(needed));
        } else {
            compare(&name, &Script::of(&trace), device)?;
        }
    }
    Ok(())
}

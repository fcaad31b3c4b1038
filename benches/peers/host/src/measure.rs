//! What one run costs its process.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// Seconds on the clock, seconds of CPU, page faults and peak resident MiB.
pub type Costs = [f64; 4];

/// Runs `work`, and returns its costs and a hash of every bit of its output.
pub fn measure(work: impl FnOnce() -> Result<Vec<f32>>) -> Result<(Costs, u64)> {
    // Loading the weights must not set the peak.
    fs::write("/proc/self/clear_refs", "5").context("resetting the peak resident size")?;
    let (before, start) = (usage(), Instant::now());
    let output = work()?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), usage());
    ensure!(output.iter().all(|value| value.is_finite()), "the output is not finite");
    let mut hash = DefaultHasher::new();
    output.iter().for_each(|value| hash.write_u32(value.to_bits()));
    Ok(([seconds, after.0 - before.0, after.1 - before.1, peak_mib()?], hash.finish()))
}

/// Seconds of CPU, in the program and in the kernel, and page faults.
fn usage() -> (f64, f64) {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it in.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    (seconds(usage.ru_utime) + seconds(usage.ru_stime), (usage.ru_minflt + usage.ru_majflt) as f64)
}

fn peak_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("no VmHWM in /proc/self/status")?.trim().parse::<f64>()? / 1024.0)
}

//! Patterns of allocation, and how they are timed on one thread or several.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fmt, panic, thread};

use anyhow::Result;
use millpond_alloc_core::Bytes;

use crate::Subject;

const LIVE_BLOCKS: usize = 1000;
/// Mixed sizes run from 256 B to 16 MiB.
const SIZE_POWERS: std::ops::Range<f64> = 8.0..24.0;
/// Replacements drawn ahead, to keep the generator out of the timing. They repeat after this many.
const SCRIPT_LENGTH: usize = 1 << 14;

/// A pattern of allocation. One iteration is one allocation and one free; no byte is touched.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Workload {
    /// Allocates a block of this many bytes, and frees it at once.
    Fixed(u64),
    /// Keeps 1,000 blocks of 256 B to 16 MiB live, and replaces one at random. Sizes are spread
    /// evenly over the powers of two, so each thread holds about 1.4 GiB.
    Mixed,
}

impl Workload {
    /// The workloads that every device is measured on.
    pub const ALL: [Self; 4] =
        [Self::Fixed(256), Self::Fixed(64 << 10), Self::Fixed(4 << 20), Self::Mixed];

    /// Runs `iterations` on each of `threads` threads at once, and returns the slowest one's time.
    /// Setting up and clearing away are not timed.
    pub fn time<S>(self, subject: &S, threads: usize, iterations: u64) -> Result<Duration>
    where
        S: Subject + ?Sized,
    {
        let start = &Barrier::new(threads);
        let work = move |seed| match self {
            Self::Fixed(size) => fixed(subject, size, iterations, start),
            Self::Mixed => mixed(subject, seed, iterations, start),
        };
        // Even one thread is spawned: glibc skips its locks until a process has a second thread,
        // which would make a result depend on what ran before it.
        thread::scope(|scope| {
            let workers: Vec<_> =
                (0..threads as u64).map(|seed| scope.spawn(move || work(seed))).collect();
            workers.into_iter().try_fold(Duration::ZERO, |slowest, worker| {
                Ok(slowest.max(worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?))
            })
        })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fixed(size) => Bytes(size).fmt(f),
            Self::Mixed => f.write_str("mixed"),
        }
    }
}

fn fixed<S>(subject: &S, size: u64, iterations: u64, start: &Barrier) -> Result<Duration>
where
    S: Subject + ?Sized,
{
    start.wait();
    let began = Instant::now();
    for _ in 0..iterations {
        subject.give_back(black_box(subject.take(black_box(size))?))?;
    }
    Ok(began.elapsed())
}

fn mixed<S>(subject: &S, seed: u64, iterations: u64, start: &Barrier) -> Result<Duration>
where
    S: Subject + ?Sized,
{
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = || {
        let power = SIZE_POWERS.start + random.f64() * (SIZE_POWERS.end - SIZE_POWERS.start);
        (random.usize(..LIVE_BLOCKS), power.exp2() as u64)
    };
    let script: Vec<(usize, u64)> = (0..SCRIPT_LENGTH).map(|_| draw()).collect();
    let live: Result<Vec<_>> = (0..LIVE_BLOCKS).map(|_| subject.take(draw().1)).collect();
    // Reached even after a failure, or the other threads would wait for ever.
    start.wait();
    let mut live = live?;

    let began = Instant::now();
    for (_, &(victim, size)) in (0..iterations).zip(script.iter().cycle()) {
        subject.give_back(live.swap_remove(victim))?;
        live.push(black_box(subject.take(size)?));
    }
    let elapsed = began.elapsed();

    live.into_iter().try_for_each(|block| subject.give_back(block))?;
    Ok(elapsed)
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::{Allocator, Direct, NullDevice};

    use super::*;

    #[test]
    fn mixed_holds_its_live_set_and_then_frees_it() {
        let direct = Direct::new(NullDevice::builder().build().unwrap());
        let subject: &dyn Allocator = &*direct;
        Workload::Mixed.time(subject, 1, 500).unwrap();
        let stats = subject.stats();
        assert_eq!((stats.allocations, stats.live), (1500, 0));
        assert!((1 << 30..2 << 30).contains(&stats.peak_live), "{stats}");
    }

    #[test]
    fn every_thread_runs_every_iteration() {
        let direct = Direct::new(NullDevice::builder().build().unwrap());
        let subject: &dyn Allocator = &*direct;
        Workload::Fixed(256).time(subject, 2, 500).unwrap();
        assert_eq!((subject.stats().allocations, subject.stats().live), (1000, 0));
    }
}

//! Threads that work in step, and the clock that times them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{hint, panic, thread};

use anyhow::{Result, ensure};

/// Turns of a wait before it yields: far longer than a thread that has a core takes to arrive.
const PATIENCE: u32 = 1 << 14;

/// The bounds on the time that [`Effort::Best`] spends on samples.
const SHORTEST: Duration = Duration::from_millis(15);
const LONGEST: Duration = Duration::from_millis(600);

/// How long to go on timing the same work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effort {
    Once,
    /// Warms up, then samples until the best stops improving. A `malloc` writes headers, so it
    /// goes on faulting pages in long after its heap has stopped growing.
    Best,
}

/// On cache lines of its own, so that waiting disturbs no allocator.
#[derive(Default)]
#[repr(align(128))]
struct Team {
    arrivals: AtomicU64,
    enough: AtomicBool,
    broken: AtomicBool,
}

/// One thread of a team.
pub(crate) struct Member<'a> {
    pub(crate) index: u64,
    team: &'a Team,
    size: u64,
    meetings: u64,
}

/// Runs `work` on this thread and on `threads - 1` others, and returns this thread's result.
pub(crate) fn together<T: Send>(
    threads: usize,
    work: impl Fn(&mut Member<'_>) -> Result<T> + Sync,
) -> Result<T> {
    let (team, size) = (&Team::default(), threads as u64);
    let work = &|index| work(&mut Member { index, team, size, meetings: 0 });
    thread::scope(|scope| {
        // glibc skips its locks until a process has had a second thread.
        scope.spawn(|| ()).join().unwrap_or_else(|cause| panic::resume_unwind(cause));
        let others: Vec<_> = (1..size).map(|index| scope.spawn(move || work(index))).collect();
        let own = work(0);
        others.into_iter().fold(own, |own, other| {
            match (own, other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))) {
                (Err(own), Err(other)) => Err(own.context(other)),
                (own, other) => other.and(own),
            }
        })
    })
}

impl Member<'_> {
    /// Waits for all the others. It spins, so threads that take turns on a core get a bad time,
    /// where they would otherwise get a good one for never having contended.
    pub(crate) fn meet(&mut self) -> Result<()> {
        self.meetings += 1;
        self.team.arrivals.fetch_add(1, AcqRel);
        let all_here = || self.team.arrivals.load(Acquire) >= self.meetings * self.size;
        let mut turns = 0;
        while !all_here() {
            ensure!(!self.team.broken.load(Acquire) || all_here(), "another thread failed");
            if turns < PATIENCE {
                turns += 1;
                hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Times `sample`, from before any thread has begun it until all have finished.
    pub(crate) fn time(
        &mut self,
        effort: Effort,
        mut sample: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Duration> {
        if effort == Effort::Best {
            sample(self)?;
        }
        let (opened, mut best, mut without_gain) = (Instant::now(), Duration::MAX, 0);
        loop {
            self.meet()?;
            if self.team.enough.load(Acquire) {
                break;
            }
            let began = Instant::now();
            self.meet()?;
            sample(self)?;
            self.meet()?;
            let (time, spent) = (began.elapsed(), opened.elapsed());
            without_gain = if time + time / 50 < best { 0 } else { without_gain + 1 };
            best = best.min(time);
            let settled = without_gain >= 3 && spent >= SHORTEST;
            if self.index == 0 && (effort == Effort::Once || settled || spent >= LONGEST) {
                self.team.enough.store(true, Release);
            }
        }
        Ok(best)
    }
}

impl Drop for Member<'_> {
    /// A thread that has left, by an error or a panic, must not be waited for.
    fn drop(&mut self) {
        self.team.broken.store(true, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_fails_frees_the_others_and_is_reported() {
        for failing in 0..2 {
            let result = together(2, |member| {
                ensure!(member.index != failing, "no memory");
                member.meet()
            });
            assert!(format!("{:#}", result.unwrap_err()).contains("no memory"));
        }
    }
}

//! Patterns of allocation, and how they are timed on one thread or several.

use std::hint::black_box;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, iter};

use anyhow::{Result, ensure};
use millpond_alloc_core::Bytes;

use crate::churn::SCRIPT_LENGTH;
use crate::team::{Effort, Member, together};
use crate::{Churn, Subject};

/// Pairs between two meetings of the threads.
const LAP: u64 = 1024;
/// Blocks handed over at a time. Two batches are under way, which a default bucket pool can cache.
const BATCH: u64 = 32;

/// A pattern of allocation, counted in pairs of one allocation and one free. No byte is touched.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Workload {
    /// Allocates a block of this many bytes, and frees it at once.
    Fixed(u64),
    /// Keeps 1,000 blocks of 256 B to 16 MiB live, and replaces one at random. Sizes are spread
    /// evenly over the powers of two, so each thread holds about 1.4 GiB.
    Mixed,
    /// One of two threads allocates a batch of blocks of this many bytes, while the other frees
    /// the batch before.
    HandOver(u64),
}

impl Workload {
    /// The workloads that every device is measured on.
    pub const ALL: [Self; 4] =
        [Self::Fixed(256), Self::Fixed(64 << 10), Self::Fixed(4 << 20), Self::Mixed];

    /// The time in which each of `threads` threads, all at once, goes through `pairs`. Setting up
    /// and clearing away are not timed.
    pub fn time<S>(self, subject: &S, threads: usize, pairs: u64) -> Result<Duration>
    where
        S: Subject + ?Sized,
    {
        self.run(subject, threads, pairs, Effort::Once)
    }

    /// Nanoseconds for a pair, in the best of a few samples. Each sample goes once through all the
    /// mixed sizes, so it cannot miss a cost that comes seldom.
    pub(crate) fn best<S: Subject + ?Sized>(self, subject: &S, threads: usize) -> Result<f64> {
        let pairs = SCRIPT_LENGTH as u64;
        Ok(self.run(subject, threads, pairs, Effort::Best)?.as_secs_f64() * 1e9 / pairs as f64)
    }

    fn run<S>(self, subject: &S, threads: usize, pairs: u64, effort: Effort) -> Result<Duration>
    where
        S: Subject + ?Sized,
    {
        ensure!(threads > 0, "a workload needs a thread");
        match self {
            Self::Fixed(size) => together(threads, |member| {
                member.time(effort, |member| laps(member, pairs, LAP, |n| fixed(subject, size, n)))
            }),
            Self::Mixed => together(threads, |member| {
                let mut churn = Churn::new(subject, 1000, 256..16 << 20, member.index);
                churn.fill()?;
                let time =
                    member.time(effort, |member| laps(member, pairs, LAP, |n| churn.replace(n)))?;
                churn.finish().map(|()| time)
            }),
            Self::HandOver(size) => {
                ensure!(threads == 2, "a hand-over takes two threads, not {threads}");
                hand_over(subject, size, pairs, effort)
            }
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fixed(size) => Bytes(size).fmt(f),
            Self::Mixed => f.write_str("mixed"),
            Self::HandOver(size) => write!(f, "{} handed over", Bytes(size)),
        }
    }
}

/// Does `pairs` in runs of `length`. The threads meet after each, so none can run alone for long.
fn laps(
    member: &mut Member<'_>,
    pairs: u64,
    length: u64,
    mut lap: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    for done in (0..pairs).step_by(length as usize) {
        lap(length.min(pairs - done))?;
        member.meet()?;
    }
    Ok(())
}

fn fixed<S: Subject + ?Sized>(subject: &S, size: u64, pairs: u64) -> Result<()> {
    for _ in 0..pairs {
        let block = subject.take(black_box(size))?;
        black_box(&block);
        subject.give_back(block)?;
    }
    Ok(())
}

/// A batch of blocks. The threads swap trays at each meeting, so the lock is never contended.
#[repr(align(128))]
struct Tray<B>(Mutex<Vec<B>>);

fn hand_over<S>(subject: &S, size: u64, pairs: u64, effort: Effort) -> Result<Duration>
where
    S: Subject + ?Sized,
{
    let trays = [(); 2].map(|()| Tray(Mutex::new(Vec::with_capacity(BATCH as usize))));
    let tray =
        |turn: u64| trays[turn as usize % 2].0.lock().unwrap_or_else(PoisonError::into_inner);
    let empty = |turn| tray(turn).drain(..).try_for_each(|block| subject.give_back(block));
    let fill = |turn, blocks: u64| {
        let mut tray = tray(turn);
        iter::repeat_n(size, blocks as usize)
            .try_for_each(|size| subject.take(size).map(|block| tray.push(block)))
    };
    let time = together(2, |member| {
        let (takes, mut turn) = (member.index == 0, member.index);
        member.time(effort, |member| {
            laps(member, pairs, BATCH, |blocks| {
                turn += 1;
                if takes { fill(turn, blocks) } else { empty(turn) }
            })
        })
    })?;
    (0..2).try_for_each(empty).map(|()| time)
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use millpond_alloc_core::{Allocator, Direct, NullDevice, Stats};

    use super::*;

    fn stats_after(workload: Workload, threads: usize, pairs: u64) -> Stats {
        let direct = Direct::new(NullDevice::builder().build().unwrap());
        let subject: &dyn Allocator = &*direct;
        workload.time(subject, threads, pairs).unwrap();
        subject.stats()
    }

    #[test]
    fn mixed_holds_its_live_set_and_then_frees_it() {
        let stats = stats_after(Workload::Mixed, 1, 20_000);
        assert_eq!((stats.allocations, stats.live), (21_000, 0));
        assert!((1 << 30..2 << 30).contains(&stats.peak_live), "{stats}");
    }

    #[test]
    fn every_thread_runs_every_pair() {
        let stats = stats_after(Workload::Fixed(256), 2, 1500);
        assert_eq!((stats.allocations, stats.live), (3000, 0));
    }

    #[test]
    fn a_hand_over_frees_all_but_its_last_batch_on_the_other_thread() {
        struct Crossings(Mutex<u64>);
        impl Subject for Crossings {
            type Block = ThreadId;

            fn take(&self, _: u64) -> Result<ThreadId> {
                Ok(thread::current().id())
            }

            fn give_back(&self, taker: ThreadId) -> Result<()> {
                *self.0.lock().unwrap() += u64::from(taker != thread::current().id());
                Ok(())
            }
        }
        let subject = Crossings(Mutex::new(0));
        Workload::HandOver(256).time(&subject, 2, 10 * BATCH).unwrap();
        assert_eq!(*subject.0.lock().unwrap(), 9 * BATCH);
        assert_eq!(stats_after(Workload::HandOver(256), 2, 100).live, 0);
    }
}

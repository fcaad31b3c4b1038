//! Eight threads and four streams on one pool, with data checked while limits, trims and captures
//! go on. `MILLPOND_SOAK` sets the operations, which are shared among the pools.
#![cfg(test)]

mod device;

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use device::{LateDevice, STREAMS, Work};
use millpond_alloc_core::{Backend, Block, Capture, Error, Fence, Request, Stream};
use millpond_alloc_pool::{Policy, Pool};

const MIB: u64 = 1 << 20;
const THREADS: u64 = 8;
const ROUNDS: u64 = 10;
/// Threads that do one worker's round in turn, so that some end and start while others work.
const SHIFTS: u64 = 4;
const HIGHEST_LIMIT: u64 = 96 * MIB;

/// A block, its tag, and the fence after the work that writes the tag.
struct Tagged(Block, u64, Fence);

struct Soak<'a> {
    pool: &'a Pool,
    device: &'a LateDevice,
    /// Blocks on their way to being freed by another thread.
    mailbox: Mutex<Vec<Tagged>>,
}

impl Soak<'_> {
    fn take(&self, random: &mut fastrand::Rng, stream: Stream) -> Option<Tagged> {
        let size = match random.u32(..256) {
            0 => random.u64(1..=4) * MIB,
            _ => random.u64(1..=4) << random.u32(4..15),
        };
        self.take_sized(random, stream, size)
    }

    fn take_sized(&self, random: &mut fastrand::Rng, stream: Stream, size: u64) -> Option<Tagged> {
        match self.pool.allocate(&Request::new(size).stream(stream)) {
            Ok(block) => {
                let tag = random.u64(1..);
                let written = self.device.queue(stream, &block, tag, true);
                Some(Tagged(block, tag, written))
            }
            Err(Error::OutOfMemory(_)) => None,
            Err(error) => panic!("{error}"),
        }
    }

    fn free(&self, Tagged(block, tag, _): Tagged) {
        self.device.queue(block.stream(), &block, tag, false);
        self.pool.deallocate(block).unwrap();
    }

    fn read_on(&self, Tagged(block, tag, written): &Tagged, stream: Stream) {
        self.pool.mark_used(block, stream).unwrap();
        self.device.wait(*written).unwrap();
        self.device.queue(stream, block, *tag, false);
    }

    /// A graph whose input is freed under it, and which then runs again.
    fn capture(&self, random: &mut fastrand::Rng, stream: Stream) {
        let Some(input) = self.take(random, stream) else { return };
        let Ok(mut capture) = Capture::begin(self.pool, stream) else { return self.free(input) };
        self.read_on(&input, stream);
        if let Some(scratch) = self.take(random, stream) {
            self.free(scratch);
        }
        capture.end();
        let relaunch = Work::check(&input.0, input.1);
        self.free(input);
        for _ in 0..8 {
            self.take(random, stream).into_iter().for_each(|other| self.free(other));
        }
        self.device.push(stream, relaunch);
    }

    fn work(&self, seed: u64, operations: u64) {
        let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
        let rare = operations.clamp(200, 20_000);
        for _ in 0..SHIFTS {
            let shift = || self.shift(&mut random, &mut live, operations.div_ceil(SHIFTS), rare);
            thread::scope(|scope| scope.spawn(shift).join().unwrap());
        }
        live.into_iter().for_each(|tagged| self.free(tagged));
    }

    fn shift(
        &self,
        random: &mut fastrand::Rng,
        live: &mut Vec<Tagged>,
        operations: u64,
        rare: u64,
    ) {
        for _ in 0..operations {
            let stream = Stream::new(random.u64(..STREAMS));
            match (random.u64(..rare), random.u32(..32)) {
                (0, _) => self.pool.trim().map(drop).unwrap(),
                (1, _) => self.pool.set_limit(Some(random.u64(24 * MIB..HIGHEST_LIMIT))).unwrap(),
                (2, _) => self.pool.set_max_cached(Some(random.u64(16 * MIB..256 * MIB))).unwrap(),
                (3, _) => self.capture(random, stream),
                (4, _) => assert!(self.pool.stats().reserved <= HIGHEST_LIMIT),
                (5, _) => self.pool.end_step(),
                // Enough of one size to travel between a thread and the pool in batches.
                (6..16, _) => {
                    live.extend((0..32).flat_map(|_| self.take_sized(random, stream, 4096)))
                }
                _ if live.len() <= random.usize(..64) => live.extend(self.take(random, stream)),
                (_, 0) => self.read_on(&live[random.usize(..live.len())], stream),
                (_, 1 | 2) => {
                    let mut mailbox = self.mailbox.lock().unwrap();
                    mailbox.extend(live.pop());
                    let theirs = (mailbox.len() > 16).then(|| mailbox.remove(0));
                    drop(mailbox);
                    theirs.into_iter().for_each(|tagged| self.free(tagged));
                }
                _ => self.free(live.swap_remove(random.usize(..live.len()))),
            }
        }
    }
}

/// Resident bytes, where Linux tells them.
fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok().map(|kib| kib << 10)
}

#[test]
fn nothing_overlaps_drifts_or_grows() {
    let total: u64 = std::env::var("MILLPOND_SOAK").map_or(400_000, |text| text.parse().unwrap());
    let policies: Vec<_> = Policy::all().into_iter().filter(|&p| p != Policy::Direct).collect();
    let each = total.div_ceil(policies.len() as u64 * ROUNDS * THREADS);
    for policy in policies {
        let device = LateDevice::new();
        let pool = Pool::builder(&device).policy(policy).limit(HIGHEST_LIMIT).build().unwrap();
        let soak = Soak { pool: &pool, device: &device, mailbox: Mutex::default() };
        let mut after_round = Vec::new();
        for round in 0..ROUNDS {
            thread::scope(|scope| {
                for (seed, soak) in (round * THREADS..).zip([&soak; THREADS as usize]) {
                    scope.spawn(move || soak.work(seed, each));
                }
            });
            soak.mailbox.lock().unwrap().drain(..).for_each(|tagged| soak.free(tagged));
            pool.verify().unwrap();
            pool.trim().unwrap();
            let stats = pool.stats();
            assert_eq!(device.wrong.load(Relaxed), 0, "{policy}: data was corrupted");
            assert_eq!((stats.reserved, stats.allocations), (0, stats.frees), "{policy}: {stats}");
            assert!(stats.peak_reserved <= HIGHEST_LIMIT, "{policy}: {stats}");
            after_round.extend(resident());
        }
        let (stats, checked) = (pool.stats(), device.checked.load(Relaxed));
        assert!(checked >= stats.allocations && stats.allocations > each * ROUNDS);
        let mib: Vec<_> = after_round.iter().map(|bytes| bytes / MIB).collect();
        println!("{policy}: {checked} checks, {} failures, resident MiB {mib:?}", stats.failures);
        // Sanitizers keep freed memory to themselves, so there the size says nothing about us.
        if let ([_, early, .., last], None) = (&mib[..], std::env::var_os("MILLPOND_SANITIZING")) {
            assert!(*last <= early + 32, "{policy}: resident memory grew: {mib:?}");
        }
    }
}

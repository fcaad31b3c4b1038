//! Seeded runs of every operation, checked against the model after each.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use fastrand::Rng;
use millpond_alloc_core::null::Call;
use millpond_alloc_core::{
    Backend, Error, GraphGroup, Keep, PagingMode, Request, Result, Reuse, Stream,
};
use millpond_alloc_pool::{Policy, Pool};

use crate::model::{Group, Model};
use crate::support::*;

const PAGE: u64 = 4 * KIB;

struct Run {
    rng: Rng,
    policy: Policy,
    pool: Pool,
    model: Model,
    streams: [Stream; 3],
    faulty: bool,
    /// Faults strike only while this is set, so that the model's own calls succeed.
    armed: Arc<AtomicBool>,
    /// What sizes and caps are scaled by, so that blocks straddle pages and fill regions.
    unit: u64,
}

impl Run {
    fn new(policy: Policy, seed: u64, faulty: bool) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let (builder, unit) = match seed % 2 {
            // So many pages that handles grow.
            0 if seed % 10 == 4 => (null().page_size(PAGE / 4), 8 * PAGE),
            0 => (
                null()
                    .anonymous(seed % 10 == 8)
                    .page_size(PAGE)
                    .max_region([64 * PAGE, GIB][rng.usize(..2)]),
                PAGE,
            ),
            _ => (null().fixed(), MIB / 2),
        };
        let builder = match seed / 2 % 4 {
            0 => builder.reuse(Reuse::Immediate),
            1 => builder.reuse(Reuse::AfterFence).manual_fences(),
            _ => builder.manual_fences(),
        };
        let armed = Arc::new(AtomicBool::new(false));
        let (is_armed, dice) = (armed.clone(), Mutex::new(rng.fork()));
        let fault = move |call| match call {
            _ if !is_armed.load(Relaxed) || dice.lock().expect("a lock").u8(..12) > 0 => Ok(()),
            Call::Acquire(size) | Call::Reserve(size) | Call::Commit(size) | Call::Map(size)
                if size % 3 > 0 =>
            {
                Err(Error::DeviceFull(size))
            }
            _ => Err(Error::Device("injected".into())),
        };
        let device = builder.capacity(rng.u64(40..160) * unit).on_call(fault).build()?;
        let streams = [Stream::DEFAULT, device.create_stream()?, device.create_stream()?];
        let pool = Pool::builder(&device).policy(policy);
        let pool = match (policy, seed % 3) {
            (Policy::Bucket, 0) => pool.granularity(unit / 3),
            (Policy::Bucket | Policy::Pow2, 1) => pool.max_blocks_per_class(rng.usize(..40)),
            _ if policy.has_paging() && seed % 10 == 6 => pool.paging(PagingMode::Move),
            _ => pool,
        };
        let pool = pool.build()?;
        Ok(Self { rng, policy, pool, model: Model::new(device), streams, faulty, armed, unit })
    }

    /// Calls the pool, with faults if this run has them, and lets only fitting errors through.
    fn call<T>(&mut self, call: impl FnOnce(&Pool, &mut Model) -> Result<T>) -> Result<T> {
        self.armed.store(self.faulty, Relaxed);
        let result = call(&self.pool, &mut self.model);
        self.armed.store(false, Relaxed);
        match &result {
            Ok(_) | Err(Error::OutOfMemory(_) | Error::Unsupported(_)) => {}
            Err(Error::Frozen) if self.pool.is_frozen() => {}
            Err(Error::Device(cause)) if cause == "injected" => {}
            Err(error) => panic!("{error}"),
        }
        result
    }

    fn can_release(&self) -> bool {
        !self.pool.is_frozen() && self.model.groups.iter().all(|group| group.recording.is_empty())
    }

    fn size(&mut self) -> u64 {
        let most = [self.unit / 4, 2 * self.unit, 12 * self.unit][self.rng.usize(..3)];
        self.rng.u64(1..=most)
    }

    fn allocate(&mut self, stream: Stream) {
        let mut request = Request::new(self.size()).stream(stream);
        match self.rng.u8(..10) {
            0 => request.align = 1 << self.rng.u32(..16),
            1 => request = request.label("tensor"),
            2 => request.long_lived = true,
            _ => {}
        }
        let (kind, most) = (self.rng.u8(..16), 16 * self.unit);
        match self.call(|pool, _| match kind {
            0 => pool.allocate_growable(&request, most),
            1 => pool.allocate_zeroed(&request),
            _ => pool.allocate(&request),
        }) {
            Ok(block) => {
                assert!(!self.pool.is_frozen());
                assert_eq!(block.size(), request.size);
                assert_eq!(block.address().map(|at| at % request.align.max(256)), Some(0));
                self.model.add(block);
            }
            Err(Error::OutOfMemory(report)) if kind > 0 && request.align <= 256 => {
                self.check_last_resort(request.size, report.largest_free);
            }
            Err(_) => {}
        }
    }

    fn check_last_resort(&self, size: u64, largest_free: u64) {
        if !fits_best(self.policy) || self.faulty || !self.model.groups.is_empty() {
            return;
        }
        let stats = self.pool.stats();
        assert!(largest_free < size, "{size} bytes were refused: {stats}");
        if is_paged(&self.pool) && self.unit == PAGE {
            let room = stats.limit.unwrap_or(u64::MAX).min(self.model.device.facts().total);
            let need = self.model.pinned(PAGE) + size.next_multiple_of(PAGE);
            assert!(need > room, "{size} bytes were refused, and {need} fit: {stats}");
        }
    }

    fn free_block(&mut self, index: usize) {
        let (block, claim) = self.model.live.swap_remove(index);
        self.model.freed.push(claim);
        self.call(|pool, _| free(pool, [block])).expect("a free cannot fail");
    }

    fn use_block(&mut self, index: usize, stream: Stream) {
        match self.rng.u8(..10) {
            0..6 => self.free_block(index),
            6 if self.rng.bool() => {
                let size = self.rng.u64(..=self.model.live[index].0.size());
                if self.call(|pool, model| pool.shrink(&mut model.live[index].0, size)).is_ok() {
                    self.model.shrunk(index);
                }
            }
            6..9 => {
                self.pool.mark_used(&self.model.live[index].0, stream).expect("its own block");
                self.model.touch(index, stream);
            }
            _ => {
                let old = self.model.live[index].0.size();
                let size = (old + self.size() / 2).min(16 * self.unit);
                let grown = self.call(|pool, model| pool.grow(&mut model.live[index].0, size));
                assert_eq!(self.model.live[index].0.size(), if grown.is_ok() { size } else { old });
                self.model.grown(index);
            }
        }
    }

    /// Repeats a step until a plan could serve it, and stops in the middle of the next, so that
    /// the operations that follow meet planned blocks.
    fn rehearse(&mut self, stream: Stream) {
        let sizes = [(); 3].map(|()| self.size() / 2 + 1);
        for round in 0..6 {
            self.call(|pool, _| {
                pool.end_step();
                Ok(())
            })
            .expect("the end of a step cannot fail");
            let before = self.model.live.len();
            for size in sizes {
                if let Ok(block) = self.call(|pool, _| take_on(pool, size, stream)) {
                    self.model.add(block);
                }
            }
            while round < 5 && self.model.live.len() > before {
                self.free_block(before);
            }
        }
    }

    /// Takes many blocks of one size and frees most, so that they reach threads in batches.
    fn burst(&mut self, stream: Stream) {
        let (size, before) = (self.unit >> self.rng.u32(3..5), self.model.live.len());
        for _ in 0..self.rng.u8(..40) {
            if let Ok(block) = self.call(|pool, _| take_on(pool, size, stream)) {
                self.model.add(block);
            }
        }
        while self.model.live.len() > before + 2 {
            self.free_block(before);
        }
    }

    fn advance_captures(&mut self, id: u32, stream: Stream) {
        let index = self.rng.usize(..=self.model.groups.len());
        let may_begin = self.rng.u8(..3) == 0 && self.model.recording_on(stream).is_none();
        match self.model.groups.get_mut(index) {
            Some(Group { captures, recording, .. }) if !recording.is_empty() => {
                let capture = captures.last_mut().expect("it is recording");
                if may_begin {
                    capture.join(stream).expect("the stream is in no scope");
                    recording.push(stream);
                } else {
                    recording.clear();
                    capture.end();
                }
            }
            Some(_) if may_begin => self.begin_capture(index, stream),
            Some(_) => {
                let group = self.model.retire(index, stream);
                let let_go = |_: &Pool, _: &mut Model| {
                    drop(group);
                    Ok(())
                };
                self.call(let_go).expect("a drop cannot fail");
            }
            None if may_begin => {
                let (handle, captures, recording) = (GraphGroup::new(&self.pool), vec![], vec![]);
                self.model.groups.push(Group { id, handle, captures, recording });
                self.begin_capture(index, stream);
            }
            None => {}
        }
    }

    fn begin_capture(&mut self, index: usize, stream: Stream) {
        // SAFETY: no graph ever runs.
        let begun = self.call(|_, model| unsafe { model.groups[index].handle.begin(stream) });
        if let Ok(capture) = begun {
            self.model.groups[index].captures.push(capture);
            self.model.groups[index].recording.push(stream);
        }
    }

    /// Pauses, frees a block, and resumes, however many tries that takes.
    fn sleep(&mut self) -> Result<()> {
        let keep = if self.rng.bool() { Keep::Contents } else { Keep::Nothing };
        let limit = self.pool.stats().limit;
        // Live blocks may be over a limit that was lowered.
        self.pool.set_limit(None)?;
        // SAFETY: no byte is ever touched.
        if self.call(|pool, _| unsafe { pool.pause(keep) }).is_ok() {
            assert_eq!(self.model.device.counts().reserved, 0);
        }
        balanced(&self.pool, &self.model.device)?;
        if !self.model.live.is_empty() {
            self.free_block(0);
        }
        if self.call(|pool, _| pool.resume()).is_err() {
            balanced(&self.pool, &self.model.device)?;
            self.pool.resume()?;
        }
        self.pool.set_limit(limit)
    }

    fn step(&mut self, number: u32) -> Result<()> {
        let device = self.model.device.clone();
        let (before, could_release) = (device.counts(), self.can_release());
        let which = self.rng.usize(..3);
        let stream = self.streams[which];
        let cap = self.rng.bool().then_some(self.rng.u64(..100) * self.unit);
        let live = self.model.live.len();
        match self.rng.u8(..100) {
            0..3 if is_planned(self.policy) => self.rehearse(stream),
            0..6 if has_classes(self.policy) => self.burst(stream),
            0..36 => self.allocate(stream),
            36..82 if live > 0 => {
                let index = self.rng.usize(..live);
                self.use_block(index, stream);
            }
            82..88 => self.advance_captures(number, stream),
            88..91 => device.finish(stream),
            91 if which > 0 && self.model.groups.is_empty() => {
                device.close_stream(stream);
                self.streams[which] = device.create_stream()?;
            }
            92 => {
                if let Ok(bytes) = self.call(|pool, _| pool.trim()) {
                    assert_eq!(bytes, before.reserved - device.counts().reserved);
                }
            }
            93 => drop(self.call(|pool, _| pool.set_limit(cap))),
            94 => drop(self.call(|pool, _| pool.set_max_cached(cap.map(|bytes| bytes / 8)))),
            95 if which == 0 => self.pool.freeze()?,
            95 if self.can_release() => self.sleep()?,
            96.. => self.pool.unfreeze(),
            _ => {}
        }

        let (after, stats) = (device.counts(), self.pool.stats());
        balanced(&self.pool, &device)?;
        self.model.check_backed();
        assert_eq!(stats.live, self.model.live.iter().map(|(block, _)| block.size()).sum::<u64>());
        assert_eq!(stats.active, self.model.live.len() as u64);
        assert!(after.reserved <= stats.limit.unwrap_or(u64::MAX).max(before.reserved));
        if has_classes(self.policy) && self.can_release() && !self.faulty {
            assert!(stats.cached <= stats.max_cached.unwrap_or(u64::MAX), "{stats}");
        }
        if !could_release && !self.can_release() {
            assert_eq!(after.releases, before.releases, "a release was not put off");
            assert!(after.waits == before.waits || self.pool.is_frozen(), "a wait was not put off");
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.pool.unfreeze();
        self.model.groups.clear();
        free(&self.pool, self.model.live.drain(..).map(|(block, _)| block))?;
        self.pool.reset()?;
        balanced(&self.pool, &self.model.device)?;
        assert_eq!((self.pool.stats().reserved, self.model.device.counts().regions), (0, 0));
        Ok(())
    }
}

fn has_classes(policy: Policy) -> bool {
    matches!(policy, Policy::Bucket | Policy::Pow2)
}

/// `MILLPOND_SEEDS` makes the search longer.
fn check(policies: &[Policy], faulty: bool) -> Result<()> {
    let seeds = std::env::var("MILLPOND_SEEDS").ok().and_then(|n| n.parse().ok()).unwrap_or(30);
    for &policy in policies {
        let mut planned = 0;
        for seed in 0..seeds {
            println!("{policy}, seed {seed}");
            let mut run = Run::new(policy, seed, faulty)?;
            // This thread keeps its cache while others start, take their turn and end.
            for turn in 0..20 {
                let mut steps = || (turn * 50..turn * 50 + 50).try_for_each(|n| run.step(n));
                match turn % 2 {
                    0 => steps()?,
                    _ => thread::scope(|scope| scope.spawn(steps).join().expect("no panic"))?,
                }
            }
            planned += run.pool.stats().planned;
            run.finish()?;
        }
        println!("{planned} requests were served from a plan");
        assert_eq!(planned > 10 * seeds, is_planned(policy));
    }
    Ok(())
}

#[test]
fn random_work_agrees_with_the_model() -> Result<()> {
    check(&pools(), false)
}

#[test]
fn random_work_on_a_failing_device_agrees_with_the_model() -> Result<()> {
    check(&pools(), true)
}

#[test]
fn random_work_with_no_pool_agrees_with_the_model() -> Result<()> {
    [false, true].into_iter().try_for_each(|faulty| check(&[Policy::Direct], faulty))
}

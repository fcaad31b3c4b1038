//! Random use of a pool, also from inside the back end's calls, any of which may fail.
#![cfg(test)]

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Block, Capture, Error, NullDevice, Request, Result, Reuse, Stream};
use millpond_alloc_pool::{Policy, Pool};

const MIB: u64 = 1 << 20;

thread_local! {
    /// How many callbacks this thread is inside.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
struct Program {
    /// Callbacks and faults stop when this is taken.
    pool: Mutex<Option<(Pool, Arc<NullDevice>)>>,
    live: Mutex<Vec<Block>>,
    captures: Mutex<Vec<Capture>>,
}

impl Program {
    fn callback(&self, call: Call) -> Result<()> {
        if self.pool.lock().unwrap().is_none() {
            return Ok(());
        }
        if DEPTH.get() < 2 && fastrand::u32(..6) == 0 {
            DEPTH.set(DEPTH.get() + 1);
            self.act();
            DEPTH.set(DEPTH.get() - 1);
        }
        let is_fence = matches!(call, Call::Record(_) | Call::Poll(_) | Call::Wait(_));
        match fastrand::u32(..60) {
            0 => Err(Error::Device("injected".into())),
            1 if !is_fence => Err(Error::DeviceFull(2 * MIB)),
            _ => Ok(()),
        }
    }

    fn any_block(&self) -> Option<Block> {
        let mut live = self.live.lock().unwrap();
        fastrand::choice(0..live.len()).map(|index| live.swap_remove(index))
    }

    fn any_capture(&self) -> Option<Capture> {
        let mut captures = self.captures.lock().unwrap();
        fastrand::choice(0..captures.len()).map(|index| captures.swap_remove(index))
    }

    /// Keeps a block, which must have memory that no other has.
    fn keep(&self, block: Block, device: &NullDevice) {
        let place = |block: &Block| {
            let at = block.location().unwrap();
            (at.region.id(), at.offset, at.offset + block.size())
        };
        let ((region, start, end), mut live) = (place(&block), self.live.lock().unwrap());
        assert!(device.is_backed(region, start, end - start));
        assert!(live.iter().map(place).all(|(r, s, e)| r != region || e <= start || end <= s));
        live.push(block);
    }

    fn act(&self) {
        let (pool, device) = self.pool.lock().unwrap().clone().unwrap();
        let keep = |block| self.keep(block, &device);
        let stream = Stream::new(fastrand::u64(..5).saturating_sub(2));
        let size = fastrand::choice([1000, 300_000, 2 * MIB, 3 * MIB, 7 * MIB]).unwrap();
        let request = Request::new(size).stream(stream);
        match fastrand::u32(..100) {
            0..30 => pool.allocate(&request).into_iter().for_each(keep),
            30..34 => pool.allocate_zeroed(&request.label("zeros")).into_iter().for_each(keep),
            34..36 => pool.allocate_growable(&request, 32 * MIB).into_iter().for_each(keep),
            36..68 => self.any_block().into_iter().for_each(|b| pool.deallocate(b).unwrap()),
            68..73 => self.any_block().into_iter().for_each(|block| {
                pool.mark_used(&block, stream).unwrap();
                keep(block);
            }),
            73..76 => self.any_block().into_iter().for_each(|mut block| {
                let larger = block.size() + size;
                let _ = pool.grow(&mut block, larger);
                keep(block);
            }),
            76..78 => drop(pool.trim()),
            78..80 => drop(pool.set_limit(Some(fastrand::u64(8..68) * MIB))),
            80..82 => drop(pool.set_max_cached(fastrand::bool().then_some(size))),
            82 => drop(pool.freeze()),
            83..87 => pool.unfreeze(),
            87 => {
                let capture = Capture::begin(&pool, stream);
                self.captures.lock().unwrap().extend(capture);
            }
            88..90 => self.any_capture().into_iter().for_each(|mut capture| {
                capture.end();
                self.captures.lock().unwrap().push(capture);
            }),
            90..93 => drop(self.any_capture()),
            93..95 => pool.end_step(),
            95 => device.finish(stream),
            // Steps that repeat, so that a plan starts.
            96 => (0..4).for_each(|_| {
                let blocks = [MIB, 3 * MIB].map(|size| pool.allocate(&Request::new(size)));
                blocks.into_iter().flatten().for_each(|block| pool.deallocate(block).unwrap());
                pool.end_step();
            }),
            // It is refused inside a call that takes or gives back memory.
            _ => match pool.verify() {
                Err(Error::Invalid(_)) if DEPTH.get() > 0 => {}
                verdict => verdict.unwrap(),
            },
        }
    }
}

fn run(device: NullBuilder, policy: Policy, threads: u64, seed: u64) -> Result<()> {
    let program = Arc::new(Program::default());
    let called = program.clone();
    let device = device.manual_fences().capacity(56 * MIB);
    let device = device.on_call(move |call| called.callback(call)).build()?;
    let pool = Pool::builder(&device).policy(policy).limit(48 * MIB).build()?;
    *program.pool.lock().unwrap() = Some((pool.clone(), device.clone()));
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let program = &program;
            scope.spawn(move || {
                fastrand::seed(seed * threads + thread);
                (0..400).for_each(|_| program.act());
            });
        }
    });
    program.pool.lock().unwrap().take();

    program.captures.lock().unwrap().clear();
    pool.unfreeze();
    pool.verify()?;
    while let Some(block) = program.any_block() {
        pool.deallocate(block)?;
    }
    pool.set_limit(None)?;
    pool.deallocate(pool.allocate(&Request::new(32 * MIB))?)?;
    pool.trim()?;
    let (stats, counts) = (pool.stats(), device.counts());
    assert_eq!([stats.reserved, stats.active, counts.reserved, counts.regions], [0; 4]);
    Ok(())
}

#[test]
fn blocks_stay_apart_and_nothing_leaks() -> Result<()> {
    for (threads, seed) in [1, 3].into_iter().flat_map(|n| (0..8).map(move |seed| (n, seed))) {
        for policy in Policy::all() {
            for reuse in [Reuse::Immediate, Reuse::SameStream, Reuse::AfterFence] {
                let null = || NullDevice::builder().reuse(reuse);
                let handles = null().anonymous(false);
                for (kind, device) in
                    [("anonymous", null()), ("handles", handles), ("fixed", null().fixed())]
                {
                    println!("{policy}, {reuse:?}, {kind}, {threads} threads, seed {seed}");
                    run(device, policy, threads, seed)?;
                }
            }
        }
    }
    Ok(())
}

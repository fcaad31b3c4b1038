//! Programs written as lists of calls, and run with every block checked against the live ones.

use std::collections::HashMap;

use millpond_alloc_core::null::NullBuilder;
use millpond_alloc_core::{Block, Result, Stream};
use millpond_alloc_plan::{Plan, Run, Solver};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;
pub(crate) use Op::{Free, Take};

/// A call on a named block. To take a name that is in use loses the old block, which stays live;
/// to free one that is not does nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Take(usize, u64),
    Free(usize),
}

pub(crate) const WEIGHT: usize = 99;
pub(crate) const SET_UP: [Op; 1] = [Take(WEIGHT, 4 * MIB)];

/// To stay within its peak, block 3 must have the bytes of block 0.
pub(crate) const STEP: [Op; 10] = [
    Take(0, 8 * MIB),
    Take(1, 4 * MIB),
    Take(2, 4 * MIB),
    Free(0),
    Take(3, 8 * MIB),
    Free(1),
    Free(2),
    Take(4, 6 * MIB),
    Free(3),
    Free(4),
];
pub(crate) const REQUESTS: u64 = 5;
pub(crate) const PEAK: u64 = 16 * MIB;

pub(crate) fn resized(ops: &[Op], mut resize: impl FnMut(u64) -> u64) -> Vec<Op> {
    ops.iter()
        .map(|&op| if let Take(name, size) = op { Take(name, resize(size)) } else { op })
        .collect()
}

pub(crate) fn plan_ahead(set_up: &[Op], step: &[Op], max_region: u64) -> Plan {
    let (mut run, mut names) = (Run::default(), HashMap::new());
    for ops in [set_up, step, step] {
        for &op in ops {
            match op {
                Take(name, size) => drop(names.insert(name, run.allocate(size, 1))),
                Free(name) => names.remove(&name).into_iter().for_each(|index| run.free(index)),
            }
        }
        run.end_step();
    }
    run.plan(256, Solver::new().work(1000).max_region(max_region)).expect("a plan")
}

pub(crate) fn same(device: NullBuilder) -> NullBuilder {
    device
}

/// Runs `case` at the start of a planned [`STEP`]: with and without paging, learnt and made ahead.
pub(crate) fn on_plan(
    shape: impl Fn(NullBuilder) -> NullBuilder,
    case: impl Fn(&mut Program<'_>) -> Result<()>,
) -> Result<()> {
    for ahead in [false, true] {
        for builder in [null(), null().fixed()] {
            let device = shape(builder).build()?;
            let builder = Pool::builder(&device).policy(Policy::Planned);
            let pool = if ahead { builder.plan(plan_ahead(&SET_UP, &STEP, GIB)) } else { builder };
            let pool = pool.build()?;
            println!("on {}, made ahead: {ahead}", pool.backend().facts().name);
            let mut program = Program::new(&pool, &device);
            program.step(&SET_UP)?;
            program.settles_on(&STEP, 2)?;
            case(&mut program)?;
            balanced(&pool, &device)?;
        }
    }
    Ok(())
}

pub(crate) struct Program<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) device: &'a Device,
    pub(crate) stream: Stream,
    /// Bytes that no new block may have.
    pub(crate) forbidden: Option<Extent>,
    named: HashMap<usize, Block>,
    lost: Vec<Block>,
}

impl<'a> Program<'a> {
    pub(crate) fn new(pool: &'a Pool, device: &'a Device) -> Self {
        let (named, lost) = Default::default();
        Self { pool, device, stream: Stream::DEFAULT, forbidden: None, named, lost }
    }

    fn places(&self) -> impl Iterator<Item = Extent> {
        self.named.values().chain(&self.lost).map(Extent::of)
    }

    pub(crate) fn run(&mut self, ops: &[Op]) -> Result<()> {
        for &op in ops {
            match op {
                Take(name, size) => {
                    let block = take_on(self.pool, size, self.stream)?;
                    let place = Extent::of(&block);
                    let mut others = self.places().chain(self.forbidden);
                    assert!(
                        !others.any(|other| other.collides(place, self.device)),
                        "{op:?} has two owners"
                    );
                    drop(others);
                    self.lost.extend(self.named.insert(name, block));
                }
                Free(name) => free(self.pool, self.named.remove(&name))?,
            }
            self.pool.verify()?;
            assert!(self.places().all(|place| place.is_backed(self.device)));
        }
        Ok(())
    }

    /// Runs `ops`, ends the step, and returns how many requests the plan served.
    pub(crate) fn step(&mut self, ops: &[Op]) -> Result<u64> {
        let before = self.pool.stats().planned;
        self.run(ops)?;
        self.pool.end_step();
        self.pool.verify()?;
        Ok(self.pool.stats().planned - before)
    }

    /// Checks that after `patience` steps, the plan serves the whole of the next two.
    #[track_caller]
    pub(crate) fn settles_on(&mut self, ops: &[Op], patience: usize) -> Result<()> {
        let requests = ops.iter().filter(|op| matches!(op, Take(..))).count() as u64;
        let served = (0..patience + 2).map(|_| self.step(ops)).collect::<Result<Vec<_>>>()?;
        assert_eq!(
            served[patience..],
            [requests; 2],
            "{served:?} {:?}",
            self.pool.stats().plan_exit
        );
        Ok(())
    }

    pub(crate) fn free_lost(&mut self) -> Result<()> {
        free(self.pool, self.lost.drain(..))
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        let blocks = self.named.drain().map(|(_, block)| block).chain(self.lost.drain(..));
        if !std::thread::panicking() {
            free(self.pool, blocks).expect("its own blocks");
        }
    }
}

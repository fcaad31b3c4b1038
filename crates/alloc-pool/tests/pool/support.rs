//! Small tools that the cases share.

use std::ops::Range;
use std::sync::Arc;

use millpond_alloc_core::null::NullBuilder;
use millpond_alloc_core::{Block, Error, NullDevice, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

pub(crate) type Device = Arc<NullDevice>;

pub(crate) fn null() -> NullBuilder {
    NullDevice::builder()
}

/// The policies that keep a cache.
pub(crate) fn pools() -> Vec<Policy> {
    Policy::all().into_iter().filter(|&policy| policy != Policy::Direct).collect()
}

/// Leaves out the policy that may double a block, for cases that fill most of a device.
pub(crate) fn tight(policies: Vec<Policy>) -> Vec<Policy> {
    policies.into_iter().filter(|&policy| policy != Policy::Pow2).collect()
}

/// Goes by the name, since the variant comes with a feature.
pub(crate) fn is_planned(policy: Policy) -> bool {
    policy.to_string() == "planned"
}

pub(crate) fn fits_best(policy: Policy) -> bool {
    policy == Policy::BestFit || is_planned(policy)
}

/// Runs `case` for each policy, on a device with paging and on one without.
pub(crate) fn each(
    policies: Vec<Policy>,
    shape: impl Fn(NullBuilder) -> NullBuilder,
    case: impl Fn(&Pool, &Device, Policy) -> Result<()>,
) -> Result<()> {
    for policy in policies {
        for builder in [null(), null().fixed()] {
            let device = shape(builder).build()?;
            let pool = Pool::builder(&device).policy(policy).build()?;
            println!("{policy} on {}", pool.backend().facts().name);
            case(&pool, &device, policy)?;
            balanced(&pool, &device)?;
        }
    }
    Ok(())
}

pub(crate) fn balanced(pool: &Pool, device: &NullDevice) -> Result<()> {
    pool.verify()?;
    let stats = pool.stats();
    assert_eq!(stats.reserved, device.counts().reserved);
    let columns = stats.live + stats.padding + stats.pending + stats.held + stats.cached;
    assert_eq!(stats.reserved, columns);
    Ok(())
}

pub(crate) fn is_paged(pool: &Pool) -> bool {
    pool.backend().paging().is_some()
}

pub(crate) fn take(pool: &Pool, size: u64) -> Result<Block> {
    pool.allocate(&Request::new(size))
}

pub(crate) fn take_on(pool: &Pool, size: u64, stream: Stream) -> Result<Block> {
    pool.allocate(&Request::new(size).stream(stream))
}

pub(crate) fn take_many(pool: &Pool, count: usize, size: u64) -> Result<Vec<Block>> {
    (0..count).map(|_| take(pool, size)).collect()
}

pub(crate) fn free(pool: &Pool, blocks: impl IntoIterator<Item = Block>) -> Result<()> {
    blocks.into_iter().try_for_each(|block| Ok(pool.deallocate(block)?))
}

/// Takes a block and frees it.
pub(crate) fn cycle(pool: &Pool, size: u64) -> Result<()> {
    free(pool, [take(pool, size)?])
}

#[track_caller]
pub(crate) fn assert_out_of_memory(result: Result<Block>) {
    assert!(matches!(result, Err(Error::OutOfMemory(_))), "{result:?}");
}

/// Where a block is or was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) region: u64,
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Extent {
    pub(crate) fn of(block: &Block) -> Self {
        let at = block.location().expect("the block has bytes");
        Self { region: at.region.id(), start: at.offset, end: at.offset + block.size() }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.region == other.region && self.start.max(other.start) < self.end.min(other.end)
    }

    /// Its physical bytes, or none if it is not backed.
    pub(crate) fn memory(self, device: &NullDevice) -> Vec<Range<u128>> {
        let runs = device.physical(self.region, self.start, self.end - self.start);
        runs.filter(|_| self.start < self.end).unwrap_or_default()
    }

    /// Whether the two have an address or, through a stitch, a physical byte in common.
    pub(crate) fn collides(self, other: Self, device: &NullDevice) -> bool {
        let theirs = other.memory(device);
        let shared =
            |a: &Range<u128>| theirs.iter().any(|b| a.start.max(b.start) < a.end.min(b.end));
        self.overlaps(other) || self.memory(device).iter().any(shared)
    }

    pub(crate) fn is_backed(self, device: &NullDevice) -> bool {
        self.start == self.end || device.is_backed(self.region, self.start, self.end - self.start)
    }
}

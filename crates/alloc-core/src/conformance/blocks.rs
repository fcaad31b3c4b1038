//! Checks of the blocks that an allocator hands out, and of its stats.

use std::sync::Arc;

use super::memory::{
    MIB, OpenStream, OwnedBlock, balanced, disjoint, needs_bytes, next, on_threads,
};
use super::report::{Checked, Stop, offered};
use crate::{Allocator, Error, Request, Stream};

pub(super) type Check = (&'static str, fn(&Arc<dyn Allocator>) -> Checked);

pub(super) const CHECKS: &[Check] = &[
    ("zero size", zero_size),
    ("alignment", alignment),
    ("bad alignment", bad_alignment),
    ("too large", too_large),
    ("no overlap", no_overlap),
    ("zeroed reuse", zeroed_reuse),
    ("stats", stats),
    ("streams", streams),
    ("growable blocks", growable),
    ("threads", threads),
];

fn zero_size(allocator: &Arc<dyn Allocator>) -> Checked {
    let (before, request) = (allocator.stats(), Request::new(0).align(4096));
    for block in [allocator.allocate(&request)?, allocator.allocate_zeroed(&request)?] {
        let mut block = OwnedBlock::new(&**allocator, block, &request)?;
        let address = block.address().unwrap_or(4096);
        ensure!(address != 0 && address.is_multiple_of(4096), "its address is {address:#x}");
        let now = allocator.stats();
        ensure!((now.active, now.reserved) == (0, before.reserved), "it is in the stats: {now:?}");
        allocator.deallocate(block.leave()).map_err(Error::from)?;
    }
    Ok(())
}

fn alignment(allocator: &Arc<dyn Allocator>) -> Checked {
    let mut blocks = Vec::new();
    for align in [1, 2, 64, 512, 4096, 1 << 16] {
        for size in [1, 1000, 70_001] {
            blocks.push(OwnedBlock::take(&**allocator, &Request::new(size).align(align))?);
        }
    }
    disjoint(blocks.iter().filter_map(OwnedBlock::run))
}

fn bad_alignment(allocator: &Arc<dyn Allocator>) -> Checked {
    for (size, align) in [(64, 0), (64, 3), (0, 48), (64, 1000), (64, 1 << 63), (64, u64::MAX)] {
        let result = allocator.allocate(&Request::new(size).align(align));
        ensure_refused!(result, Error::Invalid(_), "{size} bytes at alignment {align}");
    }
    OwnedBlock::of_size(&**allocator, 64).map(drop)
}

fn too_large(allocator: &Arc<dyn Allocator>) -> Checked {
    let past = allocator.backend().facts().max_region.saturating_add(1);
    for size in [past, past.max(u64::MAX - 4096), u64::MAX] {
        let result = allocator.allocate(&Request::new(size));
        ensure_refused!(result, Error::TooLarge { .. }, "{size} bytes");
    }
    let stats = allocator.stats();
    ensure!((stats.failures, stats.active) == (3, 0), "after three refusals: {stats:?}");
    OwnedBlock::of_size(&**allocator, 64).map(drop)
}

/// Takes and frees blocks of mixed sizes in a seeded order, and sees that each keeps its bytes.
fn churn(
    allocator: &dyn Allocator,
    mut seed: u64,
    rounds: u64,
    after_each: impl Fn() -> Checked,
) -> Checked {
    let mut live = Vec::new();
    for round in 0..rounds {
        let most = if round % 32 == 9 { 3 * MIB } else { 16 << (next(&mut seed) % 13) };
        let mut request = Request::new(1 + next(&mut seed) % most);
        request.long_lived = round % 7 == 0;
        live.push(OwnedBlock::take(allocator, &request)?);
        disjoint(live.iter().filter_map(OwnedBlock::run))?;
        live.last_mut().map_or(Ok(()), |block| block.stamp(seed))?;
        while live.len() as u64 > 4 + next(&mut seed) % 24 {
            live.swap_remove(next(&mut seed) as usize % live.len()).keeps_stamp()?;
        }
        after_each()?;
    }
    live.iter_mut().try_for_each(OwnedBlock::keeps_stamp)
}

fn no_overlap(allocator: &Arc<dyn Allocator>) -> Checked {
    churn(&**allocator, 0, 150, || balanced(&**allocator).map(drop))
}

fn threads(allocator: &Arc<dyn Allocator>) -> Checked {
    on_threads(|seed| churn(&**allocator, seed, 40, || Ok(())))?;
    let block = OwnedBlock::of_size(&**allocator, 1000)?;
    let block = std::sync::Mutex::new(Some(block));
    on_threads(|_| crate::lock(&block).take().map_or(Ok(()), |mut block| Ok(block.stamp(1)?)))?;
    let s = allocator.stats();
    ensure!((s.live, s.allocations, s.frees) == (0, 161, 161), "after 161 blocks: {s:?}");
    Ok(())
}

fn zeroed_reuse(allocator: &Arc<dyn Allocator>) -> Checked {
    needs_bytes(&**allocator.backend())?;
    for size in [1, 1001, 70_001, 3 * MIB + 1] {
        OwnedBlock::of_size(&**allocator, size)?.stamp(size)?;
        // The larger one may be part used memory and part fresh.
        for request in [size, 2 * size].map(Request::new) {
            let block = allocator.allocate_zeroed(&request)?;
            let mut block = OwnedBlock::new(&**allocator, block, &request)?;
            block.starts_with(&vec![0; request.size as usize], "a zeroed block")?;
            block.stamp(size)?;
        }
    }
    Ok(())
}

fn stats(allocator: &Arc<dyn Allocator>) -> Checked {
    let small = OwnedBlock::take(&**allocator, &Request::new(1001).label("small"))?;
    let large = OwnedBlock::of_size(&**allocator, MIB)?;
    let (s, both) = (balanced(&**allocator)?, MIB + 1001);
    let counts = (s.live, s.allocated_bytes, s.active, s.allocations, s.hits + s.misses, s.frees);
    ensure!(counts == (both, both, 2, 2, 2, 0), "with {both} bytes in two blocks: {s:?}");
    drop(large);
    let s = balanced(&**allocator)?;
    ensure!((s.live, s.active, s.frees) == (1001, 1, 1), "with 1001 bytes left: {s:?}");
    ensure!(s.peak_live >= both, "the peak of {both} bytes was lost: {s:?}");
    allocator.reset_peaks();
    let s = balanced(&**allocator)?;
    ensure!((s.peak_live, s.peak_reserved) == (s.live, s.reserved), "with new peaks: {s:?}");
    drop(small);
    let s = balanced(&**allocator)?;
    ensure!((s.live, s.padding, s.active, s.failures) == (0, 0, 0, 0), "with no blocks: {s:?}");
    Ok(())
}

/// Where a block lay, kept after it is freed.
pub(super) struct Place(Option<(u64, u64, u64)>);

impl Place {
    pub(super) fn of(block: &OwnedBlock<'_>) -> Self {
        Self(block.run().map(|(at, len)| (at.region.id(), at.offset, at.offset + len)))
    }

    pub(super) fn overlaps(&self, block: &OwnedBlock<'_>) -> bool {
        self.0.zip(Self::of(block).0).is_some_and(|(a, b)| a.0 == b.0 && a.1 < b.2 && b.1 < a.2)
    }
}

fn streams(allocator: &Arc<dyn Allocator>) -> Checked {
    let backend = &**allocator.backend();
    let other = OpenStream::new(backend)?;
    for own in [other.1, Stream::DEFAULT] {
        let mut block = OwnedBlock::take(&**allocator, &Request::new(MIB).stream(own))?;
        block.span().write_on(other.1)?;
        if let Some((at, len)) = block.run() {
            // SAFETY: the block is ours, and was just prepared for this stream.
            unsafe { backend.fill(at, len, 0, other.1) }?;
        }
        let (place, fence) = (Place::of(&block), backend.record(other.1)?);
        drop(block);
        let mut next = OwnedBlock::of_size(&**allocator, MIB)?;
        if let Some(fence) = fence.filter(|_| other.1 != Stream::DEFAULT && place.overlaps(&next)) {
            ensure!(backend.poll(fence)?, "a block was reused while {} was busy with it", other.1);
        }
        next.stamp(1)?;
        backend.synchronize(other.1)?;
        next.keeps_stamp()?;
    }
    Ok(())
}

fn growable(allocator: &Arc<dyn Allocator>) -> Checked {
    const MOST: u64 = 64 * MIB;
    let request = Request::new(1001);
    let block = offered(allocator.allocate_growable(&request, MOST))?;
    let mut block = OwnedBlock::new(&**allocator, block, &request)?;
    let start = |block: &OwnedBlock<'_>| block.location().map(|at| (at.region.id(), at.offset));
    let first = start(&block);
    block.stamp(0)?;
    let mut neighbour = OwnedBlock::of_size(&**allocator, 5000)?;
    neighbour.stamp(1)?;
    for size in [1002, 3 * MIB + 1, 8 * MIB] {
        allocator.grow(&mut block, size)?;
        ensure!(block.size() == size && start(&block) == first, "grown to {size}: {:?}", *block);
        let live = balanced(&**allocator)?.live;
        ensure!(live == size + 5000, "{live} bytes are live, not {}", size + 5000);
        disjoint(block.run().into_iter().chain(neighbour.run()))?;
        block.keeps_stamp()?;
        block.stamp(size)?;
    }
    ensure!(allocator.grow(&mut block, u64::MAX).is_err(), "a block grew without bound");
    ensure!(block.size() == 8 * MIB, "a failed call changed {:?}", *block);
    block.keeps_stamp()?;
    neighbour.keeps_stamp()
}

pub(super) fn foreign(own: &Arc<dyn Allocator>, other: &Arc<dyn Allocator>) -> Checked {
    // The twin probably has the same token as the foreign block.
    let _twin = OwnedBlock::of_size(&**other, 1000)?;
    let mut block = OwnedBlock::of_size(&**own, 1000)?;
    block.stamp(1)?;
    match other.deallocate(block.leave()) {
        Ok(()) => return Err(Stop::Failed("another allocator's block was taken".into())),
        Err(refusal) => *block = refusal.into_block(),
    }
    ensure!(other.grow(&mut block, 1001).is_err(), "another allocator's block was grown");
    block.keeps_stamp()?;
    drop(block);
    let active = (balanced(&**own)?.active, balanced(&**other)?.active);
    ensure!(active == (0, 1), "the two allocators count {active:?} live blocks, not (0, 1)");
    Ok(())
}

//! Checks of an allocator's controls: the limit, trim, freeze, reset and captures.

use std::sync::Arc;

use super::blocks::{Check, Place};
use super::memory::{MIB, OwnedBlock, balanced, on_threads};
use super::report::{Checked, offered};
use crate::{Allocator, Capture, Error, Request, Stream};

pub(super) const CHECKS: &[Check] = &[
    ("limit", limit),
    ("limit under threads", limit_under_threads),
    ("trim", trim),
    ("freeze", freeze),
    ("reset", reset),
    ("capture", capture),
];

/// Sets a limit that leaves 16 MiB beyond what the allocator starts with.
fn set_limit(allocator: &dyn Allocator) -> Checked<u64> {
    let limit = allocator.stats().reserved + 16 * MIB;
    offered(allocator.set_limit(Some(limit)))?;
    Ok(limit)
}

fn limit(allocator: &Arc<dyn Allocator>) -> Checked {
    let limit = set_limit(&**allocator)?;
    let mut kept = OwnedBlock::of_size(&**allocator, MIB)?;
    kept.stamp(1)?;
    let result = allocator.allocate(&Request::new(limit));
    ensure_refused!(result, Error::OutOfMemory(_), "a request past the limit");
    // These fit only one at a time, so what the first leaves must serve the second.
    for size in [30 * MIB / 4, 31 * MIB / 4] {
        OwnedBlock::of_size(&**allocator, size)?;
    }
    let s = balanced(&**allocator)?;
    ensure!(s.limit == Some(limit) && s.peak_reserved <= limit, "under a limit of {limit}: {s:?}");
    allocator.set_limit(None)?;
    OwnedBlock::of_size(&**allocator, 17 * MIB)?;
    kept.keeps_stamp()?;
    drop(kept);
    allocator.set_limit(Some(limit))?;
    let s = balanced(&**allocator)?;
    ensure!(s.reserved <= limit, "a lower limit released too little: {s:?}");
    Ok(())
}

fn limit_under_threads(allocator: &Arc<dyn Allocator>) -> Checked {
    let limit = set_limit(&**allocator)?;
    on_threads(|thread| {
        let request = Request::new((3 + thread) * MIB);
        (0..20).try_for_each(|_| match allocator.allocate(&request) {
            Err(Error::OutOfMemory(_)) => Ok(()),
            block => {
                OwnedBlock::new(&**allocator, block?, &request).map(|_| std::thread::yield_now())
            }
        })
    })?;
    let s = allocator.stats();
    ensure!(s.peak_reserved <= limit && s.allocations > 0, "under a limit of {limit}: {s:?}");
    Ok(())
}

fn trim(allocator: &Arc<dyn Allocator>) -> Checked {
    let start = allocator.stats().reserved;
    let trimmed = || -> Checked<u64> {
        let (before, released) = (allocator.stats().reserved, allocator.trim()?);
        let after = balanced(&**allocator)?.reserved;
        let exact = before.checked_sub(after) == Some(released);
        ensure!(exact, "it reported {released} bytes, and went from {before} to {after}");
        Ok(after)
    };
    let idle = OwnedBlock::of_size(&**allocator, 5 * MIB)?;
    let mut kept = OwnedBlock::of_size(&**allocator, 70_001)?;
    kept.stamp(1)?;
    drop(idle);
    trimmed()?;
    kept.keeps_stamp()?;
    drop(kept);
    let left = trimmed()?;
    ensure!(left <= start, "{left} bytes stay reserved with no block live");
    Ok(OwnedBlock::of_size(&**allocator, MIB)?.stamp(2)?)
}

fn freeze(allocator: &Arc<dyn Allocator>) -> Checked {
    let block = OwnedBlock::of_size(&**allocator, 3 * MIB)?;
    offered(allocator.freeze())?;
    let reserved = allocator.stats().reserved;
    ensure!(allocator.is_frozen(), "it does not say that it is frozen");
    drop(block);
    ensure_refused!(allocator.allocate(&Request::new(64)), Error::Frozen, "a frozen allocator");
    let (released, s) = (allocator.trim()?, balanced(&**allocator)?);
    ensure!((released, s.reserved, s.live) == (0, reserved, 0), "frozen at {reserved}: {s:?}");
    allocator.unfreeze();
    let s = balanced(&**allocator)?;
    ensure!(!allocator.is_frozen() && s.held == 0, "the freeze did not end: {s:?}");
    OwnedBlock::of_size(&**allocator, 64).map(drop)
}

fn reset(allocator: &Arc<dyn Allocator>) -> Checked {
    offered(allocator.reset())?;
    let start = allocator.stats().reserved;
    let mut block = OwnedBlock::of_size(&**allocator, MIB)?;
    block.stamp(1)?;
    ensure_refused!(allocator.reset(), Error::Busy { active: 1 }, "a reset under a live block");
    block.keeps_stamp()?;
    drop(block);
    allocator.reset()?;
    let s = balanced(&**allocator)?;
    let counters = (s.allocations, s.frees, s.peak_live, s.allocated_bytes);
    ensure!(counters == (0, 0, 0, 0) && s.reserved <= start, "after a reset: {s:?}");
    OwnedBlock::of_size(&**allocator, 64).map(drop)
}

fn capture(allocator: &Arc<dyn Allocator>) -> Checked {
    let start = allocator.stats().reserved;
    let earlier = OwnedBlock::of_size(&**allocator, MIB)?;
    let mut capture = offered(Capture::begin(allocator, Stream::DEFAULT))?;
    allocator.mark_used(&earlier, Stream::DEFAULT)?;
    let outliving = OwnedBlock::of_size(&**allocator, MIB)?;
    let inside = OwnedBlock::of_size(&**allocator, MIB)?;
    let places = [&earlier, &outliving, &inside].map(Place::of);
    drop(inside);
    ensure!(allocator.trim()? == 0, "memory was released inside the scope");
    capture.end();
    drop((earlier, outliving));
    allocator.trim()?;
    let s = balanced(&**allocator)?;
    ensure!(s.held >= 3 * MIB, "three captured blocks of 1 MiB are not held: {s:?}");
    let later = [MIB; 4].map(|size| OwnedBlock::of_size(&**allocator, size));
    for block in later {
        let block = block?;
        ensure!(!places.iter().any(|place| place.overlaps(&block)), "a captured block was reused");
    }
    drop(capture);
    allocator.trim()?;
    let s = balanced(&**allocator)?;
    ensure!(s.held == 0 && s.reserved <= start, "after the capture was dropped: {s:?}");
    Ok(())
}

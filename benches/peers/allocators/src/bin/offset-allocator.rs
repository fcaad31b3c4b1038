//! Takes one measurement of offset-allocator, behind a mutex, over one range that never fills.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use millpond_benches::{Job, Subject, high_water};
use offset_allocator::{Allocation, Allocator};

/// It counts in 32 bits and has no alignment, so it is given units of the alignment, not bytes.
struct Offsets {
    units: Mutex<Allocator>,
    unit_shift: u32,
}

impl Offsets {
    fn units(&self) -> MutexGuard<'_, Allocator> {
        self.units.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subject for Offsets {
    type Block = Allocation;

    #[inline]
    fn take(&self, size: u64) -> Result<Allocation> {
        let units = u32::try_from((size.saturating_sub(1) >> self.unit_shift) + 1)?;
        self.units().allocate(units).context("offset-allocator is full")
    }

    #[inline]
    fn give_back(&self, block: Allocation) -> Result<()> {
        self.units().free(block);
        Ok(())
    }

    fn reserved(&self, newest: &Allocation, size: u64) -> Option<u64> {
        Some(high_water((u64::from(newest.offset) << self.unit_shift) + size))
    }
}

fn main() -> Result<()> {
    let job = Job::from_arguments(0)?;
    let units = Mutex::new(Allocator::new(1 << 31));
    job.run(&Offsets { units, unit_shift: job.alignment().ilog2() })
}

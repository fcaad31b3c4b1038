//! Takes one measurement of VMA's algorithm, behind a mutex, over one block that never fills.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use millpond_benches::{Job, Subject, high_water};
use vk_mem::{
    VirtualAllocation, VirtualAllocationCreateFlags, VirtualAllocationCreateInfo, VirtualBlock,
    VirtualBlockCreateInfo,
};

struct Vma {
    block: Mutex<VirtualBlock>,
    alignment: u64,
}

// SAFETY: a virtual block belongs to no thread, and the mutex lets one at a time use it.
unsafe impl Sync for Vma {}

impl Vma {
    fn block(&self) -> MutexGuard<'_, VirtualBlock> {
        self.block.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subject for Vma {
    /// With its offset.
    type Block = (VirtualAllocation, u64);

    #[inline]
    fn take(&self, size: u64) -> Result<Self::Block> {
        // Whole units leave no slivers between blocks, which VMA would have to keep track of.
        let size = (size.saturating_sub(1) | (self.alignment - 1)) + 1;
        let flags = VirtualAllocationCreateFlags::empty();
        let request =
            VirtualAllocationCreateInfo { size, alignment: self.alignment, user_data: 0, flags };
        // SAFETY: the size is not zero, and the alignment is a power of two.
        Ok(unsafe { self.block().allocate(request) }?)
    }

    #[inline]
    fn give_back(&self, (mut allocation, _): Self::Block) -> Result<()> {
        // SAFETY: it came from this program's only block, and this consumes it.
        unsafe { self.block().free(&mut allocation) };
        Ok(())
    }

    fn reserved(&self, (_, offset): &Self::Block, size: u64) -> Option<u64> {
        Some(high_water(offset + size))
    }
}

fn main() -> Result<()> {
    let job = Job::from_arguments(0)?;
    let block = VirtualBlock::new(VirtualBlockCreateInfo { size: 1 << 39, ..Default::default() })?;
    job.run(&Vma { block: Mutex::new(block), alignment: job.alignment() })
}

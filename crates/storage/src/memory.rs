//! A block with its allocator: what all handles to one storage share.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use millpond_alloc_core::{Allocator, Block, Direct, Result, SpanMut};

/// Where the bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Allocated,
    Foreign { owned: bool, read_only: bool },
}

/// Frees its block on drop. It is `pub` only because a sealed trait names it.
#[derive(Debug)]
pub struct Memory {
    pub(crate) block: ManuallyDrop<Block>,
    pub(crate) allocator: Arc<dyn Allocator>,
    pub(crate) origin: Origin,
    /// Whether parts may have had separate writers since the block was last used whole.
    split: AtomicBool,
}

impl Memory {
    /// `allocator` must have made `block`.
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>, block: Block, origin: Origin) -> Self {
        Self { block: ManuallyDrop::new(block), allocator, origin, split: AtomicBool::new(false) }
    }

    /// Where copies go. Foreign memory has no pool, so they come straight from its device.
    pub(crate) fn home(&self) -> Arc<dyn Allocator> {
        match self.origin {
            Origin::Allocated => self.allocator.clone(),
            Origin::Foreign { .. } => Direct::new(self.allocator.backend()),
        }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.origin, Origin::Foreign { read_only: true, .. })
    }

    pub(crate) fn note_split(&self) {
        self.split.store(true, Ordering::Release);
    }

    /// A block remembers one last writer, but its halves may each have had their own. This makes
    /// the block's own stream follow them all, and stand as the writer.
    #[inline]
    pub(crate) fn merge_writers(&self, loans_ended: bool) -> Result<()> {
        if !self.split.load(Ordering::Acquire) {
            return Ok(());
        }
        let (own, backend) = (self.block.stream(), self.allocator.backend());
        if !self.block.is_unmarked() {
            for stream in self.block.other_streams() {
                backend.record(stream)?.map_or(Ok(()), |fence| backend.order(own, fence))?;
            }
            // SAFETY: the allocator made the block, and the span is cut to no bytes.
            unsafe { SpanMut::new(&*self.allocator, &self.block) }.slice(0, 0)?.write_on(own)?;
        }
        if loans_ended {
            self.split.store(false, Ordering::Release);
        }
        Ok(())
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        // An allocator refuses only blocks that are not its own.
        let _ = self.allocator.deallocate(block);
    }
}

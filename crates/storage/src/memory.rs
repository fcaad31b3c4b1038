//! A block with its allocator: what all handles to one storage share.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use millpond_alloc_core::{Allocator, Block, Direct};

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
}

impl Memory {
    /// `allocator` must have made `block`.
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>, block: Block, origin: Origin) -> Self {
        Self { block: ManuallyDrop::new(block), allocator, origin }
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

//! A block with its allocator: what all handles to one storage share.

use std::sync::Arc;

use millpond_alloc_core::{AllocGuard, Allocator, Block, Direct};

/// Where the bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Allocated,
    Foreign { owned: bool, read_only: bool },
}

/// Frees its block on drop. It is `pub` only because a sealed trait names it.
#[derive(Debug)]
pub struct Memory {
    pub(crate) block: AllocGuard,
    pub(crate) origin: Origin,
}

impl Memory {
    /// `allocator` must have made `block`.
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>, block: Block, origin: Origin) -> Self {
        Self { block: AllocGuard::from_parts(allocator, block), origin }
    }

    /// Where copies go. Foreign memory has no pool, so they come straight from its device.
    pub(crate) fn home(&self) -> Arc<dyn Allocator> {
        match self.origin {
            Origin::Allocated => self.block.allocator().clone(),
            Origin::Foreign { .. } => Direct::new(self.block.allocator().backend()),
        }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.origin, Origin::Foreign { read_only: true, .. })
    }
}

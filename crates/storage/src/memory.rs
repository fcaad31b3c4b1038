//! A block with its allocator: what all handles to one storage share.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use millpond_alloc_core::{AllocGuard, Allocator, Block, Direct};

use crate::foreign::Keeper;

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
    /// How many of its first bytes lie in pages that a fork has shared.
    pub(crate) shared: u64,
    /// Where the block goes instead of its pool, once it has been exported. An export cannot be one
    /// more handle, since then nobody could write.
    pub(crate) heir: OnceLock<Arc<OnceLock<AllocGuard>>>,
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        if let Some(heir) = self.heir.take() {
            heir.get_or_init(|| self.take_block());
        }
    }
}

impl Memory {
    /// `allocator` must have made `block`.
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>, block: Block, origin: Origin) -> Self {
        Self::of(AllocGuard::from_parts(allocator, block), origin)
    }

    #[inline]
    pub(crate) fn of(block: AllocGuard, origin: Origin) -> Self {
        Self { block, origin, shared: 0, heir: OnceLock::new() }
    }

    /// Leaves it an empty block, after which it is fit only to be dropped.
    pub(crate) fn take_block(&mut self) -> AllocGuard {
        let nothing = Block::empty(1, self.block.stream());
        let nothing = AllocGuard::from_block(self.block.allocator(), nothing);
        std::mem::replace(&mut self.block, nothing)
    }

    /// What keeps it, if it is foreign.
    pub(crate) fn keeper(&self) -> Option<&Keeper> {
        (&**self.block.allocator() as &dyn Any).downcast_ref()
    }

    /// Where copies go. For foreign memory that was given no pool, they come straight from its device.
    pub(crate) fn home(&self) -> Arc<dyn Allocator> {
        let Some(keeper) = self.keeper() else { return self.block.allocator().clone() };
        keeper.home.get().cloned().unwrap_or_else(|| Direct::new(keeper.backend()))
    }

    /// Whether a write that starts at this byte is forbidden.
    #[inline]
    pub(crate) fn is_read_only(&self, start: u64) -> bool {
        start < self.shared || matches!(self.origin, Origin::Foreign { read_only: true, .. })
    }
}

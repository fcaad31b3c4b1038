//! A block with its allocator: what all handles to one storage share.

use std::sync::{Arc, OnceLock};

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
    /// How many of its first bytes lie in pages that a fork has shared.
    pub(crate) shared: u64,
    /// Where the block goes instead of its pool, once it has been exported. An export cannot be one
    /// more handle, since then nobody could write.
    pub(crate) heir: OnceLock<Arc<OnceLock<AllocGuard>>>,
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        if let Some(heir) = self.heir.get() {
            let nothing = Block::empty(1, self.block.stream());
            let nothing = AllocGuard::from_block(self.block.allocator(), nothing);
            heir.get_or_init(|| std::mem::replace(&mut self.block, nothing));
        }
    }
}

impl Memory {
    /// `allocator` must have made `block`.
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>, block: Block, origin: Origin) -> Self {
        Self {
            block: AllocGuard::from_parts(allocator, block),
            origin,
            shared: 0,
            heir: OnceLock::new(),
        }
    }

    /// Where copies go. Foreign memory has no pool, so they come straight from its device.
    pub(crate) fn home(&self) -> Arc<dyn Allocator> {
        match self.origin {
            Origin::Allocated => self.block.allocator().clone(),
            Origin::Foreign { .. } => Direct::new(self.block.allocator().backend()),
        }
    }

    /// Whether a write that starts at this byte is forbidden.
    #[inline]
    pub(crate) fn is_read_only(&self, start: u64) -> bool {
        start < self.shared || matches!(self.origin, Origin::Foreign { read_only: true, .. })
    }
}

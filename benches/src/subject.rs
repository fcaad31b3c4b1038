//! The least that an allocator must offer to be measured.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::NonNull;

use anyhow::{Context, Result};
use millpond_alloc_core::{Allocator, Block, Error, Request};

/// An allocator under measurement: one of ours, or a rival.
pub trait Subject: Sync {
    /// What an allocation gives, and a free takes.
    type Block;

    /// Takes `size` bytes.
    fn take(&self, size: u64) -> Result<Self::Block>;

    /// Gives them back.
    fn give_back(&self, block: Self::Block) -> Result<()>;
}

impl Subject for dyn Allocator {
    type Block = Block;

    #[inline]
    fn take(&self, size: u64) -> Result<Block> {
        Ok(self.allocate(&Request::new(size))?)
    }

    #[inline]
    fn give_back(&self, block: Block) -> Result<()> {
        Ok(self.deallocate(block).map_err(Error::from)?)
    }
}

/// The platform's `malloc`, at its natural alignment, which is its fastest path.
#[derive(Debug)]
pub struct SystemAllocator;

/// Memory from [`SystemAllocator`].
#[derive(Debug)]
pub struct SystemBlock {
    start: NonNull<u8>,
    layout: Layout,
}

impl SystemBlock {
    /// Its first byte.
    pub fn host(&self) -> NonNull<u8> {
        self.start
    }
}

impl Subject for SystemAllocator {
    type Block = SystemBlock;

    #[inline]
    fn take(&self, size: u64) -> Result<SystemBlock> {
        let layout = Layout::array::<u8>(usize::try_from(size)?.max(1))?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { System.alloc(layout) });
        Ok(SystemBlock { start: start.context("the system allocator is out of memory")?, layout })
    }

    #[inline]
    fn give_back(&self, block: SystemBlock) -> Result<()> {
        // SAFETY: only `take` makes a block, from this allocator and layout, and this consumes it.
        unsafe { System.dealloc(block.start.as_ptr(), block.layout) };
        Ok(())
    }
}

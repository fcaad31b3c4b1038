//! The least that an allocator must offer to be measured.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;

use anyhow::{Context, Result};
use millpond_alloc_core::{Allocator, Block, Error, Request};

/// An allocator under measurement: one of ours, or a rival.
pub trait Subject: Sync {
    /// What an allocation gives, and a free takes.
    type Block: Send;

    /// Takes `size` bytes.
    fn take(&self, size: u64) -> Result<Self::Block>;

    /// Gives them back.
    fn give_back(&self, block: Self::Block) -> Result<()>;

    /// The bytes that it needs from its device, having just made a block of `size` bytes, if it
    /// can tell. The largest answer is its peak. This is never timed.
    fn reserved(&self, _newest: &Self::Block, _size: u64) -> Option<u64> {
        None
    }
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

    fn reserved(&self, _: &Block, _: u64) -> Option<u64> {
        Some(self.stats().peak_reserved)
    }
}

/// What one range needs behind it to hold a block that ends at `end`, if it grows in pages of the
/// size that our pools get from the CPU and from the null device.
pub fn high_water(end: u64) -> u64 {
    end.next_multiple_of(2 << 20)
}

/// A general-purpose allocator, called directly.
#[derive(Debug)]
pub struct Malloc<A> {
    heap: A,
    align: usize,
}

impl<A> Malloc<A> {
    /// Asks `heap` for this alignment. At 1 it takes its natural one, which is its fastest path.
    pub fn new(heap: A, align: u64) -> Self {
        Self { heap, align: align as usize }
    }
}

/// Memory from a [`Malloc`].
#[derive(Debug)]
pub struct MallocBlock {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory, which a `GlobalAlloc` takes back on any thread.
unsafe impl Send for MallocBlock {}

impl MallocBlock {
    /// Its first byte.
    pub fn host(&self) -> NonNull<u8> {
        self.start
    }
}

impl<A: GlobalAlloc + Sync> Subject for Malloc<A> {
    type Block = MallocBlock;

    #[inline]
    fn take(&self, size: u64) -> Result<MallocBlock> {
        let layout = Layout::from_size_align(usize::try_from(size)?.max(1), self.align)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { self.heap.alloc(layout) });
        Ok(MallocBlock { start: start.context("the heap is out of memory")?, layout })
    }

    #[inline]
    fn give_back(&self, block: MallocBlock) -> Result<()> {
        // SAFETY: only `take` makes a block, with this layout, and this consumes it. A program
        // measures one heap, so the block is from this one.
        unsafe { self.heap.dealloc(block.start.as_ptr(), block.layout) };
        Ok(())
    }
}

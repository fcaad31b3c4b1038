//! A block that frees itself.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Allocator, Block, Request, Result, ToAllocator};

/// Owns a block, and frees it on drop unless it was [released](Self::release).
///
/// It keeps its allocator alive, and derefs to its [`Block`].
///
/// ```
/// # use millpond_alloc_core::{AllocGuard, Allocator, Direct, NullDevice, Request};
/// let allocator = Direct::new(NullDevice::builder().build()?);
/// let scratch = AllocGuard::new(&allocator, &Request::new(1000))?;
/// assert_eq!(scratch.size(), 1000);
/// drop(scratch);
/// assert_eq!(allocator.stats().live, 0);
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
///
/// The block cannot be freed behind the guard's back:
///
/// ```compile_fail,E0507
/// # use millpond_alloc_core::AllocGuard;
/// fn free_twice(guard: AllocGuard) {
///     let _ = guard.allocator().deallocate(*guard);
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping a guard frees its block"]
pub struct AllocGuard {
    allocator: Arc<dyn Allocator>,
    block: ManuallyDrop<Block>,
}

impl AllocGuard {
    /// Takes a block whose bytes are unspecified.
    pub fn new(allocator: impl ToAllocator, request: &Request) -> Result<Self> {
        let allocator = allocator.to_allocator();
        Ok(Self { block: ManuallyDrop::new(allocator.allocate(request)?), allocator })
    }

    /// Takes a block whose bytes are zero.
    pub fn zeroed(allocator: impl ToAllocator, request: &Request) -> Result<Self> {
        let allocator = allocator.to_allocator();
        Ok(Self { block: ManuallyDrop::new(allocator.allocate_zeroed(request)?), allocator })
    }

    /// Guards a block that `allocator` made. Any other block is refused on drop, and so leaks.
    pub fn from_block(allocator: impl ToAllocator, block: Block) -> Self {
        Self::from_parts(allocator.to_allocator(), block)
    }

    /// As [`from_block`](Self::from_block), without cloning the allocator's `Arc`.
    #[doc(hidden)]
    #[inline]
    pub fn from_parts(allocator: Arc<dyn Allocator>, block: Block) -> Self {
        Self { allocator, block: ManuallyDrop::new(block) }
    }

    /// The allocator that the block goes back to.
    #[inline]
    pub fn allocator(&self) -> &Arc<dyn Allocator> {
        &self.allocator
    }

    /// Grows the block where it is, as [`Allocator::grow`] does.
    pub fn grow(&mut self, size: u64) -> Result<()> {
        self.allocator.grow(&mut self.block, size)
    }

    /// Shrinks it, as [`Allocator::shrink`] does.
    pub fn shrink(&mut self, size: u64) -> Result<()> {
        self.allocator.shrink(&mut self.block, size)
    }

    /// Hands over the block without freeing it.
    pub fn release(self) -> Block {
        let mut guard = ManuallyDrop::new(self);
        // SAFETY: the guard is never dropped, so each field is moved out only here.
        unsafe {
            drop(std::ptr::read(&guard.allocator));
            ManuallyDrop::take(&mut guard.block)
        }
    }
}

impl Deref for AllocGuard {
    type Target = Block;

    #[inline]
    fn deref(&self) -> &Block {
        &self.block
    }
}

impl Drop for AllocGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again. A stand-in would cost a heap allocation.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        // Only a foreign block is refused, and its own allocator is not known here.
        let _ = self.allocator.deallocate(block);
    }
}

//! A host pool under the collections of allocator-api2.

use std::alloc::Layout;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use allocator_api2::alloc::{AllocError, Allocator};
use millpond_alloc_core::{Result, ToAllocator};
use millpond_alloc_pool::Pool;

use crate::by_pointer::{ByPointer, Contents};

/// Lets allocator-api2's `Vec` and `Box`, and hashbrown's maps, live in a host pool, inside its
/// stats and its limit. Clones can free each other's memory, and keep the pool alive.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use millpond_alloc_host::InPool;
/// use millpond_alloc_pool::Pool;
///
/// let pool = Pool::builder(millpond_backend_cpu::open()?).build()?;
/// let mut names = Vec::with_capacity_in(10, InPool::new(&pool)?);
/// names.push(String::from("weights"));
/// assert_eq!(pool.stats().live, 10 * size_of::<String>() as u64);
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct InPool(Arc<ByPointer>);

type Allocation = Result<NonNull<[u8]>, AllocError>;

impl InPool {
    /// Uses `pool`, or fails if its device is not plain host memory.
    pub fn new(pool: impl ToAllocator) -> Result<Self> {
        ByPointer::new(Pool::from_allocator(pool)).map(|pool| Self(Arc::new(pool)))
    }

    fn take(&self, layout: Layout, contents: Contents) -> Allocation {
        let pointer = match layout.size() {
            0 => NonNull::new(ptr::without_provenance_mut(layout.align())),
            _ => self.0.allocate(layout, contents).ok(),
        };
        Ok(NonNull::slice_from_raw_parts(pointer.ok_or(AllocError)?, layout.size()))
    }

    /// # Safety
    /// `pointer` is a live block of this allocator, and `old` fits it.
    unsafe fn resize(&self, pointer: NonNull<u8>, old: Layout, new: Layout) -> Allocation {
        let in_place = NonNull::slice_from_raw_parts(pointer, new.size());
        let may_stay =
            old.size() > 0 && new.size() > 0 && pointer.addr().get().is_multiple_of(new.align());
        if may_stay && self.0.resize(pointer.as_ptr(), new.size()) == Some(true) {
            return Ok(in_place);
        }
        let moved = match self.take(new, Contents::Moved) {
            // At the limit, a block that shrinks had better stay too large than fail.
            Err(_) if may_stay && new.size() <= old.size() => return Ok(in_place),
            moved => moved?,
        };
        // SAFETY: both blocks are live and hold that many bytes, and the old one is ours to free.
        let is_moved = old.size() == 0
            || unsafe {
                self.0.relocate(pointer.as_ptr(), moved.cast().as_ptr(), old.size().min(new.size()))
            };
        if is_moved { Ok(moved) } else { Err(AllocError) }
    }
}

// SAFETY: blocks stay in place until they are freed, and all clones share one pool and one table.
unsafe impl Allocator for InPool {
    fn allocate(&self, layout: Layout) -> Allocation {
        self.take(layout, Contents::Any)
    }

    fn allocate_zeroed(&self, layout: Layout) -> Allocation {
        self.take(layout, Contents::Zeros)
    }

    unsafe fn deallocate(&self, pointer: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            self.0.free(pointer.as_ptr());
        }
    }

    unsafe fn grow(&self, pointer: NonNull<u8>, old: Layout, new: Layout) -> Allocation {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.resize(pointer, old, new) }
    }

    unsafe fn grow_zeroed(&self, pointer: NonNull<u8>, old: Layout, new: Layout) -> Allocation {
        // SAFETY: the caller's promise is passed on, and the grown block holds `new.size()` bytes.
        unsafe {
            let grown = self.resize(pointer, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(&self, pointer: NonNull<u8>, old: Layout, new: Layout) -> Allocation {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.resize(pointer, old, new) }
    }
}

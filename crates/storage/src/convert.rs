//! Storage to and from the things that other code keeps: blocks, vectors and bare pointers.

use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use millpond_alloc_core::{AllocGuard, DType, Element, Result};

use crate::Storage;
use crate::memory::{Memory, Origin};

impl Storage {
    /// Takes over a block, which is freed if its size or alignment does not suit `dtype`.
    ///
    /// # Safety
    /// The guard's allocator made the block, and no fork shares its pages. As for
    /// [`uninit`](Self::uninit), no element is read before it has been written.
    pub unsafe fn from_block(block: AllocGuard, dtype: DType) -> Result<Self> {
        let size = block.size();
        Self::over(Memory::of(block, Origin::Allocated), size, 0, DType::U8).retype(dtype)
    }

    /// Gives up its whole block, if this is the only handle. Foreign memory has none to give, and nor
    /// has storage that was exported or forked.
    pub fn into_block(mut self) -> Result<AllocGuard, Self> {
        let is_plain = |memory: &&mut Memory| {
            memory.origin == Origin::Allocated && memory.shared == 0 && memory.heir.get().is_none()
        };
        Arc::get_mut(&mut self.hold.0).filter(is_plain).map(Memory::take_block).ok_or(self)
    }

    /// Its elements. The only handle to all of a [vector](Self::from_vec) gives that back, with no copy.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        // Borrowing the elements checks their type and values.
        let len = self.as_slice::<T>().map(<[T]>::len).ok();
        let keeper = Arc::get_mut(&mut self.hold.0).and_then(|memory| memory.keeper());
        let vector = keeper.and_then(|keeper| {
            keeper
                .with_owner(|all: &mut Vec<T>| (Some(all.len()) == len).then(|| mem::take(all)))?
        });
        vector.map_or_else(|| self.to_vec(), Ok)
    }

    /// Turns this handle into an opaque pointer, for other languages to keep. Its bytes are at
    /// [`address`](Self::address), not there.
    pub fn into_raw(self) -> NonNull<c_void> {
        NonNull::from(Box::leak(Box::new(self))).cast()
    }

    /// Takes the handle back.
    ///
    /// # Safety
    /// The pointer came from [`into_raw`](Self::into_raw), and is not used again.
    pub unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: the caller's promise.
        *unsafe { Box::from_raw(raw.cast().as_ptr()) }
    }
}

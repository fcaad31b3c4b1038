//! A buffer that grows at its end, as a key-value cache does.

use std::sync::Arc;

use millpond_alloc_core::{DType, Element, Error, Result, SpanMut, ToAllocator};

use crate::access::same_dtype;
use crate::any::forward_to;
use crate::builder::allocate;
use crate::{AnyBuffer, Storage, StorageBuilder};

/// What growing did to the elements that were already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Growth {
    /// They stayed where they were.
    InPlace,
    /// They were copied to a new block, so earlier addresses and descriptors are stale.
    Copied,
}

/// Elements that grow up to a maximum. [`AnyBuffer`] gives their length, spans and views.
///
/// With paging it reserves addresses for the maximum, and takes memory only as it grows.
/// Elsewhere it doubles and copies, like a `Vec`. No view can be kept while it grows:
///
/// ```compile_fail,E0502
/// # use millpond_storage::{AnyBuffer, GrowableBuffer};
/// fn stale(mut cache: GrowableBuffer) {
///     let old = cache.as_view();
///     cache.grow_to(8).unwrap();
///     old.to_bytes().unwrap();
/// }
/// ```
#[derive(Debug)]
pub struct GrowableBuffer {
    /// Covers only the initialised start of its block.
    storage: Storage,
    builder: StorageBuilder,
    max_len: usize,
    in_place: bool,
}

impl StorageBuilder {
    /// As [`GrowableBuffer::new`].
    pub fn growable(self, max_len: usize, dtype: DType) -> Result<GrowableBuffer> {
        let max_size = dtype.bytes_for(max_len)?;
        let paged =
            self.clone().make(0, dtype, |pool, empty| pool.allocate_growable(empty, max_size));
        let (storage, in_place) = match paged {
            Err(Error::Unsupported(_)) => (self.clone().make(0, dtype, allocate)?, false),
            paged => (paged?, true),
        };
        Ok(GrowableBuffer { storage, builder: self, max_len, in_place })
    }
}

impl GrowableBuffer {
    /// An empty buffer that can grow to `max_len` elements.
    pub fn new(allocator: impl ToAllocator, max_len: usize, dtype: DType) -> Result<Self> {
        Storage::builder(allocator).growable(max_len, dtype)
    }

    /// Whether it never copies or changes its address.
    pub fn grows_in_place(&self) -> bool {
        self.in_place
    }

    /// The most elements that it can hold.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// Adds zeros until it has at least `len` elements. After an error it is as it was.
    pub fn grow_to(&mut self, len: usize) -> Result<Growth> {
        self.append(len.saturating_sub(self.storage.len), |mut added| added.fill(0))
    }

    /// Appends `values`. After an error it is as it was.
    pub fn extend_from_slice<T: Element>(&mut self, values: &[T]) -> Result<Growth> {
        same_dtype(self.storage.dtype, T::DTYPE)?;
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.append(T::DTYPE.len_for(bytes.len() as u64)?, |mut added| added.write(bytes))
    }

    /// Keeps at most `len` elements, and all its memory.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        set_len(len.min(self.storage.len), &mut self.storage)
    }

    /// Makes it shareable, without a copy.
    pub fn into_storage(self) -> Storage {
        self.storage
    }

    fn append(
        &mut self,
        more: usize,
        init: impl FnOnce(SpanMut<'_>) -> Result<()>,
    ) -> Result<Growth> {
        let old = self.storage.len;
        if more > self.max_len - old {
            let (start, len, bound) = (old as u64, more as u64, self.max_len as u64);
            return Err(Error::OutOfBounds { start, len, bound });
        }
        let size = self.storage.dtype.bytes_for(old + more)?;
        let memory = Arc::get_mut(&mut self.storage.hold.0).ok_or(Error::Shared)?;
        if size > memory.block.size() {
            if !self.in_place {
                let mut larger = self.larger_copy(old + more)?;
                expose(&mut larger, more, init)?;
                self.storage = larger;
                return Ok(Growth::Copied);
            }
            memory.block.grow(size)?;
        }
        expose(&mut self.storage, more, init).map(|()| Growth::InPlace)
    }

    /// The same elements in a block with room for `needed`, and for more if that can be had.
    fn larger_copy(&self, needed: usize) -> Result<Storage> {
        let (len, dtype) = (self.storage.len, self.storage.dtype);
        let roomy = len.saturating_mul(2).clamp(needed, self.max_len);
        let take = |len| self.builder.clone().make(len, dtype, allocate);
        let mut larger = match take(roomy) {
            Err(Error::OutOfMemory(_) | Error::TooLarge { .. }) if roomy > needed => take(needed),
            taken => taken,
        }?;
        set_len(len, &mut larger)?;
        larger.copy_from(&self.storage)?;
        Ok(larger)
    }
}

impl AnyBuffer for GrowableBuffer {
    forward_to!(storage);
}

/// Lengthens `storage` over spare bytes of its block, but only once `init` has overwritten them.
fn expose(
    storage: &mut Storage,
    more: usize,
    init: impl FnOnce(SpanMut<'_>) -> Result<()>,
) -> Result<()> {
    let (memory, added) = (&storage.hold.0, storage.dtype.bytes_for(more)?);
    // SAFETY: the allocator made the block, no handle covers these bytes, and `init` only writes.
    let whole = unsafe { SpanMut::new(&**memory.block.allocator(), &memory.block) };
    init(whole.slice(storage.size, added)?)?;
    set_len(storage.len + more, storage)
}

fn set_len(len: usize, storage: &mut Storage) -> Result<()> {
    storage.size = storage.dtype.bytes_for(len)?;
    storage.len = len;
    Ok(())
}

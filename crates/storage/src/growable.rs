//! A buffer that grows at its end, as a key-value cache does.

use std::ops::RangeBounds;
use std::sync::Arc;

use millpond_alloc_core::{DType, Element, Error, Result, SpanMut, ToAllocator};

use crate::access::same_dtype;
use crate::any::forward_to;
use crate::builder::allocate;
use crate::memory::Memory;
use crate::{AnyBuffer, Storage, StorageBuilder, ViewMut};

/// What growing did to the elements that were already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Growth {
    /// They stayed where they were.
    InPlace,
    /// They are in a new block, so earlier addresses and descriptors are stale.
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

    /// Whether it grows with no copy and no change of address. With paging it does, unless it has
    /// been truncated into what it [shares](Self::shared_len).
    pub fn grows_in_place(&self) -> bool {
        self.in_place && self.storage.size >= self.storage.hold.0.shared
    }

    /// How many elements its block has room for now. With paging, that is its length.
    pub fn capacity(&self) -> usize {
        self.storage.capacity()
    }

    /// The most elements that it can hold.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// How many of its first elements are read-only, since they lie in pages that a fork shared.
    pub fn shared_len(&self) -> usize {
        let Storage { hold, size, dtype, .. } = &self.storage;
        let blocks = hold.0.shared.min(*size).div_ceil(dtype.block_bytes().into());
        blocks as usize * dtype.block_len() as usize
    }

    /// Borrows the elements in `range` for writing. None of them may be [shared](Self::shared_len).
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_>> {
        self.storage.view_mut(range)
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

    /// Appends the elements of any buffer or view. From its own device that is a copy on its stream,
    /// which the host does not wait for. After an error it is as it was.
    pub fn extend_from(&mut self, source: &(impl AnyBuffer + ?Sized)) -> Result<Growth> {
        same_dtype(self.storage.dtype, source.dtype())?;
        let span = source.span()?;
        self.append(source.len(), |mut added| added.copy_from(&span))
    }

    /// Keeps at most `len` elements. With paging, the whole pages past them go back to the pool.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        set_len(len.min(self.storage.len), &mut self.storage)?;
        let size = self.storage.size;
        match self.in_place.then(|| memory_of(&mut self.storage)?.block.shrink(size)) {
            None | Some(Err(Error::Unsupported(_))) => Ok(()),
            Some(shrunk) => shrunk,
        }
    }

    /// Another buffer with the same elements, which then goes its own way.
    ///
    /// Where pages can have several addresses, as on CUDA, the two share their whole pages and only
    /// the rest is copied. Those pages are read-only in both from then on. Elsewhere all is copied.
    pub fn fork(&mut self) -> Result<Self> {
        self.fork_at(self.storage.len)
    }

    /// Like [`fork`](Self::fork), with only the first `len` elements.
    pub fn fork_at(&mut self, len: usize) -> Result<Self> {
        let (dtype, prefix) = (self.storage.dtype, self.storage.borrowed().view(..len)?);
        let (span, max_size) = (prefix.span()?, dtype.bytes_for(self.max_len)?);
        span.read_on(span.stream())?;
        let forked = self.builder.clone().make(len, dtype, |pool, request| {
            // SAFETY: both buffers refuse to write what is shared from here on.
            unsafe { pool.fork(&self.storage.hold.0.block, request, max_size) }
        });
        let mut storage = match forked {
            Err(Error::Unsupported(_)) => {
                let mut copy = self.builder.clone().growable(self.max_len, dtype)?;
                return copy.extend_from(&prefix).map(|_| copy);
            }
            forked => forked?,
        };
        let memory = memory_of(&mut storage)?;
        let shared = memory.block.size();
        memory.shared = shared;
        let rest = span.len() - shared;
        let copied = memory.block.grow(span.len()).and_then(|()| {
            overwrite(memory, shared, rest, |mut to| to.copy_from(&span.slice(shared, rest)?))
        });
        // Whatever became of the fork, the pool now takes those pages to be read-only.
        let own = memory_of(&mut self.storage)?;
        own.shared = own.shared.max(shared);
        copied.map(|()| Self { storage, builder: self.builder.clone(), ..*self })
    }

    /// Makes it shareable, without a copy. What a fork shared stays read-only.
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
        } else if more == 0 {
            return Ok(Growth::InPlace);
        }
        let size = self.storage.dtype.bytes_for(old + more)?;
        let mut moved = if self.in_place && !self.grows_in_place() {
            Some(self.fork()?.storage)
        } else if !self.in_place && size > self.storage.hold.0.block.size() {
            Some(self.larger_copy(old + more)?)
        } else {
            None
        };
        let storage = moved.as_mut().unwrap_or(&mut self.storage);
        let (start, memory) = (storage.size, memory_of(storage)?);
        if size > memory.block.size() {
            memory.block.grow(size)?;
        }
        overwrite(memory, start, size - start, init)?;
        set_len(old + more, storage)?;
        let Some(moved) = moved else { return Ok(Growth::InPlace) };
        self.storage = moved;
        Ok(Growth::Copied)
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

fn memory_of(storage: &mut Storage) -> Result<&mut Memory> {
    Arc::get_mut(&mut storage.hold.0).ok_or(Error::Shared)
}

/// Has `init` write spare bytes of a block, which a storage may cover only after that.
fn overwrite(
    memory: &mut Memory,
    start: u64,
    len: u64,
    init: impl FnOnce(SpanMut<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the allocator made the block, we have the only handle, and `init` only writes. Both
    // callers start past what is shared.
    let whole = unsafe { SpanMut::new(&**memory.block.allocator(), &memory.block) };
    init(whole.slice(start, len)?)
}

fn set_len(len: usize, storage: &mut Storage) -> Result<()> {
    storage.size = storage.dtype.bytes_for(len)?;
    storage.len = len;
    Ok(())
}

//! The handle itself: what it knows, its spans, and its copies.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use millpond_alloc_core::{Backend, DType, Result, Span, SpanMut, Stream, ToAllocator};

use crate::StorageBuilder;
use crate::hold::{Claim, Counted, Hold, HoldMut};
use crate::memory::{Memory, Origin};

/// Elements of one dtype, on any device.
///
/// Clones and [views](Self::view) share the bytes, which go back to their pool when the last one
/// drops. Writing needs the only handle, and otherwise fails with `Error::Shared`.
///
/// The type parameter lets [`View`](crate::View) and [`ViewMut`](crate::ViewMut) share these
/// methods. A slice cannot outlive a write:
///
/// ```compile_fail,E0502
/// # use millpond_storage::Storage;
/// # let mut storage = Storage::from_vec(vec![1u8]).unwrap();
/// let seen = storage.as_slice::<u8>().unwrap();
/// storage.fill(0u8).unwrap();
/// assert_eq!(seen, [1]);
/// ```
#[derive(Clone)]
pub struct Storage<H = Counted> {
    pub(crate) hold: H,
    /// Bytes from the block's start. With `size` it stays inside the block, and is aligned.
    pub(crate) start: u64,
    pub(crate) size: u64,
    pub(crate) len: usize,
    pub(crate) dtype: DType,
}

impl Storage {
    /// The first `len` elements of `memory`, which are `size` bytes.
    #[inline]
    pub(crate) fn over(memory: Memory, size: u64, len: usize, dtype: DType) -> Self {
        Self { hold: Counted(Arc::new(memory)), start: 0, size, len, dtype }
    }

    /// How many clones and views share the bytes, this one included.
    pub fn ref_count(&self) -> usize {
        Arc::strong_count(&self.hold.0)
    }

    /// Whether this is the only handle.
    pub fn is_unique(&self) -> bool {
        self.ref_count() == 1
    }

    /// Copy-on-write: if this is shared or read-only, replaces it with a copy of its own elements.
    pub fn make_mut(&mut self) -> Result<&mut Self> {
        // Unlike a look at the count, a claim comes after the reads of handles on other threads.
        if self.hold.claim(self.start).is_err() {
            *self = self.deep_copy()?;
        }
        Ok(self)
    }
}

impl<H: Hold> Storage<H> {
    /// Its length in elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its length in bytes.
    pub fn size_bytes(&self) -> u64 {
        self.size
    }

    /// How many elements there are from its first to the end of its block, which a view keeps alive.
    pub fn capacity(&self) -> usize {
        let blocks =
            (self.hold.memory().block.size() - self.start) / u64::from(self.dtype.block_bytes());
        blocks as usize * self.dtype.block_len() as usize
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> &Arc<dyn Backend> {
        self.hold.memory().block.allocator().backend()
    }

    /// The stream that it was made on, where its transfers run.
    pub fn stream(&self) -> Stream {
        self.hold.memory().block.stream()
    }

    /// Its first element as kernels see it, on a device that has addresses.
    pub fn address(&self) -> Option<u64> {
        self.hold.memory().block.address()?.checked_add(self.start)
    }

    /// Its first element, where the host can reach it. This waits for nothing.
    pub fn host_ptr(&self) -> Option<NonNull<u8>> {
        let first = self.hold.memory().block.host()?;
        NonNull::new(first.as_ptr().wrapping_add(self.start as usize))
    }

    /// Whether the last handle frees the memory. Only foreign memory with no deleter is not owned.
    pub fn is_owned(&self) -> bool {
        !matches!(self.hold.memory().origin, Origin::Foreign { owned: false, .. })
    }

    /// Whether the memory's owner forbids writes, or a fork has shared some of its elements.
    pub fn is_read_only(&self) -> bool {
        self.hold.memory().is_read_only(self.start)
    }

    /// Says that work on `stream` may touch the memory, which is then not reused or deleted until
    /// that work has finished. To order streams as well, use a [span](Self::span).
    pub fn mark_used(&self, stream: Stream) -> Result<()> {
        let memory = self.hold.memory();
        memory.block.allocator().mark_used(&memory.block, stream)
    }

    /// Its bytes, for a back end's wrappers to read.
    #[inline]
    pub fn span(&self) -> Result<Span<'_>> {
        let memory = self.hold.memory();
        // SAFETY: the allocator made the block, and constructors initialise our bytes. A write
        // needs an exclusive borrow of the only handle that reaches them.
        unsafe { Span::new(&**memory.block.allocator(), &memory.block) }
            .slice(self.start, self.size)
    }

    /// A copy in the same pool, on the same stream. Foreign memory has no pool, so its copy comes
    /// straight from its device. For a label or a larger alignment, use [`StorageBuilder::copy_of`].
    pub fn deep_copy(&self) -> Result<Storage> {
        StorageBuilder::new(self.hold.memory().home()).stream(self.stream()).copy_of(self)
    }

    /// A copy in `allocator`, which may be on another device.
    pub fn copy_to(&self, allocator: impl ToAllocator) -> Result<Storage> {
        Storage::builder(allocator).copy_of(self)
    }
}

impl<H: HoldMut> Storage<H> {
    /// Its bytes, for a back end's wrappers to write.
    #[inline]
    pub fn span_mut(&mut self) -> Result<SpanMut<'_>> {
        self.hold.claim(self.start)?;
        let memory = self.hold.memory();
        // SAFETY: as in `span`, and the claim proves that nothing else reaches our bytes.
        unsafe { SpanMut::new(&**memory.block.allocator(), &memory.block) }
            .slice(self.start, self.size)
    }
}

impl<H: Hold> fmt::Debug for Storage<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage")
            .field("dtype", &format_args!("{}", self.dtype))
            .field("len", &self.len)
            .field("device", &self.device().facts().name)
            .finish_non_exhaustive()
    }
}

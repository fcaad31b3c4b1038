//! Making storage in an allocator.

use std::sync::Arc;

use millpond_alloc_core::{
    Allocator, Block, DType, Element, Label, Request, Result, Stream, ToAllocator, shape_len,
};

use crate::Storage;
use crate::hold::Hold;
use crate::memory::{Memory, Origin};

impl Storage {
    /// Starts storage with a stream, label, alignment or hint of its own.
    #[inline]
    pub fn builder(allocator: impl ToAllocator) -> StorageBuilder {
        StorageBuilder::new(allocator.to_allocator())
    }

    /// A dense tensor's worth of zero bytes.
    #[inline]
    pub fn zeros(allocator: impl ToAllocator, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::builder(allocator).zeros(shape, dtype)
    }

    /// As [`zeros`](Self::zeros), without the fill.
    ///
    /// # Safety
    /// No element is read, copied or borrowed as a slice before it is written. Safe code cannot
    /// call this:
    ///
    /// ```compile_fail,E0133
    /// # use millpond_alloc_core::{DType, ToAllocator};
    /// fn peek(pool: impl ToAllocator) {
    ///     let _ = millpond_storage::Storage::uninit(pool, &[8], DType::U8);
    /// }
    /// ```
    #[inline]
    pub unsafe fn uninit(
        allocator: impl ToAllocator,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Self::builder(allocator).uninit(shape, dtype) }
    }

    /// A copy of `values`.
    pub fn from_slice<T: Element>(allocator: impl ToAllocator, values: &[T]) -> Result<Self> {
        Self::builder(allocator).from_slice(values)
    }

    /// A copy of `bytes`, which are whole elements or blocks of `dtype`.
    pub fn from_bytes(allocator: impl ToAllocator, bytes: &[u8], dtype: DType) -> Result<Self> {
        Self::builder(allocator).from_bytes(bytes, dtype)
    }
}

/// Says how storage is to be allocated. Start from [`Storage::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StorageBuilder {
    allocator: Arc<dyn Allocator>,
    request: Request,
}

impl StorageBuilder {
    #[inline]
    pub(crate) fn new(allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator, request: Request::new(0) }
    }

    /// Sets the stream that will use it.
    pub fn stream(self, stream: Stream) -> Self {
        Self { request: self.request.stream(stream), ..self }
    }

    /// Names it in reports.
    pub fn label(self, label: impl Into<Label>) -> Self {
        Self { request: self.request.label(label), ..self }
    }

    /// Aligns it to a power of two. The dtype's and the device's alignments apply if larger.
    pub fn align(self, align: u64) -> Self {
        Self { request: self.request.align(align), ..self }
    }

    /// Hints that it will outlive the blocks around it.
    pub fn long_lived(self) -> Self {
        Self { request: self.request.long_lived(), ..self }
    }

    /// As [`Storage::zeros`].
    #[inline]
    pub fn zeros(self, shape: &[usize], dtype: DType) -> Result<Storage> {
        self.make(shape_len(shape)?, dtype, |pool, request| pool.allocate_zeroed(request))
    }

    /// As [`Storage::uninit`].
    ///
    /// # Safety
    /// No element is read, copied or borrowed as a slice before it is written.
    #[inline]
    pub unsafe fn uninit(self, shape: &[usize], dtype: DType) -> Result<Storage> {
        self.make(shape_len(shape)?, dtype, allocate)
    }

    /// As [`Storage::from_slice`].
    pub fn from_slice<T: Element>(self, values: &[T]) -> Result<Storage> {
        self.from_bytes(bytemuck::cast_slice(values), T::DTYPE)
    }

    /// As [`Storage::from_bytes`].
    pub fn from_bytes(self, bytes: &[u8], dtype: DType) -> Result<Storage> {
        let mut made = self.make(dtype.len_for(bytes.len() as u64)?, dtype, allocate)?;
        made.span_mut()?.write(bytes)?;
        Ok(made)
    }

    /// A copy of `source`, which may be on another device.
    pub fn copy_of(self, source: &Storage<impl Hold>) -> Result<Storage> {
        let mut made = self.make(source.len, source.dtype, allocate)?;
        made.copy_from(source)?;
        Ok(made)
    }

    /// Storage over the block that `take` gets from the allocator. The caller initialises it.
    #[inline]
    pub(crate) fn make(
        self,
        len: usize,
        dtype: DType,
        take: impl FnOnce(&dyn Allocator, &Request) -> Result<Block>,
    ) -> Result<Storage> {
        let Self { allocator, mut request } = self;
        request.size = dtype.bytes_for(len)?;
        request.align = request.checked_align(dtype.align())?;
        let block = take(&*allocator, &request)?;
        let memory = Memory::new(allocator, block, Origin::Allocated);
        Ok(Storage::over(memory, request.size, len, dtype))
    }
}

#[inline]
pub(crate) fn allocate(allocator: &dyn Allocator, request: &Request) -> Result<Block> {
    allocator.allocate(request)
}

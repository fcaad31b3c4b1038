//! Buffers with one owner and a static element type.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

use bytemuck::Pod;
use millpond_alloc_core::{Element, Error, Loan, Result, Reuse, ToAllocator};

use crate::access::same_dtype;
use crate::any::forward_to;
use crate::{AnyBuffer, Storage};

/// Values of `T` on any device, which go back to their pool on drop.
///
/// [`AnyBuffer`] gives its length, spans and views. It cannot be cloned, or used as another type:
///
/// ```compile_fail,E0308
/// fn confuse(mut buffer: millpond_storage::Buffer<f32>) {
///     buffer.write(&[1i32]).unwrap();
/// }
/// ```
#[derive(Debug)]
pub struct Buffer<T> {
    storage: Storage,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros.
    pub fn zeros(allocator: impl ToAllocator, len: usize) -> Result<Self> {
        let shape = [len, T::DTYPE.block_len() as usize];
        Self::from_storage(Storage::zeros(allocator, &shape, T::DTYPE)?)
    }

    /// A copy of `values`.
    pub fn from_slice(allocator: impl ToAllocator, values: &[T]) -> Result<Self> {
        Self::from_storage(Storage::from_slice(allocator, values)?)
    }

    /// Takes over storage of `T`'s dtype. It is copied only if it is shared or read-only.
    pub fn from_storage(mut storage: Storage) -> Result<Self> {
        same_dtype(storage.dtype(), T::DTYPE)?;
        storage.make_mut()?;
        Ok(Self { storage, element: PhantomData })
    }

    /// Makes it shareable, without a copy.
    pub fn into_storage(self) -> Storage {
        self.storage
    }

    /// Copies its values to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.storage.to_vec()
    }

    /// Overwrites its values from a slice of the same length.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.storage.write(values)
    }

    /// As [`Storage::as_slice`].
    pub fn as_slice(&self) -> Result<&[T]> {
        self.storage.as_slice()
    }

    /// As [`Storage::as_mut_slice`].
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.storage.as_mut_slice()
    }
}

impl<T: Element + Debug> AnyBuffer for Buffer<T> {
    forward_to!(storage);
}

/// A [`Buffer`] in plain host memory, which derefs to a slice.
///
/// A deref cannot fail, so this refuses any device that queues work, and `bool`, which a write
/// through a span could spoil. [`Buffer::as_slice`] serves those. Nor can its pool pause while it
/// lives.
///
/// ```compile_fail,E0277
/// fn flags(pool: impl millpond_alloc_core::ToAllocator) {
///     let _ = <millpond_storage::HostBuffer<_>>::from_slice(pool, &[true]);
/// }
/// ```
#[derive(Debug)]
pub struct HostBuffer<T> {
    /// Before the buffer, so that it drops first.
    loan: Loan,
    buffer: Buffer<T>,
}

impl<T: Element + Pod> HostBuffer<T> {
    /// `len` zeros.
    pub fn zeros(allocator: impl ToAllocator, len: usize) -> Result<Self> {
        Self::from_storage(Buffer::<T>::zeros(allocator, len)?.storage)
    }

    /// A copy of `values`.
    pub fn from_slice(allocator: impl ToAllocator, values: &[T]) -> Result<Self> {
        Self::from_storage(Storage::from_slice(allocator, values)?)
    }

    /// As [`Buffer::from_storage`].
    pub fn from_storage(storage: Storage) -> Result<Self> {
        let facts = storage.device().facts();
        if !facts.host_access || facts.reuse != Reuse::Immediate {
            let why = format!("{} is not plain host memory; use a `Buffer` there", facts.name);
            return Err(Error::Unsupported(why));
        }
        let buffer = Buffer::from_storage(storage)?;
        buffer.as_slice()?;
        // SAFETY: the block stays ours until the loan has been dropped.
        let loan = unsafe { Loan::new(buffer.storage.hold.0.block.location()) }?;
        Ok(Self { loan, buffer })
    }

    /// Makes it shareable, without a copy.
    pub fn into_storage(self) -> Storage {
        drop(self.loan);
        self.buffer.storage
    }

    /// The slice that `from_storage` found to be reachable and aligned.
    fn parts(&self) -> (*mut T, usize) {
        let storage = &self.buffer.storage;
        let first = storage.host_ptr().map_or(NonNull::dangling(), NonNull::cast);
        (first.as_ptr(), storage.size_bytes() as usize / size_of::<T>())
    }
}

impl<T: Element + Pod> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let (first, len) = self.parts();
        // SAFETY: the memory is ours alone, its device queues no work, and any bytes are a `T`.
        unsafe { slice::from_raw_parts(first, len) }
    }
}

impl<T: Element + Pod> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let (first, len) = self.parts();
        // SAFETY: as in `deref`, and the memory is writable and borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(first, len) }
    }
}

impl<T: Element + Debug> AnyBuffer for HostBuffer<T> {
    forward_to!(buffer.storage);
}

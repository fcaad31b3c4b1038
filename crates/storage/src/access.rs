//! Typed reads and writes. This is the one place where bytes become Rust values.

use std::slice;

use millpond_alloc_core::{DType, Element, Error, Result};

use crate::Storage;
use crate::hold::{Hold, HoldMut};
use crate::view::misaligned;

/// The most host memory that a fill stages at once.
const FILL_CHUNK: u64 = 256 << 10;

impl<H: Hold> Storage<H> {
    /// Copies its elements to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        same_dtype(self.dtype, T::DTYPE)?;
        let count = self.size / size_of::<T>() as u64;
        let zeroed = usize::try_from(count).ok().map(bytemuck::try_zeroed_vec::<T>);
        let mut values = zeroed.and_then(Result::ok).ok_or(Error::DeviceFull(self.size))?;
        // SAFETY: if the bytes turn out not to be valid, the values are dropped unread.
        let bytes = unsafe { bytes_mut(&mut values) };
        self.span()?.read(bytes)?;
        valid::<T>(bytes)?;
        Ok(values)
    }

    /// Copies its elements into a slice of the same length.
    pub fn read<T: Element>(&self, into: &mut [T]) -> Result<()> {
        self.matches(into)?;
        if T::DTYPE == DType::Bool {
            // The caller's slice must not hold a bad byte even after an error.
            into.copy_from_slice(&self.to_vec()?);
            return Ok(());
        }
        // SAFETY: any bytes are valid for every other element type.
        self.span()?.read(unsafe { bytes_mut(into) })
    }

    /// Copies its bytes to the host, whatever its dtype.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.reinterpret(DType::U8)?.to_vec()
    }

    /// Its elements themselves, where the host can reach them, once their streams are done.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        same_dtype(self.dtype, T::DTYPE)?;
        let bytes = self.span()?.into_host_slice()?;
        let count = castable::<T>(bytes)?;
        // SAFETY: the bytes are aligned, and are `count` valid values.
        Ok(unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), count) })
    }

    fn matches<T: Element>(&self, values: &[T]) -> Result<()> {
        same_dtype(self.dtype, T::DTYPE)?;
        self.same_len(self.dtype.len_for(size_of_val(values) as u64)?)
    }

    fn same_len(&self, other: usize) -> Result<()> {
        if other == self.len {
            return Ok(());
        }
        Err(Error::Length(format!("lengths differ: {} elements here and {other} there", self.len)))
    }
}

impl<H: HoldMut> Storage<H> {
    /// Overwrites its elements from a slice of the same length.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.matches(values)?;
        self.span_mut()?.write(bytemuck::cast_slice(values))
    }

    /// Sets every element to `value`.
    pub fn fill<T: Element>(&mut self, value: T) -> Result<()> {
        same_dtype(self.dtype, T::DTYPE)?;
        let mut span = self.span_mut()?;
        let pattern = bytemuck::bytes_of(&value);
        if pattern.iter().all(|&byte| byte == pattern[0]) {
            return span.fill(pattern[0]);
        }
        let size = span.len();
        let chunk = pattern.repeat((size.min(FILL_CHUNK) as usize / pattern.len()).max(1));
        let mut done = size.min(chunk.len() as u64);
        span.reborrow_mut().slice(0, done)?.write(&chunk[..done as usize])?;
        // The rest doubles on the device, so that only one chunk crosses the bus.
        while done < size {
            let len = done.min(size - done);
            let (head, tail) = span.reborrow_mut().split_at(done)?;
            tail.slice(0, len)?.copy_from(&head.into_span().slice(0, len)?)?;
            done += len;
        }
        Ok(())
    }

    /// Overwrites its elements with those of `source`, which may be on another device.
    pub fn copy_from(&mut self, source: &Storage<impl Hold>) -> Result<()> {
        same_dtype(self.dtype, source.dtype)?;
        self.same_len(source.len)?;
        self.span_mut()?.copy_from(&source.span()?)
    }

    /// As [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        same_dtype(self.dtype, T::DTYPE)?;
        let bytes = self.span_mut()?.into_host_slice_mut()?;
        let count = castable::<T>(bytes)?;
        // SAFETY: the bytes are aligned, and are `count` valid values. A `T` has no padding.
        Ok(unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) })
    }
}

#[inline]
pub(crate) fn same_dtype(actual: DType, asked: DType) -> Result<()> {
    if actual == asked {
        Ok(())
    } else {
        Err(Error::WrongDType { actual: actual.name(), asked: asked.name() })
    }
}

/// How many values the bytes hold, if they can be borrowed as such.
fn castable<T: Element>(bytes: &[u8]) -> Result<usize> {
    if !bytes.as_ptr().cast::<T>().is_aligned() {
        return Err(misaligned(bytes.as_ptr().addr() as u64, T::DTYPE, align_of::<T>() as u64));
    }
    valid::<T>(bytes).map(|()| bytes.len() / size_of::<T>())
}

/// Kernels and spans may write any byte, so bools are checked on the way out.
fn valid<T: Element>(bytes: &[u8]) -> Result<()> {
    if T::DTYPE == DType::Bool
        && let Some(index) = bytes.iter().position(|&byte| byte > 1)
    {
        let why = format!("element {index} is {}, which is no bool; read it as u8", bytes[index]);
        return Err(Error::Invalid(why));
    }
    Ok(())
}

/// # Safety
/// The values are not used again unless the bytes are valid for them.
unsafe fn bytes_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: an element has no padding, and the caller answers for what is written.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}

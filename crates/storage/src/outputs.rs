//! The result of an operation: the pool that it belongs in, and writing it once with no fill.

use std::sync::Arc;

use millpond_alloc_core::{Allocator, Element, Error, Result, SpanMut, ToAllocator};

use crate::builder::allocate;
use crate::hold::Hold;
use crate::{Storage, StorageBuilder};

/// The most host memory that is staged at once, for a device that the host cannot reach.
const CHUNK: usize = 1 << 20;

impl<H: Hold> Storage<H> {
    /// The allocator that it came from, where results made from it belong.
    ///
    /// Foreign memory has none unless it was [given one](Storage::set_allocator), and gives one that takes memory straight from its device.
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        self.hold.memory().home()
    }
}

impl Storage {
    /// The values of an iterator. Where the host can reach the memory, each is written in place,
    /// with no fill before it and no copy after.
    ///
    /// ```
    /// # use millpond_storage::Storage;
    /// # let input = Storage::from_vec(vec![-1.0f32, 2.0])?;
    /// let values = input.as_slice::<f32>()?.iter().map(|x| x.max(0.0));
    /// let output = Storage::from_iter(input.allocator(), values)?;
    /// assert_eq!(output.to_vec::<f32>()?, [0.0, 2.0]);
    /// # Ok::<(), millpond_alloc_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for any allocation, and `Error::Length` if the iterator ends before its stated length.
    pub fn from_iter<T: Element>(
        allocator: impl ToAllocator,
        values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    ) -> Result<Self> {
        Self::builder(allocator).from_iter(values)
    }
}

impl StorageBuilder {
    /// As [`Storage::from_iter`].
    pub fn from_iter<T: Element>(
        self,
        values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    ) -> Result<Storage> {
        let values = values.into_iter();
        let count = values.len();
        let size = (count as u64).checked_mul(size_of::<T>() as u64);
        let size = size.ok_or_else(|| Error::Length(format!("{count} values overflow a size")))?;
        let mut made = self.make(T::DTYPE.len_for(size)?, T::DTYPE, allocate)?;
        // An iterator may lie about its length, and no unwritten byte may be handed out.
        match write_each(made.span_mut()?, values.take(count))? {
            written if written == count => Ok(made),
            written => Err(Error::Length(format!("the iterator gave {written} of {count} values"))),
        }
    }
}

/// Writes values from the start of `span` until either ends, and returns how many.
fn write_each<T: Element>(mut span: SpanMut<'_>, values: impl Iterator<Item = T>) -> Result<usize> {
    let each = size_of::<T>().max(1);
    let mut values = values.take(span.len() as usize / each);
    let mut written = 0;
    if let Some(start) = span.host().filter(|_| span.backend().facts().host_access) {
        span.synchronize()?;
        for value in values {
            // SAFETY: the span is exclusive host memory with no work queued on it, and `take`
            // keeps the index inside it.
            unsafe { start.cast::<T>().add(written).write_unaligned(value) };
            written += 1;
        }
        return Ok(written);
    }
    let mut staged = Vec::new();
    loop {
        staged.clear();
        staged.extend(values.by_ref().take(CHUNK.div_ceil(each)));
        if staged.is_empty() {
            return Ok(written);
        }
        let bytes: &[u8] = bytemuck::cast_slice(&staged);
        let start = written as u64 * each as u64;
        span.reborrow_mut().slice(start, bytes.len() as u64)?.write(bytes)?;
        written += staged.len();
    }
}

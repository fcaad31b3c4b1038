//! Parts of a storage, and the same bytes under another dtype. Nothing here copies.

use std::ops::{Bound, RangeBounds};

use millpond_alloc_core::{DType, Error, Result, SpanMut};

use crate::Storage;
use crate::hold::{Borrowed, Exclusive, Hold, HoldMut};

/// Elements borrowed for reading, with every reading method of [`Storage`] and no other:
///
/// ```compile_fail,E0599
/// fn write(mut view: millpond_storage::View<'_>) {
///     view.fill(0u8).unwrap();
/// }
/// ```
pub type View<'a> = Storage<Borrowed<'a>>;

/// Elements borrowed for writing, with the reading and writing methods of [`Storage`].
///
/// Its parent cannot be used or cloned while it lives:
///
/// ```compile_fail,E0502
/// # use millpond_storage::Storage;
/// # let mut storage = Storage::from_vec(vec![1u8]).unwrap();
/// let mut part = storage.view_mut(..).unwrap();
/// let other = storage.clone();
/// part.fill(0u8).unwrap();
/// ```
///
/// Nor can it be cloned itself:
///
/// ```compile_fail,E0277
/// fn alias(part: millpond_storage::ViewMut<'_>) -> impl Clone {
///     part
/// }
/// ```
pub type ViewMut<'a> = Storage<Exclusive<'a>>;

impl<H: Hold> Storage<H> {
    /// The elements in `range`, which for a quantised dtype must be whole blocks.
    ///
    /// A view of `Storage` is another `Storage` that shares the bytes; others give a [`View`].
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Storage<H::Shared<'_>>> {
        self.held_by(self.hold.share()).narrow(range)
    }

    /// A view of the same bytes as another dtype, whose size and alignment they must fit.
    pub fn reinterpret(&self, dtype: DType) -> Result<Storage<H::Shared<'_>>> {
        self.held_by(self.hold.share()).retype(dtype)
    }

    pub(crate) fn borrowed(&self) -> View<'_> {
        self.held_by(Borrowed(self.hold.memory()))
    }

    fn held_by<G>(&self, hold: G) -> Storage<G> {
        Storage { hold, start: self.start, size: self.size, len: self.len, dtype: self.dtype }
    }

    fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough for one past `usize::MAX`.
        let from = match range.start_bound() {
            Bound::Included(&from) => from as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let to = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&to) => to as u128,
            Bound::Unbounded => from.max(self.len as u128),
        };
        if from > to {
            return Err(Error::Invalid(format!("the range {from}..{to} runs backwards")));
        }
        if to > self.len as u128 {
            let clamp = |count| u64::try_from(count).unwrap_or(u64::MAX);
            let (start, len) = (clamp(from), clamp(to - from));
            return Err(Error::OutOfBounds { start, len, bound: self.len as u64 });
        }
        let len = (to - from) as usize;
        let start = self.start + self.dtype.bytes_for(from as usize)?;
        Ok(Self { start, size: self.dtype.bytes_for(len)?, len, ..self })
    }

    pub(crate) fn retype(self, dtype: DType) -> Result<Self> {
        let len = dtype.len_for(self.size)?;
        let position = self.address().unwrap_or_else(|| self.region_offset());
        if !position.is_multiple_of(dtype.align()) {
            return Err(misaligned(position, dtype, dtype.align()));
        }
        Ok(Self { len, dtype, ..self })
    }

    pub(crate) fn region_offset(&self) -> u64 {
        self.hold.memory().block.location().map_or(0, |at| at.offset) + self.start
    }
}

impl<H: Hold> Storage<H> {
    /// Borrows the elements in `range` for a kernel that writes them in place, although there are other
    /// handles. Later users of any handle are ordered after that work, on whatever stream.
    ///
    /// # Safety
    /// While the view lasts, nothing else touches these elements, except work that was queued before.
    /// No slice or span of them that was taken before is used afterwards.
    pub unsafe fn view_mut_unchecked(&self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_>> {
        let Storage { start, size, len, dtype, .. } = self.borrowed().narrow(range)?;
        let memory = self.hold.memory();
        if memory.is_read_only(start) {
            return Err(Error::ReadOnly);
        }
        // SAFETY: no byte is touched. This tells the block that its other parts may be in use meanwhile.
        unsafe { SpanMut::new(&**memory.block.allocator(), &memory.block) }.split_at(size)?;
        Ok(Storage { hold: Exclusive(memory), start, size, len, dtype })
    }
}

impl<H: HoldMut> Storage<H> {
    /// Borrows the elements in `range` for writing.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_>> {
        let Storage { start, size, len, dtype, .. } = self.borrowed().narrow(range)?;
        self.hold.claim(start)?;
        Ok(Storage { hold: Exclusive(self.hold.memory()), start, size, len, dtype })
    }

    /// Borrows the elements before `mid` and those from it, so that both can be written at once.
    pub fn split_at_mut(&mut self, mid: usize) -> Result<(ViewMut<'_>, ViewMut<'_>)> {
        let mut whole = self.lend()?;
        let head = whole.held_by(Exclusive(whole.hold.0)).narrow(..mid)?;
        // This tells the block that its parts may get separate writers.
        whole.span_mut()?.split_at(head.size)?;
        Ok((head, whole.narrow(mid..)?))
    }

    /// As [`reinterpret`](Self::reinterpret), for writing.
    pub fn reinterpret_mut(&mut self, dtype: DType) -> Result<ViewMut<'_>> {
        self.lend()?.retype(dtype)
    }

    fn lend(&mut self) -> Result<ViewMut<'_>> {
        self.hold.claim(self.start)?;
        Ok(self.held_by(Exclusive(self.hold.memory())))
    }
}

pub(crate) fn misaligned(position: u64, dtype: DType, align: u64) -> Error {
    Error::Invalid(format!("bytes at {position:#x} are not aligned to {align}, as {dtype} needs"))
}

//! The part of a buffer that a kernel is given, and where its elements lie in that part.

use millpond_alloc_core::{Bytes, DType, Error, Result};
use wgpu::{BindGroupEntry, BindingResource, Buffer, BufferBinding, BufferSize};

use crate::gpu::WORD;

/// Elements that an [`Encoder`](crate::Encoder) may use. It is good for that encoder only.
///
/// wgpu binds from aligned offsets, in whole words. So the bound range may begin before a view's
/// elements and end up to 3 bytes after them. **A kernel must keep to [`len`](Self::len) elements
/// from [`element_offset`](Self::element_offset)**, which is zero for a whole storage. Bytes past
/// a storage's end are not cleared, and may be an earlier one's.
#[derive(Clone, Debug)]
pub struct Binding {
    pub(crate) buffer: Buffer,
    /// The elements, in bytes of the buffer.
    pub(crate) start: u64,
    pub(crate) size: u64,
    pub(crate) dtype: DType,
    pub(crate) alignment: u64,
    /// The largest binding, a multiple of the alignment.
    pub(crate) limit: u64,
}

impl Binding {
    /// How many elements it has.
    pub fn len(&self) -> u64 {
        self.elements(self.size)
    }

    /// Whether it has no elements. A placeholder is then bound, since an empty range cannot be.
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Bytes from the start of the bound range to the first element.
    pub fn byte_offset(&self) -> u64 {
        self.start % self.alignment
    }

    /// Elements from the start of the bound range to the first one.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] if that is not whole, as for some views of quantised blocks.
    pub fn element_offset(&self) -> Result<u64> {
        let bytes = self.byte_offset();
        if !bytes.is_multiple_of(self.unit()) {
            return Err(Error::Length(format!(
                "the view starts {bytes} bytes into its binding, which is not whole elements of \
                 {}; use `byte_offset`",
                self.dtype
            )));
        }
        Ok(self.elements(bytes))
    }

    /// The buffer and the range to bind.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] if the range is past the device's limit; bind its
    /// [`chunks`](Self::chunks) then.
    ///
    /// # Safety
    ///
    /// The handle reaches the whole buffer, with other owners' bytes. Use it only in this
    /// binding's encoder, touch only its elements, and write them only if it was bound for that.
    /// Never destroy it.
    pub unsafe fn range(&self) -> Result<BufferBinding<'_>> {
        if self.byte_offset() + self.size > self.limit {
            return Err(Error::Length(format!(
                "cannot bind {} at once, since the device's limit is {}; bind its `chunks`",
                Bytes(self.byte_offset() + self.size),
                Bytes(self.limit)
            )));
        }
        let size = if self.is_empty() { self.buffer.size() } else { self.size };
        Ok(covering(&self.buffer, self.start, size, self.alignment))
    }

    /// Its [`range`](Self::range), as entry number `binding` of a bind group.
    ///
    /// # Safety
    ///
    /// As for [`range`](Self::range).
    pub unsafe fn entry(&self, binding: u32) -> Result<BindGroupEntry<'_>> {
        // SAFETY: the caller's promise is passed on.
        Ok(BindGroupEntry { binding, resource: BindingResource::Buffer(unsafe { self.range() }?) })
    }

    /// Its elements in order, as bindings that each fit the device's limit. If it starts at an
    /// aligned offset, so do they, and then equal lengths of one dtype are divided alike.
    pub fn chunks(&self) -> impl Iterator<Item = Self> + use<> {
        let (mut rest, unit) = (self.clone(), self.unit());
        // The least that is both whole elements and aligned. The alignment is a power of two.
        let step = unit * (self.alignment >> unit.trailing_zeros()).max(1);
        std::iter::from_fn(move || {
            let room = rest.limit - rest.byte_offset();
            let grain = if rest.byte_offset() == 0 && step <= room { step } else { unit };
            let size = if rest.size <= room { rest.size } else { (room - room % grain).max(unit) };
            let chunk = Self { size, ..rest.clone() };
            rest.start += size;
            rest.size -= size;
            (size != 0).then_some(chunk)
        })
    }

    fn unit(&self) -> u64 {
        self.dtype.block_bytes().into()
    }

    fn elements(&self, bytes: u64) -> u64 {
        bytes / self.unit() * u64::from(self.dtype.block_len())
    }
}

/// The smallest range that wgpu can bind around `len` bytes, which is not zero.
pub(crate) fn covering(buffer: &Buffer, start: u64, len: u64, alignment: u64) -> BufferBinding<'_> {
    let lead = start % alignment;
    let size = BufferSize::new((lead + len).next_multiple_of(WORD));
    BufferBinding { buffer, offset: start - lead, size }
}

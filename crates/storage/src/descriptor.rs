//! Storage as plain data, for kernels and C.

use std::ffi::c_void;
use std::ptr;

use crate::Storage;
use crate::hold::Hold;

/// Where a storage's elements are. It keeps nothing alive, and orders no stream.
///
/// Its fields keep their offsets, but more may follow them, so pass it on by pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct Descriptor {
    /// The first element as kernels see it, or 0 on a device with no addresses.
    pub address: u64,
    /// Bytes from the start of the native allocation to the first element.
    pub offset: u64,
    /// Elements.
    pub len: u64,
    /// Bytes.
    pub size_bytes: u64,
    /// The number of the storage's stream.
    pub stream: u64,
    /// The dtype's `code`.
    pub dtype: u32,
    /// Elements in a quantisation block, or 1.
    pub block_len: u32,
    /// Bytes in a quantisation block, or in an element.
    pub block_bytes: u32,
    /// 1 if the memory's owner forbids writes, or 0.
    pub read_only: u32,
    /// The first element as the host sees it, or null.
    pub host: *mut c_void,
}

impl<H: Hold> Storage<H> {
    /// Describes it for a kernel or for C.
    pub fn descriptor(&self) -> Descriptor {
        Descriptor {
            address: self.address().unwrap_or(0),
            offset: self.region_offset(),
            len: self.len as u64,
            size_bytes: self.size,
            stream: self.stream().id(),
            dtype: self.dtype.code(),
            block_len: self.dtype.block_len(),
            block_bytes: self.dtype.block_bytes(),
            read_only: self.is_read_only().into(),
            host: self.host_ptr().map_or(ptr::null_mut(), |first| first.as_ptr().cast()),
        }
    }
}

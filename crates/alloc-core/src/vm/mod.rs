//! Virtual memory: the calls that a back end offers, and the one page table over them.

mod mode;
mod pausing;
mod sleep;
mod table;

pub use mode::PagingMode;
pub use pausing::{Keep, Pausing};
pub use sleep::{Run, Sleep, Sleeper, pausing};
pub use table::PageTable;

use crate::{Error, Location, Region, Result};

/// Memory that has no address of its own, as CUDA's `CUmemGenericAllocationHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handle {
    /// The driver's number for it.
    pub id: u64,
    /// Its bytes, a whole number of pages.
    pub size: u64,
}

impl Handle {
    /// Names `size` bytes.
    pub const fn new(id: u64, size: u64) -> Self {
        Self { id, size }
    }
}

/// Virtual memory: address ranges, and memory that is put behind them and taken away.
///
/// Each method is at most one driver call, and changes nothing if it fails. The caller remembers
/// what is mapped where. Offsets and sizes are multiples of the page size, and sizes are not zero.
///
/// A GPU's memory comes in handles, each of which is mapped whole, at any number of addresses.
/// [Anonymous](Self::is_anonymous) memory, as an operating system gives it, has one address, and
/// can be divided at any page.
///
/// # Safety
/// Once a mapping is accessible it is valid memory, until it is unmapped or its range is released.
/// It shares its bytes with the other mappings of its handle, and with nothing else.
pub unsafe trait Paging: Send + Sync {
    /// Bytes in a page: a power of two, and at least the device's alignment.
    fn page_size(&self) -> u64;

    /// Whether a [`Handle`] is a mere count of bytes. It is then mapped once and needs no
    /// `set_access`, and `unmap`, `remap` and `destroy` may be given any whole pages of it.
    fn is_anonymous(&self) -> bool {
        false
    }

    /// The most addresses that a pool should now reserve ahead of its needs.
    fn range_size(&self) -> u64 {
        u64::MAX
    }

    /// What a pool needs in order to pause, if the device has it.
    fn pausing(&self) -> Option<&dyn Pausing> {
        None
    }

    /// Reserves `size` bytes of addresses, aligned to a page, with no memory behind them.
    /// [`Backend::release`](crate::Backend::release) gives them back.
    fn reserve(&self, size: u64) -> Result<Region>;

    /// Takes `size` bytes of memory, or fails with [`Error::DeviceFull`].
    fn create(&self, size: u64) -> Result<Handle>;

    /// Puts all of `handle` at `at`.
    ///
    /// # Safety
    /// The handle is alive. The bytes lie in a range from [`reserve`](Self::reserve), and none of
    /// them is mapped.
    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()>;

    /// Lets the device read and write `len` bytes.
    ///
    /// # Safety
    /// They are whole mappings.
    unsafe fn set_access(&self, _at: Location<'_>, _len: u64) -> Result<()> {
        Ok(())
    }

    /// Takes the memory away from `len` bytes.
    ///
    /// # Safety
    /// They are one mapping, and neither the host nor queued work will touch them.
    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()>;

    /// Moves anonymous memory to other addresses. Its contents become unspecified.
    ///
    /// # Safety
    /// `from` is as for [`unmap`](Self::unmap), and `to` as for [`map`](Self::map).
    unsafe fn remap(&self, _from: Location<'_>, _to: Location<'_>, _len: u64) -> Result<()> {
        Err(Error::Unsupported("this device's memory moves by `map` and `unmap`".into()))
    }

    /// Gives the memory back to the system.
    ///
    /// # Safety
    /// The handle is alive, is not used again, and is mapped nowhere, unless the device is lost.
    unsafe fn destroy(&self, handle: Handle);
}

//! One native allocation, or one reserved address range.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

/// One native allocation or reserved address range of a back end.
///
/// Dropping it does not give the memory back: [`Backend::release`](crate::Backend::release) does.
pub struct Region {
    id: u64,
    size: u64,
    address: u64,
    host: Option<NonNull<u8>>,
    native: Box<dyn Any + Send + Sync>,
}

// SAFETY: the host pointer is only stored here; whoever dereferences it answers for that access.
unsafe impl Send for Region {}
// SAFETY: as above, and no method mutates through `&self`.
unsafe impl Sync for Region {}

impl Region {
    /// Describes `size` bytes. `native` is whatever the back end needs to find them again.
    pub fn new(size: u64, native: impl Any + Send + Sync) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { id, size, address: 0, host: None, native: Box::new(native) }
    }

    /// Sets the address of the first byte, as the device's kernels see it.
    #[must_use]
    pub fn with_address(mut self, address: u64) -> Self {
        self.address = address;
        self
    }

    /// Sets the host pointer to the first byte, which is also the address unless one was set.
    #[must_use]
    pub fn with_host(mut self, host: NonNull<u8>) -> Self {
        self.host = Some(host);
        if self.address == 0 {
            self.address = host.as_ptr().expose_provenance() as u64;
        }
        self
    }

    /// A number that no other region of this process has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The address of its first byte, on a device that has addresses.
    #[inline]
    pub fn address(&self) -> Option<u64> {
        (self.address != 0).then_some(self.address)
    }

    /// The host pointer to its first byte, where the host can reach it.
    #[inline]
    pub fn host(&self) -> Option<NonNull<u8>> {
        self.host
    }

    /// The value given to [`Region::new`], if it is a `T`.
    ///
    /// # Safety
    /// A native handle reaches the whole region. The caller must touch only bytes that it owns,
    /// and must not destroy the handle.
    pub unsafe fn native<T: Any>(&self) -> Option<&T> {
        self.native.downcast_ref()
    }

    /// Takes back the value given to [`Region::new`], if it is a `T`.
    pub fn into_native<T: Any>(self) -> Option<T> {
        self.native.downcast().ok().map(|native| *native)
    }

    /// The byte at `offset`.
    #[inline]
    pub fn at(&self, offset: u64) -> Location<'_> {
        Location { region: self, offset }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("id", &self.id)
            .field("size", &self.size)
            .field("address", &format_args!("{:#x}", self.address))
            .finish_non_exhaustive()
    }
}

/// A byte of a region. This, not an address, is how memory is named: wgpu has no addresses.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    /// The region.
    pub region: &'a Region,
    /// Bytes from its start.
    pub offset: u64,
}

impl Location<'_> {
    /// Its address, on a device that has addresses.
    #[inline]
    pub fn address(self) -> Option<u64> {
        self.region.address()?.checked_add(self.offset)
    }

    /// Its host pointer, where the host can reach it.
    #[inline]
    pub fn host(self) -> Option<NonNull<u8>> {
        NonNull::new(self.region.host?.as_ptr().wrapping_add(usize::try_from(self.offset).ok()?))
    }
}

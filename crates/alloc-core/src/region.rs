//! One native allocation, or one reserved address range.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{Error, Result};

/// One native allocation or reserved address range of a back end.
///
/// Dropping it does not give the memory back: [`Backend::release`](crate::Backend::release) does.
pub struct Region {
    id: u64,
    size: u64,
    address: u64,
    host: Option<NonNull<u8>>,
    native: Box<dyn Any + Send + Sync>,
    is_shared: bool,
    is_paused: AtomicBool,
    loans: AtomicU64,
}

// SAFETY: the host pointer is only stored here; whoever dereferences it answers for that access.
unsafe impl Send for Region {}
// SAFETY: as above, and only atomics change through `&self`.
unsafe impl Sync for Region {}

impl Region {
    /// Describes `size` bytes. `native` is whatever the back end needs to find them again.
    pub fn new(size: u64, native: impl Any + Send + Sync) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let (native, (is_shared, is_paused, loans)) = (Box::new(native), Default::default());
        Self { id, size, address: 0, host: None, native, is_shared, is_paused, loans }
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

    /// Says that another process may write it at any time, so that no span gives a slice of it.
    #[must_use]
    pub fn shared(mut self) -> Self {
        self.is_shared = true;
        self
    }

    /// Whether it is [shared](Self::shared).
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared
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

/// A region knows of a pause itself, so that a span sees one through any adaptor, with no call.
impl Region {
    /// Fails with [`Error::Paused`] while its pool has no memory behind it.
    #[inline]
    pub fn check_unpaused(&self) -> Result<()> {
        if self.is_paused.load(Ordering::SeqCst) { Err(Error::Paused) } else { Ok(()) }
    }

    /// Starts or ends a pause, and returns how many [loans](Loan) are out. It is for its pool alone.
    ///
    /// # Safety
    /// At the end of a pause, all its live blocks have their memory.
    #[doc(hidden)]
    pub unsafe fn set_paused(&self, is_paused: bool) -> u64 {
        self.is_paused.store(is_paused, Ordering::SeqCst);
        self.loans.load(Ordering::SeqCst)
    }
}

/// Keeps a block's pool from pausing, for a holder that reaches the bytes where it cannot fail.
#[derive(Debug)]
pub struct Loan(Option<NonNull<Region>>);

// SAFETY: the pointer stands for a `&Region`, which is `Send`.
unsafe impl Send for Loan {}
// SAFETY: as above, and it is `Sync`.
unsafe impl Sync for Loan {}

impl Loan {
    /// Fails with [`Error::Paused`] if the pool is paused already.
    ///
    /// # Safety
    /// `at` is in a live block, or is `None` for an empty one. The loan is dropped before the
    /// block is freed, or never.
    pub unsafe fn new(at: Option<Location<'_>>) -> Result<Self> {
        // A pause sets its flag and then counts loans, so one of the two sees the other.
        at.inspect(|at| _ = at.region.loans.fetch_add(1, Ordering::SeqCst));
        let loan = Self(at.map(|at| NonNull::from(at.region)));
        at.map_or(Ok(()), |at| at.region.check_unpaused()).map(|()| loan)
    }

    /// Takes up a loan again that was forgotten, so that it can be dropped.
    ///
    /// # Safety
    /// It was made for this place, and is taken up once.
    pub unsafe fn recover(at: Option<Location<'_>>) -> Self {
        Self(at.map(|at| NonNull::from(at.region)))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(region) = self.0 {
            // SAFETY: a region outlives its blocks.
            unsafe { region.as_ref() }.loans.fetch_sub(1, Ordering::SeqCst);
        }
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

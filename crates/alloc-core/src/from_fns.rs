//! An allocator made from a device and a foreign pair of functions.

use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Backend, Direct, Error, Facts, Paging, Region, Result, ToBackend};

impl Direct {
    /// Wraps a foreign allocator, such as `malloc` and `free` or `cudaMalloc` and `cudaFree`.
    /// `device` does everything else: copies, streams and fences.
    ///
    /// `allocate(size, align)` returns a pointer, or null when it has no room. It may ignore
    /// `align`, in which case it is asked for that much more, which the stats do not show.
    /// `free(pointer, size, align)` gets the same three values back, once no work can touch the
    /// bytes. Neither is called for size zero.
    ///
    /// To pool the foreign memory, build a pool on the result's
    /// [`backend`](crate::Allocator::backend).
    ///
    /// ```
    /// # use millpond_alloc_core::{AllocGuard, Direct, Request};
    /// unsafe extern "C" {
    ///     fn malloc(size: usize) -> *mut u8;
    ///     fn free(pointer: *mut u8);
    /// }
    /// let cpu = millpond_backend_cpu::open()?;
    /// // SAFETY: `malloc` gives host memory, which stays valid until `free`.
    /// let allocator =
    ///     unsafe { Direct::from_fns(cpu, |size, _| Ok(malloc(size)), |at, _, _| free(at)) };
    /// let block = AllocGuard::zeroed(&allocator, &Request::new(1000).align(4096))?;
    /// assert_eq!(block.address().map(|address| address % 4096), Some(0));
    /// # Ok::<(), millpond_alloc_core::Error>(())
    /// ```
    ///
    /// # Safety
    /// Each pointer is to `size` bytes that nothing else uses until `free`. They are memory of the
    /// kind that `device` describes, and `device` can reach them by their address alone, which
    /// rules out back ends that name memory by handle.
    pub unsafe fn from_fns(
        device: impl ToBackend,
        allocate: impl Fn(usize, usize) -> Result<*mut u8> + Send + Sync + 'static,
        free: impl Fn(*mut u8, usize, usize) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let device = device.to_backend();
        let mut facts = device.facts().clone();
        facts.fresh_is_zero = false;
        let missed = AtomicUsize::new(usize::MAX);
        Self::new(Arc::new(Foreign { device, facts, allocate, free, missed }))
    }
}

/// A device whose regions come from elsewhere.
struct Foreign<A, F> {
    device: Arc<dyn Backend>,
    facts: Facts,
    allocate: A,
    free: F,
    /// The least alignment that `allocate` has missed. From there up, slack is asked for at once.
    missed: AtomicUsize,
}

/// What `free` must be given.
struct Allocation {
    address: usize,
    size: usize,
    align: usize,
}

impl<A, F> fmt::Debug for Foreign<A, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Foreign").field("device", &self.device).finish_non_exhaustive()
    }
}

// A method that fell back to its default would skip the device's streams.
#[deny(clippy::missing_trait_methods)]
// SAFETY: `from_fns` vouches for the memory, `acquire` aligns it, and the rest is the device's.
unsafe impl<A, F> Backend for Foreign<A, F>
where
    A: Fn(usize, usize) -> Result<*mut u8> + Send + Sync + 'static,
    F: Fn(*mut u8, usize, usize) + Send + Sync + 'static,
{
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let too_large = || self.facts.too_large(size);
        if size == 0 || !align.is_power_of_two() {
            return Err(Error::Invalid(format!("no region has {size} bytes at alignment {align}")));
        }
        let len = usize::try_from(self.facts.padded(size)?).map_err(|_| too_large())?;
        let align = usize::try_from(align.max(self.facts.alignment)).map_err(|_| too_large())?;
        let mut slack = if align < self.missed.load(Ordering::Relaxed) { 0 } else { align };
        loop {
            let asked = len.checked_add(slack).ok_or_else(too_large)?;
            let start = NonNull::new((self.allocate)(asked, align)?);
            let start = start.ok_or(Error::DeviceFull(size))?.as_ptr();
            let skip = start.addr().wrapping_neg() % align;
            if let Some(first) = NonNull::new(start.wrapping_add(skip)).filter(|_| skip <= slack) {
                let native = Allocation { address: start.expose_provenance(), size: asked, align };
                let region = Region::new(size, native).with_address(first.addr().get() as u64);
                return Ok(if self.facts.host_access { region.with_host(first) } else { region });
            }
            (self.free)(start, asked, align);
            self.missed.fetch_min(align, Ordering::Relaxed);
            slack = align;
        }
    }

    unsafe fn release(&self, region: Region) {
        if let Some(Allocation { address, size, align }) = region.into_native() {
            (self.free)(ptr::with_exposed_provenance_mut(address), size, align);
        }
    }

    crate::forward_backend!(device);
}

//! Counts what a pool takes from its device, beneath the pool, so that no pool grades itself.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{
    Backend, Error, Facts, Handle, Location, NullDevice, Paging, Region, Result, ToBackend,
};

/// A back end that forwards to another, and counts reserved bytes and the calls that take, map
/// or give back memory. Build an allocator on one to [replay](crate::Replay) a trace through it.
#[derive(Debug)]
pub struct Meter {
    device: Arc<dyn Backend>,
    totals: Mutex<Totals>,
}

#[derive(Debug, Default)]
struct Totals {
    reserved: u64,
    reading: Reading,
    /// The most that was reserved on taking memory, since [`Meter::recent_peak`] last looked.
    recent_peak: u64,
    /// The ids of the regions that are only addresses.
    ranges: HashSet<u64>,
}

/// What happened between two looks at the meter.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub(crate) peak_reserved: u64,
    pub(crate) calls: u64,
}

impl Totals {
    fn take(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_add(bytes);
        self.reading.peak_reserved = self.reading.peak_reserved.max(self.reserved);
        self.recent_peak = self.recent_peak.max(self.reserved);
    }

    fn give_back(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_sub(bytes);
        self.reading.calls += 1;
    }
}

impl Meter {
    /// Wraps a device.
    pub fn new(device: impl ToBackend) -> Arc<Self> {
        Arc::new(Self { device: device.to_backend(), totals: Mutex::default() })
    }

    /// Reads the meter, and starts the peak and the calls again.
    pub(crate) fn lap(&self) -> Reading {
        let mut totals = lock(&self.totals);
        let fresh = Reading { peak_reserved: totals.reserved, calls: 0 };
        std::mem::replace(&mut totals.reading, fresh)
    }

    /// The bytes reserved now, or more if the pool rose higher since the last call.
    pub(crate) fn recent_peak(&self) -> u64 {
        let mut totals = lock(&self.totals);
        std::mem::take(&mut totals.recent_peak).max(totals.reserved)
    }

    pub(crate) fn null_device(&self) -> Option<&NullDevice> {
        (&*self.device as &dyn Any).downcast_ref()
    }

    /// Counts a call, failed or not, and enters it in the totals if it succeeded.
    fn count<T>(&self, result: Result<T>, enter: impl FnOnce(&mut Totals, &T)) -> Result<T> {
        let mut totals = lock(&self.totals);
        totals.reading.calls += 1;
        result.inspect(|value| enter(&mut totals, value))
    }

    fn pages(&self) -> Result<&dyn Paging> {
        self.device.paging().ok_or_else(|| Error::Unsupported("the device has no paging".into()))
    }
}

// SAFETY: every call and every answer is the wrapped device's, unchanged.
#[deny(clippy::missing_trait_methods)]
unsafe impl Backend for Meter {
    fn facts(&self) -> &Facts {
        self.device.facts()
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        self.count(self.device.acquire(size, align), |totals, region| totals.take(region.size()))
    }

    unsafe fn release(&self, region: Region) {
        let (id, size) = (region.id(), region.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.release(region) };
        let mut totals = lock(&self.totals);
        let bytes = if totals.ranges.remove(&id) { 0 } else { size };
        totals.give_back(bytes);
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.device.paging().map(|_| self as &dyn Paging)
    }

    millpond_alloc_core::forward_backend!(device);
}

// SAFETY: as for `Backend`.
#[deny(clippy::missing_trait_methods)]
unsafe impl Paging for Meter {
    fn page_size(&self) -> u64 {
        self.device.paging().map_or(self.facts().alignment, Paging::page_size)
    }

    fn is_anonymous(&self) -> bool {
        self.device.paging().is_some_and(Paging::is_anonymous)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        self.count(self.pages()?.reserve(size), |totals, range| {
            _ = totals.ranges.insert(range.id())
        })
    }

    fn create(&self, size: u64) -> Result<Handle> {
        self.count(self.pages()?.create(size), |totals, _| totals.take(size))
    }

    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.map(at, handle) }, |_, ()| ())
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.set_access(at, len) }, |_, ()| ())
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.unmap(at, len) }, |_, ()| ())
    }

    unsafe fn remap(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.remap(from, to, len) }, |_, ()| ())
    }

    unsafe fn destroy(&self, handle: Handle) {
        if let Some(paging) = self.device.paging() {
            // SAFETY: the caller's promise is passed on.
            unsafe { paging.destroy(handle) };
            lock(&self.totals).give_back(handle.size);
        }
    }
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::internal::PageTable;

    use super::*;

    #[test]
    fn it_agrees_with_the_devices_own_counts() {
        const PAGE: u64 = 2 << 20;
        for anonymous in [false, true] {
            let device = NullDevice::builder().anonymous(anonymous).build().unwrap();
            let meter = Meter::new(&device);
            let mut table = PageTable::new(meter.clone(), Arc::default());
            let agrees = || assert_eq!(lock(&meter.totals).reserved, device.counts().reserved);
            let whole = meter.acquire(512, 256).unwrap();
            let [first, second] = [(); 2].map(|()| table.reserve(8 * PAGE).unwrap());
            // SAFETY: the pages are in the states that each call needs, and nothing uses them.
            unsafe {
                table.commit(&first, 0, 4 * PAGE, PAGE).unwrap();
                table.decommit(&first, 0, PAGE).unwrap();
                table.move_pages((&first, PAGE), (&second, 0), PAGE).unwrap();
                for range in [first, second] {
                    agrees();
                    table.release(range).unwrap();
                }
                meter.release(whole);
            }
            agrees();
            let Reading { peak_reserved, calls } = meter.lap();
            assert_eq!((peak_reserved, calls), (4 * PAGE + 512, device.counts().calls));
            assert_eq!(meter.lap().peak_reserved, 0);
        }
    }
}

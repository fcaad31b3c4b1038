//! Counts what a pool takes from its device, beneath the pool, so that no pool grades itself.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Handle, Location, NullDevice, Paging, Pausing, Region, Result,
    Sharing, Span, Stream, ToBackend, forward_backend,
};

use crate::Calls;

/// A back end that forwards to another, and counts reserved bytes and [`Calls`].
/// Build an allocator on one to [replay](crate::Replay) a trace through it.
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
    pub(crate) calls: Calls,
}

impl Totals {
    fn take(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_add(bytes);
        self.reading.peak_reserved = self.reading.peak_reserved.max(self.reserved);
        self.recent_peak = self.recent_peak.max(self.reserved);
    }

    fn give_back(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_sub(bytes);
    }
}

/// Picks the count of one kind of call.
type Kind = fn(&mut Calls) -> &mut u64;

impl Meter {
    /// Wraps a device.
    pub fn new(device: impl ToBackend) -> Arc<Self> {
        Arc::new(Self { device: device.to_backend(), totals: Mutex::default() })
    }

    /// Reads the meter, and starts the peak and the calls again.
    pub(crate) fn lap(&self) -> Reading {
        let mut totals = lock(&self.totals);
        let fresh = Reading { peak_reserved: totals.reserved, calls: Calls::default() };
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

    /// Counts a call, failed or not.
    fn count<T>(&self, kind: Kind, answer: T) -> T {
        *kind(&mut lock(&self.totals).reading.calls) += 1;
        answer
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
        let region = self.count(|calls| &mut calls.mallocs, self.device.acquire(size, align))?;
        lock(&self.totals).take(region.size());
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        let (id, size) = (region.id(), region.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.release(region) };
        let mut totals = lock(&self.totals);
        if totals.ranges.remove(&id) {
            totals.reading.calls.ranges += 1;
        } else {
            totals.reading.calls.frees += 1;
            totals.give_back(size);
        }
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.device.paging().map(|_| self as &dyn Paging)
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        self.count(|calls| &mut calls.queries, self.device.is_idle(stream))
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        self.count(|calls| &mut calls.queries, self.device.record(stream))
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.count(|calls| &mut calls.queries, self.device.poll(fence))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.count(|calls| &mut calls.waits, self.device.wait(fence))
    }

    fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        self.count(|calls| &mut calls.waits, self.device.order(stream, fence))
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.count(|calls| &mut calls.waits, self.device.synchronize(stream))
    }

    forward_backend! { device:
        unsafe fn read(from: Location<'_>, into: &mut [u8], on: Stream) -> ();
        unsafe fn write(to: Location<'_>, bytes: &[u8], on: Stream) -> ();
        unsafe fn copy(from: Location<'_>, to: Location<'_>, len: u64, on: Stream) -> ();
        unsafe fn copy_from_peer(from: &Span<'_>, to: Location<'_>, on: Stream) -> bool;
        unsafe fn fill(to: Location<'_>, len: u64, byte: u8, on: Stream) -> ();
    }

    forward_backend! { device:
        fn free_bytes() -> Result<Option<u64>>;
        fn sharing() -> Option<&dyn Sharing>;
        fn after_trim(heap_bytes: u64) -> ();
        fn create_stream() -> Result<Stream>;
        fn close_stream(stream: Stream) -> ();
        fn is_finished(stream: Stream) -> bool;
        fn is_forked(stream: Stream, origin: Stream) -> bool;
    }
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

    fn range_size(&self) -> u64 {
        self.device.paging().map_or(0, Paging::range_size)
    }

    fn pausing(&self) -> Option<&dyn Pausing> {
        self.device.paging()?.pausing()
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        let range = self.count(|calls| &mut calls.ranges, self.pages()?.reserve(size))?;
        lock(&self.totals).ranges.insert(range.id());
        Ok(range)
    }

    fn create(&self, size: u64) -> Result<Handle> {
        let handle = self.count(|calls| &mut calls.handles, self.pages()?.create(size))?;
        lock(&self.totals).take(size);
        Ok(handle)
    }

    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(|calls| &mut calls.maps, unsafe { self.pages()?.map(at, handle) })
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(|calls| &mut calls.set_accesses, unsafe { self.pages()?.set_access(at, len) })
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(|calls| &mut calls.unmaps, unsafe { self.pages()?.unmap(at, len) })
    }

    unsafe fn remap(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(|calls| &mut calls.remaps, unsafe { self.pages()?.remap(from, to, len) })
    }

    unsafe fn destroy(&self, handle: Handle) {
        if let Some(paging) = self.device.paging() {
            // SAFETY: the caller's promise is passed on.
            unsafe { paging.destroy(handle) };
            let mut totals = lock(&self.totals);
            totals.reading.calls.releases += 1;
            totals.give_back(handle.size);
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
            assert_eq!(peak_reserved, 4 * PAGE + 512);
            assert_eq!(calls.for_memory(), device.counts().calls);
            let Calls { handles, maps, set_accesses, unmaps, releases, remaps, .. } = calls;
            let paging = if anonymous { [1, 1, 0, 3, 3, 1] } else { [4, 5, 2, 5, 4, 0] };
            assert_eq!([handles, maps, set_accesses, unmaps, releases, remaps], paging);
            assert_eq!([calls.mallocs, calls.frees, calls.ranges, calls.waits], [1, 1, 4, 0]);
            assert_eq!(meter.lap().peak_reserved, 0);
        }
    }

    #[test]
    fn each_way_to_wait_or_to_ask_counts_once() -> Result<()> {
        let device = NullDevice::builder().manual_fences().build()?;
        let meter = Meter::new(&device);
        let fence = meter.record(Stream::DEFAULT)?.unwrap();
        assert!(!meter.poll(fence)? && !meter.is_idle(Stream::DEFAULT)?);
        meter.wait(fence)?;
        meter.order(meter.create_stream()?, fence)?;
        meter.synchronize(Stream::DEFAULT)?;
        assert_eq!(meter.lap().calls, Calls { queries: 3, waits: 3, ..Calls::default() });
        assert_eq!(device.counts().waits, 3);
        Ok(())
    }
}

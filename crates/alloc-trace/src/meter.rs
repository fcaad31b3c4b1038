//! Counts what a pool takes from its device, beneath the pool, so that no pool grades itself.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Location, NullDevice, Paging, Region, Result, Span, Stream,
    ToBackend,
};

/// A back end that forwards to another, and counts reserved bytes and the calls that take, move
/// or give back memory. Build an allocator on one to [replay](crate::Replay) a trace through it.
#[derive(Debug)]
pub struct Meter {
    device: Arc<dyn Backend>,
    books: Mutex<Books>,
}

#[derive(Debug, Default)]
struct Books {
    reserved: u64,
    reading: Reading,
    /// The most that was reserved on taking memory, since [`Meter::crest`] last looked.
    crest: u64,
    /// The bytes committed in each address range, by region id.
    ranges: HashMap<u64, u64>,
}

/// What happened between two looks at the meter.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub(crate) peak_reserved: u64,
    pub(crate) calls: u64,
}

impl Books {
    fn take(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_add(bytes);
        self.reading.peak_reserved = self.reading.peak_reserved.max(self.reserved);
        self.crest = self.crest.max(self.reserved);
    }

    fn give_back(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_sub(bytes);
    }

    fn committed(&mut self, at: Location<'_>) -> &mut u64 {
        self.ranges.entry(at.region.id()).or_default()
    }
}

impl Meter {
    /// Wraps a device.
    pub fn new(device: impl ToBackend) -> Arc<Self> {
        Arc::new(Self { device: device.to_backend(), books: Mutex::default() })
    }

    /// Reads the meter, and starts the peak and the calls again.
    pub(crate) fn lap(&self) -> Reading {
        let mut books = self.books();
        let fresh = Reading { peak_reserved: books.reserved, calls: 0 };
        std::mem::replace(&mut books.reading, fresh)
    }

    /// The bytes reserved now, or more if the pool rose higher since the last call.
    pub(crate) fn crest(&self) -> u64 {
        let mut books = self.books();
        std::mem::take(&mut books.crest).max(books.reserved)
    }

    pub(crate) fn null_device(&self) -> Option<&NullDevice> {
        (&*self.device as &dyn Any).downcast_ref()
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call, failed or not, and enters it in the books if it succeeded.
    fn count<T>(&self, result: Result<T>, enter: impl FnOnce(&mut Books, &T)) -> Result<T> {
        let mut books = self.books();
        books.reading.calls += 1;
        result.inspect(|value| enter(&mut books, value))
    }

    fn pages(&self) -> Result<&dyn Paging> {
        self.device.paging().ok_or_else(|| Error::Unsupported("the device has no paging".into()))
    }
}

// SAFETY: every call and every answer is the wrapped device's, unchanged. A provided method would
// answer for plain host memory instead, so the lint refuses to leave one out.
#[deny(clippy::missing_trait_methods)]
unsafe impl Backend for Meter {
    fn facts(&self) -> &Facts {
        self.device.facts()
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.device.free_bytes()
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        self.count(self.device.acquire(size, align), |books, region| books.take(region.size()))
    }

    unsafe fn release(&self, region: Region) {
        let (id, size) = (region.id(), region.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.release(region) };
        let mut books = self.books();
        let bytes = books.ranges.remove(&id).unwrap_or(size);
        books.give_back(bytes);
        books.reading.calls += 1;
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.device.paging().map(|_| self as &dyn Paging)
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.read(from, into, stream) }
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.write(to, bytes, stream) }
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.copy(from, to, len, stream) }
    }

    unsafe fn copy_from_peer(
        &self,
        from: &Span<'_>,
        to: Location<'_>,
        stream: Stream,
    ) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.copy_from_peer(from, to, stream) }
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.fill(to, len, byte, stream) }
    }

    fn create_stream(&self) -> Result<Stream> {
        self.device.create_stream()
    }

    fn close_stream(&self, stream: Stream) {
        self.device.close_stream(stream);
    }

    fn is_finished(&self, stream: Stream) -> bool {
        self.device.is_finished(stream)
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        self.device.record(stream)
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.device.poll(fence)
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.device.wait(fence)
    }

    fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        self.device.order(stream, fence)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.device.synchronize(stream)
    }
}

// SAFETY: as for `Backend`.
#[deny(clippy::missing_trait_methods)]
unsafe impl Paging for Meter {
    fn page_size(&self) -> u64 {
        self.device.paging().map_or(self.facts().alignment, Paging::page_size)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        self.count(self.pages()?.reserve(size), |books, range| *books.committed(range.at(0)) = 0)
    }

    unsafe fn commit(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.commit(at, len) }, |books, ()| {
            *books.committed(at) += len;
            books.take(len);
        })
    }

    unsafe fn decommit(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.decommit(at, len) }, |books, ()| {
            *books.committed(at) -= len;
            books.give_back(len);
        })
    }

    unsafe fn move_pages(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.count(unsafe { self.pages()?.move_pages(from, to, len) }, |books, ()| {
            *books.committed(from) -= len;
            *books.committed(to) += len;
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_devices_own_books() {
        const PAGE: u64 = 2 << 20;
        let device = NullDevice::builder().build().unwrap();
        let meter = Meter::new(&device);
        let agrees = || assert_eq!(meter.books().reserved, device.counts().reserved);
        let whole = meter.acquire(512, 256).unwrap();
        let [first, second] = [(); 2].map(|()| meter.reserve(8 * PAGE).unwrap());
        // SAFETY: the pages are in the states that each call needs, and nothing uses them.
        unsafe {
            meter.commit(first.at(0), 4 * PAGE).unwrap();
            meter.decommit(first.at(0), PAGE).unwrap();
            meter.move_pages(first.at(PAGE), second.at(0), PAGE).unwrap();
            for region in [first, whole, second] {
                agrees();
                meter.release(region);
            }
        }
        agrees();
        let Reading { peak_reserved, calls } = meter.lap();
        assert_eq!((peak_reserved, calls), (4 * PAGE + 512, device.counts().calls));
        assert_eq!(meter.lap().peak_reserved, 0);
    }
}

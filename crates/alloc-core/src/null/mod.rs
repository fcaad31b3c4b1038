//! Devices that hold no memory and keep their own counts.
//!
//! They answer "will it fit?" for a GPU that you don't have, and let tests set limits, inject
//! faults and drive fences by hand. They check the rules of paging as a real driver would.
//!
//! ```
//! use millpond_alloc_core::{Allocator, Direct, Error, NullDevice, Request};
//!
//! let device = NullDevice::builder().capacity(1 << 30).build()?;
//! let refused = Direct::new(&device).allocate(&Request::new(2 << 30));
//! assert!(matches!(refused, Err(Error::OutOfMemory(_))));
//! assert_eq!(device.counts().reserved, 0);
//! # Ok::<(), Error>(())
//! ```

mod builder;
mod paging;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use builder::Hook;
pub use builder::NullBuilder;
use paging::{Handles, Mappings};

use crate::{Backend, Error, Facts, Fence, Location, Locked, Paging, Region, Result, Stream, lock};

/// More than any real device has, and little enough for the signed sums of the stats.
const MOST_BYTES: u64 = 1 << 62;

/// A device with addresses, pages and streams, but no memory. Reads give zeros.
#[derive(Debug)]
pub struct NullDevice {
    facts: Facts,
    page_size: Option<u64>,
    anonymous: bool,
    manual_fences: bool,
    hook: Option<Hook>,
    state: Mutex<State>,
}

/// A call that can fail, as the hook of [`NullBuilder::on_call`] sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// Taking a region of this size.
    Acquire(u64),
    /// Reserving this many addresses.
    Reserve(u64),
    /// Creating a handle of this many bytes.
    Commit(u64),
    /// Mapping one.
    Map(u64),
    /// Making this many mapped bytes accessible.
    SetAccess(u64),
    /// Unmapping this many bytes.
    Decommit(u64),
    /// Moving this many bytes of anonymous memory.
    Move(u64),
    /// Reading, writing, copying or filling this many bytes.
    Transfer(u64),
    /// Asking whether a stream is idle.
    Query(Stream),
    /// Recording a fence.
    Record(Stream),
    /// Asking whether a fence has passed.
    Poll(Fence),
    /// Waiting for a fence.
    Wait(Fence),
    /// Waiting for all streams.
    Synchronize,
}

/// The device's own counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Bytes handed out.
    pub reserved: u64,
    /// The most that `reserved` has been.
    pub peak_reserved: u64,
    /// Regions and address ranges handed out.
    pub regions: u64,
    /// Mappings of handles that exist now.
    pub mappings: u64,
    /// Calls of every kind, failed ones included.
    pub calls: u64,
    /// Calls that gave memory back or moved it.
    pub releases: u64,
    /// Waits for a fence, or for all streams.
    pub waits: u64,
}

#[derive(Debug, Default)]
struct State {
    counts: Counts,
    lost: bool,
    next_address: u64,
    next_stream: u64,
    /// By id: the regions that are backed throughout, with their sizes, and the address ranges.
    regions: HashMap<u64, u64>,
    ranges: HashMap<u64, Mappings>,
    handles: Handles,
    streams: HashMap<Stream, Timeline>,
}

#[derive(Debug, Default)]
struct Timeline {
    recorded: u64,
    passed: u64,
    closed: bool,
    /// It was finished, and has had no work since.
    idle: bool,
}

impl Timeline {
    fn finish(&mut self) {
        (self.passed, self.idle) = (self.recorded, true);
    }
}

impl NullDevice {
    /// Starts from `null`: 256 B alignment, 2 MiB pages, and fences that pass at once.
    pub fn builder() -> NullBuilder {
        NullBuilder::new()
    }

    /// The device's own counts.
    pub fn counts(&self) -> Counts {
        lock(&self.state).counts
    }

    /// Whether memory stands behind all `len` bytes at `offset` of the region with this id.
    pub fn is_backed(&self, region: u64, offset: u64, len: u64) -> bool {
        lock(&self.state).is_backed(region, offset, len)
    }

    /// The memory behind `len` bytes at `offset` of the region with this id, if all are backed, as
    /// runs in a numbering of the device's own. Two addresses share a byte just if it has one number.
    pub fn physical(&self, region: u64, offset: u64, len: u64) -> Option<Vec<Range<u128>>> {
        let state = lock(&self.state);
        state.is_backed(region, offset, len).then_some(())?;
        // Memory with one address goes by its region, and any other by its handle.
        let number = |owner: u64, at: Range<u64>| {
            let base = u128::from(owner) << 64;
            base + u128::from(at.start)..base + u128::from(at.end)
        };
        let Some(range) = state.ranges.get(&region).filter(|_| !self.anonymous) else {
            return Some(vec![number(2 * region, offset..offset + len)]);
        };
        Some(range.handles(offset, len).map(|(id, at)| number(2 * id + 1, at)).collect())
    }

    /// Finishes the work queued on `stream` so far. With [manual
    /// fences](NullBuilder::manual_fences) it is then idle until it gets a transfer or a fence, or
    /// is told of [other work](Self::queue_work).
    pub fn finish(&self, stream: Stream) {
        lock(&self.state).timeline(stream).finish();
    }

    /// Finishes the work queued on every stream so far.
    pub fn finish_all(&self) {
        let mut state = lock(&self.state);
        state.timeline(Stream::DEFAULT);
        state.streams.values_mut().for_each(Timeline::finish);
    }

    /// Stands for a kernel on `stream`, which is busy from now until it is finished.
    pub fn queue_work(&self, stream: Stream) {
        lock(&self.state).timeline(stream).idle = false;
    }

    /// Loses the device: every later call that can fail does, with [`Error::DeviceLost`].
    pub fn lose(&self) {
        lock(&self.state).lost = true;
    }

    /// Counts a call and gives the hook its say, outside the lock.
    fn enter(&self, call: Call) -> Result<Locked<'_, State>> {
        let verdict = self.hook.as_ref().map_or(Ok(()), |hook| (hook.0)(call));
        let mut state = lock(&self.state);
        state.counts.calls += 1;
        if state.lost {
            return Err(Error::DeviceLost(format!("{} was told to fail", self.facts.name)));
        }
        verdict.map(|()| state)
    }

    fn take_bytes(&self, state: &mut State, bytes: u64) -> Result<()> {
        let counts = &mut state.counts;
        if bytes > self.facts.total.min(MOST_BYTES) - counts.reserved {
            return Err(Error::DeviceFull(bytes));
        }
        counts.reserved += bytes;
        counts.peak_reserved = counts.peak_reserved.max(counts.reserved);
        Ok(())
    }

    fn new_region(&self, state: &mut State, size: u64, align: u64, backed: u64) -> Result<Region> {
        if size > self.facts.max_region {
            return Err(self.facts.too_large(size));
        }
        if state.counts.regions >= self.facts.max_regions {
            return Err(Error::DeviceFull(size));
        }
        self.take_bytes(state, backed)?;
        // Addresses are only for show, so starting over when they run out is harmless.
        let after = state.next_address.max(1 << 40).checked_next_multiple_of(align);
        let address = after.filter(|start| start.checked_add(size).is_some()).unwrap_or(align);
        state.next_address = address.saturating_add(size);
        state.counts.regions += 1;
        Ok(Region::new(size, ()).with_address(address))
    }

    fn transfer(&self, at: Location<'_>, len: u64, stream: Stream) -> Result<()> {
        let mut state = self.enter(Call::Transfer(len))?;
        state.timeline(stream).idle = false;
        state.check_backed(at, len)
    }
}

impl State {
    fn timeline(&mut self, stream: Stream) -> &mut Timeline {
        self.streams.entry(stream).or_default()
    }

    fn is_backed(&self, region: u64, offset: u64, len: u64) -> bool {
        match self.regions.get(&region) {
            Some(&size) => offset.saturating_add(len) <= size,
            None => self.ranges.get(&region).is_some_and(|range| range.is_backed(offset, len)),
        }
    }

    fn check_backed(&self, at: Location<'_>, len: u64) -> Result<()> {
        let backed = self.is_backed(at.region.id(), at.offset, len).then_some(());
        backed.ok_or_else(|| Error::Device(format!("no memory is behind {len} bytes at {at:?}")))
    }
}

// SAFETY: no byte is ever touched, `host_access` is false, and with manual fences a fence passes
// only when its stream is finished or waited for.
unsafe impl Backend for NullDevice {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(Some(self.facts.total - self.counts().reserved))
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let mut state = self.enter(Call::Acquire(size))?;
        let region = self.new_region(&mut state, size, align.max(self.facts.alignment), size)?;
        state.regions.insert(region.id(), size);
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        let mut state = lock(&self.state);
        state.counts.calls += 1;
        if let Some(size) = state.regions.remove(&region.id()) {
            state.counts.reserved -= size;
        } else if let Some(range) = state.ranges.remove(&region.id()) {
            state.release_range(range);
        } else {
            return;
        }
        state.counts.regions -= 1;
        state.counts.releases += 1;
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.page_size.map(|_| self as &dyn Paging)
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        self.transfer(from, into.len() as u64, stream)?;
        into.fill(0);
        self.synchronize(stream)
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], on: Stream) -> Result<()> {
        self.transfer(to, bytes.len() as u64, on)
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        self.transfer(from, len, on)?;
        lock(&self.state).check_backed(to, len)
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, _: u8, on: Stream) -> Result<()> {
        self.transfer(to, len, on)
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut state = lock(&self.state);
        state.next_stream += 1;
        let stream = Stream::new(state.next_stream);
        state.timeline(stream);
        Ok(stream)
    }

    fn close_stream(&self, stream: Stream) {
        let mut state = lock(&self.state);
        let timeline = state.timeline(stream);
        if stream != Stream::DEFAULT && !std::mem::replace(&mut timeline.closed, true) {
            timeline.recorded += u64::from(self.manual_fences);
            timeline.idle = false;
        }
    }

    fn is_finished(&self, stream: Stream) -> bool {
        lock(&self.state).streams.get(&stream).is_some_and(|t| t.closed && t.passed == t.recorded)
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        if let Some(last) = lock(&self.state).streams.get(&stream).filter(|t| t.closed) {
            return Ok(last.passed == last.recorded);
        }
        let state = self.enter(Call::Query(stream))?;
        Ok(!self.manual_fences || state.streams.get(&stream).is_some_and(|t| t.idle))
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        if let Some(last) = lock(&self.state).streams.get(&stream).filter(|t| t.closed) {
            return Ok((last.passed < last.recorded).then_some(Fence::new(stream, last.recorded)));
        }
        let mut state = self.enter(Call::Record(stream))?;
        Ok(self.manual_fences.then(|| {
            let timeline = state.timeline(stream);
            (timeline.recorded, timeline.idle) = (timeline.recorded + 1, false);
            Fence::new(stream, timeline.recorded)
        }))
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        let state = self.enter(Call::Poll(fence))?;
        Ok(state.streams.get(&fence.stream()).is_none_or(|t| t.passed >= fence.value()))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        let mut state = self.enter(Call::Wait(fence))?;
        state.counts.waits += 1;
        if let Some(timeline) = state.streams.get_mut(&fence.stream()) {
            timeline.passed = timeline.passed.max(fence.value().min(timeline.recorded));
        }
        Ok(())
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.record(stream)?.map_or(Ok(()), |fence| self.wait(fence)).map(|()| self.finish(stream))
    }
}

//! What a pool has taken from its device: regions, address ranges and their pages, and the limit.
//!
//! All of it changes under one [`DeviceGuard`], so only another pool of the budget can take the
//! room that a verb has seen. A verb that lacks room fails with [`Error::DeviceFull`] and the bytes that
//! it lacks.

mod growable;
mod pages;
mod pause;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use millpond_alloc_core::internal::{Locked, PageTable, Sleep, Usage, events, lock, this_thread};
use millpond_alloc_core::{
    Backend, Error, Facts, Location, PagingMode, Region, Result, Stats, Stream,
};

use crate::piece::{Area, RegionIndex, Want};

/// Offsets of a region whose memory came from the device in this very call.
pub(crate) type Fresh = Vec<Range<u64>>;

pub(crate) struct Memory {
    backend: Arc<dyn Backend>,
    facts: Facts,
    usage: Arc<Usage>,
    regions: Mutex<Regions>,
    /// The thread that has the guard, or zero.
    holder: AtomicUsize,
    /// These three follow from `regions`, for the stats.
    stale: AtomicU64,
    paused: AtomicU64,
    kept: AtomicU64,
    paging: PagingMode,
    /// Why paging was given up.
    refused: OnceLock<String>,
}

struct Regions {
    pages: PageTable,
    entries: Vec<Option<(Arc<Region>, Kind)>>,
    unused: Vec<RegionIndex>,
    /// Whether a shared range has ever had a page and, until then, why the last try failed.
    has_paged: bool,
    refusal: Option<String>,
    sleep: Option<Sleep>,
}

#[derive(Clone, Copy)]
enum Kind {
    /// Backed from end to end.
    Whole,
    /// Addresses that blocks share.
    Range,
    /// Addresses at which pages of those are mapped a second time.
    Stitch,
    /// Addresses that serve one growable block at a time.
    Growable,
}

impl Drop for Regions {
    /// Leaks what is left: a live block points at it, or queued work may still touch it.
    fn drop(&mut self) {
        self.entries.drain(..).for_each(std::mem::forget);
    }
}

impl Memory {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        facts: Facts,
        paging: PagingMode,
        usage: Arc<Usage>,
    ) -> Self {
        let (entries, unused, has_paged, refusal, sleep) = Default::default();
        let (holder, stale, paused, kept, refused) = Default::default();
        let pages = PageTable::new(backend.clone(), usage.clone());
        let regions = Mutex::new(Regions { pages, entries, unused, has_paged, refusal, sleep });
        Self { backend, facts, usage, regions, holder, stale, paused, kept, paging, refused }
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Bytes that may still be taken from the device.
    pub(crate) fn room(&self) -> u64 {
        self.usage.room(self.facts.total)
    }

    /// Bytes that the driver would not take back. They count as pending.
    pub(crate) fn stale(&self) -> u64 {
        self.stale.load(Relaxed)
    }

    pub(crate) fn paging(&self) -> PagingMode {
        self.refused.get().map_or(self.paging, |_| PagingMode::Off)
    }

    /// Fills in its columns of the stats, as if no page were paused.
    pub(crate) fn report(&self, stats: &mut Stats) {
        self.usage.report(stats);
        stats.reserved += self.paused();
        stats.pending += self.stale();
        (stats.paging, stats.paging_refused) = (self.paging(), self.refused.get().cloned());
    }

    /// Waits for the guard. It fails, and does not hang, on a thread that has it already.
    pub(crate) fn lock(&self) -> Result<DeviceGuard<'_>> {
        if self.holder.load(Relaxed) == this_thread() {
            let why = "a back end used its pool from a call that takes or gives back memory";
            return Err(Error::Invalid(why.into()));
        }
        let regions = lock(&self.regions);
        self.holder.store(this_thread(), Relaxed);
        Ok(DeviceGuard { memory: self, regions, evicted: Evicted(&self.facts.name, 0) })
    }

    /// Zeroes `len` bytes, but for those that the system has just zeroed for us.
    ///
    /// # Safety
    /// As for [`Backend::fill`].
    pub(crate) unsafe fn zero(
        &self,
        at: Location<'_>,
        len: u64,
        stream: Stream,
        fresh: Fresh,
    ) -> Result<()> {
        let (mut from, end) = (at.offset, at.offset + len);
        let zeroed = fresh.into_iter().filter(|_| self.facts.fresh_is_zero);
        for skipped in zeroed.chain(std::iter::once(end..end)) {
            if let len @ 1.. = skipped.start.min(end).saturating_sub(from) {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.backend.fill(at.region.at(from), len, 0, stream) }?;
            }
            from = skipped.end;
        }
        Ok(())
    }
}

/// The right to take, move and release memory. It is never held while a fence is recorded, asked
/// about or waited for, since a back end may run its user's callbacks then. Only a pause and a resume do
/// so, whose back end promises to run none.
pub(crate) struct DeviceGuard<'a> {
    memory: &'a Memory,
    regions: Locked<'a, Regions>,
    /// After `regions`, so that the event is sent once the lock is free.
    evicted: Evicted<'a>,
}

struct Evicted<'a>(&'a str, u64);

impl Drop for Evicted<'_> {
    fn drop(&mut self) {
        if self.1 > 0 {
            events::evicted(self.0, self.1);
        }
    }
}

impl Drop for DeviceGuard<'_> {
    fn drop(&mut self) {
        self.memory.stale.store(self.regions.pages.stale_bytes(), Relaxed);
        self.memory.paused.store(self.regions.pages.paused_bytes(), Relaxed);
        self.memory.kept.store(self.regions.sleep.as_ref().map_or(0, Sleep::kept), Relaxed);
        self.memory.holder.store(0, Relaxed);
    }
}

impl DeviceGuard<'_> {
    pub(crate) fn region(&self, index: RegionIndex) -> &Arc<Region> {
        match self.regions.entries.get(index as usize) {
            Some(Some((region, _))) => region,
            _ => unreachable!("a piece outlived its region"),
        }
    }

    /// Takes a region for `want`, of up to `wished` bytes.
    pub(crate) fn acquire(&mut self, want: Want, wished: u64) -> Result<Area> {
        let Memory { backend, facts, usage, .. } = self.memory;
        let (grain, room) = (facts.alignment, self.memory.room());
        if want.size > room {
            return Err(Error::DeviceFull(want.size - room));
        }
        let size = (wished.min(room).min(facts.max_region) / grain * grain).max(want.size);
        let ask = |_: &PageTable, size| {
            usage.acquire(&**backend, size, want.align.max(grain)).map(Arc::new)
        };
        self.add_with_back_off(Kind::Whole, (want.size, size), grain, ask)?
            .ok_or(Error::DeviceFull(want.size))
    }

    /// Asks for `size` bytes, halving down to `need` while the device refuses. Devices refuse
    /// sizes that they advertise, and `ulimit -v` refuses addresses.
    fn add_with_back_off(
        &mut self,
        kind: Kind,
        (need, mut size): (u64, u64),
        grain: u64,
        ask: impl Fn(&PageTable, u64) -> Result<Arc<Region>>,
    ) -> Result<Option<Area>> {
        let Regions { pages, entries, unused, .. } = &mut *self.regions;
        if (entries.len() - unused.len()) as u64 >= self.memory.facts.max_regions {
            return Ok(None);
        }
        let region = loop {
            match ask(pages, size) {
                Err(Error::DeviceFull(_) | Error::TooLarge { .. }) if size > need => {
                    size = need.max(size / 2 / grain * grain);
                }
                Err(Error::DeviceFull(_)) => return Ok(None),
                answer => break answer?,
            }
        };
        let index = unused.pop().unwrap_or_else(|| {
            entries.push(None);
            entries.len() as RegionIndex - 1
        });
        let area = Area { index, size: region.size(), address: region.address().unwrap_or(0) };
        entries[index as usize] = Some((region, kind));
        Ok(Some(area))
    }

    /// Gives back a region or a range, with whatever is mapped in it.
    ///
    /// # Safety
    /// Nothing will touch it, and no clone of [`region`](Self::region) is left.
    pub(crate) unsafe fn release(&mut self, index: RegionIndex) -> Result<()> {
        let Some((region, kind)) = self.regions.entries[index as usize].take() else {
            return Ok(());
        };
        self.regions.unused.push(index);
        if !matches!(kind, Kind::Whole) {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.regions.pages.release(region) };
        }
        self.evicted.1 += region.size();
        if let Some(region) = Arc::into_inner(region) {
            // SAFETY: as above.
            unsafe { self.memory.usage.release(&*self.memory.backend, region) };
        }
        Ok(())
    }

    /// Gives back everything, whatever the driver says.
    ///
    /// # Safety
    /// As for [`release`](Self::release), and the device is lost.
    pub(crate) unsafe fn abandon(&mut self) {
        for index in 0..self.regions.entries.len() {
            // SAFETY: the caller's promise is passed on.
            let _ = unsafe { self.release(index as RegionIndex) };
        }
        self.regions.pages.abandon_stale();
    }
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::NullDevice;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_region_shrinks_to_the_limit_and_a_refusal_names_what_is_lacking() -> Result<()> {
        let backend = NullDevice::builder().fixed().build()?;
        let memory =
            Memory::new(backend.clone(), backend.facts().clone(), PagingMode::Off, Arc::default());
        memory.usage().set_limit(Some(10 * MIB));
        let (mut device, want) = (memory.lock()?, Want { size: 4 * MIB, align: 1, list: 0 });
        let area = device.acquire(want, 8 * MIB)?;
        assert!(matches!(device.acquire(want, 8 * MIB), Err(Error::DeviceFull(n)) if n == 2 * MIB));
        assert_eq!(
            (area.size, device.acquire(Want { size: MIB, ..want }, 8 * MIB)?.size),
            (8 * MIB, 2 * MIB)
        );
        // SAFETY: nothing uses it.
        unsafe { device.release(area.index) }?;
        assert_eq!((memory.room(), backend.counts().reserved), (8 * MIB, 2 * MIB));
        assert!(matches!(memory.lock(), Err(Error::Invalid(_))), "a second guard on one thread");
        Ok(())
    }
}

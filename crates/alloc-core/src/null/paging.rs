//! The null device's handles and mappings, and the rules that it holds their users to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::{Call, NullDevice, State};
use crate::{Backend, Error, Handle, Location, Paging, Pausing, Region, Result, Stream};

/// What is behind a region's addresses, by offset.
#[derive(Debug, Default)]
pub(super) struct Mappings(BTreeMap<u64, Mapping>);

#[derive(Clone, Copy, Debug)]
struct Mapping {
    end: u64,
    /// `None` for anonymous memory.
    handle: Option<u64>,
    accessible: bool,
}

impl Mappings {
    /// The mappings that overlap these bytes, from the last.
    fn under(&self, start: u64, len: u64) -> impl Iterator<Item = (u64, Mapping)> {
        let before_end = self.0.range(..start.saturating_add(len)).rev();
        before_end.map(|(&at, &mapping)| (at, mapping)).take_while(move |(_, m)| m.end > start)
    }

    fn covers(&self, start: u64, len: u64, accept: impl Fn(Mapping) -> bool) -> bool {
        let mut end = start.saturating_add(len);
        for (at, mapping) in self.under(start, len) {
            if mapping.end < end || !accept(mapping) {
                return false;
            }
            end = at;
        }
        end <= start
    }

    pub(super) fn is_backed(&self, start: u64, len: u64) -> bool {
        self.covers(start, len, |mapping| mapping.accessible)
    }

    /// The handles under these bytes, each with its share of them.
    pub(super) fn handles(&self, start: u64, len: u64) -> impl Iterator<Item = (u64, Range<u64>)> {
        let share = move |at, m: Mapping| start.max(at) - at..m.end.min(start + len) - at;
        self.under(start, len).filter_map(move |(at, m)| Some((m.handle?, share(at, m))))
    }

    /// Adds anonymous memory, as one mapping with its neighbours.
    fn add_anonymous(&mut self, start: u64, len: u64) {
        let end = self.0.remove(&(start + len)).map_or(start + len, |next| next.end);
        let before = self.0.range(..start).next_back().filter(|(_, before)| before.end == start);
        let start = before.map_or(start, |(&at, _)| at);
        self.0.insert(start, Mapping { end, handle: None, accessible: true });
    }

    /// Removes one whole mapping of a handle, or any part of an anonymous one.
    fn remove(&mut self, start: u64, len: u64) -> Option<Mapping> {
        let (end, (at, mapping)) = (start + len, self.under(start, len).next()?);
        let is_part = mapping.handle.is_none() && at <= start && end <= mapping.end;
        (is_part || (at, mapping.end) == (start, end)).then(|| self.0.remove(&at))?;
        for (from, end) in [(at, start), (end, mapping.end)].into_iter().filter(|(a, b)| a < b) {
            self.0.insert(from, Mapping { end, ..mapping });
        }
        Some(mapping)
    }
}

/// The memory that was created and has not yet gone.
#[derive(Debug, Default)]
pub(super) struct Handles {
    alive: Vec<Physical>,
    /// As in a real driver, the number of a handle that is gone comes back.
    unused: BTreeSet<u64>,
}

#[derive(Debug)]
struct Physical {
    size: u64,
    /// Its mappings, and one more until it is destroyed.
    users: u32,
}

impl State {
    fn range(&mut self, at: Location<'_>) -> Result<&mut Mappings> {
        let range = self.ranges.get_mut(&at.region.id());
        range.ok_or_else(|| refused(at, 0, "lie in no address range"))
    }

    fn unmapped(&mut self, at: Location<'_>, len: u64) -> Result<&mut Mappings> {
        let range = self.range(at)?;
        let is_free = range.under(at.offset, len).next().is_none();
        is_free.then_some(range).ok_or_else(|| refused(at, len, "are mapped already"))
    }

    fn unmap(&mut self, at: Location<'_>, len: u64) -> Result<()> {
        let removed = self.range(at)?.remove(at.offset, len);
        let mapping = removed.ok_or_else(|| refused(at, len, "are not one mapping"))?;
        // Undoing a mapping that never came into use gives nothing back.
        self.counts.releases += u64::from(mapping.accessible);
        self.counts.mappings -= u64::from(mapping.handle.is_some());
        mapping.handle.into_iter().for_each(|handle| self.let_go(handle));
        Ok(())
    }

    fn let_go(&mut self, handle: u64) {
        let Some(physical) = self.handles.alive.get_mut(handle as usize) else { return };
        physical.users -= 1;
        if physical.users == 0 {
            self.counts.reserved -= physical.size;
            self.handles.unused.insert(handle);
        }
    }

    /// Forgets a released range. Only a lost device's has mappings left.
    pub(super) fn release_range(&mut self, range: Mappings) {
        for handle in range.0.into_values().filter_map(|mapping| mapping.handle) {
            self.counts.mappings -= 1;
            self.let_go(handle);
        }
    }
}

fn refused(at: Location<'_>, len: u64, why: &str) -> Error {
    Error::Device(format!("{len} bytes at {at:?} {why}"))
}

impl NullDevice {
    fn whole_pages(&self, at: Location<'_>, len: u64) -> Result<()> {
        let inside = at.offset.checked_add(len).is_some_and(|end| end <= at.region.size());
        let whole = inside && len > 0 && (at.offset | len).is_multiple_of(self.page_size());
        whole.then_some(()).ok_or_else(|| refused(at, len, "are not whole pages of the range"))
    }
}

// SAFETY: there is no memory to keep valid.
unsafe impl Paging for NullDevice {
    fn page_size(&self) -> u64 {
        self.page_size.unwrap_or(self.facts.alignment)
    }

    fn is_anonymous(&self) -> bool {
        self.anonymous
    }

    fn pausing(&self) -> Option<&dyn Pausing> {
        Some(self)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        let mut state = self.enter(Call::Reserve(size))?;
        let range = self.new_region(&mut state, size, self.page_size(), 0)?;
        state.ranges.insert(range.id(), Mappings::default());
        Ok(range)
    }

    fn create(&self, size: u64) -> Result<Handle> {
        if size == 0 || !size.is_multiple_of(self.page_size()) {
            return Err(Error::Device(format!("{size} bytes are not whole pages")));
        }
        let mut state = self.enter(Call::Commit(size))?;
        self.take_bytes(&mut state, size)?;
        if self.anonymous {
            return Ok(Handle::new(0, size));
        }
        let (handles, physical) = (&mut state.handles, Physical { size, users: 1 });
        let id = handles.unused.pop_first().unwrap_or(handles.alive.len() as u64);
        match handles.alive.get_mut(id as usize) {
            Some(reused) => *reused = physical,
            None => handles.alive.push(physical),
        }
        Ok(Handle::new(id, size))
    }

    unsafe fn map(&self, at: Location<'_>, Handle { id, size }: Handle) -> Result<()> {
        self.whole_pages(at, size)?;
        let mut state = self.enter(Call::Map(size))?;
        if self.anonymous {
            return state.unmapped(at, size).map(|range| range.add_anonymous(at.offset, size));
        }
        if state.handles.alive.get(id as usize).is_none_or(|p| p.users == 0 || p.size != size) {
            return Err(refused(at, size, "are not one whole handle"));
        }
        let mapping = Mapping { end: at.offset + size, handle: Some(id), accessible: false };
        state.unmapped(at, size)?.0.insert(at.offset, mapping);
        state.handles.alive[id as usize].users += 1;
        state.counts.mappings += 1;
        Ok(())
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        let mut state = self.enter(Call::SetAccess(len))?;
        let range = state.range(at)?;
        if !range.covers(at.offset, len, |_| true) {
            return Err(refused(at, len, "are not all mapped"));
        }
        range.0.range_mut(at.offset..at.offset + len).for_each(|(_, m)| m.accessible = true);
        Ok(())
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        self.whole_pages(at, len)?;
        self.enter(Call::Decommit(len))?.unmap(at, len)
    }

    unsafe fn remap(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        self.whole_pages(from, len)?;
        self.whole_pages(to, len)?;
        if !self.anonymous {
            return Err(refused(from, len, "belong to handles, which are not remapped"));
        }
        let mut state = self.enter(Call::Move(len))?;
        state.unmapped(to, len)?;
        state.unmap(from, len)?;
        state.range(to).map(|range| range.add_anonymous(to.offset, len))
    }

    unsafe fn destroy(&self, handle: Handle) {
        let mut state = crate::lock(&self.state);
        state.counts.calls += 1;
        if self.anonymous {
            state.counts.reserved -= handle.size;
        } else {
            state.let_go(handle.id);
        }
    }
}

// SAFETY: no byte is ever touched.
unsafe impl Pausing for NullDevice {
    fn synchronize_all(&self) -> Result<()> {
        self.enter(Call::Synchronize)?.counts.waits += 1;
        self.finish_all();
        Ok(())
    }

    fn host_memory(&self) -> Result<Arc<dyn Backend>> {
        Ok(Self::builder().fixed().build()?)
    }

    unsafe fn save(&self, from: Location<'_>, _: Location<'_>, len: u64, on: Stream) -> Result<()> {
        self.transfer(from, len, on)
    }

    unsafe fn load(&self, _: Location<'_>, to: Location<'_>, len: u64, on: Stream) -> Result<()> {
        self.transfer(to, len, on)
    }
}

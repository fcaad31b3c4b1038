//! The null device's pages, and the rules that it holds their users to.

use std::collections::BTreeMap;

use super::{Call, NullDevice, State};
use crate::{Error, Location, Paging, Region, Result};

/// The backed parts of a region, as disjoint runs that do not touch: start to end.
#[derive(Debug, Default)]
pub(super) struct Committed(BTreeMap<u64, u64>);

impl Committed {
    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    pub(super) fn covers(&self, start: u64, len: u64) -> bool {
        self.run_up_to(start).is_some_and(|(_, end)| start.saturating_add(len) <= end)
    }

    pub(super) fn insert(&mut self, start: u64, len: u64) {
        if len > 0 {
            let end = self.0.remove(&(start + len)).unwrap_or(start + len);
            let before = self.run_up_to(start).filter(|&(_, end)| end == start);
            self.0.insert(before.map_or(start, |(first, _)| first), end);
        }
    }

    fn remove(&mut self, start: u64, len: u64) {
        if let Some((first, end)) = self.run_up_to(start) {
            self.0.remove(&first);
            self.insert(first, start - first);
            self.insert(start + len, end - (start + len));
        }
    }

    /// The last run that starts at or before `offset`.
    fn run_up_to(&self, offset: u64) -> Option<(u64, u64)> {
        self.0.range(..=offset).next_back().map(|(&start, &end)| (start, end))
    }
}

impl State {
    fn unbacked(&mut self, at: Location<'_>, len: u64) -> Result<&mut Committed> {
        let last = at.offset + len - 1;
        let pages = self.regions.get_mut(&at.region.id());
        pages
            .filter(|pages| pages.run_up_to(last).is_none_or(|(_, end)| end <= at.offset))
            .ok_or_else(|| Error::Device(format!("memory is already behind {len} bytes at {at:?}")))
    }
}

impl NullDevice {
    fn whole_pages(&self, at: Location<'_>, len: u64) -> Result<()> {
        let inside = at.offset.checked_add(len).is_some_and(|end| end <= at.region.size());
        if inside && len > 0 && (at.offset | len).is_multiple_of(self.page_size()) {
            Ok(())
        } else {
            Err(Error::Device(format!("{len} bytes at {at:?} are not whole pages of the range")))
        }
    }
}

// SAFETY: there is no memory to keep valid.
unsafe impl Paging for NullDevice {
    fn page_size(&self) -> u64 {
        self.page_size.unwrap_or(self.facts.alignment)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        self.new_region(&mut *self.enter(Call::Reserve(size))?, size, self.page_size(), 0)
    }

    unsafe fn commit(&self, at: Location<'_>, len: u64) -> Result<()> {
        self.whole_pages(at, len)?;
        let mut state = self.enter(Call::Commit(len))?;
        state.unbacked(at, len)?;
        self.take_bytes(&mut state, len)?;
        state.unbacked(at, len)?.insert(at.offset, len);
        Ok(())
    }

    unsafe fn decommit(&self, at: Location<'_>, len: u64) -> Result<()> {
        self.whole_pages(at, len)?;
        let mut state = self.enter(Call::Decommit(len))?;
        state.backed(at, len)?.remove(at.offset, len);
        state.counts.reserved -= len;
        state.counts.releases += 1;
        Ok(())
    }

    unsafe fn move_pages(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        self.whole_pages(from, len)?;
        self.whole_pages(to, len)?;
        let mut state = self.enter(Call::Move(len))?;
        state.unbacked(to, len)?;
        state.backed(from, len)?.remove(from.offset, len);
        state.unbacked(to, len)?.insert(to.offset, len);
        state.counts.releases += 1;
        Ok(())
    }
}

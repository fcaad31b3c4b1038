//! Taking mappings from the driver and giving them back, while the table remembers them all.
//!
//! Both go through the table in order, a stretch at a time, so that copies can run beside them.
//! Either may stop at any call, and each then takes up where the other left off.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::page::Page;
use super::{Key, PageTable};
use crate::vm::Run;
use crate::{Region, Result};

/// All the table's ranges, by id.
pub(crate) type Ranges<'a> = BTreeMap<u64, &'a Region>;

impl PageTable {
    /// The bytes that the driver would have to give before all is mapped again.
    pub fn paused_bytes(&self) -> u64 {
        self.paused
    }

    /// The bytes of the handles that lie under any of `live`.
    pub fn bytes_under(&self, live: &[Run]) -> u64 {
        let Ok(paging) = self.paging() else { return 0 };
        let (page, mut found) = (paging.page_size(), HashMap::new());
        for &((range, start), len) in live.iter().filter(|(_, len)| *len > 0) {
            if paging.is_anonymous() {
                found.extend(
                    (start / page..(start + len).div_ceil(page)).map(|at| ((range, at), page)),
                );
            } else {
                let all = self.mappings.range((range, 0)..(range, start + len)).rev();
                let under = all.take_while(|(key, map)| key.1 + map.page.size > start);
                found.extend(under.map(|(&key, map)| (key, map.page.size)));
            }
        }
        found.into_values().sum()
    }

    /// Undoes the mappings that end in `stretch`. Their handles stay, unless `destroy` is set.
    ///
    /// # Safety
    /// Nothing will touch those bytes, and with `destroy` nobody needs them.
    pub(crate) unsafe fn switch_off(
        &mut self,
        ranges: &Ranges<'_>,
        stretch: Range<Key>,
        destroy: bool,
    ) -> Result<()> {
        let is_anonymous = self.paging()?.is_anonymous();
        let mut stretch = stretch;
        if is_anonymous {
            stretch.end.1 -= stretch.end.1 % self.paging()?.page_size();
            self.divide(stretch.end);
        }
        for (key, page) in self.ending_in(stretch) {
            // SAFETY: it is one mapping, and the caller vouches for its bytes.
            let unmapped = unsafe { self.paging()?.unmap(ranges[&key.0].at(key.1), page.size) };
            self.usage.count(unmapped)?;
            self.switch(key, false);
            if destroy || is_anonymous {
                self.destroy_if_unmapped(&page);
            }
        }
        Ok(())
    }

    /// Gives back the handles that are mapped nowhere.
    pub(crate) fn destroy_unmapped(&mut self) {
        let pages: Vec<_> = self.mappings.values().map(|mapping| mapping.page.clone()).collect();
        pages.iter().for_each(|page| self.destroy_if_unmapped(page));
    }

    /// Makes the mappings that start in `stretch` again, with new handles where the old are gone.
    pub(crate) fn switch_on(&mut self, ranges: &Ranges<'_>, stretch: Range<Key>) -> Result<()> {
        let all = self.mappings.range(stretch);
        let all: Vec<_> = all.map(|(&key, map)| (key, map.page.clone(), map.is_on)).collect();
        for run in all.chunk_by(|(a, page, _), (b, ..)| (a.0, a.1 + page.size) == *b) {
            let (range, start) = (ranges[&run[0].0.0], run[0].0.1);
            for (key, page, _) in run.iter().filter(|(.., is_on)| !is_on) {
                let create = || self.usage.take(page.size, || self.paging()?.create(page.size));
                let handle = page.handle().map_or_else(create, Ok)?;
                self.paused -= page.handle().map_or(page.size, |_| 0);
                page.set_handle(Some(handle));
                // SAFETY: the handle is alive, and the table has kept these addresses for it.
                self.usage.count(unsafe { self.paging()?.map(range.at(key.1), handle) })?;
                self.switch(*key, true);
            }
            if !self.paging()?.is_anonymous() {
                let len = run.iter().map(|(_, page, _)| page.size).sum();
                // SAFETY: these are whole mappings, side by side.
                self.usage.count(unsafe { self.paging()?.set_access(range.at(start), len) })?;
            }
        }
        Ok(())
    }

    fn ending_in(&self, stretch: Range<Key>) -> Vec<(Key, Arc<Page>)> {
        let across = self.mappings.range(..stretch.start).next_back();
        let all = across
            .into_iter()
            .chain(self.mappings.range(stretch.start..stretch.end.max(stretch.start)));
        all.filter(|(key, map)| map.is_on && (key.0, key.1 + map.page.size) <= stretch.end)
            .map(|(&key, mapping)| (key, mapping.page.clone()))
            .collect()
    }

    fn switch(&mut self, key: Key, is_on: bool) {
        if let Some(mapping) = self.mappings.get_mut(&key) {
            mapping.is_on = is_on;
            mapping.page.count_mapping(if is_on { 1 } else { -1 });
        }
    }

    fn destroy_if_unmapped(&mut self, page: &Page) {
        if let Some(handle) = page.handle().filter(|_| !page.is_mapped()) {
            page.set_handle(None);
            self.paused += page.size;
            self.destroy(handle);
        }
    }
}

//! Which handle is mapped where, for any back end.

mod page;
mod pause;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use page::{Mapping, Page};
pub(super) use pause::Ranges;

use super::{Handle, Paging};
use crate::usage::Usage;
use crate::{Backend, Error, Region, Result};

/// A mapping that the driver would not undo.
#[derive(Debug)]
struct Stale {
    range: Arc<Region>,
    offset: u64,
    page: Arc<Page>,
    why: Error,
}

/// A range's id, and an offset in it.
pub(super) type Key = (u64, u64);

/// The mappings of one allocator's address ranges. A handle is destroyed with its last mapping.
///
/// Taking memory away cannot fail. A mapping that the driver will not undo becomes *stale*: it
/// stays reserved, and keeps its range, until [`retry`](Self::retry) gets rid of it.
#[derive(Debug)]
pub struct PageTable {
    backend: Arc<dyn Backend>,
    usage: Arc<Usage>,
    mappings: BTreeMap<Key, Mapping>,
    stale: Vec<Stale>,
    /// The bytes of the pages that have no handle.
    paused: u64,
}

impl PageTable {
    /// An empty table, whose handles and calls count in `usage`.
    pub fn new(backend: Arc<dyn Backend>, usage: Arc<Usage>) -> Self {
        Self { backend, usage, mappings: BTreeMap::new(), stale: Vec::new(), paused: 0 }
    }

    pub(super) fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    fn paging(&self) -> Result<&dyn Paging> {
        let name = &self.backend.facts().name;
        self.backend.paging().ok_or_else(|| Error::Unsupported(format!("{name} has no paging")))
    }

    /// Reserves `size` bytes of addresses.
    pub fn reserve(&self, size: u64) -> Result<Arc<Region>> {
        self.usage.count(self.paging()?.reserve(size)).map(Arc::new)
    }

    /// Puts new memory behind `len` bytes, in handles of at most `handle_size`: all or nothing.
    ///
    /// # Safety
    /// They are whole pages of a range from [`reserve`](Self::reserve), and none is mapped.
    pub unsafe fn commit(
        &mut self,
        range: &Arc<Region>,
        offset: u64,
        len: u64,
        handle_size: u64,
    ) -> Result<()> {
        let step = if self.paging()?.is_anonymous() { len } else { handle_size };
        let mut sizes = (0..len.div_ceil(step)).map(|index| step.min(len - index * step));
        let create = |table: &Self| {
            let create = |size| table.usage.take(size, || table.paging()?.create(size));
            sizes.next().map(|size| create(size).map(Page::new))
        };
        // SAFETY: the caller vouches for the addresses, and the handles are new.
        unsafe { self.map_run(range, offset, create) }
    }

    /// Maps the memory behind each of `sources` a second time, side by side at `to`: all or nothing.
    ///
    /// # Safety
    /// The memory is not anonymous. Each source is a range, an offset and a length that covers
    /// whole mappings, and `to` is as for [`commit`](Self::commit).
    pub unsafe fn alias<'a>(
        &mut self,
        sources: impl IntoIterator<Item = (&'a Arc<Region>, u64, u64)>,
        (to, offset): (&Arc<Region>, u64),
    ) -> Result<()> {
        let runs = sources.into_iter().flat_map(|(from, start, len)| {
            self.mappings.range((from.id(), start)..(from.id(), start + len))
        });
        let mut handles = runs.map(|(_, one)| one.page.clone()).collect::<Vec<_>>().into_iter();
        // SAFETY: the caller vouches for the addresses, and mapped handles are alive.
        unsafe { self.map_run(to, offset, |_| handles.next().map(Ok)) }
    }

    /// Moves the memory behind `len` bytes, or does nothing. Its contents become unspecified.
    ///
    /// # Safety
    /// `from` is as for [`decommit`](Self::decommit), and `to` as for [`commit`](Self::commit).
    pub unsafe fn move_pages(
        &mut self,
        (from, start): (&Arc<Region>, u64),
        (to, offset): (&Arc<Region>, u64),
        len: u64,
    ) -> Result<()> {
        if !self.paging()?.is_anonymous() {
            // Mapping is what can fail, so it goes first. A stale source is reported by `retry`.
            // SAFETY: the caller's promises are passed on.
            unsafe {
                self.alias([(from, start, len)], (to, offset))?;
                let _ = self.decommit(from, start, len);
            }
            return Ok(());
        }
        self.check_clear(to, offset, len)?;
        // SAFETY: the caller's promises are passed on.
        self.usage.count(unsafe { self.paging()?.remap(from.at(start), to.at(offset), len) })?;
        self.remove(from, start, len);
        self.insert((to.id(), offset), Page::new(Handle::new(0, len)));
        Ok(())
    }

    /// Takes the memory away from `len` bytes. An error tells why some mappings are stale.
    ///
    /// # Safety
    /// They cover whole mappings, unless the memory is anonymous, and neither the host nor queued
    /// work will touch them.
    pub unsafe fn decommit(&mut self, range: &Arc<Region>, offset: u64, len: u64) -> Result<()> {
        let mut result = Ok(());
        for (offset, mapping) in self.remove(range, offset, len) {
            // SAFETY: the caller's promise is passed on.
            result = result.and(unsafe { self.unmap(range, offset, mapping) });
        }
        result
    }

    /// Like [`decommit`](Self::decommit), and first takes the same memory out of `aliases`.
    ///
    /// # Safety
    /// As for `decommit`, at each address of that memory.
    pub unsafe fn decommit_everywhere<'a>(
        &mut self,
        (range, offset, len): (&Arc<Region>, u64, u64),
        aliases: impl Iterator<Item = &'a Arc<Region>>,
    ) -> Result<()> {
        let going = self.mappings.range((range.id(), offset)..(range.id(), offset + len));
        let shared = going.map(|(_, one)| &one.page).filter(|page| Arc::strong_count(page) > 1);
        let (shared, mut result) = (shared.map(Arc::as_ptr).collect::<HashSet<_>>(), Ok(()));
        for alias in aliases.take_while(|_| !shared.is_empty()) {
            let all = (alias.id(), 0)..(alias.id(), alias.size());
            let found =
                self.mappings.extract_if(all, |_, one| shared.contains(&Arc::as_ptr(&one.page)));
            for ((_, offset), mapping) in found.collect::<Vec<_>>() {
                // SAFETY: the caller's promise is passed on.
                result = result.and(unsafe { self.unmap(alias, offset, mapping) });
            }
        }
        // SAFETY: as above.
        result.and(unsafe { self.decommit(range, offset, len) })
    }

    /// Gives back a range, with whatever is mapped in it. An error is as for
    /// [`decommit`](Self::decommit).
    ///
    /// # Safety
    /// Nothing will touch the range, and nobody else has a clone of it.
    pub unsafe fn release(&mut self, range: Arc<Region>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let result = unsafe { self.decommit(&range, 0, range.size()) };
        self.release_if_last(range);
        result
    }

    /// Tries again to undo the stale mappings.
    pub fn retry(&mut self) -> Result<()> {
        let mut result = Ok(());
        for Stale { range, offset, page, .. } in std::mem::take(&mut self.stale) {
            let mapping = Mapping { page, is_on: true };
            // SAFETY: nothing has touched it since it was given up.
            result = result.and(unsafe { self.unmap(&range, offset, mapping) });
            self.release_if_last(range);
        }
        result
    }

    /// The bytes of the handles that have only stale mappings.
    pub fn stale_bytes(&self) -> u64 {
        let mut stale: Vec<_> = self.stale.iter().map(|stale| &stale.page).collect();
        stale.sort_unstable_by_key(|page| Arc::as_ptr(page));
        let by_handle = stale.chunk_by(|a, b| Arc::ptr_eq(a, b));
        by_handle.filter(|all| Arc::strong_count(all[0]) == all.len()).map(|all| all[0].size).sum()
    }

    /// Gives up the stale mappings of a lost device, with their handles and released ranges.
    pub fn abandon_stale(&mut self) {
        for Stale { range, page, .. } in std::mem::take(&mut self.stale) {
            self.destroy_if_last(page);
            self.release_if_last(range);
        }
    }

    /// Maps the handles that `next` gives, from `start` on, and makes them accessible in one call.
    ///
    /// # Safety
    /// As for [`commit`](Self::commit), and the handles are alive.
    unsafe fn map_run(
        &mut self,
        range: &Arc<Region>,
        start: u64,
        mut next: impl FnMut(&Self) -> Option<Result<Arc<Page>>>,
    ) -> Result<()> {
        let mut end = start;
        let mut map_all = || {
            while let Some(page) = next(self).transpose()? {
                let mapped = self.check_clear(range, end, page.size).and_then(|()| {
                    let handle = page.handle().ok_or(Error::Paused)?;
                    // SAFETY: the caller vouches for both.
                    self.usage.count(unsafe { self.paging()?.map(range.at(end), handle) })
                });
                if let Err(error) = mapped {
                    self.destroy_if_last(page);
                    return Err(error);
                }
                let offset = end;
                end += page.size;
                self.insert((range.id(), offset), page);
            }
            if self.paging()?.is_anonymous() {
                return Ok(());
            }
            // SAFETY: these are the mappings just made.
            self.usage.count(unsafe { self.paging()?.set_access(range.at(start), end - start) })
        };
        // SAFETY: no work knows of the new mappings.
        map_all().inspect_err(|_| drop(unsafe { self.decommit(range, start, end - start) }))
    }

    /// Fails if a stale mapping is in the way. Only the caller knows when it may be undone.
    fn check_clear(&self, range: &Region, start: u64, len: u64) -> Result<()> {
        let in_the_way = self.stale.iter().find(|Stale { range: other, offset, page, .. }| {
            other.id() == range.id() && *offset < start + len && start < offset + page.size
        });
        in_the_way.map_or(Ok(()), |stale| Err(stale.why.clone()))
    }

    fn insert(&mut self, key: Key, page: Arc<Page>) {
        page.count_mapping(1);
        self.mappings.insert(key, Mapping { page, is_on: true });
    }

    /// Takes the mappings of `len` bytes out of the table. Anonymous ones come out as one.
    fn remove(&mut self, range: &Region, offset: u64, len: u64) -> Vec<(u64, Mapping)> {
        let (start, end) = ((range.id(), offset), (range.id(), offset + len));
        let anonymous = self.paging().is_ok_and(Paging::is_anonymous);
        if anonymous {
            [start, end].into_iter().for_each(|key| self.divide(key));
        }
        let removed = self.mappings.extract_if(start..end, |_, _| true);
        let mut removed: Vec<_> = removed.map(|((_, offset), one)| (offset, one)).collect();
        removed.dedup_by(|(next, added), (offset, run)| {
            let joins = anonymous && run.is_on && added.is_on && *offset + run.page.size == *next;
            if joins {
                run.page = run.page.resized(run.page.size + added.page.size);
            }
            joins
        });
        removed
    }

    /// Cuts the anonymous mapping that lies across `key`, if any.
    fn divide(&mut self, key @ (range, offset): Key) {
        if let Some((&(_, start), head)) = self.mappings.range_mut((range, 0)..key).next_back()
            && let rest @ 1.. = (start + head.page.size).saturating_sub(offset)
        {
            let tail = Mapping { page: head.page.resized(rest), is_on: head.is_on };
            head.page = head.page.resized(head.page.size - rest);
            self.mappings.insert(key, tail);
        }
    }

    /// # Safety
    /// The mapping is at `offset` and is not in the table, and nothing will touch those bytes.
    unsafe fn unmap(&mut self, range: &Arc<Region>, offset: u64, mapping: Mapping) -> Result<()> {
        let Mapping { page, is_on } = mapping;
        if is_on {
            // SAFETY: the caller's promise is passed on.
            let unmapped = unsafe { self.paging()?.unmap(range.at(offset), page.size) };
            if let Err(why) = self.usage.count(unmapped) {
                self.stale.push(Stale { range: range.clone(), offset, page, why: why.clone() });
                return Err(why);
            }
            page.count_mapping(-1);
        }
        self.destroy_if_last(page);
        Ok(())
    }

    /// Each mapping has a clone of its page.
    fn destroy_if_last(&mut self, page: Arc<Page>) {
        match Arc::into_inner(page).map(|page| page.handle().ok_or(page.size)) {
            Some(Ok(handle)) => self.destroy(handle),
            Some(Err(size)) => self.paused -= size,
            None => {}
        }
    }

    /// The handle is mapped nowhere, unless the device is lost, and no page has it any more.
    fn destroy(&self, handle: Handle) {
        if let Ok(paging) = self.paging() {
            // SAFETY: both callers see to that.
            self.usage.give_back(handle.size, || unsafe { paging.destroy(handle) });
        }
    }

    fn release_if_last(&self, range: Arc<Region>) {
        if let Some(range) = Arc::into_inner(range) {
            // SAFETY: its owner has released it, and each stale mapping has a clone.
            self.usage.give_back(0, || unsafe { self.backend.release(range) });
        }
    }
}

impl Drop for PageTable {
    /// A range must outlive its mappings, native handle and all.
    fn drop(&mut self) {
        self.stale.drain(..).for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;
    use crate::NullDevice;

    const PAGE: u64 = 2 << 20;

    #[test]
    fn a_handle_lives_until_its_last_mapping_goes() -> Result<()> {
        let device = NullDevice::builder().anonymous(false).build()?;
        let mut table = PageTable::new(device.clone(), Arc::default());
        let (home, view) = (table.reserve(8 * PAGE)?, table.reserve(8 * PAGE)?);
        // SAFETY: the null device touches no memory, and checks the rules itself.
        unsafe {
            table.commit(&home, 0, 5 * PAGE, 2 * PAGE)?;
            table.alias([(&home, 4 * PAGE, PAGE), (&home, 0, 2 * PAGE)], (&view, 0))?;
            table.release(home)?;
            assert!(device.is_backed(view.id(), 0, 3 * PAGE));
            assert_eq!(device.counts().reserved, 3 * PAGE);
            table.release(view)?;
        }
        assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
        Ok(())
    }

    #[test]
    fn whichever_two_calls_fail_nothing_leaks() -> Result<()> {
        let pairs = (0..40).flat_map(|first| (first..40).map(move |second| [first, second]));
        for (doomed, anonymous) in pairs.flat_map(|pair| [(pair, false), (pair, true)]) {
            let calls = AtomicU64::new(0);
            let fault = move |_| match doomed.contains(&calls.fetch_add(1, Relaxed)) {
                true => Err(Error::Device("injected".into())),
                false => Ok(()),
            };
            let device = NullDevice::builder().anonymous(anonymous).on_call(fault).build()?;
            let usage = Arc::new(Usage::default());
            let mut table = PageTable::new(device.clone(), usage.clone());
            let Ok(range) = table.reserve(16 * PAGE) else { continue };
            let backed = |first, count| device.is_backed(range.id(), first * PAGE, count * PAGE);
            // SAFETY: as above.
            unsafe {
                if table.commit(&range, 0, 4 * PAGE, PAGE).is_ok() {
                    let moved = table.move_pages((&range, PAGE), (&range, 8 * PAGE), 2 * PAGE);
                    assert!(backed(if moved.is_ok() { 8 } else { 1 }, 2) && backed(3, 1));
                    let _ = table.decommit(&range, 0, PAGE);
                    assert!(table.commit(&range, 0, PAGE, PAGE).is_err() || backed(0, 1));
                }
                assert_eq!(usage.reserved(), device.counts().reserved);
                let _ = table.release(range);
            }
            assert!((0..3).any(|_| table.retry().is_ok()), "{doomed:?}");
            let counts = device.counts();
            assert_eq!([usage.reserved(), counts.reserved, counts.regions], [0; 3], "{doomed:?}");
        }
        Ok(())
    }
}

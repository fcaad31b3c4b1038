//! Which handle is mapped where, for any back end.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::{Handle, Paging};
use crate::usage::Usage;
use crate::{Backend, Error, Region, Result};

/// A mapping that the driver would not undo.
#[derive(Debug)]
struct Stale {
    range: Arc<Region>,
    offset: u64,
    handle: Arc<Handle>,
    why: Error,
}

/// A range's id, and an offset in it.
type Key = (u64, u64);

/// The mappings of one allocator's address ranges. A handle is destroyed with its last mapping.
///
/// Taking memory away cannot fail. A mapping that the driver will not undo becomes *stale*: it
/// stays reserved, and keeps its range, until [`retry`](Self::retry) gets rid of it.
#[derive(Debug)]
pub struct PageTable {
    backend: Arc<dyn Backend>,
    usage: Arc<Usage>,
    mappings: BTreeMap<Key, Arc<Handle>>,
    stale: Vec<Stale>,
}

impl PageTable {
    /// An empty table, whose handles and calls count in `usage`.
    pub fn new(backend: Arc<dyn Backend>, usage: Arc<Usage>) -> Self {
        Self { backend, usage, mappings: BTreeMap::new(), stale: Vec::new() }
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
            sizes.next().map(|size| create(size).map(Arc::new))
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
        let mut handles = runs.map(|(_, handle)| handle.clone()).collect::<Vec<_>>().into_iter();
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
        self.mappings.insert((to.id(), offset), Arc::new(Handle::new(0, len)));
        Ok(())
    }

    /// Takes the memory away from `len` bytes. An error tells why some mappings are stale.
    ///
    /// # Safety
    /// They cover whole mappings, unless the memory is anonymous, and neither the host nor queued
    /// work will touch them.
    pub unsafe fn decommit(&mut self, range: &Arc<Region>, offset: u64, len: u64) -> Result<()> {
        let mut result = Ok(());
        for (offset, handle) in self.remove(range, offset, len) {
            // SAFETY: the caller's promise is passed on.
            result = result.and(unsafe { self.unmap(range, offset, handle) });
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
        let shared = going.map(|(_, handle)| handle).filter(|handle| Arc::strong_count(handle) > 1);
        let (shared, mut result) = (shared.map(Arc::as_ptr).collect::<HashSet<_>>(), Ok(()));
        for alias in aliases.take_while(|_| !shared.is_empty()) {
            let all = (alias.id(), 0)..(alias.id(), alias.size());
            let found =
                self.mappings.extract_if(all, |_, handle| shared.contains(&Arc::as_ptr(handle)));
            for ((_, offset), handle) in found.collect::<Vec<_>>() {
                // SAFETY: the caller's promise is passed on.
                result = result.and(unsafe { self.unmap(alias, offset, handle) });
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
        for Stale { range, offset, handle, .. } in std::mem::take(&mut self.stale) {
            // SAFETY: nothing has touched it since it was given up.
            result = result.and(unsafe { self.unmap(&range, offset, handle) });
            self.release_if_last(range);
        }
        result
    }

    /// The bytes of the handles that have only stale mappings.
    pub fn stale_bytes(&self) -> u64 {
        let mut stale: Vec<_> = self.stale.iter().map(|stale| &stale.handle).collect();
        stale.sort_unstable_by_key(|handle| Arc::as_ptr(handle));
        let by_handle = stale.chunk_by(|a, b| Arc::ptr_eq(a, b));
        by_handle.filter(|all| Arc::strong_count(all[0]) == all.len()).map(|all| all[0].size).sum()
    }

    /// Gives up the stale mappings of a lost device, with their handles and released ranges.
    pub fn abandon_stale(&mut self) {
        for Stale { range, handle, .. } in std::mem::take(&mut self.stale) {
            self.destroy_if_last(handle);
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
        mut next: impl FnMut(&Self) -> Option<Result<Arc<Handle>>>,
    ) -> Result<()> {
        let mut end = start;
        let mut map_all = || {
            while let Some(handle) = next(self).transpose()? {
                let mapped = self.check_clear(range, end, handle.size).and_then(|()| {
                    // SAFETY: the caller vouches for both.
                    self.usage.count(unsafe { self.paging()?.map(range.at(end), *handle) })
                });
                if let Err(error) = mapped {
                    self.destroy_if_last(handle);
                    return Err(error);
                }
                let offset = end;
                end += handle.size;
                self.mappings.insert((range.id(), offset), handle);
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
        let in_the_way =
            self.stale.iter().find(|Stale { range: other, offset, handle, .. }| {
                other.id() == range.id() && *offset < start + len && start < offset + handle.size
            });
        in_the_way.map_or(Ok(()), |stale| Err(stale.why.clone()))
    }

    /// Takes the mappings of `len` bytes out of the table. Anonymous ones come out as one.
    fn remove(&mut self, range: &Region, offset: u64, len: u64) -> Vec<(u64, Arc<Handle>)> {
        let (start, end) = ((range.id(), offset), (range.id(), offset + len));
        let anonymous = self.paging().is_ok_and(Paging::is_anonymous);
        if anonymous {
            [start, end].into_iter().for_each(|key| self.divide(key));
        }
        let removed = self.mappings.extract_if(start..end, |_, _| true);
        let mut removed: Vec<_> = removed.map(|((_, offset), handle)| (offset, handle)).collect();
        removed.dedup_by(|(next, added), (offset, run)| {
            let joins = anonymous && *offset + run.size == *next;
            if joins {
                Arc::make_mut(run).size += added.size;
            }
            joins
        });
        removed
    }

    /// Cuts the anonymous mapping that lies across `key`, if any.
    fn divide(&mut self, key @ (range, offset): Key) {
        if let Some((&(_, start), handle)) = self.mappings.range_mut((range, 0)..key).next_back()
            && let rest @ 1.. = (start + handle.size).saturating_sub(offset)
        {
            Arc::make_mut(handle).size -= rest;
            self.mappings.insert(key, Arc::new(Handle::new(0, rest)));
        }
    }

    /// # Safety
    /// `handle` is mapped at `offset` and is not in the table, and nothing will touch those bytes.
    unsafe fn unmap(
        &mut self,
        range: &Arc<Region>,
        offset: u64,
        handle: Arc<Handle>,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let result =
            self.usage.count(unsafe { self.paging()?.unmap(range.at(offset), handle.size) });
        match result.clone() {
            Ok(()) => self.destroy_if_last(handle),
            Err(why) => self.stale.push(Stale { range: range.clone(), offset, handle, why }),
        }
        result
    }

    fn destroy_if_last(&self, handle: Arc<Handle>) {
        if let (Some(handle), Ok(paging)) = (Arc::into_inner(handle), self.paging()) {
            // SAFETY: each mapping has a clone, so none is left.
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

//! The Linux back end: anonymous mappings, huge pages, and pages that move without a copy.

mod heap;
mod os;
mod range;
mod reuse;
mod shared;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::{
    Backend, Error, Facts, Handle, Location, Paging, Pausing, Region, Result, Sharing, Stream,
};
use os::Pointer;
use range::Range;

use crate::budget::Budget;
use crate::{CACHE_LINE, checked, host_facts};

/// One huge page on x86-64, and on AArch64 with 4 KiB base pages.
const PAGE: usize = 2 << 20;
/// Below this, a mapping's system calls and faults cost more than zeroing bytes of the C heap.
const LEAST_MAPPING: usize = 128 << 10;

/// Trimming the C heap takes a look at all of it, which less than this is not worth.
const WORTH_A_TRIM: u64 = 1 << 20;

/// Marks a region from the C heap. Markers have no size, so boxing one allocates nothing.
struct Small;

/// Host memory mapped from the Linux kernel, with [`Paging`] in pages of 2 MiB.
///
/// New memory is always zero. No call that succeeds uses Rust's global allocator, except to share.
#[derive(Debug)]
pub struct Mapped {
    facts: Facts,
    budget: Budget,
    pages: bool,
    huge: bool,
    /// Whether huge pages are asked for block by block, and not for all its memory.
    is_lazy: bool,
    /// The bytes that have gone back to the C heap since it was trimmed.
    freed: AtomicU64,
    /// How many pages of the process may be mappings of their own. Zero where none can move.
    most_split_pages: u64,
}

impl Mapped {
    /// Reads the machine's capacity and what its kernel can do.
    pub fn new() -> Self {
        let mut facts = host_facts("host memory, mapped from the kernel", CACHE_LINE);
        facts.fresh_is_zero = true;
        let huge_page = os::setting("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let most_mappings = os::setting("/proc/sys/vm/max_map_count").unwrap_or(65_530);
        Self {
            facts,
            budget: Budget::new(),
            // Strict overcommit charges for all of a range, whether it is committed or not.
            pages: os::setting("/proc/sys/vm/overcommit_memory") != Some(2),
            // A huge page larger than ours would make uncommitted memory resident.
            huge: huge_page.is_none_or(|size| size <= PAGE as u64),
            is_lazy: false,
            freed: 0.into(),
            // A moved page adds at most two mappings, so half of the limit stays for others.
            most_split_pages: if os::moves_pages() { most_mappings / 4 } else { 0 },
        }
    }

    /// Replaces the capacity that was detected.
    #[must_use]
    pub fn with_capacity(mut self, bytes: u64) -> Self {
        self.facts.total = bytes;
        self
    }

    fn advise(&self, start: Pointer, len: usize) {
        if self.huge && len >= PAGE {
            os::advise(start, len, !self.is_lazy);
        }
    }

    /// [`Paging::remap`], through `remap`.
    ///
    /// # Safety
    /// As for that, and `remap` keeps the word of [`os::remap`].
    unsafe fn move_with(
        &self,
        pages @ (from, to, len): (Location<'_>, Location<'_>, u64),
        remap: impl FnMut(Pointer, Pointer) -> bool,
    ) -> Result<()> {
        let mut moved = 0;
        // SAFETY: the caller vouches for both ranges, and is done with the source. Contents need not
        // survive, so the rest is dropped here and faults in there. After a failure the target stays
        // uncommitted, so nobody needs what was moved to it.
        unsafe {
            let ((_, from), (_, to)) = (Range::pages(from, len)?, Range::pages(to, len)?);
            self.move_some(pages, &mut moved, remap).inspect_err(|_| clear(to, moved))?;
            clear(from.add(moved), len as usize - moved);
        }
        Ok(())
    }

    /// Moves the first pages with their contents, for as long as that works, and counts their bytes.
    ///
    /// # Safety
    /// As for [`move_with`](Self::move_with).
    unsafe fn move_some(
        &self,
        (from, to, len): (Location<'_>, Location<'_>, u64),
        moved: &mut usize,
        mut remap: impl FnMut(Pointer, Pointer) -> bool,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        let ((source, from), (target, to)) =
            unsafe { (Range::pages(from, len)?, Range::pages(to, len)?) };
        // One page at a time, since earlier moves may have left several mappings in the source.
        while *moved < len as usize {
            // SAFETY: both pages lie in the caller's ranges.
            let (old, new) = unsafe { (from.add(*moved), to.add(*moved)) };
            // A failed move may cost us its target, so none is tried that can be seen to fail.
            let promising = target.may_split(new, self.most_split_pages)
                && source.goes_on_after(old)
                // SAFETY: the page is ours, and so are the addresses after it.
                && unsafe { os::is_one_mapping(old, PAGE) }
                && os::moves_pages();
            if !promising {
                break;
            }
            if !remap(old, new) {
                if !os::mend(new, PAGE) {
                    return Err(target.lose(new));
                }
                self.advise(new, PAGE);
                break;
            }
            *moved += PAGE;
        }
        Ok(())
    }
}

/// Leaves zeros, and if it can no memory.
///
/// # Safety
/// As for [`os::discard`].
unsafe fn clear(start: Pointer, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if len > 0 && os::discard(start, len).is_err() {
            start.write_bytes(0, len);
        }
    }
}

impl Default for Mapped {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: each region is its own zeroed allocation or mapping, of the size and alignment asked.
// No work is queued.
unsafe impl Backend for Mapped {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(self.budget.left(self.facts.total))
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let (len, align) = checked(&self.facts, size, align)?;
        self.budget.spend(size, self.facts.total, || {
            if len.max(align) < LEAST_MAPPING {
                return Some(Region::new(size, Small).with_host(os::allocate_zeroed(len, align)?));
            }
            let start = os::map(len, if len >= PAGE { align.max(PAGE) } else { align })?;
            self.advise(start, len);
            Some(Region::new(size, ()).with_host(start))
        })
    }

    unsafe fn release(&self, region: Region) {
        let Some(start) = region.host() else { return };
        // SAFETY: the region is ours and unused, and its marker says where it came from.
        unsafe {
            let backed = region.native::<shared::Imported>().map_or(region.size(), |_| 0);
            let plain = (backed, start, region.size() as usize);
            let (backed, start, len) = Range::of(&region).map_or(plain, |range| {
                let (start, len) = range.close();
                (0, start, len)
            });
            match region.native::<Small>() {
                Some(Small) => {
                    os::free(start);
                    self.freed.fetch_add(backed, Relaxed);
                }
                None => os::unmap(start, len),
            }
            self.budget.give_back(backed);
        }
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.pages.then_some(self)
    }

    fn after_trim(&self, heap_bytes: u64) {
        if self.freed.fetch_add(heap_bytes, Relaxed) + heap_bytes >= WORTH_A_TRIM {
            self.freed.store(0, Relaxed);
            os::trim_c_heap();
        }
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, _: Stream) -> Result<()> {
        let start =
            to.host().ok_or_else(|| Error::Invalid("the region is not host memory".into()))?;
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            if !(self.is_lazy && byte == 0 && heap::zero(to, len as usize)) {
                start.write_bytes(byte, len as usize);
            }
        }
        Ok(())
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}

// SAFETY: a range stays mapped, and private, until it is released, but for lost pages, which are
// never committed. Uncommitted pages are zero, since decommitting and moving leave zeros behind.
unsafe impl Paging for Mapped {
    fn page_size(&self) -> u64 {
        PAGE as u64
    }

    fn is_anonymous(&self) -> bool {
        true
    }

    fn range_size(&self) -> u64 {
        range::share_of_addresses()
    }

    fn pausing(&self) -> Option<&dyn Pausing> {
        Some(self)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        let (len, _) = checked(&self.facts, size, PAGE as u64)?;
        if !len.is_multiple_of(PAGE) {
            return Err(Error::Invalid(format!("{size} bytes are not whole pages of {PAGE}")));
        }
        let region = Range::reserve(len).ok_or(Error::DeviceFull(size))?;
        if let Some(start) = region.host() {
            self.advise(start, len);
        }
        Ok(region)
    }

    fn create(&self, size: u64) -> Result<Handle> {
        self.budget.take(size, self.facts.total).map(|()| Handle::new(0, size))
    }

    /// The kernel backs a page at its first touch, so this only checks.
    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { Range::pages(at, handle.size) }.map(drop)
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for the range, and is done with these pages.
        unsafe { os::discard(Range::pages(at, len)?.1, len as usize) }
            .map_err(|cause| Error::Device(format!("the kernel kept {len} bytes: {cause}")))
    }

    unsafe fn destroy(&self, handle: Handle) {
        self.budget.give_back(handle.size);
    }

    unsafe fn remap(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller gives up the source, the target is unused, and a failure is mended.
        unsafe { self.move_with((from, to, len), |from, to| os::remap(from, to, PAGE)) }
    }
}

// SAFETY: no work is queued, and a copy is over when it returns.
unsafe impl Pausing for Mapped {
    fn synchronize_all(&self) -> Result<()> {
        Ok(())
    }

    /// With a capacity of its own, since the copy is made while the pages still count against ours.
    fn host_memory(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self::new()))
    }

    unsafe fn save(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(from, to, len, on) }
    }

    unsafe fn load(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(from, to, len, on) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use super::*;

    /// Split pages and holes in the addresses belong to the whole process.
    fn alone() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves four marked pages, and gives the first byte of each page of the range.
    fn marks_after_a_move(backend: &Mapped) -> Result<[u8; 8]> {
        let page = PAGE as u64;
        let range = backend.reserve(8 * page)?;
        let start = range.host().expect("host memory");
        // SAFETY: the range is ours, and all of it is mapped.
        unsafe {
            backend.map(range.at(0), Handle::new(0, 4 * page))?;
            start.write_bytes(7, 4 * PAGE);
            backend.remap(range.at(0), range.at(4 * page), 4 * page)?;
            let marks = std::array::from_fn(|index| start.add(index * PAGE).read());
            backend.release(range);
            Ok(marks)
        }
    }

    #[test]
    fn moves_fall_back_to_fresh_pages_when_mappings_run_short() -> Result<()> {
        let _turn = alone();
        let with = |most_split_pages| Mapped { most_split_pages, ..Mapped::new() };
        assert_eq!(marks_after_a_move(&with(0))?, [0; 8]);
        if !os::moves_pages() {
            eprintln!("skipped in part: this kernel cannot move pages");
            return Ok(());
        }
        // Twice, since a release must give its share of the mappings back.
        for _ in 0..2 {
            assert_eq!(marks_after_a_move(&with(3))?, [0, 0, 0, 0, 7, 7, 7, 0]);
        }
        Ok(())
    }

    /// Moves the first two pages of a range to its third and fourth. The second move fails, and
    /// `failure` gets its target.
    fn failed_move(backend: &Mapped, failure: impl Fn(Pointer)) -> Result<(Region, Result<()>)> {
        let page = PAGE as u64;
        let range = backend.reserve(6 * page)?;
        let start = range.host().expect("host memory");
        // SAFETY: the range is ours.
        let moved = unsafe {
            backend.map(range.at(0), Handle::new(0, 2 * page))?;
            start.write_bytes(7, 2 * PAGE);
            backend.move_with((range.at(0), range.at(2 * page), 2 * page), |from, to| {
                if from != start {
                    failure(to);
                }
                from == start && os::remap(from, to, PAGE)
            })
        };
        Ok((range, moved))
    }

    #[test]
    fn a_hole_left_by_a_failed_move_is_mapped_again() -> Result<()> {
        let (_turn, backend) = (alone(), Mapped::new());
        if !os::moves_pages() {
            eprintln!("skipped: this kernel cannot move pages");
            return Ok(());
        }
        // SAFETY: the target is unused, and all of the range is mapped once the move is over.
        unsafe {
            let (range, moved) = failed_move(&backend, |target| os::unmap(target, PAGE))?;
            moved?;
            let start = range.host().expect("host memory");
            assert_eq!([0, 1, 2, 3].map(|index| start.add(index * PAGE).read()), [0, 0, 7, 0]);
            backend.release(range);
        }
        Ok(())
    }

    #[test]
    fn a_hole_that_someone_else_has_mapped_is_left_to_them() -> Result<()> {
        let (_turn, backend, page) = (alone(), Mapped::new(), PAGE as u64);
        if !os::moves_pages() {
            eprintln!("skipped: this kernel cannot move pages");
            return Ok(());
        }
        // SAFETY: the stranger's page is mapped until it is unmapped below.
        unsafe {
            let (range, moved) = failed_move(&backend, |target| {
                os::unmap(target, PAGE);
                assert!(os::mend(target, PAGE));
                target.write(9);
            })?;
            let start = range.host().expect("host memory");
            assert!(matches!(moved, Err(Error::Device(_))));
            assert!(backend.map(range.at(2 * page), Handle::new(0, 2 * page)).is_err());
            assert!(backend.remap(range.at(0), range.at(3 * page), page).is_err());
            backend.map(range.at(2 * page), Handle::new(0, page))?;
            assert_eq!(start.add(2 * PAGE).read(), 0, "a new page holds nothing of the source");
            backend.map(range.at(4 * page), Handle::new(0, page))?;
            start.add(4 * PAGE).write(7);
            backend.release(range);
            let is_resident = |index| os::is_resident(start.addr().get() + index * PAGE);
            assert_eq!([1, 3, 4].map(is_resident), [false, true, false]);
            assert_eq!(start.add(3 * PAGE).read(), 9);
            os::unmap(start.add(3 * PAGE), PAGE);
        }
        Ok(())
    }
}

//! The Linux back end: anonymous mappings, huge pages, and pages that move without a copy.

mod os;
mod range;

use std::sync::atomic::Ordering::Relaxed;

use millpond_alloc_core::{Backend, Error, Facts, Location, Paging, Region, Result};
use os::Pointer;
use range::Range;

use crate::budget::Budget;
use crate::{CACHE_LINE, checked, host_facts};

/// One huge page on x86-64, and on AArch64 with 4 KiB base pages.
const PAGE: usize = 2 << 20;
/// Below this, a mapping's system calls and faults cost more than zeroing bytes of the C heap.
const LEAST_MAPPING: usize = 128 << 10;

/// Marks a region from the C heap. Markers have no size, so boxing one allocates nothing.
struct Small;

/// Host memory mapped from the Linux kernel, with [`Paging`] in pages of 2 MiB.
///
/// New memory is always zero. No call that succeeds uses Rust's global allocator.
#[derive(Debug)]
pub struct Mapped {
    facts: Facts,
    budget: Budget,
    pages: bool,
    huge: bool,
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
            // A moved page adds at most two mappings, so half of the limit stays for others.
            most_split_pages: if kernel_moves_pages() { most_mappings / 4 } else { 0 },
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
            os::advise_huge(start, len);
        }
    }

    /// Moves pages until the kernel or the count of mappings says no. Returns the bytes moved.
    ///
    /// # Safety
    /// As for [`Paging::move_pages`], and `to` lies in `target`.
    unsafe fn remap(
        &self,
        from: Pointer,
        target: &Range<'_>,
        to: Pointer,
        len: usize,
    ) -> Result<usize> {
        // One page at a time: earlier moves may have left several mappings in the source, and
        // many kernels refuse such a source only after they have unmapped the target.
        for done in (0..len).step_by(PAGE) {
            // SAFETY: both pages lie in the caller's ranges.
            let (from, to) = unsafe { (from.add(done), to.add(done)) };
            if !target.may_split(to, self.most_split_pages) {
                return Ok(done);
            }
            // SAFETY: the caller gives up the source, the target is unused, and a hole is mended.
            if !unsafe { os::remap(from, to, PAGE) } {
                if !os::mend(to, PAGE) {
                    return Err(Error::DeviceLost(
                        "the kernel unmapped a reserved page and would not map it again".into(),
                    ));
                }
                self.advise(to, PAGE);
                return Ok(done);
            }
        }
        Ok(len)
    }
}

impl Default for Mapped {
    fn default() -> Self {
        Self::new()
    }
}

fn kernel_moves_pages() -> bool {
    let page = os::base_page();
    let Some(from) = os::map(2 * page, page) else { return false };
    // SAFETY: the mapping is ours and two pages long. A kernel that lacks the flag refuses it
    // before it unmaps anything.
    unsafe {
        let moved = os::remap(from, from.add(page), page);
        os::unmap(from, 2 * page);
        moved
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
        let plain = (region.size(), region.size() as usize);
        // SAFETY: the region is ours and unused, and its marker says where it came from.
        unsafe {
            let (backed, len) = Range::of(&region).map_or(plain, Range::close);
            match region.native::<Small>() {
                Some(Small) => os::free(start),
                None => os::unmap(start, len),
            }
            self.budget.give_back(backed);
        }
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.pages.then_some(self)
    }
}

// SAFETY: a range stays mapped, and private, until it is released. Its uncommitted pages are zero,
// since decommitting and moving both leave zeros behind.
unsafe impl Paging for Mapped {
    fn page_size(&self) -> u64 {
        PAGE as u64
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

    unsafe fn commit(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        let (range, _) = unsafe { Range::pages(at, len) }?;
        self.budget.take(len, self.facts.total)?;
        range.committed.fetch_add(len, Relaxed);
        Ok(())
    }

    unsafe fn decommit(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        let (range, start) = unsafe { Range::pages(at, len) }?;
        // SAFETY: the caller is done with these pages.
        unsafe { os::discard(start, len as usize) }
            .map_err(|cause| Error::Device(format!("the kernel kept {len} bytes: {cause}")))?;
        range.committed.fetch_sub(len, Relaxed);
        self.budget.give_back(len);
        Ok(())
    }

    unsafe fn move_pages(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and is done with the pages of the source.
        unsafe {
            let ((source, from), (target, to)) = (Range::pages(from, len)?, Range::pages(to, len)?);
            let moved = self.remap(from, &target, to, len as usize)?;
            // Contents need not survive, so the rest is dropped here and faults in there.
            let (rest, rest_len) = (from.add(moved), len as usize - moved);
            if rest_len > 0 && os::discard(rest, rest_len).is_err() {
                rest.write_bytes(0, rest_len);
            }
            source.committed.fetch_sub(len, Relaxed);
            target.committed.fetch_add(len, Relaxed);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves four marked pages, and gives the first byte of each page of the range.
    fn marks_after_a_move(backend: &Mapped) -> Result<[u8; 8]> {
        let page = PAGE as u64;
        let range = backend.reserve(8 * page)?;
        let start = range.host().expect("host memory");
        // SAFETY: the range is ours, and all of it is mapped.
        unsafe {
            backend.commit(range.at(0), 4 * page)?;
            start.write_bytes(7, 4 * PAGE);
            backend.move_pages(range.at(0), range.at(4 * page), 4 * page)?;
            let marks = std::array::from_fn(|index| start.add(index * PAGE).read());
            backend.release(range);
            Ok(marks)
        }
    }

    #[test]
    fn moves_fall_back_to_fresh_pages_when_mappings_run_short() -> Result<()> {
        let with = |most_split_pages| Mapped { most_split_pages, ..Mapped::new() };
        assert_eq!(marks_after_a_move(&with(0))?, [0; 8]);
        if !kernel_moves_pages() {
            eprintln!("skipped in part: this kernel cannot move pages");
            return Ok(());
        }
        // Twice, since a release must give its share of the mappings back.
        for _ in 0..2 {
            assert_eq!(marks_after_a_move(&with(3))?, [0, 0, 0, 0, 7, 7, 7, 0]);
        }
        Ok(())
    }
}

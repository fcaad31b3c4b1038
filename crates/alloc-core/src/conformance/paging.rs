//! Checks of a back end's virtual memory, through the page table that pools use.

use std::sync::Arc;

use super::memory::{aligned, holds, needs_bytes, pattern};
use super::report::{Checked, skip};
use crate::vm::PageTable;
use crate::{Backend, Region, Result, Stream};

type Check = (&'static str, fn(&Arc<dyn Backend>) -> Checked);

pub(super) const CHECKS: &[Check] = &[
    ("commit and decommit", commit_and_decommit),
    ("moving pages", moving),
    ("two mappings of a handle", aliasing),
    ("fresh pages are zero", fresh_is_zero),
];

/// Two ranges of eight pages, which are released when this is dropped.
struct Ranges<'a> {
    backend: &'a dyn Backend,
    table: PageTable,
    ranges: Vec<Arc<Region>>,
    page: u64,
}

impl<'a> Ranges<'a> {
    fn new(backend: &'a Arc<dyn Backend>) -> Checked<Self> {
        let Some(paging) = backend.paging() else { return skip("the device has no paging") };
        let page = paging.page_size();
        ensure!(page.is_power_of_two() && page >= backend.facts().alignment, "a page is {page} B");
        let table = PageTable::new(backend.clone(), Arc::default());
        let mut ranges = Self { backend: &**backend, table, ranges: Vec::new(), page };
        for index in 0..2 {
            ranges.ranges.push(ranges.table.reserve(8 * page)?);
            let range = &ranges.ranges[index];
            ensure!(range.size() == 8 * page, "asked for 8 pages, and got {range:?}");
            aligned(range.at(0), page)?;
        }
        Ok(ranges)
    }

    /// Pages are numbered through both ranges.
    fn at(&self, page: u64) -> (Arc<Region>, u64) {
        (self.ranges[page as usize / 8].clone(), page % 8 * self.page)
    }

    /// # Safety
    /// The pages are not mapped.
    unsafe fn commit(&mut self, first: u64, count: u64, per_handle: u64) -> Result<()> {
        let (range, offset) = self.at(first);
        // SAFETY: the caller's promise.
        unsafe { self.table.commit(&range, offset, count * self.page, per_handle * self.page) }
    }

    /// # Safety
    /// The pages are whole mappings.
    unsafe fn decommit(&mut self, first: u64, count: u64) -> Result<()> {
        let (range, offset) = self.at(first);
        self.backend.synchronize(Stream::DEFAULT)?;
        // SAFETY: the caller's promise, and no work is queued.
        unsafe { self.table.decommit(&range, offset, count * self.page) }
    }

    /// # Safety
    /// `from` is as for `decommit`, and `to` as for `commit`.
    unsafe fn move_pages(&mut self, from: u64, to: u64, count: u64) -> Result<()> {
        let (from, to) = (self.at(from), self.at(to));
        self.backend.synchronize(Stream::DEFAULT)?;
        // SAFETY: the caller's promise, and no work is queued.
        unsafe { self.table.move_pages((&from.0, from.1), (&to.0, to.1), count * self.page) }
    }

    /// # Safety
    /// The pages are mapped.
    unsafe fn write(&self, first: u64, bytes: &[u8]) -> Result<()> {
        let (range, offset) = self.at(first);
        // SAFETY: the caller's promise.
        unsafe { self.backend.write(range.at(offset), bytes, Stream::DEFAULT) }
    }

    /// # Safety
    /// The pages are mapped and initialised.
    unsafe fn holds(&self, first: u64, bytes: &[u8], what: &str) -> Checked {
        let (range, offset) = self.at(first);
        // SAFETY: the caller's promise.
        unsafe { holds(self.backend, range.at(offset), bytes, what) }
    }
}

impl Drop for Ranges<'_> {
    fn drop(&mut self) {
        let _ = self.backend.synchronize(Stream::DEFAULT);
        for range in self.ranges.drain(..) {
            // SAFETY: no work is queued, and the clones from `at` are gone.
            let _ = unsafe { self.table.release(range) };
        }
    }
}

fn commit_and_decommit(backend: &Arc<dyn Backend>) -> Checked {
    let mut ranges = Ranges::new(backend)?;
    let (page, bytes) = (ranges.page as usize, pattern(1, 4 * ranges.page));
    let (head, tail) = (&bytes[..page], &bytes[3 * page..]);
    // SAFETY: pages 1 to 4 are touched only while committed.
    unsafe {
        ranges.commit(1, 2, 1)?;
        ranges.commit(3, 2, 1)?;
        ranges.write(1, &bytes)?;
        ranges.holds(1, &bytes, "across two commits")?;
        ranges.decommit(2, 2)?;
        ranges.commit(2, 1, 1)?;
        ranges.write(2, tail)?;
        ranges.holds(2, tail, "a page committed again")?;
        ranges.holds(1, head, "the page before a decommit")?;
        ranges.holds(4, tail, "the page after a decommit")
    }
}

fn moving(backend: &Arc<dyn Backend>) -> Checked {
    let mut ranges = Ranges::new(backend)?;
    let page = ranges.page;
    let (kept, moved, fresh) = (pattern(1, page), pattern(2, 3 * page), pattern(3, 3 * page));
    // SAFETY: pages are touched only while committed.
    unsafe {
        ranges.commit(0, 4, 1)?;
        ranges.write(0, &fresh)?;
        ranges.write(3, &kept)?;
        // The last move's source is made of three separate pieces.
        ranges.move_pages(0, 7, 1)?;
        ranges.move_pages(2, 5, 1)?;
        ranges.commit(6, 1, 1)?;
        ranges.move_pages(5, 9, 3)?;
        ranges.commit(5, 3, 3)?;
        ranges.write(9, &moved)?;
        ranges.write(5, &fresh)?;
        ranges.holds(5, &fresh, "pages committed where others left")?;
        ranges.holds(3, &kept, "a page beside those that moved")?;
        let first = std::mem::replace(&mut ranges.ranges[0], ranges.table.reserve(8 * page)?);
        ranges.table.release(first)?;
        ranges.holds(9, &moved, "moved pages, after their first range was released")?;
        Ok(ranges.decommit(9, 3)?)
    }
}

fn aliasing(backend: &Arc<dyn Backend>) -> Checked {
    let mut ranges = Ranges::new(backend)?;
    if backend.paging().is_some_and(|paging| paging.is_anonymous()) {
        return skip("the device's memory has one address");
    }
    let (page, (home, _), (view, _)) = (ranges.page, ranges.at(0), ranges.at(8));
    let bytes = pattern(1, 3 * page);
    let (head, tail) = bytes.split_at(page as usize);
    // SAFETY: pages are touched only while mapped, and one stream orders both addresses.
    unsafe {
        ranges.commit(0, 5, 2)?;
        ranges.table.alias([(&home, 4 * page, page), (&home, 0, 2 * page)], (&view, 0))?;
        ranges.write(8, &bytes)?;
        ranges.holds(4, head, "a small handle, written at its second address")?;
        ranges.holds(0, tail, "a large handle, written at its second address")?;
        ranges.decommit(0, 5)?;
        ranges.holds(8, &bytes, "handles whose first mappings are gone")
    }
}

fn fresh_is_zero(backend: &Arc<dyn Backend>) -> Checked {
    let mut ranges = Ranges::new(backend)?;
    needs_bytes(&**backend)?;
    if !backend.facts().fresh_is_zero {
        return skip("the device does not promise zeros");
    }
    let zeros = vec![0; 2 * ranges.page as usize];
    // SAFETY: as in `moving`, and the facts say that new pages are initialised.
    unsafe {
        ranges.commit(0, 2, 1)?;
        ranges.holds(0, &zeros, "new pages")?;
        ranges.write(0, &pattern(1, 2 * ranges.page))?;
        ranges.decommit(0, 1)?;
        ranges.move_pages(1, 4, 1)?;
        ranges.commit(0, 2, 1)?;
        ranges.holds(0, &zeros, "pages committed after a decommit and a move")
    }
}

//! The address ranges of growable blocks, and their pages, each of which is a handle of its own.

use std::sync::Arc;

use millpond_alloc_core::internal::PageTable;
use millpond_alloc_core::{Bytes, Error, Region, Request, Result};

use super::{DeviceGuard, Kind, Memory};
use crate::growables::{Place, Shape};
use crate::piece::Area;

impl Memory {
    /// The addresses that a block needs in order to grow to `max_size`.
    pub(crate) fn span(&self, request: &Request, max_size: u64) -> Result<u64> {
        let page = self.page()?;
        if let Some(why) = self.refused.get() {
            return Err(Error::Unsupported(format!("blocks cannot grow with no paging ({why})")));
        } else if request.checked_align(self.facts.alignment)? > page {
            let why = format!("a growable block is aligned to {} at most", Bytes(page));
            return Err(Error::Unsupported(why));
        }
        if request.size > max_size {
            return Err(Error::OutOfBounds { start: 0, len: request.size, bound: max_size });
        }
        Ok(self.committed(self.facts.padded(max_size)?))
    }

    /// The whole pages that hold `size` bytes.
    pub(crate) fn committed(&self, size: u64) -> u64 {
        self.page().map_or(size, |page| size.next_multiple_of(page))
    }
}

impl DeviceGuard<'_> {
    /// Reserves a range for a block of this shape.
    pub(crate) fn reserve_growable(&mut self, shape: &Shape) -> Result<Area> {
        let (sizes, page) = ((shape.bound, shape.span()), self.memory.page()?);
        let area = self.add_with_back_off(Kind::Growable, sizes, page, PageTable::reserve)?;
        area.ok_or(Error::DeviceFull(u64::MAX))
    }

    /// The range and offset of a place, and the length of `count` pages.
    fn locate(&self, (index, at): Place, count: usize) -> Result<(Arc<Region>, u64, u64)> {
        let page = self.memory.page()?;
        Ok((self.region(index).clone(), at as u64 * page, count as u64 * page))
    }

    /// Maps `count` new pages from `place` on: all or nothing.
    ///
    /// # Safety
    /// Those places lie in a growable range, and are empty.
    pub(crate) unsafe fn add_pages(&mut self, place: Place, count: usize) -> Result<()> {
        let ((range, offset, len), page) = (self.locate(place, count)?, self.memory.page()?);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.regions.pages.commit(&range, offset, len, page) }
    }

    /// Maps `count` pages a second time: all or nothing.
    ///
    /// # Safety
    /// They are mapped and are not anonymous, and `to` is as for [`add_pages`](Self::add_pages).
    pub(crate) unsafe fn share_pages(
        &mut self,
        from: Place,
        to: Place,
        count: usize,
    ) -> Result<()> {
        let ((source, start, len), (range, offset, _)) =
            (self.locate(from, count)?, self.locate(to, 0)?);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.regions.pages.alias([(&source, start, len)], (&range, offset)) }
    }

    /// Takes a page from all its places, and maps it at `to`. After an error it is gone.
    ///
    /// # Safety
    /// `from` is as for [`drop_pages`](Self::drop_pages), and `to` as for [`add_pages`](Self::add_pages).
    pub(crate) unsafe fn move_page(&mut self, from: &[Place], to: Place) -> Result<()> {
        let Some((&first, others)) = from.split_first() else { return Ok(()) };
        let ((source, start, len), (range, offset, _)) =
            (self.locate(first, 1)?, self.locate(to, 0)?);
        // SAFETY: the caller's promises are passed on. The next retry reports a mapping that stays.
        unsafe {
            let moved = self.regions.pages.move_pages((&source, start), (&range, offset), len);
            let _ = self.drop_pages(if moved.is_ok() { others } else { from });
            moved
        }
    }

    /// Unmaps these places. They are empty even after an error.
    ///
    /// # Safety
    /// Each has a page, and nothing will touch it through that place.
    pub(crate) unsafe fn drop_pages(&mut self, places: &[Place]) -> Result<()> {
        let (before, mut result) = (self.memory.usage.released(), Ok(()));
        for run in places.chunk_by(|a, b| (a.0, a.1 + 1) == *b) {
            let (range, offset, len) = self.locate(run[0], run.len())?;
            // SAFETY: the caller's promise is passed on.
            result = result.and(unsafe { self.regions.pages.decommit(&range, offset, len) });
        }
        self.evicted.1 += self.memory.usage.released().wrapping_sub(before);
        result
    }
}

//! Address ranges that blocks share, and the pages behind them.

use millpond_alloc_core::internal::PageTable;
use millpond_alloc_core::{Error, Result};

use super::{DeviceGuard, Fresh, Kind, Memory};
use crate::piece::{Area, Piece, Want};
use crate::placement::Window;

/// Addresses are plentiful but not endless: a process has 128 TiB of them, for all its pools.
const MAX_RANGE: u64 = 1 << 40;

impl Memory {
    pub(crate) fn page(&self) -> Result<u64> {
        self.backend.paging().map(|paging| paging.page_size()).ok_or_else(|| {
            Error::Unsupported(format!("{} has no paging, so blocks cannot grow", self.facts.name))
        })
    }
}

impl DeviceGuard<'_> {
    /// Reserves addresses for `want` and many blocks after it.
    pub(crate) fn reserve(&mut self, want: Want) -> Result<Area> {
        let (facts, page) = (&self.memory.facts, self.memory.page()?);
        let need = (want.size + want.align.saturating_sub(page)).next_multiple_of(page);
        // Moving pages leaves gaps behind, so a range needs more addresses than there is memory.
        let wished = facts.total.saturating_mul(2).min(MAX_RANGE).min(facts.max_region);
        let sizes = (need, need.max(wished / page * page));
        self.add_with_back_off(Kind::Range, sizes, page, PageTable::reserve)?
            .ok_or(Error::DeviceFull(u64::MAX))
    }

    /// Puts new pages behind as much of a window as there is room for.
    pub(crate) fn commit(&mut self, window: &mut Window, fresh: &mut Fresh) -> Result<()> {
        let mut most = u64::MAX;
        while let Some(gap) = window.next_gap() {
            let room = self.memory.usage.room(self.memory.facts.total.min(window.ceiling));
            let (page, range) = (self.memory.page()?, self.region(gap.region).clone());
            let len @ 1.. = gap.size.min(most).min(room) / page * page else { break };
            // SAFETY: the window holds these whole pages of the range, and none is mapped.
            match unsafe { self.regions.pages.commit(&range, gap.offset, len, page) } {
                Ok(()) => {
                    window.advance(len);
                    fresh.push(gap.offset..gap.offset + len);
                }
                // Others use the device too, so only asking tells how much it has left.
                Err(Error::DeviceFull(_)) => most = len / 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Moves the pages of `from` to the start of a window's next gap.
    ///
    /// # Safety
    /// As for [`decommit`](Self::decommit), and the gap is at least as large.
    pub(crate) unsafe fn move_pages(&mut self, from: Piece, window: &mut Window) -> Result<()> {
        let Some(to) = window.next_gap() else { return Ok(()) };
        let [source, target] = [from, to].map(|piece| self.region(piece.region).clone());
        // SAFETY: the caller vouches for the source, and the window holds the target.
        unsafe {
            self.regions.pages.move_pages((&source, from.offset), (&target, to.offset), from.size)
        }?;
        window.advance(from.size);
        Ok(())
    }

    /// Takes the pages away from an idle piece, if it has any. They are gone even after an error.
    ///
    /// # Safety
    /// The piece is whole pages or a whole region, and nothing will touch it.
    pub(crate) unsafe fn decommit(&mut self, piece: Piece) -> Result<()> {
        let Some((range, Kind::Range)) = &self.regions.entries[piece.region as usize] else {
            return Ok(());
        };
        let range = range.clone();
        self.evicted.1 += piece.size;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.regions.pages.decommit(&range, piece.offset, piece.size) }
    }

    /// Tries again to give back the pages that the driver would not take.
    pub(crate) fn retry(&mut self) -> Result<()> {
        self.regions.pages.retry()
    }
}

//! Address ranges that blocks share, and the pages behind them.

use millpond_alloc_core::internal::PageTable;
use millpond_alloc_core::{Error, Paging, PagingMode, Result, Reuse};

use super::{DeviceGuard, Fresh, Kind, Memory, Regions};
use crate::piece::{Area, Piece, Want};
use crate::placement::Window;

/// Addresses are plentiful but not endless: a process has 128 TiB of them, for all its pools.
const MAX_RANGE: u64 = 1 << 40;

/// A driver charges by the handle, not by the byte, so handles grow with the pool: to this
/// fraction of it, since a handle with any live byte cannot be stitched or given back.
const HANDLE_SHARE: u64 = 512;

/// They stop growing here, until a pool would need more of them than [`MOST_HANDLES`].
const LARGE_HANDLE: u64 = 64 << 20;
const MOST_HANDLES: u64 = 1 << 14;

/// Before making more handles than this, we ask whether the device has room for them all.
const FEW_HANDLES: u64 = 4;

/// The most pages of a new handle whose end is left for other blocks.
const PINNED_PAGES: u64 = 3;

impl Memory {
    /// How large the handles should be that add `bytes` to the pool.
    pub(super) fn handle_size(&self, bytes: u64, page: u64) -> u64 {
        let reserved = self.usage.reserved().saturating_add(bytes);
        let size = (reserved / HANDLE_SHARE).min(LARGE_HANDLE).max(reserved / MOST_HANDLES);
        page.max(size / page * page)
    }

    /// Whether a move takes no wait, and far less time than a new page's faults would.
    pub(crate) fn moves_cheaply(&self) -> bool {
        self.facts.reuse == Reuse::Immediate
            && self.backend.paging().is_some_and(Paging::is_anonymous)
    }

    pub(crate) fn page(&self) -> Result<u64> {
        self.backend.paging().map(|paging| paging.page_size()).ok_or_else(|| {
            Error::Unsupported(format!("{} has no paging, so blocks cannot grow", self.facts.name))
        })
    }
}

impl DeviceGuard<'_> {
    /// Bytes that may still be taken. If `wanted` takes many handles, the driver has a say, so
    /// that it need not make them all before it refuses the last.
    pub(crate) fn room_for(&mut self, wanted: u64) -> u64 {
        let (Memory { backend, usage, .. }, room) = (self.memory, self.memory.room());
        let Some(paging) = backend.paging().filter(|paging| !paging.is_anonymous()) else {
            return room;
        };
        let size = wanted.min(room).next_multiple_of(paging.page_size());
        if size <= FEW_HANDLES * self.memory.handle_size(size, paging.page_size()) {
            return room;
        }
        let Ok(Some(free)) = backend.free_bytes() else { return room };
        // A GPU that shares the host's memory may give more than it says, so one handle settles it.
        match (free < size).then(|| usage.count(paging.create(size))) {
            Some(Err(Error::DeviceFull(_))) => return free.min(room),
            // SAFETY: it was never mapped.
            Some(Ok(handle)) => usage.give_back(0, || unsafe { paging.destroy(handle) }),
            _ => {}
        }
        room
    }

    /// Why paging failed since the last call, if it has never worked.
    pub(crate) fn take_refusal(&mut self) -> Option<String> {
        self.regions.refusal.take().filter(|_| !self.regions.has_paged)
    }

    /// Takes a whole region, and gives up paging if that works. It has at least a page, or a
    /// device that is merely full could pass for one that refuses.
    pub(crate) fn stop_paging(&mut self, want: Want, why: String) -> Result<Area> {
        let want = Want { size: self.memory.committed(want.size), ..want };
        self.acquire(want, want.size).inspect(|_| _ = self.memory.refused.set(why))
    }

    fn note<T>(&mut self, what: &str, answer: Result<T>) -> Result<T> {
        answer.inspect_err(|error| self.regions.refusal = Some(format!("{what}: {error}")))
    }

    /// Reserves addresses for `want` and many blocks after it.
    pub(crate) fn reserve(&mut self, want: Want) -> Result<Area> {
        let (facts, page) = (&self.memory.facts, self.memory.page()?);
        let need = (want.size + want.align.saturating_sub(page)).next_multiple_of(page);
        // Moving pages leaves gaps behind, so a range needs more addresses than there is memory.
        let wished = facts.total.saturating_mul(2).min(MAX_RANGE).min(facts.max_region);
        let wished = wished.min(self.memory.backend.paging().map_or(0, Paging::range_size));
        let sizes = (need, need.max(wished / page * page));
        let area = self.add_with_back_off(Kind::Range, sizes, page, PageTable::reserve);
        let area = area.and_then(|area| area.ok_or(Error::DeviceFull(need)));
        self.note("reserving addresses", area).map_err(|error| match error {
            Error::DeviceFull(_) => Error::DeviceFull(u64::MAX),
            error => error,
        })
    }

    /// Puts new pages behind as much of a window as there is room for.
    pub(crate) fn commit(&mut self, window: &mut Window, fresh: &mut Fresh) -> Result<()> {
        let mut most = u64::MAX;
        while let Some(gap) = window.next_gap() {
            let room = self
                .memory
                .usage
                .room(self.memory.facts.total.min(window.ceiling).min(window.move_from));
            let (page, range) = (self.memory.page()?, self.region(gap.region).clone());
            let mut len @ 1.. = gap.size.min(most).min(room) / page * page else { break };
            // Pages that are to move must fit any gap.
            let stitches = self.memory.paging() == PagingMode::Stitch;
            let step = if stitches { self.memory.handle_size(len, page) } else { page };
            // A small block may get the rest of the last page, and must not pin a large handle.
            if len == window.missing()
                && window.has_rest()
                && (len - 1) % step > PINNED_PAGES * page
            {
                len -= page;
            }
            // SAFETY: the window holds these whole pages of the range, and none is mapped.
            let answer = unsafe { self.regions.pages.commit(&range, gap.offset, len, step) };
            match self.note("making pages", answer) {
                Ok(()) => {
                    let starts =
                        (0..len.div_ceil(step)).map(|index| index * step).take_while(|_| stitches);
                    window.handles.extend(starts.map(|at| Piece {
                        offset: gap.offset + at,
                        size: step.min(len - at),
                        ..gap
                    }));
                    window.advance(len);
                    fresh.push(gap.offset..gap.offset + len);
                    self.regions.has_paged = true;
                }
                // Others use the device too, so only asking tells how much it has left.
                Err(Error::DeviceFull(_)) => most = len / 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reserves a range for a stitch of `pieces`.
    pub(crate) fn reserve_stitch(&mut self, pieces: &[Piece]) -> Result<Area> {
        let size = pieces.iter().map(|piece| piece.size).sum();
        let area = self.add_with_back_off(Kind::Stitch, (size, size), size, PageTable::reserve)?;
        area.ok_or(Error::DeviceFull(size))
    }

    /// Maps `pieces` a second time, side by side: all or nothing.
    ///
    /// # Safety
    /// They are whole handles, and `area` was just reserved for them.
    pub(crate) unsafe fn stitch(&mut self, area: Area, pieces: &[Piece]) -> Result<()> {
        let sources: Vec<_> = pieces.iter().map(|p| (self.region(p.region).clone(), p)).collect();
        let sources = sources.iter().map(|(range, piece)| (range, piece.offset, piece.size));
        let range = self.region(area.index).clone();
        // SAFETY: the caller's promise is passed on.
        unsafe { self.regions.pages.alias(sources, (&range, 0)) }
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
    /// The piece is whole pages or a whole region, and nothing will touch it at any address.
    pub(crate) unsafe fn decommit(&mut self, piece: Piece) -> Result<()> {
        let Regions { pages, entries, .. } = &mut *self.regions;
        let Some((range, Kind::Range)) = &entries[piece.region as usize] else { return Ok(()) };
        let stitches = entries.iter().flatten().filter(|(_, kind)| matches!(kind, Kind::Stitch));
        self.evicted.1 += piece.size;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            pages.decommit_everywhere((range, piece.offset, piece.size), stitches.map(|(s, _)| s))
        }
    }

    /// Tries again to give back the pages that the driver would not take.
    pub(crate) fn retry(&mut self) -> Result<()> {
        self.regions.pages.retry()
    }
}

//! Blocks that grow where they are, each in an address range of its own.

use millpond_alloc_core::internal::PageTable;
use millpond_alloc_core::{Bytes, Error, Request, Result};

use super::{DeviceGuard, Kind, Memory};
use crate::piece::RegionIndex;

/// A growable block's memory: the whole pages that hold its bytes, from the start of its range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growable {
    pub(crate) committed: u64,
}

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

    /// The memory under a growable block of `size` bytes.
    pub(crate) fn committed(&self, size: u64) -> u64 {
        self.page().map_or(size, |page| size.next_multiple_of(page))
    }
}

impl DeviceGuard<'_> {
    /// Reserves a [span](Memory::span) of addresses.
    pub(crate) fn reserve_growable(&mut self, span: u64) -> Result<RegionIndex> {
        let kind = Kind::Growable(Growable { committed: 0 });
        let area = self.add_with_back_off(kind, (span, span), span, PageTable::reserve)?;
        Ok(area.ok_or(Error::DeviceFull(u64::MAX))?.index)
    }

    /// Commits `len` more bytes, in whole pages inside its span.
    pub(crate) fn grow(&mut self, index: RegionIndex, len: u64) -> Result<()> {
        let (page, room, regions) = (self.memory.page()?, self.memory.room(), &mut *self.regions);
        let Some((range, Kind::Growable(growable))) = &mut regions.entries[index as usize] else {
            unreachable!("a growable block outlived its range")
        };
        if len == 0 {
            return Ok(());
        } else if len > room {
            return Err(Error::DeviceFull(len - room));
        }
        // SAFETY: these are whole pages of the block's own range, past all that it committed.
        match unsafe {
            regions.pages.commit(range, growable.committed, len, self.memory.handle_size(len, page))
        } {
            Err(Error::DeviceFull(_)) => Err(Error::DeviceFull(len)),
            answer => answer.map(|()| growable.committed += len),
        }
    }

    pub(crate) fn growables(&self) -> impl Iterator<Item = (RegionIndex, Growable)> {
        (0..).zip(&self.regions.entries).filter_map(|(index, entry)| match entry {
            Some((_, Kind::Growable(growable))) => Some((index, *growable)),
            _ => None,
        })
    }
}

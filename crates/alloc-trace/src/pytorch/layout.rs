//! Makes up addresses for a trace's blocks, which a snapshot needs and a trace does not have.

use std::collections::{BTreeMap, BTreeSet};

/// Best fit in one range that grows at its end.
#[derive(Debug, Default)]
pub(super) struct Layout {
    /// The size of the gap at each offset.
    gaps: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    top: u64,
    pub(super) peak: u64,
}

impl Layout {
    /// The room that a request takes. As in PyTorch, it is a multiple of 512.
    pub(super) fn room(size: u64) -> u64 {
        size.max(1).div_ceil(512).saturating_mul(512)
    }

    /// The offset of a new block, unless the range would outgrow the viewer's numbers.
    pub(super) fn take(&mut self, size: u64) -> Option<u64> {
        let room = Self::room(size);
        if let Some(&(gap, offset)) = self.by_size.range((room, 0)..).next() {
            self.close(offset, gap);
            self.open(offset + room, gap - room);
            return Some(offset);
        }
        let offset = self.top;
        self.top = offset.checked_add(room).filter(|&top| top < 1 << 52)?;
        self.peak = self.peak.max(self.top);
        Some(offset)
    }

    pub(super) fn give(&mut self, offset: u64, size: u64) {
        let (mut start, mut end) = (offset, offset + Self::room(size));
        if let Some((&before, &gap)) = self.gaps.range(..start).next_back()
            && before + gap == start
        {
            self.close(before, gap);
            start = before;
        }
        if let Some(&gap) = self.gaps.get(&end) {
            self.close(end, gap);
            end += gap;
        }
        if end == self.top { self.top = start } else { self.open(start, end - start) }
    }

    fn open(&mut self, offset: u64, gap: u64) {
        if gap > 0 {
            self.gaps.insert(offset, gap);
            self.by_size.insert((gap, offset));
        }
    }

    fn close(&mut self, offset: u64, gap: u64) {
        self.gaps.remove(&offset);
        self.by_size.remove(&(gap, offset));
    }
}

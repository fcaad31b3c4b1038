//! The words in which the parts of a pool speak to each other.

/// Names a piece that is out of the placement's hands: live, pending, held or being released.
pub(crate) type Slot = u32;

/// An index into the pool's table of regions.
pub(crate) type RegionIndex = u32;

/// A free list: pieces that may stand in for one another, such as those freed on one stream.
/// Pieces of different lists never merge.
pub(crate) type List = u32;

/// The list of the default stream, and of every stream where streams need no separating.
pub(crate) const MAIN: List = 0;

/// The list of memory that no queued work can touch and no stream has claimed.
pub(crate) const SPARE: List = 1;

/// Bytes of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) slot: Slot,
    pub(crate) region: RegionIndex,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

/// A request as a placement sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Want {
    /// Already rounded by the placement.
    pub(crate) size: u64,
    /// One, unless the device's own alignment is too little.
    pub(crate) align: u64,
    pub(crate) list: List,
}

/// The lists that a request may draw on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sources {
    /// Its stream's lists, own first, and the spare one; or in a capture, its group's scratch.
    pub(crate) near: [List; 3],
    /// In a capture, the cache. It should give no more than the near ones leave lacking, even with a stitch.
    pub(crate) far: [List; 3],
}

impl Sources {
    /// Fills a place that names no list.
    pub(crate) const NONE: List = List::MAX / 2;

    /// `list` and the spare one, which are equally good.
    pub(crate) fn of(list: List) -> Self {
        Self { near: [list, Self::NONE, SPARE], far: [Self::NONE; 3] }
    }

    pub(crate) fn has_far(self) -> bool {
        self.far[0] != Self::NONE
    }

    pub(crate) fn all(self) -> [List; 6] {
        let ([a, b, c], [d, e, f]) = (self.near, self.far);
        [a, b, c, d, e, f]
    }
}

/// A new region's place and extent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Area {
    pub(crate) index: RegionIndex,
    pub(crate) size: u64,
    /// Zero on a device without addresses.
    pub(crate) address: u64,
}

//! Best fit: the smallest free range that fits, with splitting and merging.
#![forbid(unsafe_code)]

mod bins;
mod idle;
#[cfg(feature = "plan")]
mod lodge;
mod node;
mod ranges;
mod verify;
mod window;

use millpond_alloc_core::Facts;

pub(crate) use ranges::Ranges;
pub(crate) use window::Window;

use crate::placement::{Area, Lane, Piece, Placement, RegionIndex, Slot, Survey, Want};

/// The least that is worth a device call, and what region sizes are rounded to.
const REGION_STEP: u64 = 2 << 20;

/// A new region adds at least this fraction of what is reserved. Larger steps leave more of the
/// last region unused; smaller ones leave more regions, each with an end too small to use.
const GROWTH_DIVISOR: u64 = 16;

#[derive(Debug)]
pub(crate) struct BestFit {
    pub(crate) ranges: Ranges,
    max_regions: u64,
}

impl BestFit {
    pub(crate) fn new(facts: &Facts, page: Option<u64>) -> Self {
        Self { ranges: Ranges::new(facts.alignment, page), max_regions: facts.max_regions }
    }
}

impl Placement for BestFit {
    const SPLITS: bool = true;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        self.ranges.round(size)
    }

    fn take(&mut self, want: Want) -> Option<Piece> {
        self.ranges.take(want)
    }

    #[inline(always)]
    fn hit(&mut self, want: Want) -> Option<Piece> {
        self.ranges.cut(want.size, want.lane)
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, lane: Lane) -> u64 {
        self.ranges.put(slot, lane)
    }

    fn piece(&self, slot: Slot) -> Piece {
        self.ranges.piece(slot)
    }

    fn region_size(&self, need: u64, reserved: u64, regions: u64) -> u64 {
        // Where the device allows few regions, the last ones have to go further.
        let scarce = self.max_regions.saturating_sub(regions) / 8;
        let step = reserved / GROWTH_DIVISOR.min(scarce.max(1));
        need.max(step).next_multiple_of(REGION_STEP.max(self.round(1)))
    }

    fn add_region(&mut self, area: Area, want: Want) -> Piece {
        self.ranges.add_region(area, want)
    }

    fn withdraw_idle(&mut self, bytes: u64, from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)> {
        self.ranges.withdraw_idle(bytes, from)
    }

    fn withdraw_lane(&mut self, lane: Lane) -> Vec<Piece> {
        self.ranges.withdraw_lane(lane)
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        self.ranges.forget(slot)
    }

    fn count_idle(&mut self, count: bool) {
        self.ranges.count_idle(count);
    }

    #[inline]
    fn idle(&self) -> u64 {
        self.ranges.idle
    }

    fn free_pieces(&self, lane: Lane) -> u64 {
        self.ranges.free_pieces(lane)
    }

    fn pieces(&self) -> Vec<(Piece, Option<Lane>)> {
        let nodes = &self.ranges.nodes;
        let backed = nodes.all().into_iter().filter(|&slot| !nodes[slot].is_unbacked());
        backed.map(|s| (nodes.piece(s), nodes[s].is_free().then_some(nodes[s].state))).collect()
    }

    fn survey(&self, lane: Lane) -> Survey {
        self.ranges.survey(lane)
    }

    fn ranges(&mut self) -> Option<&mut Ranges> {
        Some(&mut self.ranges)
    }

    fn verify(&self) -> Result<u64, String> {
        self.ranges.verify()
    }
}

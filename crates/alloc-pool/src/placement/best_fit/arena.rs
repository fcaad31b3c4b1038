//! Planned blocks, which lie inside a taken node, their *arena*, without being linked into it.
//!
//! So a plan serves blocks with no splitting or merging. When it is left, its blocks become
//! ordinary nodes under the slots that they have.

use std::ops::Range;

use super::BestFit;
use super::node::{Node, PLANNED, STITCHED, TAKEN};
use crate::piece::{List, Piece, RegionIndex, Slot};
use crate::placement::Placement;

impl BestFit {
    pub(crate) fn page(&self) -> Option<u64> {
        self.page
    }

    pub(crate) fn is_stitching(&self) -> bool {
        self.stitching
    }

    /// Moves the clock on, as planned frees do not.
    pub(crate) fn tick(&mut self) {
        self.clock += 1;
    }

    pub(crate) fn largest_free(&self, list: List) -> u64 {
        self.free_nodes(list, 0).into_iter().map(|slot| self.nodes[slot].size).max().unwrap_or(0)
    }

    pub(crate) fn is_aligned(&self, region: RegionIndex, offset: u64, align: u64) -> bool {
        let area = self.areas.get(region as usize);
        area.is_some_and(|area| area.address.wrapping_add(offset).is_multiple_of(align))
    }

    /// Makes a planned block. `tag` is the caller's own.
    #[inline(always)]
    pub(crate) fn add_planned(
        &mut self,
        region: RegionIndex,
        offset: u64,
        size: u64,
        tag: u32,
    ) -> Piece {
        let mut nodes = self.nodes.with_spare();
        let slot = nodes.add();
        let node = &mut nodes[slot];
        (node.region, node.offset, node.size) = (region, offset, size);
        (node.state, node.bin) = (PLANNED, tag);
        Piece { slot, region, offset, size }
    }

    pub(crate) fn is_planned(&self, slot: Slot) -> bool {
        self.nodes[slot].state == PLANNED
    }

    /// Removes `slot` if it is a planned block, and returns its size and tag.
    #[inline(always)]
    pub(crate) fn remove_planned(&mut self, slot: Slot) -> Option<(u64, u32)> {
        let mut nodes = self.nodes.view();
        let Node { state: PLANNED, size, bin: tag, .. } = nodes[slot] else { return None };
        nodes[slot].state = TAKEN;
        nodes.remove(slot);
        Some((size, tag))
    }

    /// Every planned block and its tag, by address.
    pub(crate) fn planned(&self) -> Vec<(Piece, u32)> {
        let mut all: Vec<_> =
            self.nodes.planned().map(|slot| (self.piece(slot), self.nodes[slot].bin)).collect();
        all.sort_unstable_by_key(|(piece, _)| (piece.region, piece.offset));
        all
    }

    /// Links the planned blocks of an arena, given by address, and frees the rest of it in `list`.
    pub(crate) fn dissolve(
        &mut self,
        arena: Slot,
        blocks: impl DoubleEndedIterator<Item = Piece>,
        list: List,
    ) {
        let start = self.nodes[arena].offset;
        for block in blocks.rev() {
            self.shorten(arena, block.offset + block.size - start, list);
            // For a moment the arena may have no bytes; it reads as taken, so nothing merges.
            let stand_in = self.split_taken(arena, block.offset - start);
            self.replace(stand_in, block.slot);
        }
        if self.nodes[arena].size > 0 || self.nodes[arena].state == STITCHED {
            self.put(arena, list);
        } else {
            let Node { prev, next, .. } = self.nodes[arena];
            (self.nodes[prev].next, self.nodes[next].prev) = (next, prev);
            self.nodes.remove(arena);
        }
    }

    fn replace(&mut self, old: Slot, new: Slot) {
        let node = self.nodes[old];
        self.nodes[new] = node;
        (self.nodes[node.prev].next, self.nodes[node.next].prev) = (new, new);
        self.nodes[old].state = TAKEN;
        self.nodes.remove(old);
    }

    /// Takes exactly these bytes, if all of them are free in `list`. They are in address order,
    /// and do not overlap.
    pub(crate) fn take_exactly(
        &mut self,
        wanted: &[(RegionIndex, Range<u64>)],
        list: List,
    ) -> Option<Vec<Piece>> {
        let mut free: Vec<_> =
            self.free_nodes(list, 0).into_iter().map(|s| self.piece(s)).collect();
        free.sort_unstable_by_key(|piece| (piece.region, piece.offset));
        let holder = |part: &Piece| {
            let after =
                free.partition_point(|p| (p.region, p.offset) <= (part.region, part.offset));
            let hole = free[after.checked_sub(1)?];
            (hole.region == part.region && hole.offset + hole.size >= part.offset + part.size)
                .then_some(hole.slot)
        };
        let piece = |(region, bytes): &(_, Range<u64>)| Piece {
            slot: 0,
            region: *region,
            offset: bytes.start,
            size: bytes.end - bytes.start,
        };
        let wanted: Vec<_> = wanted.iter().map(piece).collect();
        // A stitch may have lost pages since, or have left its index to one that shares some.
        let mut parts: Vec<_> = wanted.iter().flat_map(|&piece| self.at_home(piece)).collect();
        parts.sort_unstable_by_key(|part| (part.region, part.offset));
        let bytes = |pieces: &[Piece]| pieces.iter().map(|piece| piece.size).sum::<u64>();
        let apart =
            parts.is_sorted_by(|a, b| (a.region, a.offset + a.size) <= (b.region, b.offset));
        if !apart || bytes(&parts) != bytes(&wanted) || !parts.iter().all(|p| holder(p).is_some()) {
            return None;
        }
        let take = |piece: &Piece| match self.stitches.contains(piece.region) {
            true => Some(self.take_run(&free, piece.region, piece.offset, piece.size)),
            false => {
                let slot = self.isolate_in(holder(piece)?, piece.offset..piece.offset + piece.size);
                Some(self.piece(slot))
            }
        };
        wanted.iter().rev().map(take).collect()
    }
}

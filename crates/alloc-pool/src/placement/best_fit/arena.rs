//! Planned blocks, which lie inside a taken node, their *arena*, without being linked into it.
//!
//! So a plan serves blocks with no splitting or merging. When it is left, its blocks become
//! ordinary nodes under the slots that they have.

use std::ops::Range;

use super::BestFit;
use super::node::{Node, PLANNED, TAKEN};
use crate::piece::{List, Piece, RegionIndex, Slot};
use crate::placement::Placement;

impl BestFit {
    pub(crate) fn page(&self) -> Option<u64> {
        self.page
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
            let stand_in = self.nodes.split(arena, block.offset - start, TAKEN);
            self.replace(stand_in, block.slot);
        }
        if self.nodes[arena].size > 0 {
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
        let holder = |(region, bytes): &(RegionIndex, Range<u64>)| {
            let after = free.partition_point(|p| (p.region, p.offset) <= (*region, bytes.start));
            let piece = free[after.checked_sub(1)?];
            (piece.region == *region && piece.offset + piece.size >= bytes.end)
                .then_some(piece.slot)
        };
        let holders: Vec<Slot> = wanted.iter().map(holder).collect::<Option<_>>()?;
        // From the back, since a node that is cut keeps its slot for its front.
        let cut = holders.into_iter().zip(wanted).rev().map(|(holder, (_, bytes))| {
            let slot = self.isolate(holder, bytes.start, bytes.end);
            self.piece(slot)
        });
        Some(cut.collect())
    }
}

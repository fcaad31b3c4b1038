//! *Lodgers*: blocks that lie inside a taken node without being linked into its region.
//!
//! A plan holds its memory as a few taken nodes and serves blocks as lodgers, with no splitting or
//! merging. When it is left, the lodgers become ordinary nodes under the slots that they have.

use std::ops::Range;

use super::Ranges;
use super::node::{LODGER, Node, TAKEN};
use crate::placement::{Lane, Piece, RegionIndex, Slot};

impl Ranges {
    pub(crate) fn page(&self) -> Option<u64> {
        self.page
    }

    /// The idle bytes of one lane, whether or not they are being counted.
    pub(crate) fn idle_of(&self, lane: Lane) -> u64 {
        self.idle_nodes(&|other| other == lane).into_iter().map(|slot| self.idle_in(slot)).sum()
    }

    pub(crate) fn is_aligned(&self, region: RegionIndex, offset: u64, align: u64) -> bool {
        let area = self.areas.get(region as usize);
        area.is_some_and(|area| area.address.wrapping_add(offset).is_multiple_of(align))
    }

    /// Makes a lodger. `tag` is the caller's own.
    #[inline(always)]
    pub(crate) fn lodge(&mut self, region: RegionIndex, offset: u64, size: u64, tag: u32) -> Piece {
        let mut nodes = self.nodes.with_spare();
        let slot = nodes.add();
        let node = &mut nodes[slot];
        (node.region, node.offset, node.size) = (region, offset, size);
        (node.state, node.bin) = (LODGER, tag);
        Piece { slot, region, offset, size }
    }

    pub(crate) fn is_lodger(&self, slot: Slot) -> bool {
        self.nodes[slot].state == LODGER
    }

    /// Removes `slot` if it is a lodger, and returns its size and tag.
    #[inline(always)]
    pub(crate) fn dislodge(&mut self, slot: Slot) -> Option<(u64, u32)> {
        let mut nodes = self.nodes.view();
        let Node { state: LODGER, size, bin: tag, .. } = nodes[slot] else { return None };
        nodes[slot].state = TAKEN;
        nodes.remove(slot);
        Some((size, tag))
    }

    /// Every lodger and its tag, by address.
    pub(crate) fn lodgers(&self) -> Vec<(Piece, u32)> {
        let mut all: Vec<_> =
            self.nodes.lodgers().map(|slot| (self.piece(slot), self.nodes[slot].bin)).collect();
        all.sort_unstable_by_key(|(piece, _)| (piece.region, piece.offset));
        all
    }

    /// Links the lodgers of a taken node, given by address, and frees the rest of it in `lane`.
    pub(crate) fn dissolve(
        &mut self,
        host: Slot,
        lodgers: impl DoubleEndedIterator<Item = Piece>,
        lane: Lane,
    ) {
        let start = self.nodes[host].offset;
        for lodger in lodgers.rev() {
            self.shorten(host, lodger.offset + lodger.size - start, lane);
            // For a moment the host may have no bytes; it reads as taken, so nothing merges.
            let stand_in = self.nodes.split(host, lodger.offset - start, TAKEN);
            self.replace(stand_in, lodger.slot);
        }
        if self.nodes[host].size > 0 {
            self.put(host, lane);
        } else {
            let Node { prev, next, .. } = self.nodes[host];
            (self.nodes[prev].next, self.nodes[next].prev) = (next, prev);
            self.nodes.remove(host);
        }
    }

    fn replace(&mut self, old: Slot, new: Slot) {
        let node = self.nodes[old];
        self.nodes[new] = node;
        (self.nodes[node.prev].next, self.nodes[node.next].prev) = (new, new);
        self.nodes.remove(old);
    }

    /// Takes exactly these bytes, if all of them are free in `lane`. They are in address order,
    /// and do not overlap.
    pub(crate) fn take_exactly(
        &mut self,
        wanted: &[(RegionIndex, Range<u64>)],
        lane: Lane,
    ) -> Option<Vec<Piece>> {
        let mut free: Vec<_> =
            self.free_nodes(lane, 0).into_iter().map(|s| self.piece(s)).collect();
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

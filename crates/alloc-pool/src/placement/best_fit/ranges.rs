//! Taking and returning ranges: the path of every hit.

use std::hint::cold_path;

use super::BestFit;
use super::bins::Bins;
use super::node::{END, NIL, Node, STITCHED, TAKEN};
use crate::piece::{Area, List, Piece, Slot, Want};
use crate::placement::Placement;

/// The `bin` of a *tail*: the free node just before the end of an address range.
///
/// A tail can grow, so it counts as larger than any hole and is used last. That also keeps the
/// layout independent of how far the range has grown, so a step that fitted once fits again.
pub(super) const TAIL: u32 = u32::MAX;

impl BestFit {
    /// Takes `size` bytes from the free node that fits them best.
    #[inline(always)]
    pub(crate) fn cut(&mut self, size: u64, list: List) -> Option<Piece> {
        let nodes = &mut self.nodes.with_spare();
        let bins = self.bins.get_mut(list as usize)?;
        let hole = match bins.take(nodes, size) {
            Some(hole) => hole,
            None => {
                let (mut ends, mut tail) = (self.ends.iter(), NIL);
                while nodes[tail].state != list || nodes[tail].size < size {
                    tail = nodes[*ends.next()?].prev;
                }
                tail
            }
        };
        let Node { region, mut offset, size: whole, bin, .. } = nodes[hole];
        let slot = if whole == size {
            nodes[hole].state = TAKEN;
            hole
        } else if (size < self.small) & ((whole > 2 * self.small) | (bin == TAIL)) {
            // Any block pins its whole handle, so small ones stay together, away from large ones.
            offset += whole - size;
            let back = nodes.split_off_back(hole, size);
            bins.insert(nodes, hole);
            back
        } else {
            let front = nodes.split_off_front(hole, size);
            if bin != TAIL {
                bins.insert(nodes, hole);
            }
            front
        };
        if self.counts_idle {
            cold_path();
            self.idle -= self.idle_from(slot, list);
        }
        Some(Piece { slot, region, offset, size })
    }

    pub(super) fn take_aligned(&mut self, want: Want) -> Option<Piece> {
        let bins = self.bins.get(want.list as usize)?;
        // The best fit may happen to be aligned; one with room for any padding is sure to be.
        let sizes = [want.size, want.size + want.align - self.quantum];
        let holes = sizes.map(|size| bins.find(&self.nodes.view(), size));
        let (slot, start) = holes
            .into_iter()
            .flatten()
            .chain(self.tails(want.list))
            .map(|slot| (slot, self.aligned_start(slot, want.align)))
            .find(|&(slot, start)| start + want.size <= self.nodes[slot].end())?;
        let slot = self.isolate(slot, start, start + want.size);
        Some(self.piece(slot))
    }

    /// Frees a node, and merges it with its free neighbours of the same list.
    #[inline(always)]
    pub(super) fn merge(&mut self, mut slot: Slot, list: List) -> u64 {
        if self.nodes[slot].state == STITCHED {
            return self.put_stitched(slot, list);
        }
        if self.counts_idle {
            cold_path();
            self.idle += self.idle_from(slot, list);
        }
        let bins = match self.bins.get_mut(list as usize) {
            Some(bins) => bins,
            None => open_list(&mut self.bins, list),
        };
        let nodes = &mut self.nodes.view();
        let Node { size, prev, next, .. } = nodes[slot];
        if nodes[prev].state == list {
            bins.remove(nodes, prev);
            nodes.absorb(prev, slot);
            slot = prev;
        }
        let is_tail = if nodes[next].state == list {
            let is_tail = nodes[next].bin == TAIL;
            if !is_tail {
                bins.remove(nodes, next);
            }
            nodes.absorb(slot, next);
            is_tail
        } else {
            nodes[next].state == END
        };
        self.clock += 1;
        (nodes[slot].state, nodes[slot].freed_at) = (list, self.clock);
        if is_tail {
            nodes[slot].bin = TAIL;
        } else {
            bins.insert(nodes, slot);
        }
        size
    }

    /// Makes a free node findable.
    #[inline(always)]
    fn file(&mut self, slot: Slot) {
        let Node { state: list, next, .. } = self.nodes[slot];
        if self.counts_idle {
            self.idle += self.idle_in(slot);
        }
        if self.nodes[next].state == END {
            self.nodes[slot].bin = TAIL;
        } else {
            self.bins[list as usize].insert(&mut self.nodes.view(), slot);
        }
    }

    /// Undoes [`file`](Self::file), before the node changes.
    #[inline(always)]
    fn unfile(&mut self, slot: Slot) {
        let Node { state: list, bin, .. } = self.nodes[slot];
        if self.counts_idle {
            self.idle -= self.idle_in(slot);
        }
        if bin != TAIL {
            self.bins[list as usize].remove(&mut self.nodes.view(), slot);
        }
    }

    /// Files `slot` afresh if it is free, since it may have become a tail or stopped being one.
    pub(super) fn refile(&mut self, slot: Slot) {
        if self.nodes[slot].is_free() {
            self.unfile(slot);
            self.file(slot);
        }
    }

    /// Takes the bytes from `start` to `end` out of a free node, whose rest stays free.
    pub(super) fn isolate(&mut self, mut slot: Slot, start: u64, end: u64) -> Slot {
        let Node { offset, state: list, .. } = self.nodes[slot];
        self.unfile(slot);
        if start > offset {
            let front = slot;
            slot = self.nodes.split(front, start - offset, TAKEN);
            self.file(front);
        }
        self.nodes[slot].state = TAKEN;
        if end < self.nodes[slot].end() {
            let rest = self.nodes.split(slot, end - start, list);
            self.file(rest);
        }
        slot
    }

    /// Cuts a taken node down to `size` bytes, and frees the rest in `list`.
    pub(super) fn shorten(&mut self, slot: Slot, size: u64, list: List) {
        if self.nodes[slot].size > size {
            let rest = self.split_taken(slot, size);
            self.put(rest, list);
        }
    }

    /// Cuts a taken piece after `size` bytes. It keeps the front, and the rest is returned.
    pub(super) fn split_taken(&mut self, slot: Slot, size: u64) -> Slot {
        match self.nodes[slot].state {
            STITCHED => self.split_stitched(slot, size),
            _ => self.nodes.split(slot, size, TAKEN),
        }
    }

    pub(super) fn note_area(&mut self, area: Area) {
        let index = area.index as usize;
        self.areas.resize(self.areas.len().max(index + 1), Area::default());
        self.areas[index] = area;
    }

    /// Adds a region as one node in `state`.
    pub(super) fn add_area(&mut self, area: Area, state: List) -> Slot {
        self.note_area(area);
        let slot = self.nodes.add();
        self.nodes[slot] = Node { size: area.size, region: area.index, state, ..Node::default() };
        slot
    }

    pub(super) fn add_region(&mut self, area: Area, want: Want) -> Piece {
        self.grown.resize(self.grown.len().max(want.list as usize + 1), 0);
        let grown = &mut self.grown[want.list as usize];
        *grown = grown.saturating_add(area.size);
        let slot = self.add_area(area, TAKEN);
        self.shorten(slot, want.size, want.list);
        self.piece(slot)
    }

    /// The first offset from the start of `slot` whose address is a multiple of `align`.
    pub(super) fn aligned_start(&self, slot: Slot, align: u64) -> u64 {
        let node = &self.nodes[slot];
        let base = self.areas.get(node.region as usize).map_or(0, |area| area.address);
        node.offset + (base.wrapping_add(node.offset).wrapping_neg() & (align - 1))
    }

    pub(super) fn tails(&self, list: List) -> impl Iterator<Item = Slot> {
        let before_ends = self.ends.iter().map(|&end| self.nodes[end].prev);
        before_ends.filter(move |&slot| self.nodes[slot].state == list)
    }

    /// The free nodes of `list`, leaving out most that are smaller than `size`.
    pub(super) fn free_nodes(&self, list: List, size: u64) -> Vec<Slot> {
        let mut found = Vec::new();
        self.visit_free(list, size, |slot| found.push(slot));
        found
    }

    /// Likewise, with no heap allocation.
    pub(super) fn visit_free(&self, list: List, size: u64, mut visit: impl FnMut(Slot)) {
        if let Some(bins) = self.bins.get(list as usize) {
            bins.visit(&self.nodes, size, &mut visit);
            self.tails(list).for_each(visit);
        }
    }
}

#[cold]
#[inline(never)]
fn open_list(bins: &mut Vec<Bins>, list: List) -> &mut Bins {
    bins.resize_with(list as usize + 1, Bins::new);
    &mut bins[list as usize]
}

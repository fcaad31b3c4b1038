//! Taking and returning ranges: the path of every hit.

use std::collections::BTreeSet;
use std::hint::cold_path;

use super::bins::Bins;
use super::node::{END, NIL, Node, Nodes, TAKEN};
use crate::placement::{Area, Lane, Piece, Slot, Survey, Want};

/// The `bin` of a *tail*: the free node just before the end of an address range.
///
/// A tail can grow, so it counts as larger than any hole and is used last. That also keeps the
/// layout independent of how far the range has grown, so a step that fitted once fits again.
pub(super) const TAIL: u32 = u32::MAX;

/// Regions, tiled by nodes that are free, taken or unbacked.
///
/// Unbacked addresses are nodes of their own that merge with no free node. So all that the bins
/// hold is ready to use, and a hit never looks at pages.
#[derive(Debug)]
pub(crate) struct Ranges {
    pub(super) nodes: Nodes,
    /// By lane.
    pub(super) bins: Vec<Bins>,
    /// By region index.
    pub(super) areas: Vec<Area>,
    /// The `END` node of each address range.
    pub(super) ends: Vec<Slot>,
    pub(super) gaps: BTreeSet<Slot>,
    pub(super) quantum: u64,
    pub(super) page: Option<u64>,
    clock: u64,
    /// Idle bytes, while they are counted.
    pub(super) idle: u64,
    pub(super) counts_idle: bool,
}

impl Ranges {
    pub(super) fn new(quantum: u64, page: Option<u64>) -> Self {
        Self {
            nodes: Nodes::new(),
            bins: Vec::new(),
            areas: Vec::new(),
            ends: Vec::new(),
            gaps: BTreeSet::new(),
            quantum,
            page,
            clock: 0,
            idle: 0,
            counts_idle: false,
        }
    }

    #[inline]
    pub(super) fn round(&self, size: u64) -> u64 {
        (size + self.quantum - 1) & !(self.quantum - 1)
    }

    #[inline]
    pub(crate) fn piece(&self, slot: Slot) -> Piece {
        self.nodes.piece(slot)
    }

    pub(super) fn take(&mut self, want: Want) -> Option<Piece> {
        if want.align > self.quantum {
            return self.take_aligned(want);
        }
        self.cut(want.size, want.lane)
    }

    /// Takes `size` bytes from the front of the free node that fits them best.
    #[inline(always)]
    pub(super) fn cut(&mut self, size: u64, lane: Lane) -> Option<Piece> {
        let nodes = &mut self.nodes.with_spare();
        let bins = self.bins.get_mut(lane as usize)?;
        let hole = match bins.take(nodes, size) {
            Some(hole) => hole,
            None => {
                let (mut ends, mut tail) = (self.ends.iter(), NIL);
                while nodes[tail].state != lane || nodes[tail].size < size {
                    tail = nodes[*ends.next()?].prev;
                }
                tail
            }
        };
        let Node { region, offset, size: whole, bin, .. } = nodes[hole];
        let slot = if whole == size {
            nodes[hole].state = TAKEN;
            hole
        } else {
            let front = nodes.split_off_front(hole, size);
            if bin != TAIL {
                bins.insert(nodes, hole);
            }
            front
        };
        if self.counts_idle {
            cold_path();
            self.idle -= self.idle_from(slot, lane);
        }
        Some(Piece { slot, region, offset, size })
    }

    fn take_aligned(&mut self, want: Want) -> Option<Piece> {
        let bins = self.bins.get(want.lane as usize)?;
        // The best fit may happen to be aligned; one with room for any padding is sure to be.
        let sizes = [want.size, want.size + want.align - self.quantum];
        let holes = sizes.map(|size| bins.find(&self.nodes.view(), size));
        let (slot, start) = holes
            .into_iter()
            .flatten()
            .chain(self.tails(want.lane))
            .map(|slot| (slot, self.aligned_start(slot, want.align)))
            .find(|&(slot, start)| start + want.size <= self.nodes[slot].end())?;
        let slot = self.isolate(slot, start, start + want.size);
        Some(self.piece(slot))
    }

    #[inline(always)]
    pub(super) fn put(&mut self, mut slot: Slot, lane: Lane) -> u64 {
        if self.counts_idle {
            cold_path();
            self.idle += self.idle_from(slot, lane);
        }
        let bins = match self.bins.get_mut(lane as usize) {
            Some(bins) => bins,
            None => open_lane(&mut self.bins, lane),
        };
        let nodes = &mut self.nodes.view();
        let Node { size, prev, next, .. } = nodes[slot];
        if nodes[prev].state == lane {
            bins.remove(nodes, prev);
            nodes.absorb(prev, slot);
            slot = prev;
        }
        let is_tail = if nodes[next].state == lane {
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
        (nodes[slot].state, nodes[slot].freed_at) = (lane, self.clock);
        if is_tail {
            nodes[slot].bin = TAIL;
        } else {
            bins.insert(nodes, slot);
        }
        size
    }

    /// Makes a free node findable.
    fn file(&mut self, slot: Slot) {
        let Node { state: lane, next, .. } = self.nodes[slot];
        if self.counts_idle {
            self.idle += self.idle_in(slot);
        }
        if self.nodes[next].state == END {
            self.nodes[slot].bin = TAIL;
        } else {
            self.bins[lane as usize].insert(&mut self.nodes.view(), slot);
        }
    }

    /// Undoes [`file`](Self::file), before the node changes.
    fn unfile(&mut self, slot: Slot) {
        let Node { state: lane, bin, .. } = self.nodes[slot];
        if self.counts_idle {
            self.idle -= self.idle_in(slot);
        }
        if bin != TAIL {
            self.bins[lane as usize].remove(&mut self.nodes.view(), slot);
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
        let Node { offset, state: lane, .. } = self.nodes[slot];
        self.unfile(slot);
        if start > offset {
            let front = slot;
            slot = self.nodes.split(front, start - offset, TAKEN);
            self.file(front);
        }
        self.nodes[slot].state = TAKEN;
        if end < self.nodes[slot].end() {
            let rest = self.nodes.split(slot, end - start, lane);
            self.file(rest);
        }
        slot
    }

    /// Cuts a taken node down to `size` bytes, and frees the rest in `lane`.
    pub(crate) fn shorten(&mut self, slot: Slot, size: u64, lane: Lane) {
        if self.nodes[slot].size > size {
            let rest = self.nodes.split(slot, size, TAKEN);
            self.put(rest, lane);
        }
    }

    /// Adds a region as one node in `state`.
    pub(super) fn add_area(&mut self, area: Area, state: Lane) -> Slot {
        let index = area.index as usize;
        self.areas.resize(self.areas.len().max(index + 1), Area::default());
        self.areas[index] = area;
        let slot = self.nodes.add();
        self.nodes[slot] = Node { size: area.size, region: area.index, state, ..Node::default() };
        slot
    }

    pub(super) fn add_region(&mut self, area: Area, want: Want) -> Piece {
        let slot = self.add_area(area, TAKEN);
        self.shorten(slot, want.size, want.lane);
        self.piece(slot)
    }

    /// The first offset from the start of `slot` whose address is a multiple of `align`.
    pub(super) fn aligned_start(&self, slot: Slot, align: u64) -> u64 {
        let node = &self.nodes[slot];
        let base = self.areas.get(node.region as usize).map_or(0, |area| area.address);
        node.offset + (base.wrapping_add(node.offset).wrapping_neg() & (align - 1))
    }

    fn tails(&self, lane: Lane) -> impl Iterator<Item = Slot> {
        let before_ends = self.ends.iter().map(|&end| self.nodes[end].prev);
        before_ends.filter(move |&slot| self.nodes[slot].state == lane)
    }

    /// The free nodes of `lane`, leaving out most that are smaller than `size`.
    pub(super) fn free_nodes(&self, lane: Lane, size: u64) -> Vec<Slot> {
        let Some(bins) = self.bins.get(lane as usize) else { return Vec::new() };
        let mut found = bins.at_least(&self.nodes, size);
        found.extend(self.tails(lane));
        found
    }

    pub(super) fn free_pieces(&self, lane: Lane) -> u64 {
        self.bins.get(lane as usize).map_or(0, Bins::len) + self.tails(lane).count() as u64
    }

    pub(super) fn survey(&self, lane: Lane) -> Survey {
        self.free_nodes(lane, 0).into_iter().fold(Survey::default(), |sum, slot| Survey {
            bytes: sum.bytes + self.nodes[slot].size,
            largest: sum.largest.max(self.nodes[slot].size),
        })
    }
}

#[cold]
#[inline(never)]
fn open_lane(bins: &mut Vec<Bins>, lane: Lane) -> &mut Bins {
    bins.resize_with(lane as usize + 1, Bins::new);
    &mut bins[lane as usize]
}

//! Taking free bytes that lie in other lists than the request's own, or across several.

use std::ops::Range;

use super::node::{END, NIL, TAKEN};
use super::{BestFit, REGION_STEP};
use crate::piece::{List, Piece, Slot, Want};
use crate::placement::Placement;

/// A run of free nodes is found by one that has at least this fraction of the wanted bytes.
const LEAST_SHARE: u64 = 8;

/// Free nodes that lie side by side, and a block's place in them. The least is the best fit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    /// Whether a small block would have no small neighbour, and so pin a page of its own.
    is_alone: bool,
    is_tail: bool,
    size: u64,
    start: u64,
    first: Slot,
}

impl BestFit {
    /// Best fit, as if these lists were one.
    pub(super) fn take_among(&mut self, want: Want, lists: &[List]) -> Option<Piece> {
        let mut best = None;
        for &list in lists {
            self.visit_free(list, want.size / LEAST_SHARE, |slot| {
                best = best.into_iter().chain(self.run_around(slot, want, lists)).min();
            });
        }
        best.map(|run| self.take_from(run, want)).or_else(|| self.take_stitched(want, lists))
    }

    /// Likewise, but holes may be countless, so it looks at all only if no list's best will do.
    pub(super) fn take_quickly(&mut self, want: Want, lists: &[List]) -> Option<Piece> {
        let best_of = |&list: &List| {
            let bins = self.bins.get(list as usize)?;
            let slot = bins.find(&self.nodes.view(), want.size).or_else(|| self.tails(list).next());
            self.run_around(slot?, want, lists)
        };
        let best = lists.iter().filter_map(best_of).min();
        best.map(|run| self.take_from(run, want)).or_else(|| self.take_among(want, lists))
    }

    /// Takes just these bytes, of a stitch or at home, if they are all free in the lists.
    pub(super) fn take_place(&mut self, wanted: Piece, lists: &[List]) -> Option<Piece> {
        let free = lists.iter().flat_map(|&list| self.free_nodes(list, 0));
        let mut holes: Vec<_> = free.map(|slot| self.piece(slot)).collect();
        holes.sort_unstable_by_key(|hole| (hole.region, hole.offset));
        let shared = |a: &Piece, b: &Piece| {
            let end = (a.offset + a.size).min(b.offset + b.size);
            if a.region == b.region { end.saturating_sub(a.offset.max(b.offset)) } else { 0 }
        };
        let parts = self.at_home(wanted);
        let found = parts.iter().flat_map(|part| holes.iter().map(|hole| shared(part, hole)));
        if found.sum::<u64>() < wanted.size {
            return None;
        }
        let Piece { region, offset, size, .. } = wanted;
        if self.stitches.contains(region) {
            return Some(self.take_run(&holes, region, offset, size));
        }
        let first = holes.iter().find(|hole| shared(&wanted, hole) > 0)?;
        let slot = self.isolate_in(first.slot, offset..offset + size);
        Some(self.piece(slot))
    }

    fn is_small(&self, size: u64) -> bool {
        size <= self.small.max(self.page.unwrap_or(REGION_STEP))
    }

    /// The run that a free node is in, if that holds `want`.
    fn run_around(&self, slot: Slot, want: Want, lists: &[List]) -> Option<Run> {
        let (nodes, mut first, mut last) = (&self.nodes, slot, slot);
        while lists.contains(&nodes[nodes[first].prev].state) {
            first = nodes[first].prev;
        }
        while lists.contains(&nodes[nodes[last].next].state) {
            last = nodes[last].next;
        }
        let (start, is_tail) =
            (self.aligned_start(first, want.align), nodes[nodes[last].next].state == END);
        let size = nodes[last].end().checked_sub(start).filter(|&size| size >= want.size)?;
        let run = Run { is_alone: false, is_tail, size, start, first };
        if !self.is_small(want.size) || want.align > 1 || self.is_small(size) && !is_tail {
            return Some(run);
        }
        let [before, after] = [nodes[first].prev, nodes[last].next]
            .map(|s| s != NIL && nodes[s].state == TAKEN && self.is_small(nodes[s].size));
        let start = if before && !after { start } else { start + size - want.size };
        Some(Run { is_alone: !before && !after, start, ..run })
    }

    fn take_from(&mut self, run: Run, want: Want) -> Piece {
        let slot = self.isolate_in(run.first, run.start..run.start + want.size);
        self.piece(slot)
    }

    /// Takes bytes that lie in `hole` or in the free nodes after it, as one node. A hole that was
    /// cut since it was found will do, since its slot stays with its front.
    #[inline(always)]
    pub(super) fn isolate_in(&mut self, mut hole: Slot, bytes: Range<u64>) -> Slot {
        while self.nodes[hole].end() <= bytes.start {
            hole = self.nodes[hole].next;
        }
        let slot = self.isolate(hole, bytes.start, bytes.end.min(self.nodes[hole].end()));
        while self.nodes[slot].end() < bytes.end {
            let next = self.nodes[slot].next;
            self.isolate(next, self.nodes[next].offset, bytes.end.min(self.nodes[next].end()));
            self.nodes.absorb_next(slot);
        }
        slot
    }
}

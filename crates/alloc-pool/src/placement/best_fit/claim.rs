//! Placing a block that no backed range holds, across free and unbacked addresses.

use super::BestFit;
use super::node::{END, GAP, NIL, TAKEN};
use crate::piece::{Area, Piece, RegionIndex, SPARE, Slot, Sources, Want};
use crate::placement::Placement;
use crate::placement::window::{Part, Window};

/// What a place for a block costs. The less the better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// New pages, and bytes of [far](Sources::far) lists.
    pub(super) taken: u64,
    pub(super) new: u64,
}

impl BestFit {
    /// Adds an address range with no memory behind it, and sets aside a window at its start.
    pub(super) fn add_range(&mut self, area: Area, want: Want) -> Window {
        let end = self.add_area(area, END);
        self.ends.push(end);
        self.set_aside(end, self.aligned_start(end, want.align), want)
    }

    /// Sets aside the window of gaps and free nodes that needs the fewest new or far bytes. Past
    /// `headroom`, a stitch may do instead.
    pub(super) fn claim_anywhere(
        &mut self,
        want: Want,
        from: Sources,
        headroom: u64,
    ) -> Option<Window> {
        let usable = |slot: Slot| from.all().contains(&self.nodes[slot].state);
        let candidates = self.gaps.iter().chain(&self.ends).filter_map(|&gap| {
            let mut first = gap;
            while usable(self.nodes[first].prev) {
                first = self.nodes[first].prev;
            }
            let start = self.aligned_start(first, want.align);
            let cost = self.cost(first, start, want, from)?;
            Some((cost, self.nodes[gap].state == END, self.nodes[gap].region, start, first))
        });
        let best = candidates.min();
        let cost = best.map_or(Cost { taken: want.size, new: want.size }, |(cost, ..)| cost);
        let stitch = (cost.taken > headroom).then(|| self.claim_stitch(want, from, cost)).flatten();
        stitch.or_else(|| best.map(|(.., start, first)| self.set_aside(first, start, want)))
    }

    /// Sets aside the bytes right after a taken node.
    pub(super) fn claim_after(&mut self, slot: Slot, want: Want) -> Option<Window> {
        // After a stitched piece comes `NIL`, which reads as taken.
        let (first, start) = (self.nodes[slot].next, self.nodes[slot].end());
        self.cost(first, start, want, Sources::of(want.list))?;
        Some(Window { after: Some(slot), ..self.set_aside(first, start, want) })
    }

    /// What a block at `start` costs, if it can lie there at all.
    fn cost(&self, mut slot: Slot, start: u64, want: Want, from: Sources) -> Option<Cost> {
        let (end, mut new, mut far) = (start + want.size, 0, 0);
        loop {
            let node = &self.nodes[slot];
            if node.is_unbacked() {
                let (low, high) = self.pages_under(slot, start, end);
                new += high.saturating_sub(low);
            } else if from.far.contains(&node.state) {
                far += end.min(node.end()).saturating_sub(start.max(node.offset));
            } else if !from.near.contains(&node.state) {
                return None;
            }
            if node.end() >= end {
                return Some(Cost { taken: new + far, new });
            }
            slot = node.next;
        }
    }

    /// The pages of an unbacked node that the bytes from `start` to `end` touch.
    fn pages_under(&self, slot: Slot, start: u64, end: u64) -> (u64, u64) {
        let (node, page) = (&self.nodes[slot], self.page.unwrap_or(1));
        (node.offset.max(start / page * page), node.end().min(end.next_multiple_of(page)))
    }

    pub(super) fn set_aside(&mut self, mut slot: Slot, start: u64, want: Want) -> Window {
        let (end, mut parts) = (start + want.size, Vec::new());
        while slot != NIL && self.nodes[slot].offset < end {
            let node = self.nodes[slot];
            if node.end() > start && node.is_free() {
                slot = self.isolate(slot, start.max(node.offset), end.min(node.end()));
                let piece = self.piece(slot);
                parts.push(Part { piece, list: Some(node.state), backed: piece.size });
            } else if node.end() > start {
                slot = self.isolate_gap(slot, start, end);
                parts.push(Part { piece: self.piece(slot), list: None, backed: 0 });
            }
            slot = self.nodes[slot].next;
        }
        Window { parts, ..Window::new(want) }
    }

    fn isolate_gap(&mut self, gap: Slot, start: u64, end: u64) -> Slot {
        let (from, to) = self.pages_under(gap, start, end);
        let node = self.nodes[gap];
        let slot = if from > node.offset {
            self.nodes[gap].state = GAP;
            self.gaps.insert(gap);
            self.nodes.split(gap, from - node.offset, TAKEN)
        } else {
            self.nodes[gap].state = TAKEN;
            self.gaps.remove(&gap);
            gap
        };
        if node.state == END {
            let rest = self.nodes.split(slot, to - from, END);
            self.move_end(gap, rest);
            self.refile(node.prev);
        } else if to < node.end() {
            let rest = self.nodes.split(slot, to - from, GAP);
            self.gaps.insert(rest);
        }
        slot
    }

    /// Turns a window that lacks nothing into its block.
    pub(super) fn complete(&mut self, window: Window) -> Piece {
        let Window { want, parts, after, .. } = window;
        // Pages are aligned at least as well as any smaller alignment, and a larger one is a
        // whole number of pages, so the first part starts where the block does.
        let slot = parts.first().map_or(NIL, |part| part.piece.slot);
        for _ in 1..parts.len() {
            self.nodes.absorb_next(slot);
        }
        self.shorten(slot, want.size, want.list);
        after.inspect(|&before| self.nodes.absorb_next(before));
        self.piece(after.unwrap_or(slot))
    }

    /// Gives a window up. Pages that it gained become spare. Returns its address range if
    /// nothing is left in it.
    pub(super) fn abandon(&mut self, window: Window) -> Option<RegionIndex> {
        let mut emptied = None;
        for Part { piece, list, backed } in window.parts {
            if backed == 0 {
                emptied = self.forget(piece.slot);
                continue;
            }
            if backed < piece.size {
                let rest = self.nodes.split(piece.slot, backed, TAKEN);
                self.forget(rest);
            }
            self.put(piece.slot, list.unwrap_or(SPARE));
        }
        emptied
    }
}

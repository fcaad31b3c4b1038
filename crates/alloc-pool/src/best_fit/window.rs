//! Placing a block that no backed range holds, across free and unbacked addresses.

use super::Ranges;
use super::node::{END, GAP, NIL, TAKEN};
use crate::placement::{Area, Lane, Piece, RegionIndex, Slot, Want};

/// Addresses set aside for one block while the engine puts memory behind their gaps.
#[derive(Debug)]
#[must_use]
pub(crate) struct Window {
    want: Want,
    /// In address order.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    piece: Piece,
    /// The lane that it was free in, unless it was a gap.
    lane: Option<Lane>,
    /// Bytes from its start that have memory behind them.
    backed: u64,
}

impl Window {
    /// Bytes that still lack memory.
    pub(crate) fn missing(&self) -> u64 {
        self.parts.iter().map(|part| part.piece.size - part.backed).sum()
    }

    /// The first run of pages that lacks memory.
    pub(crate) fn next_gap(&self) -> Option<Piece> {
        let Part { piece, backed, .. } = self.parts.iter().find(|p| p.backed < p.piece.size)?;
        Some(Piece { offset: piece.offset + backed, size: piece.size - backed, ..*piece })
    }

    /// Notes that the first `bytes` of [`next_gap`](Self::next_gap) now have memory.
    pub(crate) fn advance(&mut self, bytes: u64) {
        if let Some(part) = self.parts.iter_mut().find(|part| part.backed < part.piece.size) {
            part.backed += bytes;
        }
    }
}

impl Ranges {
    pub(crate) fn is_paged(&self) -> bool {
        self.page.is_some()
    }

    /// Adds an address range with no memory behind it, and sets aside a window at its start.
    pub(crate) fn add_range(&mut self, area: Area, want: Want) -> Window {
        let end = self.add_area(area, END);
        self.ends.push(end);
        self.set_aside(end, self.aligned_start(end, want.align), want)
    }

    /// Sets aside the window that needs the fewest new pages. Besides gaps, it may cover free
    /// nodes of the wanted lane and of `spare`.
    pub(crate) fn claim(&mut self, want: Want, spare: Lane) -> Option<Window> {
        let usable = |slot: Slot| [want.lane, spare].contains(&self.nodes[slot].state);
        let candidates = self.gaps.iter().chain(&self.ends).filter_map(|&gap| {
            let mut first = gap;
            while usable(self.nodes[first].prev) {
                first = self.nodes[first].prev;
            }
            let start = self.aligned_start(first, want.align);
            let cost = self.cost(first, start, want, spare)?;
            Some((cost, self.nodes[gap].state == END, self.nodes[gap].region, start, first))
        });
        let (.., start, first) = candidates.min()?;
        Some(self.set_aside(first, start, want))
    }

    /// Sets aside the bytes right after a taken node, so that it can [`join`](Self::join) them.
    pub(crate) fn claim_after(&mut self, slot: Slot, want: Want, spare: Lane) -> Option<Window> {
        let (first, start) = (self.nodes[slot].next, self.nodes[slot].end());
        self.cost(first, start, want, spare)?;
        Some(self.set_aside(first, start, want))
    }

    /// Makes a taken node swallow the taken node after it.
    pub(crate) fn join(&mut self, slot: Slot) {
        self.nodes.absorb_next(slot);
    }

    /// The unbacked bytes under a block at `start`, in whole pages, if it can lie there at all.
    fn cost(&self, mut slot: Slot, start: u64, want: Want, spare: Lane) -> Option<u64> {
        let (end, mut cost) = (start + want.size, 0);
        loop {
            let node = &self.nodes[slot];
            if node.is_unbacked() {
                let (from, to) = self.pages_under(slot, start, end);
                cost += to.saturating_sub(from);
            } else if ![want.lane, spare].contains(&node.state) {
                return None;
            }
            if node.end() >= end {
                return Some(cost);
            }
            slot = node.next;
        }
    }

    /// The pages of an unbacked node that the bytes from `start` to `end` touch.
    fn pages_under(&self, slot: Slot, start: u64, end: u64) -> (u64, u64) {
        let (node, page) = (&self.nodes[slot], self.page.unwrap_or(1));
        (node.offset.max(start / page * page), node.end().min(end.next_multiple_of(page)))
    }

    fn set_aside(&mut self, mut slot: Slot, start: u64, want: Want) -> Window {
        let (end, mut parts) = (start + want.size, Vec::new());
        while slot != NIL && self.nodes[slot].offset < end {
            let node = self.nodes[slot];
            if node.end() > start && node.is_free() {
                slot = self.isolate(slot, start.max(node.offset), end.min(node.end()));
                let piece = self.piece(slot);
                parts.push(Part { piece, lane: Some(node.state), backed: piece.size });
            } else if node.end() > start {
                slot = self.isolate_gap(slot, start, end);
                parts.push(Part { piece: self.piece(slot), lane: None, backed: 0 });
            }
            slot = self.nodes[slot].next;
        }
        Window { want, parts }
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
    pub(crate) fn complete(&mut self, window: Window) -> Piece {
        let Window { want, parts } = window;
        // Pages are aligned at least as well as any smaller alignment, and a larger one is a
        // whole number of pages, so the first part starts where the block does.
        let slot = parts.first().map_or(NIL, |part| part.piece.slot);
        for _ in 1..parts.len() {
            self.nodes.absorb_next(slot);
        }
        self.shorten(slot, want.size, want.lane);
        self.piece(slot)
    }

    /// Gives a window up. Pages that it gained become free in `spare`. Returns its address range
    /// if nothing is left in it.
    pub(crate) fn abandon(&mut self, window: Window, spare: Lane) -> Option<RegionIndex> {
        let mut emptied = None;
        for Part { piece, lane, backed } in window.parts {
            if backed == 0 {
                emptied = self.forget(piece.slot);
                continue;
            }
            if backed < piece.size {
                let rest = self.nodes.split(piece.slot, backed, TAKEN);
                self.forget(rest);
            }
            self.put(piece.slot, lane.unwrap_or(spare));
        }
        emptied
    }
}

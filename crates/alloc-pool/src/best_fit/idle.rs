//! Finding the free memory that the device could take back, and forgetting it once it has.

use std::ops::Range;

use super::Ranges;
use super::node::{END, GAP, NIL};
use crate::placement::{Lane, Piece, RegionIndex, Slot};

impl Ranges {
    /// The whole pages among some free bytes or, without paging, all if they are a whole region.
    fn idle_part(&self, region: RegionIndex, free: Range<u64>) -> Range<u64> {
        match self.page {
            Some(page) => {
                let start = (free.start + page - 1) & !(page - 1);
                start..start.max(free.end & !(page - 1))
            }
            None if free == (0..self.areas[region as usize].size) => free,
            None => 0..0,
        }
    }

    fn idle_among(&self, region: RegionIndex, free: Range<u64>) -> u64 {
        let part = self.idle_part(region, free);
        part.end - part.start
    }

    pub(super) fn idle_in(&self, slot: Slot) -> u64 {
        let node = &self.nodes[slot];
        self.idle_among(node.region, node.offset..node.end())
    }

    /// The bytes that would become idle if a taken node were freed in `lane`.
    #[inline(never)]
    pub(super) fn idle_from(&self, slot: Slot, lane: Lane) -> u64 {
        let node = &self.nodes[slot];
        let free = |slot| if self.nodes[slot].state == lane { self.nodes[slot].size } else { 0 };
        let (start, end) = (node.offset - free(node.prev), node.end() + free(node.next));
        let idle = |bytes| self.idle_among(node.region, bytes);
        idle(start..end) - idle(start..node.offset) - idle(node.end()..end)
    }

    pub(super) fn idle_nodes(&self, from: &dyn Fn(Lane) -> bool) -> Vec<Slot> {
        let lanes = (0..self.bins.len() as Lane).filter(|&lane| from(lane));
        let large = lanes.flat_map(|lane| self.free_nodes(lane, self.page.unwrap_or(0)));
        large.filter(|&slot| self.idle_in(slot) > 0).collect()
    }

    pub(super) fn count_idle(&mut self, count: bool) {
        if std::mem::replace(&mut self.counts_idle, count) != count {
            self.idle = self.idle_nodes(&|_| count).iter().map(|&slot| self.idle_in(slot)).sum();
        }
    }

    pub(super) fn withdraw_idle(
        &mut self,
        mut bytes: u64,
        from: &dyn Fn(Lane) -> bool,
    ) -> Vec<(Piece, Lane)> {
        let mut idle = self.idle_nodes(from);
        idle.sort_unstable_by_key(|&slot| self.nodes[slot].freed_at);
        let mut withdrawn = Vec::new();
        for slot in idle {
            if bytes == 0 {
                break;
            }
            let node = &self.nodes[slot];
            let Range { mut start, end } = self.idle_part(node.region, node.offset..node.end());
            if let Some(page) = self.page {
                // Blocks are cut from the front of a hole, so its last pages are missed least.
                start = end - bytes.min(end - start).next_multiple_of(page);
            }
            bytes = bytes.saturating_sub(end - start);
            let lane = self.nodes[slot].state;
            let slot = self.isolate(slot, start, end);
            withdrawn.push((self.piece(slot), lane));
        }
        withdrawn
    }

    pub(super) fn withdraw_lane(&mut self, lane: Lane) -> Vec<Piece> {
        let mut slots = self.free_nodes(lane, 0);
        // Whoever puts them back in this order keeps their ages in order.
        slots.sort_unstable_by_key(|&slot| self.nodes[slot].freed_at);
        let take = |slot| {
            let piece = self.nodes.piece(slot);
            self.isolate(slot, piece.offset, piece.offset + piece.size);
            piece
        };
        slots.into_iter().map(take).collect()
    }

    pub(super) fn forget(&mut self, mut slot: Slot) -> Option<RegionIndex> {
        let region = self.nodes[slot].region;
        if self.page.is_none() {
            self.nodes.remove(slot);
            return Some(region);
        }
        let (prev, next) = (self.nodes[slot].prev, self.nodes[slot].next);
        let state = if self.nodes[next].state == END { END } else { GAP };
        if self.nodes[next].is_unbacked() {
            self.gaps.remove(&next);
            self.nodes.absorb_next(slot);
        }
        if self.gaps.remove(&prev) {
            self.nodes.absorb_next(prev);
            slot = prev;
        }
        self.nodes[slot].state = state;
        if state == GAP {
            self.gaps.insert(slot);
        } else if self.nodes[slot].prev == NIL {
            self.ends.retain(|&end| end != next);
            self.nodes.remove(slot);
            return Some(region);
        } else {
            self.move_end(next, slot);
            self.refile(self.nodes[slot].prev);
        }
        None
    }

    pub(super) fn move_end(&mut self, old: Slot, new: Slot) {
        for end in self.ends.iter_mut().filter(|end| **end == old) {
            *end = new;
        }
    }
}

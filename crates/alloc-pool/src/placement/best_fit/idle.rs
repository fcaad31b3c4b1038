//! Finding the free memory that the device could take back, and forgetting it once it has.

use std::ops::Range;

use super::BestFit;
use super::node::{END, GAP, NIL, Node};
use crate::piece::{List, Piece, RegionIndex, Slot};
use crate::placement::Placement;

impl BestFit {
    /// The page or handle that `offset` lies strictly inside, or else the empty range there.
    fn across(&self, region: RegionIndex, offset: u64, page: u64) -> Range<u64> {
        if self.stitching {
            return self.handles.across(region, offset);
        }
        offset & !(page - 1)..(offset + page - 1) & !(page - 1)
    }

    /// The whole pages or handles among some free bytes or, without paging, all if they are a
    /// whole region.
    fn idle_part(&self, region: RegionIndex, free: Range<u64>) -> Range<u64> {
        match self.page {
            Some(page) if free.end - free.start >= page => {
                let start = self.across(region, free.start, page).end;
                start..start.max(self.across(region, free.end, page).start)
            }
            None if free == (0..self.areas[region as usize].size) => free,
            _ => 0..0,
        }
    }

    pub(super) fn idle_bytes_of(&self, slot: Slot) -> Range<u64> {
        let node = &self.nodes[slot];
        self.idle_part(node.region, node.offset..node.end())
    }

    fn idle_among(&self, region: RegionIndex, free: Range<u64>) -> u64 {
        let part = self.idle_part(region, free);
        part.end - part.start
    }

    pub(super) fn idle_in(&self, slot: Slot) -> u64 {
        let node = &self.nodes[slot];
        self.idle_among(node.region, node.offset..node.end())
    }

    /// The bytes that would become idle if a taken node were freed in `list`.
    #[inline(never)]
    pub(super) fn idle_from(&self, slot: Slot, list: List) -> u64 {
        let node = &self.nodes[slot];
        let free = |slot| if self.nodes[slot].state == list { self.nodes[slot].size } else { 0 };
        let (start, end) = (node.offset - free(node.prev), node.end() + free(node.next));
        let idle = |bytes| self.idle_among(node.region, bytes);
        idle(start..end) - idle(start..node.offset) - idle(node.end()..end)
    }

    pub(super) fn idle_nodes(&self, from: &dyn Fn(List) -> bool) -> Vec<Slot> {
        let tails = self.ends.iter().map(|&end| self.nodes[end].prev);
        let mut found: Vec<_> = tails
            .filter(|&tail| self.nodes[tail].is_free() && from(self.nodes[tail].state))
            .collect();
        for (_, bins) in (0..).zip(&self.bins).filter(|(list, bins)| bins.len() > 0 && from(*list))
        {
            bins.visit(&self.nodes, self.page.unwrap_or(0), &mut |slot| found.push(slot));
        }
        found.retain(|&slot| self.idle_in(slot) > 0);
        found
    }

    /// The idle bytes of the chosen lists, whether or not they are being counted.
    pub(crate) fn idle_bytes(&self, from: &dyn Fn(List) -> bool) -> u64 {
        self.idle_nodes(from).into_iter().map(|slot| self.idle_in(slot)).sum()
    }

    pub(super) fn withdraw_idle(
        &mut self,
        mut bytes: u64,
        from: &dyn Fn(List) -> bool,
    ) -> Vec<(Piece, List)> {
        let mut idle = if bytes > 0 { self.idle_nodes(from) } else { Vec::new() };
        idle.sort_unstable_by_key(|&slot| self.nodes[slot].freed_at);
        let mut withdrawn = Vec::new();
        for slot in idle {
            if bytes == 0 {
                break;
            }
            let Range { mut start, end } = self.idle_bytes_of(slot);
            if let Some(page) = self.page {
                // Blocks are cut from the front of a hole, so its last pages are missed least.
                start =
                    self.across(self.nodes[slot].region, end - bytes.min(end - start), page).start;
            }
            bytes = bytes.saturating_sub(end - start);
            let list = self.nodes[slot].state;
            let slot = self.isolate(slot, start, end);
            withdrawn.push((self.piece(slot), list));
        }
        withdrawn
    }

    /// Makes a taken node unbacked. Returns whether its range is then empty, and forgotten.
    pub(super) fn make_gap(&mut self, mut slot: Slot) -> bool {
        let Node { prev, next, region, offset, size, .. } = self.nodes[slot];
        self.stitches.cut_out(region, offset..offset + size, &self.handles);
        self.handles.remove(region, offset..offset + size);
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
            return true;
        } else {
            self.move_end(next, slot);
            self.refile(self.nodes[slot].prev);
        }
        false
    }

    pub(super) fn move_end(&mut self, old: Slot, new: Slot) {
        for end in self.ends.iter_mut().filter(|end| **end == old) {
            *end = new;
        }
    }
}

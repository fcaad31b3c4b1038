//! The invariants of [`BestFit`], checked from scratch.

use std::collections::BTreeSet;

use super::BestFit;
use super::node::{END, GAP, NIL, STITCHED, TAKEN};
use super::ranges::TAIL;
use crate::piece::{List, Piece, Slot};
use crate::placement::Placement;

impl BestFit {
    pub(super) fn verify_all(&self) -> Result<(), String> {
        let all = self.nodes.all();
        let is_head = |slot: &Slot| self.nodes[*slot].state == STITCHED;
        let (heads, all): (Vec<_>, Vec<_>) = all.into_iter().partition(is_head);
        self.verify_stitches(&heads)?;
        for &slot in &all {
            self.verify_node(slot).map_err(|fault| format!("{fault}: {:?}", self.nodes[slot]))?;
        }
        let in_state = |state| -> BTreeSet<Slot> {
            all.iter().copied().filter(|&slot| self.nodes[slot].state == state).collect()
        };
        check(in_state(GAP) == self.gaps, "the list of gaps is wrong")?;
        check(in_state(END) == self.ends.iter().copied().collect(), "the list of ends is wrong")?;
        for list in 0..self.bins.len() as List {
            let filed = self.free_nodes(list, 0);
            check(filed.len() as u64 == self.count(list), "a list's count is wrong")?;
            check(in_state(list) == filed.into_iter().collect(), "a list's bins are wrong")?;
        }
        let idle = self.idle_bytes(&|_| self.counts_idle);
        Ok(check(idle == self.idle, "the count of idle bytes is wrong")?)
    }

    fn verify_stitches(&self, heads: &[Slot]) -> Result<(), &'static str> {
        let users =
            |stitch| heads.iter().filter(|&&head| self.nodes[head].region == stitch).count();
        check(self.stitches.verify(|s| users(s) as u32, &self.handles), "a stitch is wrong")?;
        heads.iter().try_for_each(|&head| {
            let parts = joined(self.parts(head).map(|part| self.piece(part)).collect());
            let taken = self.parts(head).all(|part| self.nodes[part].state == TAKEN);
            check(
                taken && parts == joined(self.at_home(self.piece(head))),
                "a piece lacks its pages",
            )
        })
    }

    fn verify_node(&self, slot: Slot) -> Result<(), &'static str> {
        let node = &self.nodes[slot];
        let next = &self.nodes[node.next];
        check(node.size > 0 || node.state == END, "a node is empty")?;
        let grain = self.page.filter(|_| node.is_unbacked()).unwrap_or(self.quantum);
        check((node.offset | node.size).is_multiple_of(grain), "a node is misaligned")?;
        match node.prev {
            NIL => check(node.offset == 0, "a region's start is not covered")?,
            prev => check(self.nodes[prev].next == slot, "a back link is wrong")?,
        }
        if node.next == NIL {
            let size = self.areas[node.region as usize].size;
            check(node.end() == size, "a region's end is not covered")?;
            check(
                (node.state == END) == self.page.is_some(),
                "a range does not close with its end",
            )?;
        } else {
            let touches = next.offset == node.end() && next.region == node.region;
            check(touches && next.prev == slot, "neighbours do not touch")?;
            check(!(node.is_free() && node.state == next.state), "free nodes are not merged")?;
            check(!(node.is_unbacked() && next.is_unbacked()), "gaps are not merged")?;
        }
        check(!node.is_free() || (node.bin == TAIL) == (next.state == END), "a tail is misfiled")
    }
}

fn check(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

/// The bytes of `pieces`, with neighbours as one.
fn joined(pieces: Vec<Piece>) -> Vec<Piece> {
    let runs = pieces.chunk_by(|a, b| (a.region, a.offset + a.size) == (b.region, b.offset));
    runs.map(|run| Piece { slot: NIL, size: run.iter().map(|p| p.size).sum(), ..run[0] }).collect()
}

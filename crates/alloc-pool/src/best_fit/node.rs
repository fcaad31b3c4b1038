//! The records that tile each region, kept on the host and linked by index.

use std::ops::{Index, IndexMut};

use crate::placement::{Lane, Piece, RegionIndex, Slot};

/// The node beyond either end of a region. It reads as taken, so merging needs no special case.
pub(super) const NIL: Slot = 0;

/// A node's state is the lane that it is free in, or one of these.
pub(super) const TAKEN: Lane = Lane::MAX;
/// Addresses with no memory behind them.
pub(super) const GAP: Lane = Lane::MAX - 1;
/// The unbacked end of an address range. Each range has one, even if it has no bytes left.
pub(super) const END: Lane = Lane::MAX - 2;

/// A block inside a taken node, which is linked to nothing.
pub(super) const LODGER: Lane = Lane::MAX - 3;

/// One run of bytes. It fills one cache line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub(super) struct Node {
    pub(super) offset: u64,
    pub(super) size: u64,
    /// When it was last freed, on the clock of its `Ranges`.
    pub(super) freed_at: u64,
    pub(super) region: RegionIndex,
    pub(super) state: Lane,
    /// Its neighbours by address.
    pub(super) prev: Slot,
    pub(super) next: Slot,
    /// The links of `Bins`, valid while it is filed there.
    pub(super) bin: u32,
    pub(super) parent: Slot,
    pub(super) children: [Slot; 2],
    pub(super) newer: Slot,
    pub(super) older: Slot,
}

impl Node {
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.offset + self.size
    }

    pub(super) fn is_free(&self) -> bool {
        self.state < LODGER
    }

    pub(super) fn is_unbacked(&self) -> bool {
        matches!(self.state, GAP | END)
    }
}

#[derive(Debug)]
pub(super) struct Nodes {
    nodes: Vec<Node>,
    /// The first unused record; the rest follow through `next`.
    unused: Slot,
}

impl Nodes {
    pub(super) fn new() -> Self {
        Self { nodes: vec![Node { state: TAKEN, ..Node::default() }], unused: NIL }
    }

    /// A record whose fields the caller sets.
    #[inline]
    pub(super) fn add(&mut self) -> Slot {
        let slot = self.unused;
        if slot == NIL {
            return self.push();
        }
        self.unused = self[slot].next;
        slot
    }

    #[cold]
    fn push(&mut self) -> Slot {
        // The engine keeps the count of blocks far enough below `Slot::MAX`.
        self.nodes.push(Node::default());
        (self.nodes.len() - 1) as Slot
    }

    #[inline]
    pub(super) fn remove(&mut self, slot: Slot) {
        self[slot].next = std::mem::replace(&mut self.unused, slot);
    }

    /// Cuts `slot` after `size` bytes. It keeps the front; the new node, with the rest, is
    /// returned in `state` and filed nowhere.
    #[inline(always)]
    pub(super) fn split(&mut self, slot: Slot, size: u64, state: Lane) -> Slot {
        let rest = self.add();
        let front = &mut self[slot];
        let Node { offset, size: whole, freed_at, region, next, .. } = *front;
        (front.size, front.next) = (size, rest);
        let back = &mut self[rest];
        (back.offset, back.size, back.freed_at) = (offset + size, whole - size, freed_at);
        (back.region, back.state, back.prev, back.next) = (region, state, slot, next);
        self[next].prev = rest;
        rest
    }

    /// Makes `slot` swallow the node after it, which must be filed nowhere.
    #[inline(always)]
    pub(super) fn absorb_next(&mut self, slot: Slot) {
        let eaten = self[slot].next;
        let Node { size, next, .. } = self[eaten];
        let node = &mut self[slot];
        node.size += size;
        node.next = next;
        self[next].prev = slot;
        self.remove(eaten);
    }

    #[inline]
    pub(super) fn piece(&self, slot: Slot) -> Piece {
        let Node { region, offset, size, .. } = self[slot];
        Piece { slot, region, offset, size }
    }

    #[cfg(feature = "plan")]
    pub(super) fn lodgers(&self) -> impl Iterator<Item = Slot> {
        (0..).zip(&self.nodes).filter(|(_, node)| node.state == LODGER).map(|(slot, _)| slot)
    }

    /// Every record in use, but for lodgers.
    pub(super) fn all(&self) -> Vec<Slot> {
        let mut used = vec![true; self.nodes.len()];
        let mut slot = self.unused;
        while slot != NIL {
            used[slot as usize] = false;
            slot = self[slot].next;
        }
        (1..self.nodes.len() as Slot)
            .filter(|&slot| used[slot as usize] && self[slot].state != LODGER)
            .collect()
    }
}

impl Index<Slot> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, slot: Slot) -> &Node {
        &self.nodes[slot as usize]
    }
}

impl IndexMut<Slot> for Nodes {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Node {
        &mut self.nodes[slot as usize]
    }
}

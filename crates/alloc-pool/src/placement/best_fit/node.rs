//! The records that tile each region, kept on the host and linked by index.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use crate::blocks::SPARE_RECORDS;
use crate::piece::{List, Piece, RegionIndex, Slot};

/// The node beyond either end of a region. It reads as taken, so merging needs no special case.
pub(super) const NIL: Slot = 0;

/// A node's state is the list that it is free in, or one of these.
pub(super) const TAKEN: List = List::MAX;
/// Addresses with no memory behind them.
pub(super) const GAP: List = List::MAX - 1;
/// The unbacked end of an address range. Each range has one, even if it has no bytes left.
pub(super) const END: List = List::MAX - 2;

/// A planned block, which lies inside a taken node and is linked to nothing.
pub(super) const PLANNED: List = List::MAX - 3;

/// Bytes of a stitch. It is linked to nothing, and `older` leads through its parts.
pub(super) const STITCHED: List = List::MAX - 4;

/// One run of bytes. It fills one cache line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub(super) struct Node {
    pub(super) offset: u64,
    pub(super) size: u64,
    /// When it was last freed, on the clock of its `BestFit`.
    pub(super) freed_at: u64,
    pub(super) region: RegionIndex,
    pub(super) state: List,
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
        self.state < STITCHED
    }

    pub(super) fn is_unbacked(&self) -> bool {
        matches!(self.state, GAP | END)
    }
}

/// All records. The `older` link of `NIL` is the first unused one; the rest follow through `next`.
#[derive(Debug)]
pub(super) struct Nodes<Records = Vec<Node>>(Records);

/// The records as a slice, which stays in registers where a `Vec` is read again after each write.
pub(super) type View<'a> = Nodes<&'a mut [Node]>;

impl<Records: DerefMut<Target = [Node]>> Nodes<Records> {
    #[inline(always)]
    pub(super) fn view(&mut self) -> View<'_> {
        Nodes(&mut self.0)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, slot: Slot) {
        self[slot].next = std::mem::replace(&mut self[NIL].older, slot);
    }

    /// Makes `slot` swallow the node after it, which must be filed nowhere.
    pub(super) fn absorb_next(&mut self, slot: Slot) {
        self.absorb(slot, self[slot].next);
    }

    /// Likewise, for a caller who knows that node already.
    #[inline(always)]
    pub(super) fn absorb(&mut self, slot: Slot, eaten: Slot) {
        let Node { size, next, .. } = self[eaten];
        let node = &mut self[slot];
        node.size += size;
        node.next = next;
        self[next].prev = slot;
        self.remove(eaten);
    }
}

impl View<'_> {
    /// Uses up the record that [`with_spare`](Nodes::with_spare) made sure of.
    #[inline(always)]
    pub(super) fn add(&mut self) -> Slot {
        let slot = self[NIL].older;
        self[NIL].older = self[slot].next;
        slot
    }

    /// Makes a taken node of the first `size` bytes of `slot`, which keeps the rest.
    #[inline(always)]
    pub(super) fn split_off_front(&mut self, slot: Slot, size: u64) -> Slot {
        let front = self.add();
        let rest = &mut self[slot];
        let Node { offset, region, prev, .. } = *rest;
        (rest.offset, rest.size, rest.prev) = (offset + size, rest.size - size, front);
        let node = &mut self[front];
        (node.offset, node.size, node.region) = (offset, size, region);
        (node.state, node.prev, node.next) = (TAKEN, prev, slot);
        self[prev].next = front;
        front
    }

    /// Likewise, of its last `size` bytes.
    #[inline(always)]
    pub(super) fn split_off_back(&mut self, slot: Slot, size: u64) -> Slot {
        let back = self.add();
        let rest = &mut self[slot];
        let Node { region, next, .. } = *rest;
        (rest.size, rest.next) = (rest.size - size, back);
        let offset = rest.end();
        let node = &mut self[back];
        (node.offset, node.size, node.region) = (offset, size, region);
        (node.state, node.prev, node.next) = (TAKEN, slot, next);
        self[next].prev = back;
        back
    }
}

impl Default for Nodes {
    fn default() -> Self {
        Self(vec![Node { state: TAKEN, ..Node::default() }])
    }
}

impl Nodes {
    /// A view with room for one more node.
    #[inline(always)]
    pub(super) fn with_spare(&mut self) -> View<'_> {
        if self[NIL].older == NIL {
            self.grow();
        }
        self.view()
    }

    #[cold]
    fn grow(&mut self) {
        // The engine keeps the count of blocks far enough below `Slot::MAX`.
        self[NIL].older = self.0.len() as Slot;
        self.0.push(Node::default());
    }

    /// A record whose fields the caller sets.
    pub(super) fn add(&mut self) -> Slot {
        self.with_spare().add()
    }

    /// Cuts `slot` after `size` bytes. It keeps the front; the new node, with the rest, is
    /// returned in `state` and filed nowhere.
    pub(super) fn split(&mut self, slot: Slot, size: u64, state: List) -> Slot {
        let (rest, whole) = (self.add(), self[slot]);
        (self[slot].size, self[slot].next) = (size, rest);
        let (offset, size) = (whole.offset + size, whole.size - size);
        self[rest] = Node { offset, size, state, prev: slot, ..whole };
        self[whole.next].prev = rest;
        rest
    }

    #[inline]
    pub(super) fn piece(&self, slot: Slot) -> Piece {
        let Node { region, offset, size, .. } = self[slot];
        Piece { slot, region, offset, size }
    }

    #[cfg(feature = "plan")]
    pub(super) fn planned(&self) -> impl Iterator<Item = Slot> {
        (0..).zip(&self.0).filter(|(_, node)| node.state == PLANNED).map(|(slot, _)| slot)
    }

    /// Whether each record is in use.
    fn used(&self) -> Vec<bool> {
        let mut used = vec![true; self.0.len()];
        let mut slot = self[NIL].older;
        while slot != NIL {
            used[slot as usize] = false;
            slot = self[slot].next;
        }
        used
    }

    /// Drops the unused records at the end, and returns their bytes. The first ones are then used first.
    pub(super) fn shrink_to_fit(&mut self) -> u64 {
        if self.0.len() <= SPARE_RECORDS {
            return 0;
        }
        let used = self.used();
        let len = used.iter().rposition(|&is| is).map_or(0, |last| last + 1).max(SPARE_RECORDS);
        self.0.truncate(len);
        self.0.shrink_to_fit();
        self[NIL].older = NIL;
        (1..len).rev().filter(|&slot| !used[slot]).for_each(|slot| self.remove(slot as Slot));
        ((used.len() - len) * size_of::<Node>()) as u64
    }

    /// Every record in use, but for planned blocks.
    pub(super) fn all(&self) -> Vec<Slot> {
        let used = self.used();
        (1..self.0.len() as Slot)
            .filter(|&slot| used[slot as usize] && self[slot].state != PLANNED)
            .collect()
    }
}

impl<Records: Deref<Target = [Node]>> Index<Slot> for Nodes<Records> {
    type Output = Node;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &Node {
        &self.0[slot as usize]
    }
}

impl<Records: DerefMut<Target = [Node]>> IndexMut<Slot> for Nodes<Records> {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut Node {
        &mut self.0[slot as usize]
    }
}

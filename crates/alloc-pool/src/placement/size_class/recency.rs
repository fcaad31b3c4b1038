//! Free regions of all classes, in the order in which they were freed.

use crate::piece::Slot;

/// A ring of links, in which place 0 is both ends and slot `s` is at place `s + 1`.
#[derive(Debug)]
pub(super) struct Recency(Vec<Link>);

#[derive(Clone, Copy, Debug, Default)]
struct Link {
    older: u32,
    newer: u32,
    freed_at: u64,
}

impl Default for Recency {
    fn default() -> Self {
        Self(vec![Link::default()])
    }
}

impl Recency {
    /// Makes room for `slot`, so that a later `push` allocates nothing.
    pub(super) fn admit(&mut self, slot: Slot) {
        self.0.resize(self.0.len().max(slot as usize + 2), Link::default());
    }

    #[inline]
    pub(super) fn push(&mut self, slot: Slot, freed_at: u64) {
        let newest = std::mem::replace(&mut self.0[0].older, slot + 1);
        self.0[newest as usize].newer = slot + 1;
        self.0[slot as usize + 1] = Link { older: newest, newer: 0, freed_at };
    }

    #[inline]
    pub(super) fn remove(&mut self, slot: Slot) {
        let Link { older, newer, .. } = self.0[slot as usize + 1];
        self.0[older as usize].newer = newer;
        self.0[newer as usize].older = older;
    }

    pub(super) fn freed_at(&self, slot: Slot) -> u64 {
        self.0[slot as usize + 1].freed_at
    }

    pub(super) fn oldest_first(&self) -> impl Iterator<Item = Slot> {
        let after = |&place: &u32| Some(self.0[place as usize].newer).filter(|&next| next != 0);
        std::iter::successors(after(&0), after).map(|place| place - 1)
    }
}

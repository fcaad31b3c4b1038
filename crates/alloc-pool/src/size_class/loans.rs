//! Counting the blocks that threads may keep as if they were free here.

use super::SizeClasses;
use crate::placement::{Lane, Slot};

/// A class in a lane. It stays valid while the class has a region or a loan.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Kind {
    pub(super) class: u32,
    pub(crate) lane: Lane,
}

impl SizeClasses {
    /// The kind of a taken block, if such blocks are worth a place in a thread's cache.
    #[inline]
    pub(crate) fn kind_to_lend(&self, slot: Slot, lane: Lane) -> Option<Kind> {
        let kind = Kind { class: self.entries[slot as usize].class, lane };
        let class = &self.classes[kind.class as usize];
        (class.reused && class.key.1 == self.classifier.alignment).then_some(kind)
    }

    #[inline]
    pub(crate) fn free_of(&self, kind: Kind) -> usize {
        let stock = self.classes[kind.class as usize].stocks.get(kind.lane as usize);
        stock.map_or(0, |stock| stock.free.len())
    }

    /// Lends up to `count` more blocks to a thread that has `held`, and returns how many.
    pub(crate) fn lend(&mut self, kind: Kind, held: usize, count: usize) -> usize {
        let class = &mut self.classes[kind.class as usize];
        let stock = class.stock(kind.lane);
        let room = self.max_blocks.saturating_sub(stock.lent + stock.free.len());
        // No thread gets more than a quarter of the class's bound, so that others get some too.
        let count = count.min(room).min(self.max_blocks.div_ceil(4).saturating_sub(held));
        stock.lent += count;
        self.idle += class.key.0 * count as u64;
        count
    }

    pub(crate) fn end_loan(&mut self, kind: Kind, count: usize) {
        let class = &mut self.classes[kind.class as usize];
        class.stock(kind.lane).lent -= count;
        self.idle -= class.key.0 * count as u64;
        self.drop_if_unused(kind.class);
    }
}

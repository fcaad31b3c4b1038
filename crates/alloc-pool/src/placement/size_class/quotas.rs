//! Quotas: blocks that threads may keep, which count as if they were free here.

use super::SizeClasses;
use crate::piece::{List, Slot};

/// A class in a list. It stays valid while the class has a region or a quota.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Kind {
    pub(super) class: u32,
    pub(crate) list: List,
}

impl SizeClasses {
    /// The kind of a taken block, if such blocks are worth a place in a thread's cache.
    #[inline]
    pub(crate) fn cacheable_kind(&self, slot: Slot, list: List) -> Option<Kind> {
        let kind = Kind { class: self.entries[slot as usize].class, list };
        let class = &self.classes[kind.class as usize];
        (class.reused && class.key.1 == 1).then_some(kind)
    }

    #[inline]
    pub(crate) fn free_of(&self, kind: Kind) -> usize {
        let stock = self.classes[kind.class as usize].stocks.get(kind.list as usize);
        stock.map_or(0, |stock| stock.free.len())
    }

    /// Raises by up to `count` the quota of a thread that has `held`, and returns by how many.
    pub(crate) fn grant(&mut self, kind: Kind, held: usize, count: usize) -> usize {
        let class = &mut self.classes[kind.class as usize];
        let under_cap = self.idle_cap.saturating_sub(self.idle) / class.key.0;
        let (count, stock) = (under_cap.min(count as u64) as usize, class.stock(kind.list));
        let room = self.max_blocks.saturating_sub(stock.granted + stock.free.len());
        // No thread gets more than a quarter of the class's bound, so that others get some too.
        let count = count.min(room).min(self.max_blocks.div_ceil(4).saturating_sub(held));
        stock.granted += count;
        self.idle += class.key.0 * count as u64;
        count
    }

    pub(crate) fn revoke(&mut self, kind: Kind, count: usize) {
        let class = &mut self.classes[kind.class as usize];
        class.stock(kind.list).granted -= count;
        self.idle -= class.key.0 * count as u64;
        self.drop_if_unused(kind.class);
    }
}

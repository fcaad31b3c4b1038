//! Turns priorities into offsets, in near-linear time.
//!
//! Time runs across and bytes run up. The lowest ledge of the skyline takes the item of the
//! highest priority that fits on it, or else rises to its lower neighbour.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::waiting::Waiting;

/// A buffer that takes room, with its time counted in columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub(super) buffer: usize,
    pub(super) start: u32,
    pub(super) end: u32,
    pub(super) size: u64,
    pub(super) align: u64,
}

#[derive(Debug)]
pub(super) struct Skyline<'a> {
    items: &'a [Item],
    /// Regions lie one above the other at multiples of this, and no item crosses from one.
    stride: u64,
    waiting: Waiting,
    /// A ledge's end and height, at its first column. Other columns have an end of zero.
    ledges: Vec<(u32, u64)>,
    /// A ledge's first column, at its end.
    start_before: Vec<u32>,
    lowest: BinaryHeap<Reverse<(u64, u32)>>,
}

impl<'a> Skyline<'a> {
    pub(super) fn new(items: &'a [Item], columns: usize, stride: u64) -> Self {
        let (ledges, start_before) = (vec![(0, 0); columns], vec![0; columns + 1]);
        let (waiting, lowest) = (Waiting::new(items), BinaryHeap::new());
        Self { items, stride, waiting, ledges, start_before, lowest }
    }

    pub(super) fn pack(&mut self, priorities: &[f32], offsets: &mut [u64]) {
        self.waiting.fill(priorities);
        self.ledges.fill((0, 0));
        self.lowest.clear();
        self.lay(0, self.ledges.len() as u32, 0);
        let mut left = self.items.len();
        while left > 0
            && let Some(Reverse((height, start))) = self.lowest.pop()
        {
            let (end, its_height) = self.ledges[start as usize];
            if end == 0 || its_height != height {
                continue;
            }
            let Some(index) = self.waiting.take(start, end) else {
                let beside = self.before(start).into_iter().chain(self.after(end));
                let level = beside.map(|other| self.ledges[other as usize].1).min();
                self.merge(start, end, level.unwrap_or(height));
                continue;
            };
            let item = self.items[index];
            offsets[index] = self.lift(height, item);
            left -= 1;
            for (from, to) in [(start, item.start), (item.end, end)] {
                if from < to {
                    self.lay(from, to, height);
                }
            }
            self.merge(item.start, item.end, offsets[index] + item.size);
        }
    }

    /// The first offset from `height` where the item is aligned and inside one region.
    fn lift(&self, height: u64, item: Item) -> u64 {
        let within = if height < self.stride { height } else { height % self.stride };
        let aligned = if item.align == 1 { within } else { within.next_multiple_of(item.align) };
        height - within + if aligned + item.size <= self.stride { aligned } else { self.stride }
    }

    fn before(&self, start: u32) -> Option<u32> {
        (start > 0).then(|| self.start_before[start as usize])
    }

    fn after(&self, end: u32) -> Option<u32> {
        ((end as usize) < self.ledges.len()).then_some(end)
    }

    /// Lays a ledge, as one with its neighbours where they are level.
    fn merge(&mut self, mut start: u32, mut end: u32, height: u64) {
        let level = |other: &u32| self.ledges[*other as usize].1 == height;
        let (before, after) = (self.before(start).filter(level), self.after(end).filter(level));
        if let Some(after) = after {
            end = std::mem::take(&mut self.ledges[after as usize].0);
        }
        if let Some(before) = before {
            self.ledges[start as usize].0 = 0;
            start = before;
        }
        self.lay(start, end, height);
    }

    fn lay(&mut self, start: u32, end: u32, height: u64) {
        self.ledges[start as usize] = (end, height);
        self.start_before[end as usize] = start;
        self.lowest.push(Reverse((height, start)));
    }
}

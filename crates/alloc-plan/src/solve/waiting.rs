//! The items that are not placed yet, searchable by the stretch of time that they must fit in.

use super::skyline::Item;

/// An item's priority in the high half and its leaf in the low. Zero stands for none.
type Key = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Summary {
    best: Key,
    latest_start: u32,
    earliest_end: u32,
}

const EMPTY: Summary = Summary { best: 0, latest_start: 0, earliest_end: u32::MAX };

/// A k-d tree over (start, end), stored as a heap, whose nodes sum up what is left below them.
#[derive(Debug)]
pub(super) struct Waiting {
    /// The item at each leaf, with its start and end.
    leaves: Vec<(u32, u32, u32)>,
    nodes: Vec<Summary>,
    first_leaf: usize,
}

impl Waiting {
    pub(super) fn new(items: &[Item]) -> Self {
        let mut leaves: Vec<_> = (0..).zip(items).map(|(i, it)| (i, it.start, it.end)).collect();
        let first_leaf = items.len().next_power_of_two();
        arrange(&mut leaves, first_leaf, true);
        Self { leaves, nodes: vec![EMPTY; 2 * first_leaf], first_leaf }
    }

    /// Puts every item back.
    pub(super) fn fill(&mut self, priorities: &[f32]) {
        for (leaf, &(item, start, end)) in self.leaves.iter().enumerate() {
            // This maps floats to integers of the same order, above zero.
            let bits = priorities[item as usize].to_bits();
            let rank = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
            let best = Key::from(rank.max(1)) << 32 | leaf as Key;
            self.nodes[self.first_leaf + leaf] =
                Summary { best, latest_start: start, earliest_end: end };
        }
        for node in (1..self.first_leaf).rev() {
            self.sum_up(node);
        }
    }

    /// Removes the item of the highest priority that lies within `start..end`.
    pub(super) fn take(&mut self, start: u32, end: u32) -> Option<usize> {
        let best = self.search(1, start, end, 0);
        let leaf = (best != 0).then_some(best as u32 as usize)?;
        let mut node = self.first_leaf + leaf;
        self.nodes[node] = EMPTY;
        while node > 1 && self.sum_up(node / 2) {
            node /= 2;
        }
        Some(self.leaves[leaf].0 as usize)
    }

    fn search(&self, node: usize, start: u32, end: u32, found: Key) -> Key {
        let summary = self.nodes[node];
        if summary.best <= found || summary.latest_start < start || summary.earliest_end > end {
            return found;
        }
        let (_, its_start, its_end) = self.leaves[summary.best as u32 as usize];
        if start <= its_start && its_end <= end {
            return summary.best;
        }
        let first = 2 * node + usize::from(self.nodes[2 * node].best != summary.best);
        self.search(first ^ 1, start, end, self.search(first, start, end, found))
    }

    /// Returns whether the node changed.
    fn sum_up(&mut self, node: usize) -> bool {
        let (left, right) = (self.nodes[2 * node], self.nodes[2 * node + 1]);
        let summary = Summary {
            best: left.best.max(right.best),
            latest_start: left.latest_start.max(right.latest_start),
            earliest_end: left.earliest_end.min(right.earliest_end),
        };
        std::mem::replace(&mut self.nodes[node], summary) != summary
    }
}

/// Orders the leaves of a subtree that has room for `width`, halving by start and end in turn.
fn arrange(leaves: &mut [(u32, u32, u32)], width: usize, by_start: bool) {
    let half = width / 2;
    if leaves.len() <= 1 {
        return;
    } else if leaves.len() <= half {
        return arrange(leaves, half, by_start);
    }
    leaves.select_nth_unstable_by_key(half, |&(i, start, end)| match by_start {
        true => (start, end, i),
        false => (end, start, i),
    });
    let (left, right) = leaves.split_at_mut(half);
    arrange(left, half, !by_start);
    arrange(right, half, !by_start);
}

//! Finds the smallest free node of at least a given size, exactly, in bounded time.
//!
//! A size's top seven bits choose a bin, and two bitmaps find the next bin that holds anything.
//! Rounding a request up to a bin's edge would miss the holes that tensors leave in exactly their
//! own size, and doubles the waste. So each bin is a binary trie on the remaining bits, with one
//! node of each size in the trie and its equals in a ring behind it. Most bins hold one node.

use std::hint::cold_path;

use super::node::{NIL, Nodes, View};
use crate::placement::Slot;

const BINS: usize = 64 * 64;

/// The `parent` of a node that is in a ring but not in the trie.
const IN_RING: Slot = Slot::MAX;

#[derive(Debug)]
pub(super) struct Bins {
    /// Bit `w` is set when `words[w]` is not zero.
    summary: u64,
    words: [u64; 64],
    roots: [Slot; BINS],
    len: u64,
}

/// The bits of a size as a float: its power of two, then the bits below its top one. They sort as
/// sizes do, and one instruction makes them on any processor, which counting zeros does not.
#[inline(always)]
fn key(size: u64) -> u64 {
    (size as i64 as f64).to_bits()
}

/// `size` is not zero.
#[inline(always)]
fn bin_of(size: u64) -> usize {
    // The exponent's bias is one short of a multiple of 64.
    ((key(size) >> 46) as usize + 64) % BINS
}

/// The bits of a size below those of its bin, highest first.
#[inline]
fn path_of(size: u64) -> u64 {
    key(size) << 18
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { summary: 0, words: [0; 64], roots: [NIL; BINS], len: 0 }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, nodes: &mut View<'_>, slot: Slot) {
        let node = &mut nodes[slot];
        let bin = bin_of(node.size);
        (node.bin, node.parent, node.children) = (bin as u32, NIL, [NIL; 2]);
        (node.newer, node.older) = (slot, slot);
        self.len += 1;
        let root = self.roots[bin];
        if root == NIL {
            self.roots[bin] = slot;
            self.words[bin / 64] |= 1 << (bin % 64);
            self.summary |= 1 << (bin / 64);
        } else {
            insert_below(nodes, root, slot);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, nodes: &mut View<'_>, slot: Slot) {
        let node = &nodes[slot];
        self.len -= 1;
        if node.older == slot && node.parent | node.children[0] | node.children[1] == NIL {
            let bin = node.bin as usize % BINS;
            self.roots[bin] = NIL;
            let word = &mut self.words[bin / 64];
            *word &= !(1 << (bin % 64));
            self.summary &= !(u64::from(*word == 0) << (bin / 64));
        } else if node.parent == IN_RING {
            leave_ring(nodes, slot);
        } else {
            cold_path();
            self.remove_from_trie(nodes.view(), slot);
        }
    }

    #[inline(never)]
    fn remove_from_trie(&mut self, mut nodes: View<'_>, slot: Slot) {
        // An equal, or else any leaf below, shares the path to this node and can take its place.
        let heir = match nodes[slot].newer {
            equal if equal != slot => {
                leave_ring(&mut nodes, slot);
                equal
            }
            _ => detach_leaf(&mut nodes, slot),
        };
        let (bin, parent, children) = (nodes[slot].bin, nodes[slot].parent, nodes[slot].children);
        if parent == NIL {
            self.roots[bin as usize % BINS] = heir;
        } else {
            let siblings = &mut nodes[parent].children;
            siblings[usize::from(siblings[1] == slot)] = heir;
        }
        if heir != NIL {
            (nodes[heir].parent, nodes[heir].children) = (parent, children);
            for child in children {
                nodes[child].parent = heir;
            }
        }
    }

    /// The smallest node of at least `size` bytes, or `NIL`. Among equals it is the newest.
    #[inline(always)]
    pub(super) fn find(&self, nodes: &mut View<'_>, size: u64) -> Slot {
        let bin = bin_of(size);
        let root = self.roots[bin];
        if root != NIL {
            if nodes[root].size == size {
                return nodes[root].older;
            }
            cold_path();
            let best = least_fitting(nodes.view(), root, size);
            if best != NIL {
                return nodes[best].older;
            }
        }
        let Some(above) = self.next_bin(bin) else { return NIL };
        let best = least(nodes, self.roots[above % BINS]);
        nodes[best].older
    }

    #[inline(always)]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let above = self.words[bin / 64 % 64] & (!1 << (bin % 64));
        if above != 0 {
            return Some(bin / 64 * 64 + above.trailing_zeros() as usize);
        }
        let words = self.summary & (!1 << (bin / 64));
        let word = words.trailing_zeros() as usize;
        (words != 0).then(|| word * 64 + self.words[word % 64].trailing_zeros() as usize)
    }

    /// Every node of at least `size` bytes, and perhaps a few that are slightly smaller.
    pub(super) fn at_least(&self, nodes: &Nodes, size: u64) -> Vec<Slot> {
        let bins = std::iter::successors(Some(bin_of(size.max(1))), |&bin| self.next_bin(bin));
        let mut unvisited: Vec<Slot> = bins.map(|bin| self.roots[bin]).collect();
        let mut found = Vec::new();
        while let Some(head) = unvisited.pop() {
            if head != NIL {
                unvisited.extend(nodes[head].children);
                let next = |&slot: &Slot| Some(nodes[slot].older).filter(|&older| older != head);
                found.extend(std::iter::successors(Some(head), next));
            }
        }
        found
    }
}

#[inline(always)]
fn insert_below(nodes: &mut View<'_>, mut at: Slot, slot: Slot) {
    let size = nodes[slot].size;
    let mut path = path_of(size);
    while nodes[at].size != size {
        let child = &mut nodes[at].children[(path >> 63) as usize];
        if *child == NIL {
            *child = slot;
            nodes[slot].parent = at;
            return;
        }
        at = *child;
        path <<= 1;
    }
    // The ring closes between its oldest node, which is the one in the trie, and its newest.
    let newest = std::mem::replace(&mut nodes[at].older, slot);
    nodes[newest].newer = slot;
    let node = &mut nodes[slot];
    (node.parent, node.newer, node.older) = (IN_RING, at, newest);
}

#[inline(always)]
fn leave_ring(nodes: &mut View<'_>, slot: Slot) {
    let (newer, older) = (nodes[slot].newer, nodes[slot].older);
    nodes[newer].older = older;
    nodes[older].newer = newer;
}

/// Unhooks a leaf below `top` and returns it, or `NIL` if `top` is a leaf itself.
fn detach_leaf(nodes: &mut View<'_>, top: Slot) -> Slot {
    let (mut leaf, mut side) = (top, 0);
    while nodes[leaf].children != [NIL; 2] {
        side = usize::from(nodes[leaf].children[1] != NIL);
        leaf = nodes[leaf].children[side];
    }
    if leaf == top {
        return NIL;
    }
    let parent = nodes[leaf].parent;
    nodes[parent].children[side] = NIL;
    leaf
}

/// The smallest node in the trie under `top`, which lies on its leftmost path.
#[inline(always)]
fn least(nodes: &View<'_>, top: Slot) -> Slot {
    let (mut best, mut at) = (top, top);
    loop {
        let [low, high] = nodes[at].children;
        if low | high == NIL {
            return best;
        }
        at = if low != NIL { low } else { high };
        if nodes[at].size < nodes[best].size {
            best = at;
        }
    }
}

/// The smallest node of at least `size` bytes in the bin of `size`, or `NIL`.
#[inline(never)]
fn least_fitting(nodes: View<'_>, mut at: Slot, size: u64) -> Slot {
    let (mut best, mut best_size, mut path) = (NIL, u64::MAX, path_of(size));
    // The last branch that we passed on its low side: all of it is larger than `size`.
    let mut larger = NIL;
    while at != NIL {
        let node = &nodes[at];
        if node.size == size {
            return at;
        }
        if (size..best_size).contains(&node.size) {
            (best, best_size) = (at, node.size);
        }
        at = node.children[(path >> 63) as usize];
        if node.children[1] != at && node.children[1] != NIL {
            larger = node.children[1];
        }
        path <<= 1;
    }
    if larger != NIL {
        let other = least(&nodes, larger);
        if nodes[other].size < best_size {
            return other;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_is_exact_however_crowded_a_bin_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        // The last sizes have more bits than a float.
        let huge = [(1, 1 << 62), ((1 << 60) - 500, 1000)];
        for (base, spread) in [(1, 300), (1 << 20, 40), (1 << 20, 1 << 15)].into_iter().chain(huge)
        {
            let (mut nodes, mut bins, mut filed) = (Nodes::new(), Bins::new(), Vec::new());
            for _ in 0..4000 {
                let size = base + rng.u64(..spread);
                if filed.len() < rng.usize(..400) {
                    let slot = nodes.add();
                    nodes[slot].size = size;
                    bins.insert(&mut nodes.view(), slot);
                    filed.push(slot);
                } else if !filed.is_empty() {
                    bins.remove(&mut nodes.view(), filed.swap_remove(rng.usize(..filed.len())));
                }
                let wanted = base + rng.u64(..spread);
                let found = bins.find(&mut nodes.view(), wanted);
                let sizes = filed.iter().map(|&slot| nodes[slot].size);
                let expected = sizes.filter(|&size| size >= wanted).min();
                assert_eq!((found != NIL).then(|| nodes[found].size), expected);
                assert!(found == NIL || filed.contains(&found));
            }
            assert_eq!(bins.at_least(&nodes, 0).len(), filed.len());
        }
    }
}

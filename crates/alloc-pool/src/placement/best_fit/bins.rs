//! Finds the smallest free node of at least a given size, exactly, in bounded time.
//!
//! A size's top seven bits choose a bin, and two bitmaps find the next bin that holds anything.
//! Rounding a request up to a bin's edge would miss the holes that tensors leave in exactly their
//! own size, and doubles the waste. So each bin is a binary trie on the remaining bits, with one
//! node of each size in the trie and its equals in a ring behind it. Most bins hold one node.

use std::hint::cold_path;

use super::node::{NIL, Nodes, View};
use crate::piece::Slot;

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
    /// The node that was filed last, which is in no bin yet, or `NIL`, which has no bytes. It is
    /// most often the next to go, and then no event waits for bitmaps that the last one wrote.
    loose: Slot,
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
        Self { summary: 0, words: [0; 64], roots: [NIL; BINS], len: 0, loose: NIL }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, nodes: &mut View<'_>, slot: Slot) {
        // Any bin will do to tell it from a tail.
        nodes[slot].bin = 0;
        self.len += 1;
        let former = std::mem::replace(&mut self.loose, slot);
        if former != NIL {
            self.index(nodes, former);
        }
    }

    #[inline(always)]
    fn index(&mut self, nodes: &mut View<'_>, slot: Slot) {
        let node = &mut nodes[slot];
        let bin = bin_of(node.size);
        (node.bin, node.parent, node.children) = (bin as u32, NIL, [NIL; 2]);
        (node.newer, node.older) = (slot, slot);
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
        if slot == self.loose {
            self.loose = NIL;
        } else if node.older == slot && node.parent | node.children[0] | node.children[1] == NIL {
            self.clear(node.bin as usize % BINS);
        } else if node.parent == IN_RING {
            leave_ring(nodes, slot);
        } else {
            cold_path();
            self.remove_from_trie(nodes.view(), slot);
        }
    }

    #[inline(always)]
    fn clear(&mut self, bin: usize) {
        self.roots[bin] = NIL;
        let word = &mut self.words[bin / 64];
        *word &= !(1 << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64));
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

    /// Removes what [`find`](Self::find) finds, with short cuts for the common cases.
    #[inline(always)]
    pub(super) fn take(&mut self, nodes: &mut View<'_>, size: u64) -> Option<Slot> {
        let loose = nodes[self.loose].size;
        if loose != size {
            let own = bin_of(size);
            let bin = if self.roots[own] == NIL { self.next_bin(own) } else { Some(own) };
            if let Some(bin) = bin.map(|bin| bin % BINS) {
                let root = self.roots[bin];
                let node = &nodes[root];
                if node.children != [NIL; 2] || node.size < size {
                    cold_path();
                    return self.take_from_trie(nodes.view(), size);
                }
                if !(size..=node.size).contains(&loose) {
                    let newest = node.older;
                    self.len -= 1;
                    if newest == root {
                        self.clear(bin);
                    } else {
                        leave_ring(nodes, newest);
                    }
                    return Some(newest);
                }
            } else if loose < size {
                return None;
            }
        }
        self.len -= 1;
        Some(std::mem::replace(&mut self.loose, NIL))
    }

    #[inline(never)]
    fn take_from_trie(&mut self, mut nodes: View<'_>, size: u64) -> Option<Slot> {
        self.find(&nodes, size).inspect(|&slot| self.remove(&mut nodes, slot))
    }

    /// The smallest node of at least `size` bytes. Among equals it is the newest.
    #[inline]
    pub(super) fn find(&self, nodes: &View<'_>, size: u64) -> Option<Slot> {
        let indexed = self.find_indexed(nodes, size);
        let loose = nodes[self.loose].size;
        let fits_best = loose >= size && indexed.is_none_or(|slot| loose <= nodes[slot].size);
        if fits_best { Some(self.loose) } else { indexed }
    }

    #[inline]
    fn find_indexed(&self, nodes: &View<'_>, size: u64) -> Option<Slot> {
        let bin = bin_of(size);
        let mut best = least_fitting(nodes, self.roots[bin], size);
        if best == NIL {
            best = least(nodes, self.roots[self.next_bin(bin)? % BINS]);
        }
        Some(nodes[best].older)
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

    /// Shows every node of at least `size` bytes, and perhaps a few that are slightly smaller.
    pub(super) fn visit(&self, nodes: &Nodes, size: u64, visit: &mut impl FnMut(Slot)) {
        if self.loose != NIL {
            visit(self.loose);
        }
        let bins = std::iter::successors(Some(bin_of(size.max(1))), |&bin| self.next_bin(bin));
        bins.for_each(|bin| visit_trie(nodes, self.roots[bin], visit));
    }
}

/// A trie is no deeper than a size has bits.
fn visit_trie(nodes: &Nodes, head: Slot, visit: &mut impl FnMut(Slot)) {
    if head != NIL {
        let next = |&slot: &Slot| Some(nodes[slot].older).filter(|&older| older != head);
        std::iter::successors(Some(head), next).for_each(&mut *visit);
        nodes[head].children.into_iter().for_each(|child| visit_trie(nodes, child, visit));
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
#[inline]
fn least_fitting(nodes: &View<'_>, mut at: Slot, size: u64) -> Slot {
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
        let other = least(nodes, larger);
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
            let (mut nodes, mut bins, mut filed) = (Nodes::default(), Bins::new(), Vec::new());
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
                let found = bins.find(&nodes.view(), wanted);
                let sizes = filed.iter().map(|&slot| nodes[slot].size);
                let expected = sizes.filter(|&size| size >= wanted).min();
                assert_eq!(found.map(|slot| nodes[slot].size), expected);
                assert!(found.is_none_or(|slot| filed.contains(&slot)));
                if rng.u8(..4) == 0 {
                    assert_eq!(bins.take(&mut nodes.view(), wanted), found);
                    filed.retain(|&slot| Some(slot) != found);
                }
            }
            let mut seen = 0;
            bins.visit(&nodes, 0, &mut |_| seen += 1);
            assert_eq!(seen, filed.len());
        }
    }
}

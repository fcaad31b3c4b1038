//! Finds the memory that a snapshot's allocator kept for private pools, which are mostly CUDA graphs'.

use std::collections::BTreeMap;

/// The segments that private pools have at the end, by address.
#[derive(Debug, Default)]
pub(super) struct PrivatePools {
    segments: BTreeMap<u64, Segment>,
    /// The bytes in them that no block has at the end.
    pub(super) idle_at_end: u64,
}

#[derive(Debug)]
struct Segment {
    end: u64,
    /// Before this entry, its addresses may have been another pool's.
    since: usize,
}

impl PrivatePools {
    pub(super) fn add(&mut self, address: u64, size: u64, taken: u64) {
        self.segments.insert(address, Segment { end: address.saturating_add(size), since: 0 });
        self.idle_at_end = self.idle_at_end.saturating_add(size.saturating_sub(taken));
    }

    /// Notes that an entry gave these addresses back to the driver.
    pub(super) fn note_release(&mut self, entry: usize, address: u64, size: u64) {
        let before_end = self.segments.range_mut(..address.saturating_add(size)).rev();
        // The bound keeps a hostile file's work in proportion.
        for (_, segment) in before_end.take_while(|(_, segment)| segment.end > address).take(64) {
            segment.since = entry + 1;
        }
    }

    pub(super) fn has(&self, entry: usize, address: u64) -> bool {
        let found = self.segments.range(..=address).next_back();
        found.is_some_and(|(_, segment)| address < segment.end && entry >= segment.since)
    }
}

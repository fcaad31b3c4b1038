//! Where one handle ends and the next begins. A device takes back, and maps, only whole ones.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::piece::{Piece, RegionIndex};

/// The size of each handle, by its home range and offset.
#[derive(Debug, Default)]
pub(super) struct Handles(BTreeMap<(RegionIndex, u64), u64>);

impl Handles {
    pub(super) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    pub(super) fn add(&mut self, handle: Piece) {
        self.0.insert((handle.region, handle.offset), handle.size);
    }

    pub(super) fn remove(&mut self, region: RegionIndex, bytes: Range<u64>) {
        self.0.extract_if((region, bytes.start)..(region, bytes.end), |_, _| true).for_each(drop);
    }

    /// How many start among these bytes.
    pub(super) fn count(&self, region: RegionIndex, bytes: Range<u64>) -> u64 {
        self.0.range((region, bytes.start)..(region, bytes.end)).count() as u64
    }

    /// The handle that `offset` lies strictly inside, or else the empty range at `offset`.
    pub(super) fn across(&self, region: RegionIndex, offset: u64) -> Range<u64> {
        match self.0.range((region, 0)..(region, offset)).next_back() {
            Some((&(_, start), &size)) if start + size > offset => start..start + size,
            _ => offset..offset,
        }
    }
}

//! A problem, its answer, and a check of the answer that shares nothing with the solver.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::PlanError;

/// Bytes that are needed for a stretch of time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Buffer {
    /// When it is live, in any unit. The end is not included.
    pub live: Range<u64>,
    /// Its size in bytes.
    pub size: u64,
    /// What its offset must be a multiple of.
    pub align: u64,
}

impl Buffer {
    /// A buffer that may lie at any offset.
    pub const fn new(live: Range<u64>, size: u64) -> Self {
        Self { live, size, align: 1 }
    }

    /// Sets the alignment.
    #[must_use]
    pub const fn align(mut self, align: u64) -> Self {
        self.align = align;
        self
    }

    pub(crate) fn takes_room(&self) -> bool {
        self.size > 0 && !self.live.is_empty()
    }
}

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// An index into the regions.
    pub region: u32,
    /// Bytes from that region's start.
    pub offset: u64,
}

/// A place for each buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packing {
    /// The size of each region.
    pub regions: Vec<u64>,
    /// In the order of the buffers. One with no bytes or no time is at offset 0 of region 0.
    pub places: Vec<Place>,
}

impl Packing {
    /// A packing from elsewhere, to be [checked](Self::check).
    pub fn new(regions: Vec<u64>, places: Vec<Place>) -> Self {
        Self { regions, places }
    }

    /// The bytes of all its regions.
    pub fn size(&self) -> u64 {
        self.regions.iter().fold(0, |sum, &size| sum.saturating_add(size))
    }

    /// Checks that every buffer is aligned, lies inside its region, and overlaps no other.
    pub fn check(&self, buffers: &[Buffer]) -> Result<(), PlanError> {
        if buffers.len() != self.places.len() {
            let (buffers, places) = (buffers.len(), self.places.len());
            return Err(PlanError::Invalid(format!("{buffers} buffers have {places} places")));
        }
        let mut live = BTreeMap::<Place, (u64, usize)>::new();
        for (_, starts, index) in events(buffers) {
            let (buffer, place) = (&buffers[index], self.places[index]);
            if !starts {
                live.remove(&place);
                continue;
            }
            let room = self.regions.get(place.region as usize).copied().unwrap_or(0);
            let end = place.offset.checked_add(buffer.size).filter(|&end| end <= room);
            let end = end.ok_or_else(|| PlanError::buffer(index, "lies outside its region"))?;
            if buffer.align == 0 || !place.offset.is_multiple_of(buffer.align) {
                return Err(PlanError::buffer(index, "is not aligned"));
            }
            if let Some((below, &(below_end, other))) =
                live.range(..Place { offset: end, ..place }).next_back()
                && below.region == place.region
                && below_end > place.offset
            {
                return Err(PlanError::Overlap(other, index));
            }
            live.insert(place, (end, index));
        }
        Ok(())
    }
}

/// The most bytes that are live at once, which no packing can be smaller than.
pub fn peak_load(buffers: &[Buffer]) -> u64 {
    let (mut load, mut peak) = (0u128, 0);
    for (_, starts, index) in events(buffers) {
        let size = u128::from(buffers[index].size);
        load = if starts { load + size } else { load - size };
        peak = peak.max(load);
    }
    peak.try_into().unwrap_or(u64::MAX)
}

/// Time, whether a buffer starts or ends then, and its index; ends come before starts.
pub(crate) fn events(buffers: &[Buffer]) -> Vec<(u64, bool, usize)> {
    let real = buffers.iter().enumerate().filter(|(_, buffer)| buffer.takes_room());
    let mut events: Vec<_> =
        real.flat_map(|(i, b)| [(b.live.start, true, i), (b.live.end, false, i)]).collect();
    events.sort_unstable();
    events
}

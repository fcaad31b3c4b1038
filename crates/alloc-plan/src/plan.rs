//! A place for each request of a program, in order.

use std::ops::Range;

use crate::{Buffer, Packing, Place, PlanError, Solver};

/// Bounds the memory that loading a plan can take.
pub(crate) const MAX_ENTRIES: usize = 1 << 26;

/// One request of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The largest request that fits here.
    pub size: u64,
    /// The largest alignment that it may ask for.
    pub align: u64,
    /// The index of the first request after its free, unless it is kept to the end.
    pub until: Option<u32>,
    /// Where it goes. A block that outlives the repeating step has no place.
    pub place: Option<Place>,
}

/// Steps of requests, each with its place. The last step repeats; it may be empty.
///
/// Every plan has passed the check: if each block is freed before the request that its
/// [`until`](Entry::until) names, no two live blocks overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) alignment: u64,
    pub(crate) regions: Vec<u64>,
    /// The first entry of each step.
    pub(crate) starts: Vec<usize>,
    pub(crate) entries: Vec<Entry>,
}

impl Plan {
    /// What all its sizes and offsets are multiples of.
    pub fn alignment(&self) -> u64 {
        self.alignment
    }

    /// The size of each region that it needs.
    pub fn regions(&self) -> &[u64] {
        &self.regions
    }

    /// The bytes of all its regions.
    pub fn size(&self) -> u64 {
        self.regions.iter().sum()
    }

    /// Its requests, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How many steps it has, counting the repeating one once.
    pub fn step_count(&self) -> usize {
        self.starts.len()
    }

    /// The entries of a step. Any number past the last is the repeating step.
    pub fn step(&self, step: usize) -> Range<usize> {
        let step = step.min(self.starts.len() - 1);
        self.starts[step]..self.starts.get(step + 1).copied().unwrap_or(self.entries.len())
    }

    pub(crate) fn solve(
        mut entries: Vec<Entry>,
        starts: Vec<usize>,
        alignment: u64,
        solver: Solver<'_>,
    ) -> Result<Self, PlanError> {
        check_alignment(alignment)?;
        let repeating = starts.last().copied().unwrap_or(0);
        for (index, entry) in entries.iter_mut().enumerate() {
            let size = entry.size.checked_next_multiple_of(alignment);
            entry.size = size.ok_or_else(|| PlanError::buffer(index, "is too large"))?;
            entry.align = entry.align.max(alignment);
            entry.place = (index < repeating || entry.until.is_some()).then(Place::default);
        }
        let mut plan = Self { alignment, regions: Vec::new(), starts, entries };
        let Packing { regions, places } = solver.solve(&plan.buffers())?;
        plan.regions = regions;
        for (entry, place) in plan.entries.iter_mut().zip(places) {
            entry.place = entry.place.and(Some(place));
        }
        plan.checked()
    }

    /// One for each entry; those with no place have no bytes.
    fn buffers(&self) -> Vec<Buffer> {
        let buffer = |(index, entry): (u64, &Entry)| {
            let size = entry.place.map_or(0, |_| entry.size);
            Buffer::new(index..entry.until.map_or(u64::MAX, u64::from), size).align(entry.align)
        };
        (0..).zip(&self.entries).map(buffer).collect()
    }

    /// The one gate that every plan passes, whether it was solved or read.
    pub(crate) fn checked(self) -> Result<Self, PlanError> {
        let invalid = |why: &str| Err(PlanError::Invalid(why.into()));
        let Self { alignment, regions, starts, entries } = &self;
        check_alignment(*alignment)?;
        let repeating = starts.last().copied().unwrap_or(0);
        let ordered = starts.first() == Some(&0) && starts.is_sorted_by(|a, b| a < b);
        if !ordered || repeating > entries.len() {
            return invalid("the steps do not divide the requests in order");
        }
        let requested: u128 = entries.iter().map(|entry| u128::from(entry.size)).sum();
        if entries.len() > MAX_ENTRIES || requested > 1 << 60 {
            return invalid("the requests are too large or too many");
        }
        let total = regions.iter().try_fold(0u64, |sum, &size| sum.checked_add(size));
        if total.is_none_or(|total| total > 1 << 60)
            || regions.iter().any(|&size| size == 0 || !size.is_multiple_of(*alignment))
        {
            return invalid("a region is empty, misaligned or too large");
        }
        for (index, entry) in entries.iter().enumerate() {
            let in_time = |until: u32| (index + 1..=entries.len()).contains(&(until as usize));
            let fault = if entry.size == 0 || !entry.size.is_multiple_of(*alignment) {
                "has a size that is zero or misaligned"
            } else if check_alignment(entry.align).is_err() || entry.align < *alignment {
                "has a bad alignment"
            } else if !entry.until.is_none_or(in_time) {
                "is freed before it is made, or after the plan ends"
            } else if index >= repeating && entry.until.is_none() && entry.place.is_some() {
                "outlives the repeating step, and so cannot have a place"
            } else {
                continue;
            };
            return Err(PlanError::buffer(index, fault));
        }
        let places = entries.iter().map(|entry| entry.place.unwrap_or_default()).collect();
        Packing::new(regions.clone(), places).check(&self.buffers())?;
        Ok(self)
    }
}

fn check_alignment(alignment: u64) -> Result<(), PlanError> {
    if alignment.is_power_of_two() && alignment <= 1 << 30 {
        Ok(())
    } else {
        Err(PlanError::Invalid(format!("alignment {alignment} is not a power of two up to 1 GiB")))
    }
}

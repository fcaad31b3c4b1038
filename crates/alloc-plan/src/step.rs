//! One iteration of a program, as the requests that it makes in order.

use crate::{Entry, Plan, PlanError, Solver};

/// The requests of one step. Time is counted in requests, so the order of frees between two
/// requests does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step(pub(crate) Vec<Entry>);

impl Step {
    /// Adds a request, and returns its index.
    #[inline]
    pub fn allocate(&mut self, size: u64, align: u64) -> usize {
        self.0.push(Entry { size, align, until: None, place: None });
        self.0.len() - 1
    }

    /// Notes that the block of request `index` was freed before request `until`.
    #[inline]
    pub fn free_before(&mut self, index: usize, until: usize) {
        if let Some(entry) = self.0.get_mut(index) {
            entry.until = u32::try_from(until).ok();
        }
    }

    /// How many requests it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The most bytes that are live at once among the blocks that it frees. No plan is smaller.
    pub fn peak(&self) -> u64 {
        let (mut freed, mut live, mut peak) = (vec![0u128; self.len() + 1], 0, 0);
        for (index, entry) in self.0.iter().enumerate() {
            live -= freed[index];
            if let Some(until) = entry.until {
                freed[(until as usize).clamp(index + 1, self.len())] += u128::from(entry.size);
                live += u128::from(entry.size);
                peak = peak.max(live);
            }
        }
        peak.try_into().unwrap_or(u64::MAX)
    }

    /// The bytes of the blocks that it does not free.
    pub fn kept(&self) -> u64 {
        let kept = self.0.iter().filter(|entry| entry.until.is_none());
        kept.fold(0, |sum, entry| sum.saturating_add(entry.size))
    }

    /// If `other` takes and frees in the same order, enlarges each request to hold its counterpart
    /// too, and says whether any grew.
    pub fn widen(&mut self, other: &Self) -> Option<bool> {
        self.0.iter().map(|e| e.until).eq(other.0.iter().map(|e| e.until)).then_some(())?;
        let mut grew = false;
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            grew |= theirs.size > ours.size || theirs.align > ours.align;
            (ours.size, ours.align) = (ours.size.max(theirs.size), ours.align.max(theirs.align));
        }
        Some(grew)
    }

    /// Plans this step to repeat, on a device of the given alignment.
    pub fn plan(&self, alignment: u64, solver: Solver<'_>) -> Result<Plan, PlanError> {
        Plan::solve(self.0.clone(), vec![0], alignment, solver)
    }
}

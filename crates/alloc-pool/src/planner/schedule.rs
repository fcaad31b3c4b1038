//! A plan laid over real memory, and our position in it.

use std::ops::Range;

use millpond_alloc_core::PlanExit;
use millpond_alloc_plan::Plan;

use crate::piece::{Piece, RegionIndex, Want};

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// Zero if the request has no place.
    size: u64,
    offset: u64,
    region: RegionIndex,
    align: u32,
    /// The entry that this one's block is due at.
    until: u32,
    /// Live blocks that the plan expects to be gone by this request.
    due: u32,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// One for each request, one for the end of the repeating step, and one that never comes.
    entries: Vec<Entry>,
    position: usize,
    step_end: usize,
}

impl Schedule {
    pub(super) fn new(plan: &Plan, arenas: &[Piece]) -> Self {
        let never = plan.entries().len() as u32 + 1;
        let entries = plan.entries().iter().map(|entry| {
            let Some(place) = entry.place else { return Entry::default() };
            let arena = arenas[place.region as usize];
            Entry {
                size: entry.size,
                offset: arena.offset + place.offset,
                region: arena.region,
                align: entry.align as u32,
                until: entry.until.unwrap_or(never),
                due: 0,
            }
        });
        Self { entries: entries.chain([Entry::default(); 2]).collect(), position: 0, step_end: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Starts a step with no planned block live.
    pub(super) fn restart(&mut self, step: Range<usize>) {
        self.entries.iter_mut().for_each(|entry| entry.due = 0);
        (self.position, self.step_end) = (step.start, step.end);
    }

    /// Goes on to `next` if the step that ends here went as planned.
    pub(super) fn advance(&mut self, next: Range<usize>) -> Result<(), PlanExit> {
        if self.position != self.step_end {
            return Err(PlanExit::MissingRequest);
        }
        if next.start != self.position && self.entries[self.position].due != 0 {
            return Err(PlanExit::LateFree);
        }
        (self.position, self.step_end) = (next.start, next.end);
        Ok(())
    }

    #[inline(always)]
    fn entry(&self) -> Result<&Entry, PlanExit> {
        match self.entries.get(self.position) {
            Some(entry) if self.position < self.step_end => {
                if entry.due == 0 {
                    Ok(entry)
                } else {
                    Err(PlanExit::LateFree)
                }
            }
            _ => Err(PlanExit::ExtraRequest),
        }
    }

    /// Takes the next place, and gives its index too. A request with no place is not passed
    /// until it has been served, by [`skip`](Self::skip).
    #[inline(always)]
    pub(super) fn next(&mut self, want: Want) -> Result<Option<(RegionIndex, u64, u32)>, PlanExit> {
        let entry = self.entry()?;
        if want.size > entry.size || want.align > entry.align.into() {
            return if entry.size == 0 { Ok(None) } else { Err(PlanExit::LargerRequest) };
        }
        let Entry { region, offset, until, .. } = *entry;
        self.entries[until as usize].due += 1;
        self.position += 1;
        Ok(Some((region, offset, self.position as u32 - 1)))
    }

    /// Passes a request that best fit served.
    pub(super) fn skip(&mut self) -> Result<(), PlanExit> {
        if self.entry()?.size != 0 {
            return Err(PlanExit::ExtraRequest);
        }
        self.position += 1;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn freed(&mut self, index: u32) {
        let until = self.entries[index as usize].until;
        self.entries[until as usize].due -= 1;
    }

    /// The region, offset and alignment of each place from `start` on.
    pub(super) fn places_from(
        &self,
        start: usize,
    ) -> impl Iterator<Item = (RegionIndex, u64, u64)> {
        let placed = self.entries.iter().skip(start).filter(|entry| entry.size > 0);
        placed.map(|entry| (entry.region, entry.offset, entry.align.into()))
    }

    /// The bytes that these requests need, in address order, if it was ever laid.
    pub(super) fn bytes_of(
        &self,
        requests: Range<usize>,
    ) -> Option<Vec<(RegionIndex, Range<u64>)>> {
        let entries = self.entries.get(requests).filter(|_| !self.entries.is_empty())?;
        let placed = entries.iter().filter(|entry| entry.size > 0);
        let mut bytes: Vec<_> = placed.map(|s| (s.region, s.offset..s.offset + s.size)).collect();
        bytes.sort_unstable_by_key(|(region, range)| (*region, range.start));
        bytes.dedup_by(|next, kept| {
            let joins = next.0 == kept.0 && next.1.start <= kept.1.end;
            if joins {
                kept.1.end = kept.1.end.max(next.1.end);
            }
            joins
        });
        Some(bytes)
    }
}

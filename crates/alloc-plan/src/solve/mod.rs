//! The solver's settings, and the way from buffers to its own terms and back.

mod search;
mod skyline;
mod waiting;

use std::fmt;
use std::time::{Duration, Instant};

use search::Search;
use skyline::Item;

use crate::packing::events;
use crate::{Buffer, Packing, Place, PlanError, peak_load};

/// Sizes and alignments must add up to less than this, so that no offset overflows.
const MAX_TOTAL: u128 = 1 << 60;

/// How a search is going.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The share of the budget that is spent, from 0 to 1.
    pub spent: f64,
    /// The size of the best packing so far.
    pub size: u64,
    /// The [`peak_load`].
    pub lower_bound: u64,
}

/// Finds a greedy packing, improves it within a budget, and stops at the lower bound.
///
/// The same buffers, seed and [work](Self::work) always give the same packing.
#[must_use]
pub struct Solver<'a> {
    seed: u64,
    work: Option<u64>,
    time_limit: Option<Duration>,
    goal: u64,
    max_region: u64,
    on_progress: Option<Box<dyn FnMut(Progress) + 'a>>,
}

impl Default for Solver<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Solver<'a> {
    /// One unbounded region, and a budget of a fraction of a second.
    pub fn new() -> Self {
        let max_region = u64::MAX;
        Self { seed: 0, work: None, time_limit: None, goal: 0, max_region, on_progress: None }
    }

    /// Sets the seed of the search.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Stops improving after this many buffers have been placed, over all tries. With 0, the
    /// greedy answer is returned. The default is 500,000, or no bound under a time limit.
    pub fn work(mut self, placements: u64) -> Self {
        self.work = Some(placements);
        self
    }

    /// Stops improving within this time, though the greedy answer is always finished. The result
    /// then depends on the machine's speed.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = Some(limit);
        self
    }

    /// Stops as soon as a packing has at most this many bytes.
    pub fn goal(mut self, bytes: u64) -> Self {
        self.goal = bytes;
        self
    }

    /// Splits the packing over regions of at most this many bytes.
    pub fn max_region(mut self, bytes: u64) -> Self {
        self.max_region = bytes;
        self
    }

    /// Calls `report` after each try.
    pub fn on_progress(mut self, report: impl FnMut(Progress) + 'a) -> Self {
        self.on_progress = Some(Box::new(report));
        self
    }

    /// Packs `buffers`.
    pub fn solve(mut self, buffers: &[Buffer]) -> Result<Packing, PlanError> {
        let began = Instant::now();
        let stride = self.stride(buffers)?;
        let (items, loads) = columns(buffers);
        let lower_bound = peak_load(buffers);
        let mut packing = Packing::new(Vec::new(), vec![Place::default(); buffers.len()]);
        if items.is_empty() {
            return Ok(packing);
        }
        let work = self.work.unwrap_or(if self.time_limit.is_some() { u64::MAX } else { 500_000 });
        let mut search = Search::new(&items, &loads, stride, self.seed);
        for tries in 1.. {
            let try_began = Instant::now();
            let size = search.try_again();
            let by_work = (tries * items.len() as u64) as f64 / work as f64;
            // Counting the next try too means that none is begun which would end past the limit.
            let after_next = began.elapsed() + try_began.elapsed();
            let by_time = self.time_limit.map(|limit| match after_next < limit {
                true => after_next.div_duration_f64(limit),
                false => 1.0,
            });
            let spent = by_work.max(by_time.unwrap_or(0.0)).min(1.0);
            if let Some(report) = &mut self.on_progress {
                report(Progress { spent, size, lower_bound });
            }
            if spent >= 1.0 || size <= lower_bound.max(self.goal) {
                break;
            }
        }
        packing.regions = regions(&items, search.best(), stride);
        for (item, offset) in items.iter().zip(search.best()) {
            let place = Place { region: (offset / stride) as u32, offset: offset % stride };
            packing.places[item.buffer] = place;
        }
        Ok(packing)
    }

    /// Checks the problem, and returns the distance from one region to the next.
    fn stride(&self, buffers: &[Buffer]) -> Result<u64, PlanError> {
        for (index, Buffer { live, size, align }) in buffers.iter().enumerate() {
            let fault = if *align == 0 {
                "has an alignment of 0".into()
            } else if live.end < live.start {
                format!("ends at {} before it starts at {}", live.end, live.start)
            } else if *size > self.max_region {
                format!("has {size} bytes, and the largest region {}", self.max_region)
            } else {
                continue;
            };
            return Err(PlanError::buffer(index, fault));
        }
        let total: u128 = buffers.iter().map(|b| u128::from(b.size) + u128::from(b.align)).sum();
        if total >= MAX_TOTAL || buffers.len() >= 1 << 31 {
            return Err(PlanError::Invalid("the buffers are too large or too many".into()));
        }
        Ok(self.max_region.min(1 << 62))
    }
}

impl fmt::Debug for Solver<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver").field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// Keeps only the moments after a start and before an end, when the load has a local peak: two
/// buffers that ever meet, meet at one of those. Returns the items and each moment's load.
fn columns(buffers: &[Buffer]) -> (Vec<Item>, Vec<u64>) {
    let (mut items, mut loads) = (Vec::<Item>::new(), Vec::new());
    let (mut item_of, mut load, mut rising) = (vec![0; buffers.len()], 0, false);
    for (_, starts, buffer) in events(buffers) {
        let Buffer { size, align, .. } = buffers[buffer];
        if starts {
            item_of[buffer] = items.len();
            items.push(Item { buffer, start: loads.len() as u32, end: 0, size, align });
            load += size;
        } else {
            loads.extend(rising.then_some(load));
            items[item_of[buffer]].end = loads.len() as u32;
            load -= size;
        }
        rising = starts;
    }
    (items, loads)
}

/// How much of each region is used.
fn regions(items: &[Item], offsets: &[u64], stride: u64) -> Vec<u64> {
    let mut sizes = Vec::new();
    for (item, &offset) in items.iter().zip(offsets) {
        let (region, offset) = if offset < stride {
            (0, offset)
        } else {
            ((offset / stride) as usize, offset % stride)
        };
        sizes.resize(sizes.len().max(region + 1), 0);
        sizes[region] = sizes[region].max(offset + item.size);
    }
    sizes
}

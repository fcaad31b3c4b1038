//! A program from its start, and finding the step that it settles into.

use std::ops::Range;

use crate::{Entry, Plan, PlanError, Solver, Step};

/// The requests of one stream over a whole run: set-up, the first steps, and those that repeat.
#[derive(Clone, Debug, Default)]
pub struct Run {
    all: Step,
    /// Whether each block was freed in the step that made it.
    local: Vec<bool>,
    /// The end of each step that made a request.
    ends: Vec<usize>,
}

impl Run {
    /// Adds a request for at least one byte, and returns its index.
    pub fn allocate(&mut self, size: u64, align: u64) -> usize {
        self.local.push(false);
        self.all.allocate(size, align)
    }

    /// Frees the block of request `index`.
    pub fn free(&mut self, index: usize) {
        self.all.free_before(index, self.all.len());
        let step_start = self.ends.last().copied().unwrap_or(0);
        if let Some(local) = self.local.get_mut(index) {
            *local = index >= step_start;
        }
    }

    /// Ends a step. The first one ends set-up.
    pub fn end_step(&mut self) {
        if self.ends.last().copied().unwrap_or(0) < self.all.len() {
            self.ends.push(self.all.len());
        }
    }

    /// Plans the run for a device of the given alignment. If it ends in steps that take and free
    /// in the same order, the plan repeats the largest of them for ever; if not, it just ends.
    pub fn plan(&self, alignment: u64, solver: Solver<'_>) -> Result<Plan, PlanError> {
        let mut starts: Vec<usize> = [0].into_iter().chain(self.ends.iter().copied()).collect();
        let mut steps = starts.windows(2).rev().map(|pair| self.step(pair[0]..pair[1]));
        let mut widest = steps.next().unwrap_or_default();
        let repeats = steps.take_while(|step| widest.widen(step).is_some()).count();
        if repeats == 0 {
            if starts.last() != Some(&self.all.len()) {
                starts.push(self.all.len());
            }
            return Plan::solve(self.all.0.clone(), starts, alignment, solver);
        }
        starts.truncate(starts.len() - 1 - repeats);
        let start = starts.last().copied().unwrap_or(0);
        let end = start + widest.len();
        let before = self.all.0[..start].iter().map(|&entry| Entry {
            until: entry.until.filter(|&until| (until as usize) < end),
            ..entry
        });
        let repeated = widest
            .0
            .into_iter()
            .map(|entry| Entry { until: entry.until.map(|until| until + start as u32), ..entry });
        Plan::solve(before.chain(repeated).collect(), starts, alignment, solver)
    }

    fn step(&self, range: Range<usize>) -> Step {
        let start = range.start as u32;
        let rebased = range.map(|index| {
            let entry = self.all.0[index];
            Entry { until: entry.until.filter(|_| self.local[index]).map(|u| u - start), ..entry }
        });
        Step(rebased.collect())
    }
}

//! Recording steps, noticing when they repeat, and deciding what to do at the end of each.

use std::ops::Range;
use std::sync::Arc;

use millpond_alloc_core::PlanExit;
use millpond_alloc_plan::{Plan, Step};

use super::{Course, Planned};
use crate::placement::{Lane, Piece, Slot, Want};

/// A longer step is not planned, which bounds the recording.
const MAX_REQUESTS: usize = 1 << 17;

/// The same until a step is first marked. That one is mostly set-up, and may never end.
const MAX_FIRST_REQUESTS: usize = 1 << 10;

/// Steps in a row that may leave the plan before we start to rest between tries.
const PATIENCE: u32 = 2;
const LONGEST_REST: u32 = 64;

/// What the engine should do before the next step.
#[derive(Debug)]
pub(crate) enum Next {
    Nothing,
    /// Go back on the plan that we have.
    Arm,
    Solve(Step),
}

/// A replaced plan, with its step, its course, and why it was left.
#[derive(Debug)]
pub(crate) struct Former(Arc<Plan>, usize, Course, Option<PlanExit>);

/// The lane that leads a majority vote among a step's unplanned requests, and by how much.
#[derive(Clone, Copy, Debug)]
struct Leader(Lane, u32);

/// The leader before any vote. A tie has no lead either.
const NOBODY: Lane = Lane::MAX;

impl Default for Leader {
    fn default() -> Self {
        Self(NOBODY, 0)
    }
}

#[derive(Debug, Default)]
pub(super) struct Learner {
    recording: Step,
    has_steps: bool,
    /// The slot of each recorded request while its block is live, and the way back.
    slots: Vec<Option<Slot>>,
    index_of: Vec<u32>,
    /// The last step that was unlike the planned one.
    previous: Step,
    /// The largest of the steps that the plan is for.
    widest: Step,
    /// Whether `widest` has outgrown the plan.
    stale: bool,
    /// Whether those steps differed in their sizes.
    pub(super) varies: bool,
    /// Tries in a row that did not pay, and steps to sit out before the next.
    strikes: u32,
    rest: u32,
    leader: Leader,
}

impl Learner {
    fn max_requests(&self) -> usize {
        if self.has_steps { MAX_REQUESTS } else { MAX_FIRST_REQUESTS }
    }

    #[inline]
    pub(super) fn vote(&mut self, lane: Lane) {
        self.leader = match self.leader {
            Leader(leader, lead) if leader == lane => Leader(lane, lead.saturating_add(1)),
            Leader(_, 0) => Leader(lane, 1),
            Leader(leader, lead) => Leader(leader, lead - 1),
        };
    }

    #[inline]
    pub(super) fn allocated(&mut self, slot: Slot, want: Want) {
        if self.recording.len() <= self.max_requests() {
            let index = self.recording.allocate(want.size, want.align);
            self.slots.push(None);
            self.watch(slot, index);
        }
    }

    #[inline]
    fn watch(&mut self, slot: Slot, index: usize) {
        self.slots[index] = Some(slot);
        if self.index_of.len() <= slot as usize {
            self.index_of.resize(slot as usize + 1, 0);
        }
        self.index_of[slot as usize] = index as u32;
    }

    #[inline]
    pub(super) fn freed(&mut self, slot: Slot) {
        if let Some(&index) = self.index_of.get(slot as usize)
            && let Some(watched) = self.slots.get_mut(index as usize)
            && watched.take_if(|watched| *watched == slot).is_some()
        {
            self.recording.free_before(index as usize, self.recording.len());
        }
    }

    pub(super) fn discard_step(&mut self) -> Step {
        self.slots.clear();
        std::mem::take(&mut self.recording)
    }

    /// Starts the recording with the part of a step that followed the plan.
    pub(super) fn take_over(&mut self, plan: &Plan, done: Range<usize>, live: &[(Piece, u32)]) {
        self.slots.resize(done.len(), None);
        for &(piece, index) in live.iter().filter(|(_, index)| done.contains(&(*index as usize))) {
            self.watch(piece.slot, index as usize - done.start);
        }
        for entry in &plan.entries()[done.clone()] {
            let index = self.recording.allocate(entry.size, entry.align);
            if let Some(until) =
                entry.until.filter(|_| self.slots[index].is_none() && entry.place.is_some())
            {
                self.recording.free_before(index, (until as usize).min(done.end) - done.start);
            }
        }
        self.strike();
    }

    fn strike(&mut self) {
        self.strikes = self.strikes.saturating_add(1);
        if let Some(excess) = self.strikes.checked_sub(PATIENCE + 1) {
            self.rest = 2u32.saturating_pow(excess).min(LONGEST_REST);
        }
    }

    /// Takes in a finished step, and returns whether the plan should be made afresh.
    fn absorb(&mut self, mut step: Step) -> bool {
        if step.is_empty() || step.len() > self.max_requests() {
            self.previous = Step::default();
        } else if let Some(grew) = self.widest.widen(&step) {
            self.stale |= grew;
            self.varies |= grew;
            self.previous = Step::default();
        } else if let (varies, Some(_)) = (step != self.previous, step.widen(&self.previous)) {
            (self.widest, self.stale, self.varies) = (step, true, varies);
        } else {
            self.previous = step;
        }
        self.has_steps = true;
        self.stale
    }
}

impl Planned {
    pub(crate) fn end_step(&mut self) -> Next {
        let Leader(leader, lead) = std::mem::take(&mut self.learner.leader);
        if let Some(plan) = self.plan.clone().filter(|_| self.on_plan) {
            let (this, next) = (plan.step(self.step), plan.step(self.step + 1));
            if self.course.position() == this.start && lead == 0 {
                return Next::Nothing;
            }
            match self.course.advance(next.clone()) {
                Ok(()) if !next.is_empty() => {
                    (self.step, self.learner.strikes) = (self.step + 1, 0);
                    // Odd steps with planned ones between them are not a changed program.
                    self.learner.previous = Step::default();
                    return Next::Nothing;
                }
                Ok(()) => {
                    self.leave(PlanExit::Finished);
                    self.set_plan(None);
                }
                Err(why) => drop(self.leave(why)),
            }
        }
        let step = self.learner.discard_step();
        if step.is_empty() && leader == NOBODY {
            return Next::Nothing;
        }
        self.step += 1;
        // The vote sees only unplanned requests, so it takes a clear lead to move the plan.
        if leader != self.lane && lead as usize > step.len() {
            self.lane = leader;
            self.give_up();
            return Next::Nothing;
        }
        let stale = self.learner.absorb(step);
        if self.learner.rest > 0 {
            self.learner.rest -= 1;
            Next::Nothing
        } else if stale {
            self.learner.stale = false;
            Next::Solve(self.learner.widest.clone())
        } else if self.plan.is_some() {
            Next::Arm
        } else {
            Next::Nothing
        }
    }

    /// Whether this step's requests could go into a plan. With no plan to widen, only the last
    /// two steps of a rest can.
    #[inline]
    pub(super) fn is_recording(&self) -> bool {
        !self.on_plan && (self.learner.rest <= 1 || self.plan.is_some())
    }

    /// Whether the plan is for steps of differing sizes.
    pub(crate) fn varies(&self) -> bool {
        self.learner.varies
    }

    /// Replaces the plan, which we must be off. Returns the old one if only the last step left it.
    pub(crate) fn replace_plan(&mut self, plan: Option<Plan>) -> Option<Former> {
        let old = self.plan.take().filter(|_| self.learner.strikes == 1);
        let course = std::mem::take(&mut self.course);
        let former = old.map(|old| Former(old, self.step, course, self.last_exit));
        self.set_plan(plan);
        former
    }

    /// Rejects the new plan in favour of the one that it replaced.
    pub(crate) fn fall_back(&mut self, Former(plan, step, course, exit): Former) {
        self.reject();
        (self.plan, self.step, self.course, self.last_exit) = (Some(plan), step, course, exit);
    }

    fn set_plan(&mut self, plan: Option<Plan>) {
        (self.plan, self.step, self.course) = (plan.map(Arc::new), 0, Course::default());
    }

    /// Whether the plan can start in new memory: one that covers set-up can do so only then.
    pub(crate) fn can_move(&self, plan: &Plan) -> bool {
        plan.step(self.step).start == 0
    }

    /// Forgets the plan and the steps that it came from, so that learning starts again.
    pub(crate) fn give_up(&mut self) {
        self.set_plan(None);
        (self.learner.widest, self.learner.stale) = (Step::default(), false);
    }

    /// Gives up a plan that would cost more memory than best fit, or cannot have it.
    pub(crate) fn reject(&mut self) {
        self.last_exit = Some(PlanExit::DoesNotPay);
        self.give_up();
        self.learner.strike();
    }
}

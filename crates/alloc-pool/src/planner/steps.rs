//! What happens between steps: keeping the plan, making another, and whether that pays.

use std::sync::Arc;

use millpond_alloc_core::{Facts, PlanExit, Stats};
use millpond_alloc_plan::{Plan, Solver, Step};

use super::learn::NOBODY;
use super::{Next, Planner, Schedule};
use crate::piece::{List, Piece, SPARE, Want};
use crate::placement::Placement;

/// How much more than it has ever needed a pool may reserve for the sake of a plan: 1 in 200.
const ALLOWANCE: u64 = 200;

/// Buffers placed, over all tries, when a plan is learnt. It takes a few tenths of a second.
const LEARNING_WORK: u64 = 200_000;

/// A replaced plan, with its step, its schedule, and why it was left.
#[derive(Debug)]
pub(super) struct Former(Arc<Plan>, usize, Schedule, Option<PlanExit>);

/// What it takes to go on the plan.
#[derive(Debug)]
pub(crate) enum Start {
    /// Nothing more. This is whether the plan is worth keeping.
    Settled(bool),
    /// An arena for each of these, in order.
    Needs(Vec<Want>),
}

/// This is slow, so no lock may be held.
pub(crate) fn solve(step: &Step, facts: &Facts) -> Option<Plan> {
    let solver = Solver::new().work(LEARNING_WORK).max_region(facts.max_region);
    step.plan(facts.alignment, solver).ok().filter(|plan| plan.size() > 0)
}

impl Planner {
    /// Unless nothing is to be done, the caller goes on until [`conclude`](Self::conclude).
    pub(crate) fn end_step(&mut self, stats: &Stats) -> Next {
        // Another thread is ending a step too, and will decide for both.
        if self.starting {
            return Next::Nothing;
        }
        self.fit.tick();
        let next = self.decide(self.allowance(stats));
        self.is_untouched = false;
        self.starting = !matches!(next, Next::Nothing);
        self.given &= !self.starting;
        next
    }

    fn decide(&mut self, allowance: u64) -> Next {
        let (leader, lead) = self.learner.count_votes();
        // A plan would keep its memory all through the step from streams that could share it. One
        // that was given has no budget, and stays.
        let is_shared = std::mem::take(&mut self.elsewhere) > allowance;
        if is_shared && self.budget.is_some() && self.plan.is_some() {
            self.leave(PlanExit::DoesNotPay);
            self.last_exit = Some(PlanExit::DoesNotPay);
            self.give_up();
        }
        if let Some(plan) = self.plan.clone().filter(|_| self.on_plan) {
            let (this, next) = (plan.step(self.step), plan.step(self.step + 1));
            if self.schedule.position() == this.start && lead == 0 {
                return Next::Nothing;
            }
            match self.schedule.advance(next.clone()) {
                Ok(()) if !next.is_empty() => {
                    self.step += 1;
                    self.learner.followed();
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
        if leader != self.list && lead as usize > step.len() {
            self.list = leader;
            self.give_up();
            return Next::Nothing;
        }
        if is_shared && self.plan.is_none() {
            self.learner.sit_out();
            return Next::Nothing;
        }
        match self.learner.absorb(step) {
            Next::Resume if self.plan.is_none() => Next::Nothing,
            next => next,
        }
    }

    /// Replaces the plan, which we must be off. One large step must not cost us a plan that serves
    /// all the others, so the old one is kept in reserve if only the last step left it.
    pub(crate) fn replace_plan(&mut self, plan: Option<Plan>) {
        let old = self.plan.take().filter(|_| self.learner.left_once());
        let schedule = std::mem::take(&mut self.schedule);
        self.former = old.map(|old| Former(old, self.step, schedule, self.last_exit));
        self.set_plan(plan);
    }

    /// Goes back on the plan where it lay, or says what else it needs.
    pub(crate) fn prepare(&mut self, stats: &Stats, over_limit: bool, can_release: bool) -> Start {
        let Some(plan) = self.plan() else { return Start::Settled(false) };
        // Between steps all of a plan's memory is idle.
        if over_limit || stats.max_cached.is_some_and(|cap| plan.size() > cap) {
            return Start::Settled(false);
        }
        if !can_release || self.resume_in_place(&plan) {
            return Start::Settled(true);
        }
        // A plan that covers set-up can start in new memory only then.
        if plan.step(self.step).start != 0 || !(self.given || self.can_afford(&plan, stats)) {
            return Start::Settled(false);
        }
        let align = plan.entries().iter().map(|entry| entry.align).max();
        let align = align.filter(|&align| align > self.fit.round(1)).unwrap_or(1);
        let want = |&size| Want { size: self.fit.round(size), align, list: self.list };
        Start::Needs(plan.regions().iter().map(want).collect())
    }

    pub(crate) fn list(&self) -> List {
        self.list
    }

    /// Keeps a taken piece for the plan's next region. [`leave`](Self::leave) frees them all.
    pub(crate) fn add_arena(&mut self, arena: Piece) {
        self.arenas.push(arena);
    }

    pub(crate) fn arena_count(&self) -> usize {
        self.arenas.len()
    }

    /// Goes on the plan in new memory, if each of its regions still has an arena: whatever would
    /// end a running plan may have come in between. Returns whether it did.
    pub(crate) fn start(&mut self, can_release: bool) -> bool {
        let Some(plan) =
            self.plan().filter(|plan| can_release && self.arenas.len() == plan.regions().len())
        else {
            self.leave(PlanExit::MemoryNeeded);
            return false;
        };
        let arenas = std::mem::take(&mut self.arenas);
        self.schedule = Schedule::new(&plan, &arenas);
        self.resume(&plan, arenas);
        true
    }

    /// The list whose idle memory a plan that has just started makes needless, if any. Fixed
    /// regions stay where steps vary, for the next larger one, and stitching leaves too little
    /// to be worth a wait.
    pub(crate) fn leftovers(&self) -> Option<List> {
        let fixed = self.fit.page().is_none();
        (self.moves_pages() || fixed && !self.learner.varies()).then_some(self.list)
    }

    /// Notes what the pool reserves, now that the leftovers are gone.
    pub(crate) fn lower_ceiling(&mut self, reserved: u64) {
        if !self.given && self.moves_pages() {
            self.ceiling = Some(reserved);
        }
    }

    /// Ends a try at starting, and returns false if the former plan should be tried next. A plan
    /// that is not `kept` would cost more memory than best fit, or cannot have it.
    pub(crate) fn conclude(&mut self, kept: bool) -> bool {
        let former = self.former.take();
        if !kept {
            self.last_exit = Some(PlanExit::DoesNotPay);
            self.give_up();
            self.learner.strike();
            if let Some(Former(plan, step, schedule, exit)) = former {
                (self.plan, self.step, self.schedule, self.last_exit) =
                    (Some(plan), step, schedule, exit);
                return false;
            }
        }
        (self.starting, self.given) = (false, false);
        true
    }

    /// Goes back on the plan where it was, if all the bytes that it still needs are free.
    fn resume_in_place(&mut self, plan: &Plan) -> bool {
        let start = plan.step(self.step).start;
        // A region may have gone, and left its index to one at another address.
        let aligned = |(region, offset, align)| self.fit.is_aligned(region, offset, align);
        if !self.schedule.places_from(start).all(aligned) {
            return false;
        }
        let needed = self.schedule.bytes_of(start..plan.entries().len());
        let arenas = needed.and_then(|needed| self.fit.take_exactly(&needed, self.list));
        arenas.map(|arenas| self.resume(plan, arenas)).is_some()
    }

    fn resume(&mut self, plan: &Plan, arenas: Vec<Piece>) {
        self.schedule.restart(plan.step(self.step));
        self.learner.discard_step();
        (self.arenas, self.on_plan, self.is_untouched) = (arenas, true, false);
        self.fit.tick();
    }

    /// Whether a perfect plan for `step` would be affordable. Solving takes far longer than asking.
    pub(crate) fn could_pay(&self, step: &Step, stats: &Stats) -> bool {
        self.budget_for(step.peak(), step.kept(), stats).is_some()
    }

    /// Whether a plan fits in what best fit has needed. If so, sets the bounds that keep it there.
    fn can_afford(&mut self, plan: &Plan, stats: &Stats) -> bool {
        let kept = plan.entries().iter().filter(|e| e.place.is_none()).map(|e| e.size).sum();
        let Some(budget) = self.budget_for(plan.size(), kept, stats) else { return false };
        (self.budget, self.ceiling) = (Some(budget), self.moves_pages().then_some(stats.reserved));
        true
    }

    /// The most that the pool may reserve, if a plan of `size` bytes fits in that. Each step leaves
    /// `kept` bytes live.
    fn budget_for(&self, size: u64, kept: u64, stats: &Stats) -> Option<u64> {
        let (page, varies) = (self.fit.page(), self.learner.varies());
        let budget = stats.peak_reserved + self.allowance(stats);
        // Large blocks that outlive each step and change size, as a key-value cache does, pack well
        // only if they can use the step's memory too.
        if varies && kept > size / 4 {
            return None;
        }
        // Fixed regions that were cut to one plan would be of no use to a larger step.
        let may_reshape = page.is_some() || !varies;
        let idle = self.fit.idle_bytes(&|list| list == self.list || list == SPARE);
        let in_a_hole = self.fit.largest_free(self.list) >= size;
        (in_a_hole || may_reshape && stats.reserved.saturating_sub(idle) + size <= budget)
            .then_some(budget)
    }

    fn allowance(&self, stats: &Stats) -> u64 {
        (stats.peak_reserved / ALLOWANCE).max(self.fit.page().unwrap_or(0))
    }

    fn moves_pages(&self) -> bool {
        self.fit.page().is_some() && !self.fit.is_stitching()
    }

    fn set_plan(&mut self, plan: Option<Plan>) {
        (self.plan, self.step, self.schedule) = (plan.map(Arc::new), 0, Schedule::default());
    }

    fn give_up(&mut self) {
        self.set_plan(None);
        self.learner.forget();
    }
}

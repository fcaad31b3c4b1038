//! Making a plan at the end of a step, and getting memory for it.

use std::sync::Arc;

use millpond_alloc_core::{PlanExit, Result, Stats, Stream};
use millpond_alloc_plan::{Plan, Solver, Step};

use super::Engine;
use super::ladder::Attempt;
use super::lanes::SPARE;
use super::pending::Then;
use super::serve::Fresh;
use super::state::State;
use crate::placement::{Lane, Placement, Want};
use crate::planned::{Former, Next};

/// How much more than it has ever needed a pool may reserve for the sake of a plan: 1 in 200.
const ALLOWANCE: u64 = 200;

/// Buffers placed, over all tries, when a plan is learnt. It takes a few tenths of a second.
const LEARNING_WORK: u64 = 200_000;

impl<P: Placement> Engine<P> {
    pub(crate) fn current_plan(&self) -> Option<Arc<Plan>> {
        self.state().placement.planned()?.plan()
    }

    pub(super) fn turn_step(&self) {
        let mut state = self.state();
        let Some(planned) = state.placement.planned() else { return };
        // Another thread is ending a step too, and will decide for both.
        let next = if planned.arming { Next::Nothing } else { planned.end_step() };
        if matches!(next, Next::Nothing) {
            drop(state);
            return self.evict_if_needed();
        }
        planned.arming = true;
        drop(state);
        let Next::Solve(step) = next else { return self.arm(false, None) };
        let plan = self.solve(&step);
        let former = self.state().placement.planned().and_then(|p| p.replace_plan(plan));
        self.arm(false, former);
    }

    /// Starts a plan that was made ahead, when the first request comes.
    pub(super) fn start_plan(&self, stream: Stream) {
        let mut state = self.state();
        let lane = state.lanes.of(stream, false);
        let Some(planned) = state.placement.planned() else { return };
        if planned.starts_with(lane) {
            planned.arming = true;
            drop(state);
            self.arm(true, None);
        }
    }

    fn solve(&self, step: &Step) -> Option<Plan> {
        let solver = Solver::new().work(LEARNING_WORK).max_region(self.facts.max_region);
        step.plan(self.facts.alignment, solver).ok().filter(|plan| plan.size() > 0)
    }

    fn arm(&self, given: bool, former: Option<Former>) {
        // A plan is only ever a help. Whatever keeps it from its memory will be reported to a
        // request that it also affects.
        let mut armed = self.try_arm(given).unwrap_or(false);
        // One large step must not cost us a plan that serves all the others.
        if !armed && let Some(former) = former {
            if let Some(planned) = self.state().placement.planned() {
                planned.fall_back(former);
            }
            armed = self.try_arm(given).unwrap_or(false);
        }
        if let Some(planned) = self.state().placement.planned() {
            planned.arming = false;
            if !armed {
                planned.reject();
            }
        }
        self.evict_if_needed();
    }

    /// Returns whether the plan is worth keeping.
    fn try_arm(&self, given: bool) -> Result<bool> {
        let mut state = self.state();
        let (calm, max_cached, over) = (state.is_calm(), state.max_cached, state.over_limit() > 0);
        let Some(planned) = state.placement.planned() else { return Ok(false) };
        let (Some(plan), lane) = (planned.plan(), planned.lane()) else { return Ok(false) };
        // Between steps all of a plan's memory is idle.
        if over || max_cached.is_some_and(|cap| plan.size() > cap) {
            return Ok(false);
        }
        if !calm || planned.rearm(&plan) {
            return Ok(true);
        }
        if !planned.can_move(&plan) || !(given || state.can_afford(&plan, lane)) {
            return Ok(false);
        }
        drop(state);

        let taken = self.take_regions(&plan, lane);
        let mut state = self.state();
        let calm = state.is_calm();
        let Some(planned) = state.placement.planned() else { return Ok(false) };
        // Whatever would end a running plan may have come in between, and taken its regions.
        if !calm || planned.host_count() < plan.regions().len() {
            planned.leave(PlanExit::MemoryNeeded);
            return taken.map(|()| !calm);
        }
        planned.arm(&plan);
        drop(state);
        // The plan is on, and memory that could not be given back is only cached.
        let _ = self.release_leftovers(lane, given);
        Ok(true)
    }

    /// Gives the plan a host for each region, and stops early if it cannot have or keep one.
    fn take_regions(&self, plan: &Plan, lane: Lane) -> Result<()> {
        let align = plan.entries().iter().map(|entry| entry.align).max().unwrap_or(1);
        for (index, &size) in plan.regions().iter().enumerate() {
            let (want, mut shed) = (Want { size: self.facts.padded(size)?, align, lane }, false);
            self.try_each_step(&mut |turn, _| {
                let mut state = self.state();
                let intact = state.placement.planned().is_some_and(|p| p.host_count() == index);
                if !intact || !state.lanes.is_cached(lane) || state.frozen {
                    return Ok(Attempt::Hopeless);
                }
                let cached = state
                    .placement
                    .take(want)
                    .or_else(|| state.placement.take(Want { lane: SPARE, ..want }));
                let host = self.supply(turn, state, want, cached, &mut shed, &mut Fresh::new())?;
                // Within the turn, so that `verify` and requests that run short always find it.
                Ok(host.map(|host| self.state().placement.planned().map(|p| p.add_host(host))))
            })?;
            if self.state().placement.planned().is_none_or(|p| p.host_count() <= index) {
                break;
            }
        }
        Ok(())
    }

    /// Gives back what best fit needed and the plan does not.
    fn release_leftovers(&self, lane: Lane, given: bool) -> Result<()> {
        let turn = self.turn();
        let mut state = self.state();
        let own = state.lanes.stream(lane);
        let varies = state.placement.planned().is_some_and(|planned| planned.varies());
        let idle = match state.is_paged() || !varies {
            true => state.withdraw_idle(u64::MAX, |stream| stream.is_none() || stream == own),
            false => Vec::new(),
        };
        drop(state);
        let fences = self.settle(&turn, idle, Then::Release)?;
        drop(turn);
        fences.into_iter().try_for_each(|fence| self.wait(fence).map(drop))?;
        self.reclaim(&self.turn())?;
        let mut state = self.state();
        if !given && state.is_paged() {
            state.ceiling = state.books.reserved();
        }
        Ok(())
    }
}

impl<P: Placement> State<P> {
    /// Whether a plan fits in what best fit has needed. If so, sets the bounds that keep it there.
    fn can_afford(&mut self, plan: &Plan, lane: Lane) -> bool {
        let (peak, reserved) = (self.books.stats().peak_reserved, self.books.reserved());
        let page = self.placement.ranges().and_then(|ranges| ranges.page());
        let idle = self
            .placement
            .ranges()
            .map_or(0, |ranges| ranges.idle_of(lane) + ranges.idle_of(SPARE));
        let budget = peak + (peak / ALLOWANCE).max(page.unwrap_or(0));
        let varies = self.placement.planned().is_some_and(|planned| planned.varies());
        let kept: u64 = plan.entries().iter().filter(|e| e.place.is_none()).map(|e| e.size).sum();
        // Large blocks that outlive each step and change size, as a key-value cache does, pack well
        // only if they can use the step's memory too.
        if varies && kept > plan.size() / 4 {
            return false;
        }
        // Fixed regions that were cut to one plan would be of no use to a larger step.
        let may_reshape = page.is_some() || !varies;
        let in_a_hole = self.placement.survey(lane).largest >= plan.size();
        if !(in_a_hole || may_reshape && reserved - idle + plan.size() <= budget) {
            return false;
        }
        if let Some(planned) = self.placement.planned() {
            planned.budget = budget;
        }
        if page.is_some() {
            self.ceiling = reserved;
        }
        true
    }

    /// Yields something of planning's to a request that lacks `bytes`: the ceiling, while that
    /// keeps the plan worth having, or else the plan. Returns whether there was anything.
    pub(super) fn relent(&mut self, bytes: u64) -> bool {
        let raised = self.books.reserved().saturating_add(bytes);
        let too_dear = self
            .placement
            .planned()
            .is_some_and(|planned| planned.is_on_plan() && raised > planned.budget);
        if self.ceiling < raised && !too_dear {
            self.ceiling = raised;
            return true;
        }
        self.leave_plan(PlanExit::MemoryNeeded)
    }

    pub(super) fn add_plan_stats(&mut self, stats: &mut Stats) {
        if let Some(planned) = self.placement.planned() {
            (stats.planned, stats.plan_exit) = (planned.served, planned.last_exit);
        }
    }

    pub(super) fn reset_planning(&mut self) {
        self.ceiling = u64::MAX;
        if let Some(planned) = self.placement.planned() {
            (planned.served, planned.last_exit) = (0, None);
        }
    }

    pub(super) fn leave_plan(&mut self, why: PlanExit) -> bool {
        self.placement.planned().is_some_and(|planned| planned.leave(why))
    }
}

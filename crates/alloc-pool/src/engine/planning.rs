//! Making a plan at the end of a step, and getting memory for it.

use std::sync::Arc;

use millpond_alloc_core::{Allocator, Result};
use millpond_alloc_plan::{Plan, Step};

use super::supply::Tries;
use super::{Engine, Settings, State};
use crate::attempt::Attempt;
use crate::piece::{Sources, Want};
use crate::placement::Placement;
use crate::planner::{Next, Planner, Start, solve};

impl Engine<Planner> {
    pub(crate) fn planned(settings: Settings, planner: Planner) -> Self {
        let mut engine = Self::new(settings, planner, ());
        (engine.on_step, engine.on_start) = (Self::plan_next_step, Self::start_plan);
        engine
    }

    pub(crate) fn plan(&self) -> Option<Arc<Plan>> {
        self.state().placement.plan()
    }

    fn plan_next_step(&self) {
        let mut state = self.state();
        let totals = self.totals(&state);
        let next = state.placement.end_step(&totals);
        if matches!(next, Next::Nothing) {
            drop(state);
            return self.evict_if_needed();
        }
        let State { placement, lists, .. } = &mut *state;
        if lists.has_several() && lists.stream(placement.list()).is_some() {
            lists.adopt(placement, placement.list());
        }
        let could_pay = |step: &Step| state.placement.could_pay(step, &totals);
        let is_worth_solving = matches!(&next, Next::Solve(step) if could_pay(step));
        drop(state);
        if let Next::Solve(step) = &next {
            let plan = is_worth_solving.then(|| solve(step, &self.settings.facts)).flatten();
            self.state().placement.replace_plan(plan);
        }
        self.start_plan();
    }

    /// A plan is only ever a help. Whatever keeps it from its memory will be reported to a
    /// request that it also affects.
    fn start_plan(&self) {
        loop {
            let kept = self.try_start().unwrap_or(false);
            if self.state().placement.conclude(kept) {
                return self.evict_if_needed();
            }
        }
    }

    /// Returns whether the plan is worth keeping.
    fn try_start(&self) -> Result<bool> {
        let mut state = self.state();
        let (totals, over) = (self.totals(&state), self.over_limit() > 0);
        let wants = match state.placement.prepare(&totals, over, self.deferred.can_hit()) {
            Start::Settled(kept) => return Ok(kept),
            Start::Needs(wants) => wants,
        };
        drop(state);
        let taken = (0..).zip(wants).try_for_each(|(index, want)| self.take_arena(index, want));
        let mut state = self.state();
        let can_release = self.deferred.can_hit();
        if !state.placement.start(can_release) {
            return taken.map(|()| !can_release);
        }
        // What best fit needed and the plan does not goes back, or else stays cached.
        let busy = state.placement.leftovers().and_then(|list| self.release_idle(&mut state, list));
        drop(state);
        let waited = self.deferred.wait_for_streams(&**self.backend(), |s| Some(s) == busy);
        if waited.and_then(|()| self.collect().map(drop)).is_ok() {
            self.state().placement.lower_ceiling(self.memory.usage().reserved());
        }
        Ok(true)
    }

    /// Does nothing once the plan has failed to get an arena, or has lost those that it had.
    fn take_arena(&self, index: usize, want: Want) -> Result<()> {
        let (from, mut tries) = (Sources::of(want.list), Tries::default());
        tries.is_arena = true;
        self.try_each_step(&mut |device, _| {
            let mut guard = self.state();
            let State { placement: planner, lists, .. } = &mut *guard;
            if planner.arena_count() != index
                || !lists.is_cached(want.list)
                || self.check_thawed().is_err()
            {
                return Ok(Attempt::Hopeless);
            }
            let cached = planner.take(want).or_else(|| planner.borrow(want, from));
            drop(guard);
            let arena = self.supply(device, (want, from), cached, &mut tries)?;
            // Under the guard, so that `verify` and requests that run short always find it.
            Ok(arena.map(|arena| self.state().placement.add_arena(arena)))
        })
        .map(drop)
    }
}

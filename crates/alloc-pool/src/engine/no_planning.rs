//! What the engine calls in a build with no planned pool.

use millpond_alloc_core::{PlanExit, Stats, Stream};

use super::Engine;
use super::state::State;
use crate::placement::Placement;

impl<P: Placement> Engine<P> {
    pub(super) fn turn_step(&self) {}

    pub(super) fn start_plan(&self, _: Stream) {}
}

impl<P: Placement> State<P> {
    pub(super) fn relent(&mut self, _: u64) -> bool {
        false
    }

    pub(super) fn add_plan_stats(&mut self, _: &mut Stats) {}

    pub(super) fn reset_planning(&mut self) {}

    pub(super) fn leave_plan(&mut self, _: PlanExit) -> bool {
        false
    }
}

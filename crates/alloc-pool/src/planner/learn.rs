//! Recording steps, and noticing when they repeat.

use std::ops::Range;

use millpond_alloc_plan::{Plan, Step};

use crate::piece::{List, Piece, Slot, Want};

/// A longer step is not planned, which bounds the recording.
const MAX_REQUESTS: usize = 1 << 17;

/// The same until a step is first marked. That one is mostly set-up, and may never end.
const MAX_FIRST_REQUESTS: usize = 1 << 10;

/// Steps in a row that may leave the plan before we start to rest between tries.
const PATIENCE: u32 = 2;
const LONGEST_REST: u32 = 64;

/// What should happen before the next step.
#[derive(Debug)]
pub(crate) enum Next {
    Nothing,
    /// Go back on the plan that we have.
    Resume,
    Solve(Step),
}

/// The list that leads a majority vote among a step's unplanned requests, and by how much.
#[derive(Clone, Copy, Debug)]
struct Leader(List, u32);

/// The leader before any vote. A tie has no lead either.
pub(super) const NOBODY: List = List::MAX;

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
    varies: bool,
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
    pub(super) fn vote(&mut self, list: List) {
        self.leader = match self.leader {
            Leader(leader, lead) if leader == list => Leader(list, lead.saturating_add(1)),
            Leader(_, 0) => Leader(list, 1),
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

    pub(super) fn strike(&mut self) {
        self.strikes = self.strikes.saturating_add(1);
        if let Some(excess) = self.strikes.checked_sub(PATIENCE + 1) {
            self.rest = 2u32.saturating_pow(excess).min(LONGEST_REST);
        }
    }

    /// Drops a step that is not to be planned, and records none until the one after the next.
    pub(super) fn sit_out(&mut self) {
        (self.previous, self.has_steps, self.rest) = (Step::default(), true, self.rest.max(2));
    }

    /// Ends the vote, and returns the list that leads it and by how much.
    pub(super) fn count_votes(&mut self) -> (List, u32) {
        let Leader(leader, lead) = std::mem::take(&mut self.leader);
        (leader, lead)
    }

    /// A step followed the plan. Odd steps with such steps between them are not a changed program.
    pub(super) fn followed(&mut self) {
        (self.strikes, self.previous) = (0, Step::default());
    }

    /// Whether the last step is the only one in a row that left the plan.
    pub(super) fn left_once(&self) -> bool {
        self.strikes == 1
    }

    /// Whether the plan is for steps of differing sizes.
    pub(super) fn varies(&self) -> bool {
        self.varies
    }

    /// Whether this is one of the last two steps of a rest, or no rest is on.
    #[inline]
    pub(super) fn is_awake(&self) -> bool {
        self.rest <= 1
    }

    /// Forgets the steps that the plan came from, so that learning starts again.
    pub(super) fn forget(&mut self) {
        (self.widest, self.stale) = (Step::default(), false);
    }

    /// Takes in a finished step, and says what should follow it.
    pub(super) fn absorb(&mut self, mut step: Step) -> Next {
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
        if self.rest > 0 {
            self.rest -= 1;
            Next::Nothing
        } else if std::mem::take(&mut self.stale) {
            Next::Solve(self.widest.clone())
        } else {
            Next::Resume
        }
    }
}

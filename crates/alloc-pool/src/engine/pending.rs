//! Memory that waits for fences, and what becomes of it when they pass.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use millpond_alloc_core::{Error, Fence, Result, Stream};

use super::lanes::{Home, MAIN, SPARE};
use super::state::State;
use super::{Engine, Turn};
use crate::placement::{Piece, Placement};

/// Pieces taken out of their lanes, each with the stream whose work may still touch it.
pub(super) type Withdrawn = Vec<(Piece, Option<Stream>)>;

/// Where memory goes once no work can touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Then {
    Reuse(Home),
    Spare,
    /// Back to the device. The pieces are idle.
    Release,
    /// Back to the device with its address range. The piece is a growable block, or empty.
    ReleaseRange,
}

#[derive(Debug)]
pub(super) struct Parked {
    pub(super) pieces: Vec<Piece>,
    pub(super) then: Then,
    /// Streams that may touch the pieces, and have no fence yet.
    pub(super) unfenced: Vec<Stream>,
    pub(super) fences: Vec<Fence>,
}

impl Parked {
    pub(super) fn new(pieces: Vec<Piece>, then: Then, unfenced: Vec<Stream>) -> Self {
        Self { pieces, then, unfenced, fences: Vec::new() }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.size).sum()
    }

    fn is_leaving(&self) -> bool {
        matches!(self.then, Then::Release | Then::ReleaseRange)
    }
}

#[derive(Debug, Default)]
pub(super) struct Pending {
    /// By the next fence that each waits for, and then by age.
    fenced: BTreeMap<(Fence, u64), Parked>,
    /// Those whose fences could not be recorded yet.
    unfenced: Vec<Parked>,
    /// Those that only wait to be released.
    pub(super) due: Vec<Parked>,
    clock: u64,
    /// Pending bytes that will go back to the device.
    pub(super) leaving: u64,
}

impl Pending {
    pub(super) fn all(&self) -> impl Iterator<Item = &Parked> {
        self.fenced.values().chain(&self.unfenced).chain(&self.due)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.all().map(Parked::bytes).sum()
    }

    /// For each stream, its earliest fence that frees `bytes`, or else its last; the best first.
    pub(super) fn fences_freeing(&self, bytes: u64) -> Vec<Fence> {
        let mut choices: Vec<(u64, u64, Fence)> = Vec::new();
        for (&(fence, age), parked) in &self.fenced {
            match choices.last_mut() {
                Some(choice) if choice.2.stream() == fence.stream() => {
                    if choice.0 < bytes {
                        *choice = (choice.0 + parked.bytes(), age, fence);
                    }
                }
                _ => choices.push((parked.bytes(), age, fence)),
            }
        }
        choices.sort_unstable_by_key(|&(freed, age, _)| (Reverse(freed.min(bytes)), age));
        choices.into_iter().map(|(.., fence)| fence).collect()
    }

    /// The last fence of each stream that anything waits for.
    pub(super) fn last_fences(&self) -> Vec<Fence> {
        let mut last = BTreeMap::new();
        for ((next, _), parked) in &self.fenced {
            for &fence in parked.fences.iter().chain([next]) {
                last.entry(fence.stream()).and_modify(|f| *f = fence.max(*f)).or_insert(fence);
            }
        }
        last.into_values().collect()
    }

    fn first_fence_from(&self, stream: Stream) -> Option<Fence> {
        self.fenced.range((Fence::new(stream, 0), 0)..).next().map(|(&(fence, _), _)| fence)
    }
}

impl<P: Placement> State<P> {
    /// Enters pieces in the books as pending. The caller passes them on to [`Engine::fence`].
    pub(super) fn book_pending(&mut self, parked: &Parked) {
        self.books.pending += parked.bytes();
        if parked.is_leaving() {
            self.pending.leaving += parked.bytes();
        }
    }

    /// Puts pending pieces where their remaining waits, if any, will be seen to.
    fn file_pending(&mut self, mut parked: Parked) {
        if !parked.unfenced.is_empty() {
            return self.pending.unfenced.push(parked);
        }
        if let Some(fence) = parked.fences.pop() {
            self.pending.clock += 1;
            self.pending.fenced.insert((fence, self.pending.clock), parked);
            return;
        }
        let lane = match parked.then {
            Then::Reuse(home) => self.lanes.of_home(home),
            Then::Spare => SPARE,
            Then::Release | Then::ReleaseRange => return self.pending.due.push(parked),
        };
        for piece in parked.pieces {
            self.books.pending -= self.placement.put(piece.slot, lane);
        }
    }

    fn pass(&mut self, fence: Fence) {
        let passed = self.pending.fenced.extract_if((fence, 0)..=(fence, u64::MAX), |_, _| true);
        for (_, parked) in passed.collect::<Vec<_>>() {
            self.file_pending(parked);
        }
    }
}

impl<P: Placement> Engine<P> {
    /// Records the fences that booked pieces lack, and files them. Returns the first fence that
    /// they wait for. If recording fails they stay pending, and it is tried again later.
    pub(super) fn fence(&self, mut parked: Parked) -> Result<Option<Fence>> {
        let mut failure = None;
        for stream in std::mem::take(&mut parked.unfenced) {
            match self.record(stream) {
                Ok(fence) => parked.fences.extend(fence),
                Err(error) => {
                    parked.unfenced.push(stream);
                    failure = failure.or((!matches!(error, Error::Recording(_))).then_some(error));
                }
            }
        }
        // `reclaim` visits streams in rising order, and fences are popped from the back.
        parked.fences.sort_unstable_by_key(|&fence| Reverse(fence));
        let first = parked.fences.last().copied();
        self.state().file_pending(parked);
        failure.map_or(Ok(first), Err)
    }

    /// Sends withdrawn pieces on their way, with one fence for each stream, and returns the fences.
    pub(super) fn settle(&self, turn: &Turn<'_>, all: Withdrawn, then: Then) -> Result<Vec<Fence>> {
        let mut by_stream = BTreeMap::<Option<Stream>, Vec<Piece>>::new();
        for (piece, stream) in all {
            by_stream.entry(stream).or_default().push(piece);
        }
        let fence = |(stream, pieces): (Option<Stream>, _)| {
            let parked = Parked::new(pieces, then, stream.into_iter().collect());
            self.state().book_pending(&parked);
            self.fence(parked)
        };
        // Every group is filed before any error is returned.
        let fenced: Vec<_> = by_stream.into_iter().map(fence).collect();
        self.release_due(turn)?;
        fenced.into_iter().filter_map(Result::transpose).collect()
    }

    /// Takes back all that the device has finished with. Never waits.
    pub(super) fn reclaim(&self, turn: &Turn<'_>) -> Result<()> {
        let unfenced = std::mem::take(&mut self.state().pending.unfenced);
        let fenced: Vec<_> = unfenced.into_iter().map(|parked| self.fence(parked)).collect();
        fenced.into_iter().try_for_each(|result| result.map(drop))?;

        let mut stream = Some(Stream::new(0));
        while let Some(fence) = stream.and_then(|s| self.state().pending.first_fence_from(s)) {
            match self.backend.poll(fence) {
                Ok(true) => self.state().pass(fence),
                Ok(false) | Err(Error::Recording(_)) => {
                    stream = fence.stream().id().checked_add(1).map(Stream::new);
                }
                Err(error) => return Err(error),
            }
        }
        self.close_finished_lanes();
        self.release_due(turn)
    }

    /// A finished stream will never reuse its cache, and no longer endangers it.
    fn close_finished_lanes(&self) {
        let state = self.state();
        let lanes = state.lanes.cached().filter(|&lane| lane != MAIN);
        let lanes: Vec<_> = lanes.filter_map(|l| Some((l, state.lanes.stream(l)?))).collect();
        let launched_on = state.captures.launched_on.clone();
        drop(state);
        for stream in launched_on.into_iter().filter(|&stream| self.backend.is_finished(stream)) {
            self.state().captures.launched_on.retain(|&other| other != stream);
        }
        for (lane, stream) in lanes {
            if self.backend.is_finished(stream) {
                // A thread's cache must not come back to a lane that has another use by then.
                let _recall = self.recall();
                let mut state = self.state();
                state.move_lane(lane, SPARE);
                state.lanes.close(lane);
            }
        }
    }
}

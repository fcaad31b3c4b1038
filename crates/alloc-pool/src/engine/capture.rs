//! Captures: keeping freed blocks untouched for as long as a graph may use them.

use std::sync::atomic::Ordering;

use millpond_alloc_core::{Block, CaptureId, Error, PlanExit, Result, Reuse, Stream};

use super::Engine;
use super::pending::{Parked, Then};
use super::state::State;
use crate::placement::{Lane, Placement};

#[derive(Clone, Copy, Debug)]
pub(super) struct Scope {
    id: CaptureId,
    stream: Stream,
    /// Blocks made and freed inside the scope.
    pub(super) lane: Lane,
}

#[derive(Debug, Default)]
pub(super) struct Captures {
    recording: Vec<Scope>,
    ended: Vec<(CaptureId, Stream)>,
    /// Other freed blocks, each with the captures that hold it.
    held: Vec<(Parked, Vec<CaptureId>)>,
    /// Other streams that dropped captures were launched on. A block that outlives its capture
    /// waits for them all, which spares us a record of every capture that there ever was.
    pub(super) launched_on: Vec<Stream>,
}

impl Captures {
    #[inline]
    pub(super) fn any_recording(&self) -> bool {
        !self.recording.is_empty()
    }

    pub(super) fn recording_on(&self, stream: Stream) -> Option<Scope> {
        self.recording.iter().find(|scope| scope.stream == stream).copied()
    }

    fn exists(&self, id: CaptureId) -> bool {
        self.recording.iter().any(|scope| scope.id == id)
            || self.ended.iter().any(|&(ended, _)| ended == id)
    }

    fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.recording.iter().map(|scope| scope.lane)
    }

    pub(super) fn parked(&self) -> impl Iterator<Item = &Parked> {
        self.held.iter().map(|(parked, _)| parked)
    }

    pub(super) fn held_blocks(&self, placement: &impl Placement) -> u64 {
        self.held.iter().map(|(parked, _)| parked.pieces.len() as u64).sum::<u64>()
            + self.lanes().map(|l| placement.free_pieces(l)).sum::<u64>()
    }

    pub(super) fn held_bytes(&self, placement: &impl Placement) -> u64 {
        let in_lanes = self.lanes().map(|lane| placement.survey(lane).bytes);
        in_lanes.chain(self.held.iter().map(|(parked, _)| parked.bytes())).sum()
    }
}

impl<P: Placement> State<P> {
    pub(super) fn join_capture(&self, block: &Block, stream: Stream) {
        if let Some(scope) = self.captures.recording_on(stream) {
            block.note_capture(scope.id);
        }
    }

    /// Keeps a freed block for those of `captures` that still exist, or else gives it back.
    pub(super) fn hold(
        &mut self,
        mut parked: Parked,
        mut captures: Vec<CaptureId>,
        made_inside: bool,
    ) -> Option<Parked> {
        let own_scope = self.captures.recording.iter().find(|scope| captures == [scope.id]);
        let reusable = made_inside && parked.unfenced.is_empty() && parked.fences.is_empty();
        let lane = own_scope.filter(|_| reusable).map(|scope| scope.lane);
        let dropped = |id: &mut CaptureId| !self.captures.exists(*id);
        if captures.extract_if(.., dropped).count() > 0 {
            add_streams(&mut parked.unfenced, &self.captures.launched_on);
        }
        if captures.is_empty() {
            return Some(parked);
        }
        self.books.held += parked.bytes();
        match (lane, &parked.pieces[..]) {
            (Some(lane), [piece]) => drop(self.placement.put(piece.slot, lane)),
            _ => self.captures.held.push((parked, captures)),
        }
        None
    }
}

impl<P: Placement> Engine<P> {
    pub(super) fn open_scope(&self, stream: Stream) -> Result<CaptureId> {
        let _recall = self.recall();
        self.state().leave_plan(PlanExit::OtherUse);
        // Nothing can be waited for inside the scope, so other streams' memory is made usable now.
        if self.facts.reuse == Reuse::SameStream {
            self.drain()?;
            self.gather(&self.turn(), 1)?;
        }
        self.drain()?;
        let _turn = self.turn();
        let mut state = self.state();
        if state.captures.recording_on(stream).is_some() {
            return Err(Error::Recording(stream));
        }
        state.leave_plan(PlanExit::OtherUse);
        let scope = Scope { id: CaptureId::unique(), stream, lane: state.lanes.open_for_capture() };
        state.captures.recording.push(scope);
        self.recording.store(true, Ordering::Release);
        Ok(scope.id)
    }

    pub(super) fn close_scope(&self, id: CaptureId) {
        let mut state = self.state();
        let Some(scope) = state.captures.recording.extract_if(.., |s| s.id == id).next() else {
            return;
        };
        state.captures.ended.push((id, scope.stream));
        let inside = state.placement.withdraw_lane(scope.lane);
        state.lanes.close(scope.lane);
        if !inside.is_empty() {
            let then = Then::Reuse(state.lanes.home(scope.stream, false));
            state.captures.held.push((Parked::new(inside, then, Vec::new()), vec![id]));
        }
        self.recording.store(state.captures.any_recording(), Ordering::Release);
        drop(state);
        self.catch_up();
    }

    pub(super) fn let_go(&self, id: CaptureId, streams: &[Stream]) {
        let mut state = self.state();
        let Some((_, own)) = state.captures.ended.extract_if(.., |e| e.0 == id).next() else {
            return;
        };
        let others: Vec<_> = streams.iter().copied().filter(|&s| s != own).collect();
        add_streams(&mut state.captures.launched_on, &others);
        for (parked, holders) in &mut state.captures.held {
            if holders.extract_if(.., |holder| *holder == id).count() > 0 {
                add_streams(&mut parked.unfenced, streams);
            }
        }
        let unheld = state.captures.held.extract_if(.., |(_, holders)| holders.is_empty());
        let freed: Vec<_> = unheld.map(|(parked, _)| parked).collect();
        for parked in &freed {
            state.books.held -= parked.bytes();
            state.book_pending(parked);
        }
        drop(state);
        for parked in freed {
            // As in a free: the bytes stay pending, and the next miss reports the error.
            let _ = self.fence(parked);
        }
        self.catch_up();
    }
}

fn add_streams(set: &mut Vec<Stream>, streams: &[Stream]) {
    for stream in streams {
        if !set.contains(stream) {
            set.push(*stream);
        }
    }
}

//! Memory that passes from stream to stream, and from graph to graph.

use millpond_alloc_core::internal::{Destination, Free, Member};
use millpond_alloc_core::{Allocator, CaptureId, Error, Fence, PlanExit, Result, Stream};

use super::{Engine, State};
use crate::free_lists::{Answer, Freed, Role, free_of};
use crate::front::Front;
use crate::memory::DeviceGuard;

/// How many lists one miss asks about, not counting those that it closes. A question costs far
/// less than the handles that it may save, so a large request asks one more for every few pages.
const QUESTIONS: u64 = 8;
const BYTES_A_QUESTION: u64 = 4 << 20;

impl<P: Front> Engine<P> {
    /// Makes spare what streams other than `own` have passed. It asks, and never waits.
    pub(super) fn share(&self, own: Option<Stream>, bytes: u64) -> Result<()> {
        let (mut budget, turns) =
            (QUESTIONS + bytes / BYTES_A_QUESTION, self.state().lists.turns());
        let mut flush = None;
        for turn in 0..turns {
            let mut guard = self.state();
            let State { placement, lists, .. } = &mut *guard;
            if budget == 0 || !self.deferred.can_release() {
                break;
            }
            let Some(mut asked) = lists.ask(placement, own, turn) else { continue };
            drop(guard);
            let mut answer = self.ask(asked.stream, asked.fence)?;
            if P::KEEPS_BLOCKS
                && flush.is_none()
                && matches!(answer, Answer::Finished | Answer::Idle)
            {
                // Threads may keep its blocks, and must not come back to a list that has closed.
                flush = self.flush(None);
                asked = asked.at(&self.state().placement);
                answer = self.ask(asked.stream, asked.fence)?;
            }
            // Under the guard, since another request may have a window over the list.
            let _device = self.memory.lock()?;
            let State { placement, lists, .. } = &mut *self.state();
            budget -= u64::from(!lists.hear(placement, asked, answer));
        }
        Ok(())
    }

    /// Asks every stream. An error is left for the next miss to report.
    pub(super) fn share_all(&self) {
        if self.state().lists.has_several() {
            let polled =
                self.deferred.poll(&**self.backend()).and_then(|()| self.collect().map(drop));
            let _ = polled.and_then(|()| self.share(None, u64::MAX));
            self.evict_if_needed();
        }
    }

    /// How far a stream is, on which an earlier question may have left a fence.
    pub(super) fn ask(&self, stream: Stream, fence: Option<Fence>) -> Result<Answer> {
        let backend = self.backend();
        let ask = || {
            if backend.is_finished(stream) {
                return Ok(Answer::Finished);
            } else if backend.is_idle(stream)? {
                return Ok(Answer::Idle);
            } else if !fence.map_or(Ok(true), |fence| backend.poll(fence))? {
                return Ok(Answer::Unknown);
            }
            Ok(backend.record(stream)?.map_or(Answer::Idle, Answer::Fenced))
        };
        // Another stream's trouble is no reason to fail this request.
        ask().or_else(|error| {
            if let Error::DeviceLost(_) = error { Err(error) } else { Ok(Answer::Unknown) }
        })
    }

    /// Opens a scope for a new graph of `capture`, or for a stream that has forked into one.
    pub(super) fn open_scope(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        if self.deferred.is_open(capture) {
            return self.deferred.resume_capture(capture, stream);
        }
        self.check_unpaused()?;
        let _flush = self.flush(Some(PlanExit::OtherUse));
        // Nothing can be waited for inside the scope, so other streams' memory is made usable now.
        self.settle()?;
        self.settings.account.before_capturing();
        self.deferred.wait_for_scratch(capture, &**self.backend())?;
        let _device = self.memory.lock()?;
        let State { placement, lists, blocks, .. } = &mut *self.state();
        self.check_unpaused()?;
        self.deferred.resume_capture(capture, stream)?;
        placement.flush(&self.caches, blocks, Some(PlanExit::OtherUse));
        for freed in self.deferred.take_scratch(capture) {
            if let Freed::Pieces(pieces, _) = freed {
                lists.put(placement, &pieces, Role::Capture(capture, None));
            }
        }
        Ok(())
    }

    pub(super) fn close_scopes(&self, capture: CaptureId) {
        // Another thread's request in the scope may have a window over its lists.
        let (device, mut state) = (self.memory.lock(), self.state());
        let Some(stream) = self.deferred.end_capture(capture) else { return };
        state.ended.push((capture, stream));
        // So may this thread's, if it is in a back end's callback. The next miss then does this.
        if let Ok(device) = &device {
            self.hold_scratch(&mut state, device);
        }
        drop((state, device));
        self.catch_up();
    }

    /// Closes the lists of the captures that have ended, which go on holding what was in them.
    pub(super) fn hold_scratch(&self, state: &mut State<P>, _: &DeviceGuard<'_>) {
        let State { placement, lists, ended, .. } = state;
        for (capture, stream) in ended.drain(..) {
            let inside = lists.end_capture(placement, capture);
            if !inside.is_empty() {
                let free = free_of(inside, lists.role(stream, false), Destination::Cache);
                self.deferred.push(Free { captures: vec![capture], is_scratch: true, ..free });
            }
        }
    }
}

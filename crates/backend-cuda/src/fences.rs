//! Asking about a stream, waiting for it, and ordering it after another.
//!
//! A pool asks about streams that the program is not using just now. Such a question must not spoil
//! a capture, touch a stream that may be gone, or make one stream wait for another.

use std::ptr;

use millpond_alloc_core::{Error, Fence, Result, Stream};

use crate::context::Entered;
use crate::driver::{NOT_READY, call, check, code};
use crate::events::{Events, Progress};
use crate::native::{LEGACY, Need};
use crate::peers::unless_lost;
use crate::streams::Streams;
use crate::timeline::{Timeline, is_capturing};

/// How often an event is polled when it stands in for a query. Even on an idle stream it takes a
/// few microseconds to pass.
const GLANCES: usize = 32;

impl Streams {
    /// Whether an event on it would make blocking streams wait for each other.
    fn is_barrier(&self, timeline: &Timeline) -> bool {
        timeline.id == Stream::DEFAULT && !self.blocking.is_empty()
    }

    pub(crate) fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        if let Some((peer, its)) = self.peers.of(stream) {
            return Ok(
                unless_lost(peer.record(its), None)?.map(|at| Fence::new(stream, at.value()))
            );
        }
        let Some(timeline) = self.timeline(stream)? else { return Ok(None) };
        let entered = self.context.enter()?;
        self.wind_up_if_abandoned(&entered, &timeline);
        let promise = || Ok(Some(timeline.events(Events::promise)));
        let value = match self.is_barrier(&timeline) {
            true => promise(),
            false => timeline.record(&self.context, &entered).or_else(|error| match error {
                // The streams of one graph can be ordered, by a fence that passes only afterwards.
                Error::Recording(_) if self.members(&entered, &timeline)?.len() > 1 => promise(),
                error => Err(error),
            }),
        };
        Ok(value?.map(|value| Fence::new(stream, value)))
    }

    /// The streams of the graph that this thread is recording on `timeline`, or none.
    fn members(&self, entered: &Entered, timeline: &Timeline) -> Result<Vec<Stream>> {
        let notice = |raw| self.captures.notice(entered, timeline.id, raw);
        timeline.touch(Need::Ask, notice).transpose()?;
        Ok(self.captures.members(timeline.id))
    }

    pub(crate) fn is_idle(&self, stream: Stream) -> Result<bool> {
        if let Some((peer, its)) = self.peers.of(stream) {
            return unless_lost(peer.is_idle(its), true);
        }
        let Some(timeline) = self.timeline(stream)? else { return Ok(true) };
        let entered = self.context.enter()?;
        self.wind_up_if_abandoned(&entered, &timeline);
        if let Some(is_idle) = self.query(&entered, &timeline)? {
            return Ok(is_idle);
        }
        let all_passed = || timeline.events(|events| events.retire(&entered));
        if timeline.id == Stream::DEFAULT || !all_passed()? {
            return Ok(false);
        }
        let value = match timeline.record(&self.context, &entered) {
            Err(Error::Recording(_)) => return Ok(false),
            recorded => recorded?.unwrap_or(0),
        };
        for _ in 0..GLANCES {
            if all_passed()? {
                break;
            }
        }
        self.forget_if_finished(&timeline);
        Ok(matches!(timeline.progress(value)?, Progress::Passed))
    }

    /// The driver's own word. A query spoils a capture, so there is none if another thread could
    /// begin one between our look at the stream and the query.
    fn query(&self, entered: &Entered, timeline: &Timeline) -> Result<Option<bool>> {
        let users = if timeline.id == Stream::DEFAULT { &self.blocking } else { &timeline.users };
        let pending = timeline.events(|events| events.pending());
        let query = |raw| {
            if is_capturing(entered, raw)? {
                return Ok(false);
            }
            // SAFETY: the stream is alive, and not capturing.
            match unsafe { code!(cuStreamQuery(raw)) } {
                NOT_READY => Ok(false),
                code => check("cuStreamQuery", code).map(|()| true),
            }
        };
        let safely = |raw| self.captures.if_none(Need::Ask, || users.if_alone(|| query(raw)))?;
        let is_idle = timeline.touch(Need::Ask, safely).flatten().transpose()?;
        if let (Some(true), Some(value)) = (is_idle, pending) {
            timeline.events(|events| events.pass(value));
        }
        Ok(is_idle)
    }

    pub(crate) fn poll(&self, fence: Fence) -> Result<bool> {
        self.observe(fence, Need::Ask)
    }

    pub(crate) fn wait(&self, fence: Fence) -> Result<()> {
        self.observe(fence, Need::Order).map(drop)
    }

    fn observe(&self, fence: Fence, need: Need) -> Result<bool> {
        if let Some((peer, its)) = self.peers.of(fence.stream()) {
            return unless_lost(peer.observe(Fence::new(its, fence.value()), need), true);
        }
        let Some(timeline) = self.timeline(fence.stream())? else { return Ok(true) };
        let (value, event) = match self.advance(&timeline, fence, need)? {
            Progress::Recorded(value, event) => (value, event),
            other => return Ok(matches!(other, Progress::Passed)),
        };
        let entered = self.context.enter()?;
        if need == Need::Order {
            // SAFETY: the event is alive, and was recorded outside any capture.
            unsafe { call!(cuEventSynchronize(**event)) }?;
        } else if !event.has_passed(&entered)? {
            return Ok(false);
        }
        timeline.events(|events| events.pass(value));
        self.forget_if_finished(&timeline);
        Ok(true)
    }

    /// Takes a fence past its promise if it can. For [`Need::Order`] it does, or fails.
    fn advance(&self, timeline: &Timeline, fence: Fence, need: Need) -> Result<Progress> {
        let progress = || timeline.progress(fence.value());
        if let done @ (Progress::Recorded(..) | Progress::Passed) = progress()? {
            return Ok(done);
        }
        let entered = self.context.enter()?;
        if need == Need::Ask && self.is_barrier(timeline) {
            return self.query(&entered, timeline).and_then(|_| progress());
        }
        match self.keep_promises(&entered, timeline, need) {
            Err(Error::Recording(_)) if need == Need::Ask => {}
            kept => kept?,
        }
        if need == Need::Order && matches!(progress()?, Progress::Promised) {
            let settled = self.captures.if_none(need, || self.settle(&entered));
            settled.unwrap_or(Err(Error::Recording(fence.stream())))?;
        }
        progress()
    }

    /// Gives the promised fences their event, if the stream may be touched.
    pub(crate) fn keep_promises(
        &self,
        entered: &Entered,
        timeline: &Timeline,
        need: Need,
    ) -> Result<()> {
        let push = |raw| timeline.push(&self.context, entered, raw).map(drop);
        let refused = Err(Error::Recording(timeline.id));
        let kept = timeline.touch(need, |raw| match raw.addr() <= LEGACY.addr() {
            true => self.captures.if_none_blocks(|| push(raw)).unwrap_or(refused),
            false => push(raw),
        });
        kept.unwrap_or(Ok(()))
    }

    /// Waits for the whole context: the only way to outlast a stream that cannot be touched.
    #[cold]
    fn settle(&self, _: &Entered) -> Result<()> {
        let all = self.all();
        let pending: Vec<_> = all.iter().map(|one| one.events(|events| events.pending())).collect();
        // SAFETY: the call has no arguments, and a context is current.
        unsafe { call!(cuCtxSynchronize()) }?;
        for (timeline, value) in all.iter().zip(pending) {
            timeline.events(|events| events.pass(value.unwrap_or(0)));
            self.forget_if_finished(timeline);
        }
        Ok(())
    }

    pub(crate) fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        let (later, earlier) = (self.peers.of(stream), self.peers.of(fence.stream()));
        let (device, stream) = later.as_ref().map_or((self, stream), |(peer, its)| (peer, *its));
        let (source, its) =
            earlier.as_ref().map_or((self, fence.stream()), |(peer, its)| (peer, *its));
        let ordered = device.follow(stream, source, Fence::new(its, fence.value()));
        if later.is_some() || earlier.is_some() { unless_lost(ordered, ()) } else { ordered }
    }

    /// Orders one of our own streams after a fence of `source`'s own.
    fn follow(&self, stream: Stream, source: &Self, fence: Fence) -> Result<()> {
        let Some(later) = self.timeline(stream)? else { return source.wait(fence) };
        let Some(earlier) = source.timeline(fence.stream())? else { return Ok(()) };
        if ptr::eq(self, source) {
            self.captures.note_peer(later.id, earlier.id);
            if matches!(earlier.progress(fence.value())?, Progress::Promised)
                && self.captures.members(earlier.id).contains(&later.id)
            {
                return self.add_edge(&earlier, &later);
            }
        }
        let Progress::Recorded(_, event) = source.advance(&earlier, fence, Need::Order)? else {
            return Ok(());
        };
        let entered = self.context.enter()?;
        let follow = |raw| match is_capturing(&entered, raw)? {
            true => Ok(false),
            // SAFETY: both are alive. The wait is for this record, whatever the event does later.
            false => unsafe { call!(cuStreamWaitEvent(raw, **event, 0)) }.map(|()| true),
        };
        // A graph cannot depend on an event from outside it, and a closed stream takes no call.
        if later.touch(Need::Order, follow).unwrap_or(Ok(false))? {
            Ok(())
        } else {
            source.wait(fence)
        }
    }

    /// Orders two streams inside the graph that both are recorded in.
    fn add_edge(&self, earlier: &Timeline, later: &Timeline) -> Result<()> {
        let entered = self.context.enter()?;
        let event = self.context.event(&entered)?;
        // SAFETY: both are alive, and the event is recorded again before anyone asks about it.
        let record = |raw| unsafe { call!(cuEventRecord(*event, raw)) };
        earlier.touch(Need::Ask, record).unwrap_or(Err(Error::Recording(earlier.id)))?;
        // SAFETY: as above.
        let wait = |raw| unsafe { call!(cuStreamWaitEvent(raw, *event, 0)) };
        later.touch(Need::Ask, wait).unwrap_or(Err(Error::Recording(later.id)))
    }
}

//! Stream capture: what it records, and all that it forbids.

use std::collections::BTreeMap;

use crate::driver::{Driver, Handle, thread_id};
use crate::queue::{Recorded, Work};
use crate::status::{self, Result, refusal, require, violation};

/// For each stream of a capture, how much of its work comes before some point.
pub(crate) type Clock = BTreeMap<Handle, usize>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub(crate) fn from_raw(raw: u32) -> Result<Self> {
        require!(raw < 3, INVALID_VALUE, "{raw} is not a capture mode");
        Ok([Self::Global, Self::ThreadLocal, Self::Relaxed][raw as usize])
    }
}

pub(crate) struct Capture {
    pub(crate) context: Handle,
    pub(crate) invalidated: bool,
    origin: Handle,
    mode: Mode,
    thread: u64,
    /// In the order of the calls, which satisfies every dependency.
    work: Vec<Work>,
    /// What the origin must have waited for by the end.
    latest: Clock,
}

impl Driver {
    pub(crate) fn capture_of(&self, stream: Handle) -> Option<Handle> {
        self.streams[&stream].capture.as_ref().map(|(capture, _)| *capture)
    }

    pub(crate) fn exchange_mode(&mut self, mode: &mut u32) -> Result {
        *mode = std::mem::replace(&mut self.thread().mode, Mode::from_raw(*mode)?) as u32;
        Ok(())
    }

    /// Fails, and invalidates the captures, if there are any.
    pub(crate) fn spoil(
        &mut self,
        captures: impl IntoIterator<Item = Handle>,
        code: u32,
        rule: &str,
    ) -> Result {
        let mut outcome = Ok(());
        for id in captures {
            self.captures.entry(id).and_modify(|capture| capture.invalidated = true);
            outcome = Err(violation(code, rule));
        }
        outcome
    }

    /// Guards what `cuda.h` calls a potentially unsafe call.
    pub(crate) fn forbid_unsafe_call(&mut self) -> Result {
        let (mode, thread) = (self.thread().mode, thread_id());
        let forbids = |capture: &Capture| match mode {
            Mode::Relaxed => false,
            _ if capture.thread == thread => capture.mode != Mode::Relaxed,
            _ => mode == Mode::Global && capture.mode == Mode::Global,
        };
        let ids: Vec<_> = self.captures.iter().filter(|(_, c)| forbids(c)).map(|c| *c.0).collect();
        let rule = "not allowed during a capture, unless the thread's capture mode is relaxed";
        self.spoil(ids, status::STREAM_CAPTURE_UNSUPPORTED, rule)
    }

    /// The captures that this stream would depend on, by being the legacy stream.
    pub(crate) fn implicit_captures(&self, stream: Handle) -> Vec<Handle> {
        let waits = self.implicit_waits(stream);
        waits.into_iter().filter_map(|(other, _)| self.capture_of(other)).collect()
    }

    pub(crate) fn forbid_implicit_capture(&mut self, stream: Handle) -> Result {
        let rule = "the legacy stream is unusable while a blocking stream is capturing";
        self.spoil(self.implicit_captures(stream), status::STREAM_CAPTURE_IMPLICIT, rule)
    }

    /// Guards a call that makes no sense on a capturing stream, in any mode.
    pub(crate) fn forbid_capturing(&mut self, stream: Handle) -> Result {
        let code = status::STREAM_CAPTURE_UNSUPPORTED;
        self.spoil(self.capture_of(stream), code, "the stream is capturing")?;
        self.forbid_implicit_capture(stream)
    }

    pub(crate) fn begin_capture(&mut self, origin: Handle, mode: Mode) -> Result {
        let legacy = self.is_legacy(origin);
        require!(!legacy, STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
        let idle = self.capture_of(origin).is_none();
        require!(idle, ILLEGAL_STATE, "the stream is already capturing");
        let (id, context) = (self.new_handle(), self.streams[&origin].context);
        let (thread, work, latest) = (thread_id(), Vec::new(), Clock::new());
        let capture = Capture { context, invalidated: false, origin, mode, thread, work, latest };
        self.captures.insert(id, capture);
        self.streams.entry(origin).and_modify(|s| s.capture = Some((id, Clock::new())));
        Ok(())
    }

    pub(crate) fn capture_work(&mut self, stream: Handle, work: Work) -> Result {
        let member = self.streams.get_mut(&stream).and_then(|stream| stream.capture.as_mut());
        let (id, clock) = member.ok_or(refusal(status::ILLEGAL_STATE))?;
        let capture = self.captures.get_mut(id).filter(|capture| !capture.invalidated);
        let capture = capture.ok_or(refusal(status::STREAM_CAPTURE_INVALIDATED))?;
        if !matches!(work, Work::Nothing) {
            capture.work.push(work);
            clock.insert(stream, capture.work.len());
            capture.latest.insert(stream, capture.work.len());
        }
        Ok(())
    }

    /// Makes a stream wait for an event, which may draw the stream into the event's capture.
    pub(crate) fn wait_event(&mut self, stream: Handle, recorded: Recorded) -> Result {
        let own = self.capture_of(stream);
        match recorded {
            Recorded::Never => Ok(()),
            Recorded::At(mark, _) => {
                let rule = "a capturing stream cannot wait for work outside its capture";
                self.spoil(own, status::STREAM_CAPTURE_ISOLATION, rule)?;
                self.submit(stream, Work::Nothing, Some(mark))
            }
            Recorded::Captured(id, theirs) => {
                let open = self.captures.contains_key(&id);
                require!(open, INVALID_VALUE, "the event was recorded in a capture that has ended");
                if let Some(own) = own.filter(|&own| own != id) {
                    let rule = "the wait would merge two captures";
                    return self.spoil([own, id], status::STREAM_CAPTURE_MERGE, rule);
                }
                if self.is_legacy(stream) {
                    let rule = "the legacy stream cannot join a capture";
                    return self.spoil([id], status::STREAM_CAPTURE_IMPLICIT, rule);
                }
                let member = &mut self.streams.entry(stream).or_default().capture;
                let (_, ours) = member.get_or_insert((id, Clock::new()));
                for (other, count) in theirs {
                    let known = ours.entry(other).or_default();
                    *known = count.max(*known);
                }
                Ok(())
            }
        }
    }

    pub(crate) fn end_capture(&mut self, stream: Handle) -> Result<Vec<Work>> {
        let Some((id, clock)) = self.streams[&stream].capture.clone() else {
            return Err(violation(status::ILLEGAL_STATE, "the stream is not capturing"));
        };
        if self.captures.get(&id).is_some_and(|capture| capture.origin != stream) {
            let rule = "a capture must end on the stream where it began";
            self.spoil([id], status::STREAM_CAPTURE_UNMATCHED, rule)?;
        }
        for member in self.streams.values_mut() {
            member.capture.take_if(|(capture, _)| *capture == id);
        }
        let capture = self.captures.remove(&id).ok_or(refusal(status::ILLEGAL_STATE))?;
        let may_end = capture.mode == Mode::Relaxed || capture.thread == thread_id();
        require!(may_end, STREAM_CAPTURE_WRONG_THREAD, "another thread began this capture");
        if capture.invalidated {
            return Err(refusal(status::STREAM_CAPTURE_INVALIDATED));
        }
        let joined = clock == capture.latest;
        require!(joined, STREAM_CAPTURE_UNJOINED, "a stream forked, and was not joined back");
        Ok(capture.work)
    }
}

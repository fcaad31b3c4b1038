//! Streams and events: work waits in a queue until something forces it to run.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use crate::capture::Clock;
use crate::driver::{Driver, Handle, thread_id, unknown};
use crate::memory::{READ, READ_WRITE, User, read_host, write_host};
use crate::ptx::Launch;
use crate::status::{self, Failure, Result, refusal, require};

/// The poll at which unfinished work finishes.
const POLLS: u32 = 3;

/// A stream, and how many of its items must have run.
pub(crate) type Mark = (Handle, u64);

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// Device or pinned memory.
    Known(u64),
    Pageable(u64),
}

#[derive(Clone)]
pub(crate) enum Work {
    Nothing,
    Copy {
        to: Place,
        from: Place,
        size: u64,
        user: User,
    },
    /// An upload whose source was read at the call.
    Staged {
        to: u64,
        bytes: Vec<u8>,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: u64,
    },
    Kernel(Rc<Launch>),
    Free(u64),
}

impl Work {
    /// Whether it may touch these bytes. A kernel is taken to touch what its arguments point at.
    fn touches(&self, start: u64, size: u64) -> bool {
        let meets = |at: u64, length: u64| at < start + size && start < at.saturating_add(length);
        match self {
            Self::Nothing | Self::Free(_) => false,
            Self::Copy { to, from, size, .. } => {
                [to, from].iter().any(|end| matches!(end, Place::Known(at) if meets(*at, *size)))
            }
            Self::Staged { to, bytes } => meets(*to, bytes.len() as u64),
            Self::Fill { to, pattern, count } => meets(*to, pattern.len() as u64 * count),
            Self::Kernel(launch) => launch.arguments.iter().any(|&at| meets(at, 1)),
        }
    }
}

struct Item {
    call: &'static str,
    work: Work,
    after: Vec<Mark>,
}

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) context: Handle,
    /// It takes turns with its context's legacy stream.
    pub(crate) blocking: bool,
    /// The legacy stream, or a thread's. The program neither makes nor destroys it.
    pub(crate) is_default: bool,
    pub(crate) green: Option<Handle>,
    /// Destroyed, but its work may be unfinished.
    pub(crate) destroyed: bool,
    /// Polls never finish its work.
    pub(crate) held: bool,
    pub(crate) capture: Option<(Handle, Clock)>,
    items: VecDeque<Item>,
    finished: u64,
    polls: BTreeMap<u64, u32>,
}

impl Stream {
    pub(crate) fn new(context: Handle, blocking: bool) -> Self {
        Self { context, blocking, ..Self::default() }
    }

    pub(crate) fn default_of(context: Handle, blocking: bool) -> Self {
        Self { is_default: true, ..Self::new(context, blocking) }
    }

    fn submitted(&self) -> u64 {
        self.finished + self.items.len() as u64
    }
}

#[derive(Clone)]
pub(crate) enum Recorded {
    Never,
    At(Mark, Instant),
    Captured(Handle, Clock),
}

#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) context: Handle,
    pub(crate) timed: bool,
    pub(crate) recorded: Recorded,
}

impl Driver {
    /// The stream that a caller's handle means. In the current context, 0 and 1 are the legacy
    /// stream, and 2 is the calling thread's.
    pub(crate) fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let id = self.stream_even_if_detached(handle)?;
        let attached = self.streams[&id].green.is_none_or(|green| self.greens.contains_key(&green));
        require!(attached, STREAM_DETACHED, "the green context of stream {id:#x} was destroyed");
        Ok(id)
    }

    pub(crate) fn stream_even_if_detached(&mut self, handle: Handle) -> Result<Handle> {
        if handle <= 1 {
            let context = self.current()?;
            return Ok(self.contexts[&context].legacy);
        } else if handle == 2 {
            let (context, new) = (self.current()?, self.new_handle());
            let all = self.contexts.get_mut(&context).map(|context| &mut context.per_thread);
            let id = all.map_or(new, |all| *all.entry(thread_id()).or_insert(new));
            self.streams.entry(id).or_insert_with(|| Stream::default_of(context, true));
            return Ok(id);
        }
        let id = self.heirs.get(&handle).copied().unwrap_or(handle);
        let stream = self.streams.get(&id).filter(|stream| !stream.destroyed);
        self.owned_by(stream.ok_or_else(|| unknown("stream", handle))?.context)?;
        Ok(id)
    }

    /// Gives the handle that its maker gets.
    pub(crate) fn add_stream(&mut self, stream: Stream) -> Handle {
        let id = self.new_handle();
        self.streams.insert(id, stream);
        let inherited = self.spare_streams.as_mut().and_then(Vec::pop);
        inherited.inspect(|&handle| _ = self.heirs.insert(handle, id)).unwrap_or(id)
    }

    pub(crate) fn event(&self, handle: Handle) -> Result<Event> {
        let event = self.events.get(&handle).ok_or_else(|| unknown("event", handle))?;
        self.device_of(event.context).map(|_| event.clone())
    }

    pub(crate) fn is_legacy(&self, stream: Handle) -> bool {
        self.contexts[&self.streams[&stream].context].legacy == stream
    }

    pub(crate) fn tail(&self, stream: Handle) -> Mark {
        (stream, self.streams[&stream].submitted())
    }

    /// What the legacy stream's rules make new work on this stream wait for.
    pub(crate) fn implicit_waits(&self, id: Handle) -> Vec<Mark> {
        let Stream { context, blocking, .. } = self.streams[&id];
        if self.is_legacy(id) {
            let others = self.streams.iter().filter(|(_, s)| s.context == context && s.blocking);
            return others.map(|(&other, _)| self.tail(other)).collect();
        }
        Vec::from_iter(blocking.then(|| self.tail(self.contexts[&context].legacy)))
    }

    /// Queues work, or adds it to the stream's capture.
    pub(crate) fn submit(&mut self, stream: Handle, work: Work, after: Option<Mark>) -> Result {
        if self.streams[&stream].capture.is_some() {
            return self.capture_work(stream, work);
        }
        self.forbid_implicit_capture(stream)?;
        let after = self.implicit_waits(stream).into_iter().chain(after).collect();
        let item = Item { call: self.call, work, after };
        self.streams.entry(stream).and_modify(|stream| stream.items.push_back(item));
        if self.prompt && !self.is_held(self.tail(stream)) {
            self.run_to(self.tail(stream));
        }
        Ok(())
    }

    pub(crate) fn reached(&self, (stream, count): Mark) -> bool {
        self.streams.get(&stream).is_none_or(|stream| stream.finished >= count)
    }

    /// Runs the work up to a mark and all that it waits for, and nothing else.
    pub(crate) fn run_to(&mut self, mark: Mark) {
        let mut goals = vec![mark];
        while let Some(&goal) = goals.last() {
            if self.reached(goal) {
                goals.pop();
                continue;
            }
            let next = &self.streams[&goal.0].items[0];
            match next.after.iter().find(|&&mark| !self.reached(mark)) {
                Some(&first) => goals.push(first),
                None => self.run_next(goal.0),
            }
        }
    }

    fn run_next(&mut self, id: Handle) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let Some(Item { call, work, .. }) = stream.items.pop_front() else { return };
        stream.finished += 1;
        stream.polls.remove(&stream.finished);
        let context = stream.context;
        self.forget_if_done(id);
        // A failed device drops its work.
        let Ok(device) = self.device_of(context) else { return };
        if let Err(failure) = self.execute(context, work) {
            let violation = failure.violation.map(|rule| format!("work from {call} ran: {rule}"));
            let code = self.report(Failure { code: status::ILLEGAL_ADDRESS, violation });
            self.devices[device].lost = Some(code);
        }
    }

    pub(crate) fn forget_if_done(&mut self, id: Handle) {
        if self.streams.get(&id).is_some_and(|stream| stream.destroyed && stream.items.is_empty()) {
            self.streams.remove(&id);
        }
    }

    fn execute(&mut self, context: Handle, work: Work) -> Result {
        let longest = self.longest_copy.unwrap_or(u64::MAX);
        match work {
            Work::Nothing => {}
            Work::Copy { to, from, size, user } if size > longest => {
                for (end, need) in [(to, READ_WRITE), (from, READ)] {
                    if let Place::Known(at) = end {
                        self.resolve(user, at, size, need)?;
                    }
                }
            }
            Work::Fill { to, pattern, count } if pattern.len() as u64 * count > longest => {
                self.resolve(User::Copy(context), to, pattern.len() as u64 * count, READ_WRITE)?;
            }
            Work::Copy { to, from, size, user } => {
                let bytes = match from {
                    Place::Known(from) => self.read(user, from, size)?,
                    // SAFETY: whoever captured the copy keeps its source alive, as CUDA requires.
                    Place::Pageable(from) => unsafe { read_host(from, size) },
                };
                match to {
                    Place::Known(to) => self.write(user, to, &bytes)?,
                    // SAFETY: the caller is still inside the call, or captured it as above.
                    Place::Pageable(to) => unsafe { write_host(to, &bytes) },
                }
            }
            Work::Staged { to, bytes } => self.write(User::Copy(context), to, &bytes)?,
            Work::Fill { to, pattern, count } => {
                self.write(User::Copy(context), to, &pattern.repeat(count as usize))?;
            }
            Work::Kernel(launch) => launch.run(self, User::Kernel(context))?,
            Work::Free(address) => self.remove_span(address),
        }
        Ok(())
    }

    pub(crate) fn drain(&mut self, context: Handle) {
        let streams = self.streams.iter().filter(|(_, stream)| stream.context == context);
        for mark in streams.map(|(&id, _)| self.tail(id)).collect::<Vec<_>>() {
            self.run_to(mark);
        }
    }

    pub(crate) fn drain_all(&mut self) {
        for context in self.contexts.keys().copied().collect::<Vec<_>>() {
            self.drain(context);
        }
    }

    /// Answers a query: not ready at first, and never while a held stream is in the way.
    pub(crate) fn poll(&mut self, mark: Mark) -> Result {
        if self.reached(mark) {
            return Ok(());
        }
        let polls = self.streams.entry(mark.0).or_default().polls.entry(mark.1).or_default();
        *polls = polls.saturating_add(1);
        if *polls < POLLS || self.is_held(mark) {
            return Err(refusal(status::NOT_READY));
        }
        self.run_to(mark);
        Ok(())
    }

    fn is_held(&self, mark: Mark) -> bool {
        let (mut goals, mut seen) = (vec![mark], BTreeMap::new());
        while let Some((id, count)) = goals.pop() {
            let Some(stream) = self.streams.get(&id).filter(|s| s.finished < count) else {
                continue;
            };
            if stream.held {
                return true;
            }
            let seen = seen.entry(id).or_insert(stream.finished);
            for index in *seen..count {
                goals.extend(&stream.items[(index - stream.finished) as usize].after);
            }
            *seen = count.max(*seen);
        }
        false
    }

    /// Frees and unmaps are not promised to wait, so no queued work may use what they take away.
    pub(crate) fn require_idle(&self, start: u64, size: u64) -> Result {
        let working = self.streams.iter().filter(|(_, s)| self.device_of(s.context).is_ok());
        for (id, stream) in working {
            for Item { call, work, .. } in &stream.items {
                require!(
                    !work.touches(start, size),
                    INVALID_VALUE,
                    "queued work uses the {size} bytes at {start:#x}: {call} on stream {id:#x}"
                );
            }
        }
        Ok(())
    }
}

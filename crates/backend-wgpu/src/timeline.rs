//! What has been submitted and what has finished: fences, encoders' streams and the staging bound.
//!
//! wgpu runs its user's callbacks inside submits and polls, and they may free blocks. So the lock
//! here is never held across a call to wgpu.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millpond_alloc_core::{Error, Fence, Result, Stream};

use crate::gpu::Gpu;

/// The most staging that unfinished transfers may hold.
const STAGING: u64 = 32 << 20;
/// Uploads are submitted once this much has gathered, so the device works while the host copies.
const BATCH: u64 = STAGING / 4;

#[derive(Debug)]
pub(crate) struct Timeline {
    pub(crate) gpu: Gpu,
    state: Arc<Mutex<State>>,
}

/// Submissions are numbered as they begin. A fence of the queue is the number of the next one, so
/// recording is free, and it passes with any submission from that number on.
#[derive(Debug, Default)]
struct State {
    begun: u64,
    finished: u64,
    /// wgpu's index for each unfinished submission, or `None` while it is being made.
    in_flight: BTreeMap<u64, Option<u64>>,
    streams_opened: u64,
    /// Each unfinished encoder, with the number of its submission once it has one.
    encoders: BTreeMap<Stream, Option<u64>>,
    staged: u64,
    /// The part of `staged` that the next submission will carry.
    unsubmitted: u64,
}

/// How far the work before a fence has got.
enum Progress {
    Finished,
    Recording,
    Unsubmitted,
    InFlight(Option<u64>),
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Timeline {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self { gpu, state: Arc::default() }
    }

    pub(crate) fn open_stream(&self) -> Stream {
        let mut state = lock(&self.state);
        state.streams_opened += 1;
        let stream = Stream::new(state.streams_opened);
        state.encoders.insert(stream, None);
        stream
    }

    /// Finishes `stream` at once, unless it was submitted.
    pub(crate) fn abandon(&self, stream: Stream) {
        let mut state = lock(&self.state);
        if state.encoders.get(&stream) == Some(&None) {
            state.encoders.remove(&stream);
        }
    }

    /// Fails if `stream` is an encoder that is still open.
    pub(crate) fn submitted(&self, stream: Stream) -> Result<()> {
        match lock(&self.state).encoders.get(&stream) {
            Some(None) => Err(Error::Recording(stream)),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_finished(&self, stream: Stream) -> bool {
        let state = lock(&self.state);
        (1..=state.streams_opened).contains(&stream.id()) && !state.encoders.contains_key(&stream)
    }

    /// Submits the uploads so far and then `commands`, which end the stream `encoder`, if any.
    /// Gives the index to wait for, unless the work has finished already.
    pub(crate) fn submit(
        &self,
        commands: Option<wgpu::CommandBuffer>,
        encoder: Option<Stream>,
    ) -> Result<Option<u64>> {
        let mut state = lock(&self.state);
        state.begun += 1;
        let (number, staging) = (state.begun, std::mem::take(&mut state.unsubmitted));
        state.in_flight.insert(number, None);
        drop(state);

        let submitted = self.gpu.catching(0, || self.gpu.queue.submit(commands));
        if let Some(stream) = encoder {
            lock(&self.state).encoders.insert(stream, Some(number));
        }
        let shared = Arc::clone(&self.state);
        let index = self.gpu.when_done(move || {
            let mut state = lock(&shared);
            state.finished = state.finished.max(number);
            state.staged -= staging;
            state.in_flight.remove(&number);
            encoder.and_then(|stream| state.encoders.remove(&stream));
        });
        lock(&self.state).in_flight.entry(number).and_modify(|slot| *slot = index);
        submitted.map(|_| index)
    }

    /// Runs `queue_work` once there is room for its `bytes` of staging, which count until the next
    /// submission has finished. The commands that it gives, if any, are submitted.
    pub(crate) fn staging(
        &self,
        bytes: u64,
        queue_work: impl FnOnce() -> Result<Option<wgpu::CommandBuffer>>,
    ) -> Result<()> {
        self.reserve(bytes)?;
        let commands = self.gpu.catching(bytes, queue_work);
        let mut state = lock(&self.state);
        state.unsubmitted += bytes;
        let due = state.unsubmitted >= BATCH;
        drop(state);
        let commands = commands??;
        if due || commands.is_some() {
            self.submit(commands, None)?;
        }
        Ok(())
    }

    /// Runs `read`, which is done with its `bytes` of staging when it returns, once there is room.
    pub(crate) fn borrowing(&self, bytes: u64, read: impl FnOnce() -> Result<()>) -> Result<()> {
        self.reserve(bytes)?;
        let result = read();
        lock(&self.state).staged -= bytes;
        result
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        loop {
            let mut state = lock(&self.state);
            if state.staged + bytes <= STAGING {
                state.staged += bytes;
                return Ok(());
            }
            let progress = match state.in_flight.first_key_value() {
                Some((_, &oldest)) => Progress::InFlight(oldest),
                None if state.unsubmitted > 0 => Progress::Unsubmitted,
                None => Progress::InFlight(None),
            };
            drop(state);
            self.advance(progress)?;
        }
    }

    pub(crate) fn record(&self, stream: Stream) -> Option<Fence> {
        let state = lock(&self.state);
        if stream == Stream::DEFAULT {
            Some(Fence::new(stream, state.begun + 1))
        } else {
            state.encoders.contains_key(&stream).then_some(Fence::new(stream, 1))
        }
    }

    pub(crate) fn poll(&self, fence: Fence) -> Result<bool> {
        match self.progress(fence) {
            Progress::Finished => return self.gpu.alive().map(|()| true),
            Progress::Recording => return Ok(false),
            Progress::Unsubmitted => drop(self.submit(None, None)?),
            Progress::InFlight(_) => {}
        }
        self.gpu.poll()?;
        Ok(matches!(self.progress(fence), Progress::Finished))
    }

    pub(crate) fn wait(&self, fence: Fence) -> Result<()> {
        loop {
            match self.progress(fence) {
                Progress::Finished => return self.gpu.alive(),
                Progress::Recording => return Err(Error::Recording(fence.stream())),
                progress => self.advance(progress)?,
            }
        }
    }

    fn advance(&self, progress: Progress) -> Result<()> {
        match progress {
            Progress::Unsubmitted => return self.submit(None, None).map(drop),
            Progress::InFlight(Some(index)) => self.gpu.wait(index, None)?,
            _ => self.gpu.poll()?,
        }
        // Another thread may be about to submit the work, or to run its callback.
        std::thread::yield_now();
        Ok(())
    }

    fn progress(&self, fence: Fence) -> Progress {
        let state = lock(&self.state);
        if fence.stream() != Stream::DEFAULT {
            return match state.encoders.get(&fence.stream()) {
                None => Progress::Finished,
                Some(None) => Progress::Recording,
                Some(Some(number)) => {
                    Progress::InFlight(state.in_flight.get(number).copied().flatten())
                }
            };
        }
        if state.finished >= fence.value() {
            return Progress::Finished;
        }
        let first = state.in_flight.range(fence.value()..).next();
        first.map_or(Progress::Unsubmitted, |(_, &index)| Progress::InFlight(index))
    }
}

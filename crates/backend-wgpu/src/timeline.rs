//! What has been submitted and what has finished: fences, encoders' streams and the staging bound.
//!
//! wgpu runs its user's callbacks inside submits and polls, and they may free blocks. So the lock
//! here is never held across a call to wgpu, and no wait relies on a callback of ours: it may be
//! queued behind the one that is waiting, or be lost to one that panics.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Fence, Result, Stream};

use crate::gpu::{Gpu, Submission};

/// The most staging that queued transfers may hold. Calls that are under way, on other threads or
/// around a callback, are not waited for, and may each pass it by one piece.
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
    in_flight: BTreeMap<u64, Flight>,
    streams_opened: u64,
    /// Each unfinished encoder, with the number of its submission once it has one.
    encoders: BTreeMap<Stream, Option<u64>>,
    staged: u64,
    /// The part of `staged` that the next submission will carry.
    unsubmitted: u64,
}

/// An unfinished submission.
#[derive(Debug)]
struct Flight {
    /// What wgpu calls it, or a later one.
    index: Option<Submission>,
    staging: u64,
    encoder: Option<Stream>,
}

impl State {
    /// Notes that a submission has finished, unless that is known already.
    fn finish(&mut self, number: u64) {
        if let Some(flight) = self.in_flight.remove(&number) {
            self.finished = self.finished.max(number);
            self.staged -= flight.staging;
            flight.encoder.and_then(|stream| self.encoders.remove(&stream));
        }
    }
}

/// How far the work before a fence has got.
enum Progress {
    Finished,
    Recording,
    Unsubmitted,
    /// It ends with the submission of this number.
    InFlight(u64),
}

/// Bytes that count as staged until this is dropped, also by a callback's panic.
pub(crate) struct Reserved<'a> {
    state: &'a Mutex<State>,
    bytes: u64,
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        lock(self.state).staged -= self.bytes;
    }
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
    ) -> Result<Option<Submission>> {
        let mut state = lock(&self.state);
        state.begun += 1;
        let (number, staging) = (state.begun, std::mem::take(&mut state.unsubmitted));
        drop(state);

        let (index, submitted) = self.gpu.submit(commands);
        let mut state = lock(&self.state);
        state.in_flight.insert(number, Flight { index: index.clone(), staging, encoder });
        state.encoders.extend(encoder.map(|stream| (stream, Some(number))));
        if index.is_none() {
            state.finish(number);
        }
        drop(state);
        let shared = Arc::clone(&self.state);
        self.gpu.queue.on_submitted_work_done(move || lock(&shared).finish(number));
        submitted?.map_or(Ok(index), |panic| resume_unwind(panic))
    }

    /// Runs `queue_work` once there is room for its `bytes` of staging, which count until the next
    /// submission has finished. The commands that it gives, if any, are submitted.
    pub(crate) fn staging(
        &self,
        bytes: u64,
        queue_work: impl FnOnce() -> Result<Option<wgpu::CommandBuffer>>,
    ) -> Result<()> {
        let mut reserved = self.reserve(bytes)?;
        let commands = self.gpu.catching(bytes, queue_work);
        let mut state = lock(&self.state);
        state.unsubmitted += std::mem::take(&mut reserved.bytes);
        let due = state.unsubmitted >= BATCH;
        drop(state);
        let commands = commands??;
        if due || commands.is_some() {
            self.submit(commands, None)?;
        }
        Ok(())
    }

    /// Counts `bytes` of staging, once there is room or no queued work is left to make any.
    pub(crate) fn reserve(&self, bytes: u64) -> Result<Reserved<'_>> {
        loop {
            let mut state = lock(&self.state);
            let oldest = state.in_flight.keys().next().copied();
            if state.staged + bytes <= STAGING || oldest.is_none() && state.unsubmitted == 0 {
                state.staged += bytes;
                return Ok(Reserved { state: &self.state, bytes });
            }
            drop(state);
            match oldest {
                Some(number) => self.wait_for(number)?,
                None => _ = self.submit(None, None)?,
            }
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
            Progress::Unsubmitted => _ = self.submit(None, None)?,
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
                Progress::Unsubmitted => _ = self.submit(None, None)?,
                Progress::InFlight(number) => self.wait_for(number)?,
            }
        }
    }

    fn wait_for(&self, number: u64) -> Result<()> {
        let index =
            lock(&self.state).in_flight.get(&number).and_then(|flight| flight.index.clone());
        if let Some(index) = index
            && self.gpu.wait(&index, None)?
        {
            lock(&self.state).finish(number);
        }
        Ok(())
    }

    fn progress(&self, fence: Fence) -> Progress {
        let state = lock(&self.state);
        if fence.stream() != Stream::DEFAULT {
            return match state.encoders.get(&fence.stream()) {
                None => Progress::Finished,
                Some(None) => Progress::Recording,
                Some(&Some(number)) => Progress::InFlight(number),
            };
        }
        if state.finished >= fence.value() {
            return Progress::Finished;
        }
        let first = state.in_flight.range(fence.value()..).next();
        first.map_or(Progress::Unsubmitted, |(&number, _)| Progress::InFlight(number))
    }
}

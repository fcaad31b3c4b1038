//! Keeping freed memory untouched for as long as a graph may use it.

use super::Free;
use crate::{Backend, CaptureId, Error, Result, Stream};

#[derive(Debug)]
pub(super) struct Captures<T> {
    recording: Vec<(CaptureId, Stream)>,
    /// Each that exists, with its stream if it only ever had one.
    all: Vec<(CaptureId, Option<Stream>)>,
    held: Vec<Free<T>>,
    /// Other streams that dropped captures were launched on. A block that outlives its capture
    /// waits for them all, which spares us a record of every capture that there ever was.
    launched_on: Vec<Stream>,
}

impl<T> Default for Captures<T> {
    fn default() -> Self {
        let (recording, all, held, launched_on) = Default::default();
        Self { recording, all, held, launched_on }
    }
}

impl<T> Captures<T> {
    pub(super) fn any_recording(&self) -> bool {
        !self.recording.is_empty()
    }

    pub(super) fn on(&self, stream: Stream) -> Option<CaptureId> {
        self.recording.iter().find(|&&(_, on)| on == stream).map(|&(capture, _)| capture)
    }

    /// The first stream of each open capture.
    pub(super) fn origins(&self) -> Vec<(CaptureId, Stream)> {
        let is_first = |scope: &&(CaptureId, Stream)| {
            self.recording.iter().find(|s| s.0 == scope.0) == Some(*scope)
        };
        self.recording.iter().filter(is_first).copied().collect()
    }

    pub(super) fn is_open(&self, capture: CaptureId) -> bool {
        self.recording.iter().any(|scope| scope.0 == capture)
    }

    /// Opens a scope of a capture, which is new or exists.
    pub(super) fn open(&mut self, capture: CaptureId, stream: Stream) -> Result<()> {
        match self.on(stream) {
            Some(same) if same == capture => return Ok(()),
            Some(_) => return Err(Error::Recording(stream)),
            None => self.recording.push((capture, stream)),
        }
        match self.all.iter_mut().find(|known| known.0 == capture) {
            Some((_, only)) => *only = only.filter(|&only| only == stream),
            None => self.all.push((capture, Some(stream))),
        }
        Ok(())
    }

    pub(super) fn end(&mut self, capture: CaptureId) -> Option<Stream> {
        let scopes: Vec<_> = self.recording.extract_if(.., |scope| scope.0 == capture).collect();
        scopes.first().map(|scope| scope.1)
    }

    /// The held frees that a further graph of `capture` may reuse, oldest first.
    fn scratch(&mut self, capture: CaptureId) -> impl Iterator<Item = &mut Free<T>> {
        self.held.iter_mut().filter(move |free| free.is_scratch && free.captures == [capture])
    }

    /// How many such frees there are, and the streams that may still touch them.
    pub(super) fn scratch_streams(&mut self, capture: CaptureId) -> (usize, Vec<Stream>) {
        let mut streams = Vec::new();
        let count =
            self.scratch(capture).map(|free| add_streams(&mut streams, &free.streams)).count();
        (count, streams)
    }

    /// Notes that those streams have passed the oldest `count` of them.
    pub(super) fn scratch_passed(&mut self, capture: CaptureId, count: usize) {
        self.scratch(capture).take(count).for_each(|free| free.streams.clear());
    }

    /// Takes out those that no stream can touch.
    pub(super) fn take_scratch(&mut self, capture: CaptureId) -> Vec<T> {
        let is_ready = |free: &mut Free<T>| {
            free.is_scratch && free.captures == [capture] && free.streams.is_empty()
        };
        self.held.extract_if(.., is_ready).map(|free| free.item).collect()
    }

    /// Keeps `free` for those of its captures that still exist, or else gives it back.
    pub(super) fn hold(&mut self, mut free: Free<T>) -> Option<Free<T>> {
        // What two captures have held is scratch to neither, even after one has gone.
        free.is_scratch &= free.captures.len() == 1 && free.fences.is_empty();
        let is_gone = |capture: &mut CaptureId| self.all.iter().all(|(other, _)| other != capture);
        if free.captures.extract_if(.., is_gone).count() > 0 {
            add_streams(&mut free.streams, &self.launched_on);
        }
        if free.captures.is_empty() {
            return Some(free);
        }
        self.held.push(free);
        None
    }

    /// Forgets an ended capture, and returns the frees that no other holds.
    pub(super) fn release(
        &mut self,
        capture: CaptureId,
        streams: &[Stream],
        backend: &dyn Backend,
    ) -> Vec<Free<T>> {
        let is_ended = !self.is_open(capture);
        let Some((_, only)) =
            self.all.extract_if(.., |known| is_ended && known.0 == capture).next()
        else {
            return Vec::new();
        };
        self.launched_on.retain(|&stream| !backend.is_finished(stream));
        // If it had one stream, each of its blocks belongs to that, or is marked with it.
        add_streams(&mut self.launched_on, streams.iter().filter(|&&stream| Some(stream) != only));
        let unheld = self.held.extract_if(.., |free| {
            if free.captures.extract_if(.., |holder| *holder == capture).count() > 0 {
                add_streams(&mut free.streams, streams);
            }
            free.captures.is_empty()
        });
        unheld.collect()
    }

    pub(super) fn held(&self) -> &[Free<T>] {
        &self.held
    }

    pub(super) fn into_held(self) -> Vec<Free<T>> {
        self.held
    }
}

fn add_streams<'a>(set: &mut Vec<Stream>, streams: impl IntoIterator<Item = &'a Stream>) {
    for stream in streams {
        if !set.contains(stream) {
            set.push(*stream);
        }
    }
}

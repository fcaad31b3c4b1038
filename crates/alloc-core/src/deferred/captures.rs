//! Keeping freed memory untouched for as long as a graph may use it.

use super::Free;
use crate::{Backend, CaptureId, Error, Result, Stream};

#[derive(Debug)]
pub(super) struct Captures<T> {
    recording: Vec<(CaptureId, Stream)>,
    ended: Vec<(CaptureId, Stream)>,
    held: Vec<Free<T>>,
    /// Other streams that dropped captures were launched on. A block that outlives its capture
    /// waits for them all, which spares us a record of every capture that there ever was.
    launched_on: Vec<Stream>,
}

impl<T> Default for Captures<T> {
    fn default() -> Self {
        let (recording, ended, held, launched_on) = Default::default();
        Self { recording, ended, held, launched_on }
    }
}

impl<T> Captures<T> {
    pub(super) fn any_recording(&self) -> bool {
        !self.recording.is_empty()
    }

    pub(super) fn on(&self, stream: Stream) -> Option<CaptureId> {
        self.recording.iter().find(|&&(_, on)| on == stream).map(|&(capture, _)| capture)
    }

    pub(super) fn begin(&mut self, stream: Stream) -> Result<CaptureId> {
        if self.on(stream).is_some() {
            return Err(Error::Recording(stream));
        }
        let capture = CaptureId::unique();
        self.recording.push((capture, stream));
        Ok(capture)
    }

    pub(super) fn end(&mut self, capture: CaptureId) -> Option<Stream> {
        let scope = self.recording.extract_if(.., |scope| scope.0 == capture).next()?;
        self.ended.push(scope);
        Some(scope.1)
    }

    /// Keeps `free` for those of its captures that still exist, or else gives it back.
    pub(super) fn hold(&mut self, mut free: Free<T>) -> Option<Free<T>> {
        let all = self.recording.iter().chain(&self.ended);
        let is_gone = |capture: &mut CaptureId| all.clone().all(|(other, _)| other != capture);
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
        let Some((_, own)) = self.ended.extract_if(.., |ended| ended.0 == capture).next() else {
            return Vec::new();
        };
        self.launched_on.retain(|&stream| !backend.is_finished(stream));
        // Each of its blocks belongs to its own stream, or is marked with it.
        add_streams(&mut self.launched_on, streams.iter().filter(|&&stream| stream != own));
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

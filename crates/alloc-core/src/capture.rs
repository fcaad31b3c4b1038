//! Keeping a recorded graph's memory where the graph expects it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Allocator, Result, Stream, ToAllocator};

/// Names one capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(u64);

impl CaptureId {
    /// A name that no other capture of this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Holds the memory of a graph that is recorded once and launched many times.
///
/// From [`begin`](Self::begin) to [`end`](Self::end), every block that is allocated on the stream
/// or marked as used on it joins the capture. Freeing such a block leaves its bytes untouched
/// until this handle is dropped, except that blocks made and freed inside the scope are reused
/// inside it. The allocator neither releases memory nor waits for the device during the scope.
#[derive(Debug)]
#[must_use = "dropping a capture lets go of its blocks"]
pub struct Capture {
    allocator: Arc<dyn Allocator>,
    id: CaptureId,
    streams: Vec<Stream>,
    recording: bool,
}

impl Capture {
    /// Opens the scope. Call this before the device starts to record: it may wait for queued
    /// work, so that all cached memory can serve the graph.
    pub fn begin(allocator: impl ToAllocator, stream: Stream) -> Result<Self> {
        let allocator = allocator.to_allocator();
        let id = allocator.begin_capture(stream)?;
        Ok(Self { allocator, id, streams: vec![stream], recording: true })
    }

    /// Closes the scope, after the device has stopped recording. A second call does nothing.
    pub fn end(&mut self) {
        if std::mem::take(&mut self.recording) {
            // SAFETY: this handle began the capture. Whoever records a graph over our blocks has
            // taken their native handles, and answers for ending that recording first.
            unsafe { self.allocator.end_capture(self.id) };
        }
    }

    /// Says that the graph is also launched on `stream`, whose work its blocks must then outlast.
    pub fn mark_used(&mut self, stream: Stream) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.end();
        // SAFETY: this handle began and ended the capture. Whoever launches the graph answers for
        // naming its streams, and for keeping this handle until the last launch.
        unsafe { self.allocator.release_capture(self.id, &self.streams) };
    }
}

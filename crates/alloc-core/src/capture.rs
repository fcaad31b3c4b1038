//! Keeping a recorded graph's memory where the graph expects it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::{Allocator, Error, Result, Stream, ToAllocator, lock};

/// Names one capture, or all those of a group.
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
    group: GraphGroup,
    recording: bool,
}

impl Capture {
    /// Opens the scope. Call this before the device starts to record: it may wait for queued
    /// work, so that all cached memory can serve the graph.
    pub fn begin(allocator: impl ToAllocator, stream: Stream) -> Result<Self> {
        // SAFETY: no other graph can join this group.
        unsafe { GraphGroup::new(allocator).begin(stream) }
    }

    /// Says that `stream` has forked from the recording, so that its blocks join the capture too.
    /// A back end that can [tell](crate::Backend::is_forked), as CUDA's can, needs no such call.
    pub fn join(&mut self, stream: Stream) -> Result<()> {
        let id = self.group.state().id.filter(|_| self.recording);
        let id = id.ok_or_else(|| Error::Invalid("the capture has ended".into()))?;
        // SAFETY: our group began the capture, and lives.
        unsafe { self.group.0.allocator.resume_capture(id, stream) }
    }

    /// Closes the scope, after the device has stopped recording. A second call does nothing.
    pub fn end(&mut self) {
        let id = self.group.state().id;
        if let Some(id) = id.filter(|_| std::mem::take(&mut self.recording)) {
            // SAFETY: our group began the capture. Whoever records a graph over our blocks has
            // taken their native handles, and answers for ending that recording first.
            unsafe { self.group.0.allocator.end_capture(id) };
            self.group.state().recording = false;
        }
    }

    /// Says that the graph is also launched on `stream`, whose work its blocks must then outlast.
    pub fn mark_used(&mut self, stream: Stream) {
        let streams = &mut self.group.state().streams;
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.end();
    }
}

/// Captures that share their scratch memory, since their graphs never run at once.
///
/// Each may reuse the blocks that were made in an earlier one and have been freed. The memory
/// returns when this handle, its clones and all its captures have been dropped.
#[derive(Clone, Debug)]
pub struct GraphGroup(Arc<Group>);

#[derive(Debug)]
struct Group {
    allocator: Arc<dyn Allocator>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    id: Option<CaptureId>,
    streams: Vec<Stream>,
    recording: bool,
}

impl GraphGroup {
    /// A group with no graph and no memory.
    pub fn new(allocator: impl ToAllocator) -> Self {
        Self(Arc::new(Group { allocator: allocator.to_allocator(), state: Mutex::default() }))
    }

    /// The allocator whose memory its graphs use.
    pub fn allocator(&self) -> &Arc<dyn Allocator> {
        &self.0.allocator
    }

    /// The name that [snapshots](crate::Extent::capture) know it by, once it has had a capture.
    pub fn id(&self) -> Option<CaptureId> {
        self.state().id
    }

    /// Like [`Capture::begin`], for the next graph of the group. They record one at a time.
    ///
    /// # Safety
    /// No two graphs of the group run at once. A block that is made in this capture and outlives it
    /// may lie in an earlier graph's scratch, so its bytes are not read once another graph of the
    /// group has run, until they are written again.
    pub unsafe fn begin(&self, stream: Stream) -> Result<Capture> {
        if std::mem::replace(&mut self.state().recording, true) {
            return Err(Error::Invalid("another graph of this group is being recorded".into()));
        }
        let (allocator, id) = (&self.0.allocator, self.state().id);
        let begun = match id {
            // SAFETY: this group began it, and releases it only when dropped.
            Some(id) => unsafe { allocator.resume_capture(id, stream) }.map(|()| id),
            None => allocator.begin_capture(stream),
        };
        let id = begun.inspect_err(|_| self.state().recording = false)?;
        self.state().id = Some(id);
        let mut capture = Capture { group: self.clone(), recording: true };
        capture.mark_used(stream);
        Ok(capture)
    }

    fn state(&self) -> crate::Locked<'_, State> {
        lock(&self.0.state)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let State { id, streams, .. } = std::mem::take(&mut *lock(&self.state));
        if let Some(id) = id {
            // SAFETY: each capture ended when it was dropped. Whoever launches a graph answers for
            // naming its streams, and for keeping its capture until the last launch.
            unsafe { self.allocator.release_capture(id, &streams) };
        }
    }
}

//! A user's commands as a short-lived stream, and the bindings that they use.

use std::fmt;
use std::sync::Arc;

use ash::vk;
use millpond_alloc_core::{Error, Fence, Result, Span, SpanMut, Stream};

use crate::device::{Shared, Vulkan};
use crate::queue::Point;
use crate::streams::Streams;

/// Your commands, from their recording to their submit.
///
/// Each block that it binds stays out of reuse until the commands have run, even if it is freed
/// first. Until the submit, whatever would have to wait for them fails with [`Error::Recording`].
/// Dropping it unsubmitted lets the blocks go.
#[must_use]
pub struct Submission {
    shared: Arc<Shared>,
    stream: Stream,
    waits: Vec<Point>,
    signals: Vec<Point>,
    /// The timeline value after its commands. Zero, which has always passed, if there are none.
    value: u64,
}

/// Where a span lies, for the commands of the [`Submission`] that gave it and no others.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Binding {
    /// The buffer, which other blocks share. An empty span has a small stand-in.
    pub buffer: vk::Buffer,
    /// Bytes from the start of the buffer.
    pub offset: u64,
    /// Its length in bytes.
    pub range: u64,
    /// Its address for shaders, unless it is empty, or the device is adopted or lacks
    /// `bufferDeviceAddress`.
    pub address: Option<vk::DeviceAddress>,
    offset_alignment: u64,
    max_range: u64,
}

impl Binding {
    /// Describes it as a storage buffer. An empty span is described as the 4 bytes of its stand-in.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is longer than a descriptor can be, or is a view that starts where
    /// none can.
    pub fn descriptor(&self) -> Result<vk::DescriptorBufferInfo> {
        let Self { buffer, offset, range, offset_alignment, max_range, .. } = *self;
        let why = if !offset.is_multiple_of(offset_alignment) {
            format!("a descriptor must start at a multiple of {offset_alignment}, not at {offset}")
        } else if range > max_range {
            format!("a descriptor holds at most {max_range} bytes, not {range}")
        } else {
            let range = if range == 0 { 4 } else { range };
            return Ok(vk::DescriptorBufferInfo { buffer, offset, range });
        };
        Err(Error::Invalid(format!("{why}; bind another view, or use the address")))
    }
}

impl Vulkan {
    /// Starts a submission of your own commands.
    pub fn submission(&self) -> Submission {
        Submission::new(self.shared.clone())
    }
}

impl Submission {
    fn new(shared: Arc<Shared>) -> Self {
        let stream = shared.streams.open(&shared.queue);
        Self { shared, stream, waits: Vec::new(), signals: Vec::new(), value: 0 }
    }

    /// Binds bytes that the commands only read.
    pub fn read(&mut self, span: &Span<'_>) -> Result<Binding> {
        let binding = self.binding(span)?;
        span.read_on(self.stream).map(|()| binding)
    }

    /// Binds bytes that the commands write, and may read.
    pub fn write(&mut self, span: &mut SpanMut<'_>) -> Result<Binding> {
        let binding = self.binding(span)?;
        span.write_on(self.stream).map(|()| binding)
    }

    /// Holds the commands, and all later work on the queue, until `semaphore` reaches `value`.
    /// A binary semaphore ignores the value.
    pub fn wait_for(&mut self, semaphore: vk::Semaphore, value: u64) {
        self.waits.push((semaphore, value));
    }

    /// Sets `semaphore` to `value` once the commands have run.
    pub fn signal(&mut self, semaphore: vk::Semaphore, value: u64) {
        self.signals.push((semaphore, value));
    }

    /// Submits `commands` between full barriers, after all earlier transfers and submissions.
    /// The fence is for the back end's `poll` and `wait`.
    ///
    /// # Safety
    /// The commands and semaphores are valid for `vkQueueSubmit` on the device's queue. Of pooled
    /// memory, the commands touch only this submission's bindings, and write only those from
    /// [`write`](Self::write). Barriers between the commands are yours to record.
    pub unsafe fn submit(mut self, commands: &[vk::CommandBuffer]) -> Result<Fence> {
        // SAFETY: the caller vouches for the work.
        self.value = unsafe { self.shared.queue.submit(commands, &self.waits, &self.signals) }?;
        Ok(Streams::fence(self.stream))
    }

    fn binding(&self, span: &Span<'_>) -> Result<Binding> {
        let shared = &self.shared;
        if !Arc::ptr_eq(&Vulkan::of(&**span.backend())?.shared, shared) {
            return Err(shared.foreign());
        }
        let (buffer, offset, address) = match span.location().filter(|_| !span.is_empty()) {
            Some(at) => {
                let (buffer, offset) = shared.locate(at)?;
                (buffer.raw, offset, buffer.address.map(|address| address + offset))
            }
            None => (shared.staging.placeholder(&shared.queue)?, 0, None),
        };
        let limits = &shared.gpu.properties.limits;
        let offset_alignment = limits.min_storage_buffer_offset_alignment;
        let max_range = limits.max_storage_buffer_range.into();
        Ok(Binding { buffer, offset, range: span.len(), address, offset_alignment, max_range })
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.shared.streams.close(self.stream, self.value);
    }
}

impl fmt::Debug for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("stream", &self.stream).finish_non_exhaustive()
    }
}

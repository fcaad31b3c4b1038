//! Bytes on their way from the device to the host.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use millpond_alloc_core::{Error, Result, Span, Stream};
use wgpu::BufferUsages;

use crate::Wgpu;
use crate::gpu::Submission;
use crate::timeline::Timeline;
use crate::transfer::At;

/// How long one poll of the future may wait, so that it does not spin at full speed.
const PATIENCE: Duration = Duration::from_micros(100);

/// A future for the bytes that a span held when it was made.
///
/// It borrows nothing, so the storage may be overwritten or dropped meanwhile, and it holds a
/// staging buffer of the span's size.
///
/// It runs on any executor, but does not let its task sleep: wgpu tells of finished work only when
/// it is polled. So each poll blocks in the driver for at most 0.1 ms, and wakes the task again.
/// Behind long work, call [`wait`](Self::wait) on a thread that may block.
#[derive(Debug)]
#[must_use = "await it, or call `wait`, to get the bytes"]
pub struct Readback {
    timeline: Arc<Timeline>,
    /// `None` for no bytes.
    staging: Option<Staging>,
    len: usize,
}

#[derive(Debug)]
struct Staging {
    buffer: wgpu::Buffer,
    /// Bytes before the wanted ones.
    lead: usize,
    submission: Option<Submission>,
}

impl Readback {
    /// Starts to read `span`, after the work submitted so far.
    ///
    /// # Errors
    ///
    /// [`Error::Recording`] if an open [`Encoder`](crate::Encoder) writes its block.
    pub fn new(span: &Span<'_>) -> Result<Self> {
        let timeline = &Wgpu::of(&**span.backend())?.timeline;
        span.read_on(Stream::DEFAULT)?;
        let from = span.location().filter(|_| !span.is_empty()).map(At::new).transpose()?;
        Self::start(timeline, from, span.len())
    }

    /// Blocks until the bytes have come.
    pub fn wait(self) -> Result<Vec<u8>> {
        self.settle()?;
        self.to_vec()
    }

    pub(crate) fn start(timeline: &Arc<Timeline>, from: Option<At<'_>>, len: u64) -> Result<Self> {
        let staging = from.map(|from| Staging::start(timeline, from, len)).transpose()?;
        let len = usize::try_from(len).map_err(|_| no_host_room(len))?;
        Ok(Self { timeline: Arc::clone(timeline), staging, len })
    }

    pub(crate) fn wait_into(self, into: &mut [u8]) -> Result<()> {
        self.settle()?;
        self.with_bytes(|bytes| into.copy_from_slice(bytes))
    }

    /// Even a wait with no timeout may end early: on OpenGL, after two seconds.
    fn settle(&self) -> Result<()> {
        while !self.is_ready(None)? {}
        Ok(())
    }

    /// The poll that finds the copy finished also maps the buffer, or fails to. The callback is of
    /// no use: one of the user's that runs before it may panic, or be the one that is waiting here.
    fn is_ready(&self, timeout: Option<Duration>) -> Result<bool> {
        match self.staging.as_ref().map(|staging| &staging.submission) {
            None => Ok(true),
            Some(None) => self.timeline.gpu.poll().map(|()| true),
            Some(Some(index)) => self.timeline.gpu.wait(index, timeout),
        }
    }

    fn to_vec(&self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        all.try_reserve_exact(self.len).map_err(|_| no_host_room(self.len as u64))?;
        self.with_bytes(|bytes| all.extend_from_slice(bytes))?;
        Ok(all)
    }

    fn with_bytes(&self, take: impl FnOnce(&[u8])) -> Result<()> {
        if let Some(staging) = &self.staging {
            let view = staging.buffer.get_mapped_range(..);
            self.timeline.gpu.alive()?;
            let view = view.map_err(|error| Error::Device(error.to_string()))?;
            take(&view[staging.lead..][..self.len]);
        }
        Ok(())
    }
}

impl Staging {
    fn start(timeline: &Timeline, from: At<'_>, len: u64) -> Result<Self> {
        let (gpu, (first, size)) = (&timeline.gpu, from.words_around(len));
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = gpu.buffer("millpond read-back", size, usage)?;
        let commands = gpu.catching(size, || {
            let mut commands = gpu.device.create_command_encoder(&Default::default());
            commands.copy_buffer_to_buffer(from.buffer, first, &buffer, 0, size);
            commands.finish()
        })?;
        let submission = timeline.submit(Some(commands), None)?;
        gpu.catching(size, || buffer.map_async(wgpu::MapMode::Read, .., |_| ()))?;
        Ok(Self { buffer, lead: (from.offset - first) as usize, submission })
    }
}

impl Future for Readback {
    type Output = Result<Vec<u8>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_ready(Some(PATIENCE))? {
            return Poll::Ready(self.to_vec());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

fn no_host_room(len: u64) -> Error {
    Error::Length(format!("the host has no room for {len} bytes; read them in parts"))
}

//! The guard around a command encoder, which keeps the blocks that it binds from being reused.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use millpond_alloc_core::{DType, Error, Result, Span, SpanMut, Stream};
use wgpu::CommandEncoder;

use crate::device::USAGE;
use crate::timeline::Timeline;
use crate::transfer::At;
use crate::{Binding, Wgpu};

/// A command encoder that gives out [`Binding`]s. It derefs to the encoder that it wraps.
///
/// A block that it has bound stays pending, if freed, until the commands have run or the guard is
/// dropped. While the guard is open, whatever would overtake its commands fails with
/// [`Error::Recording`]: a transfer of such a block, or a conflicting binding by another encoder.
/// Any number of open encoders may read one block. A guard that is forgotten stays open for ever.
#[derive(Debug)]
#[must_use = "nothing runs until it is submitted"]
pub struct Encoder {
    // Declared first, so that the commands are gone before their blocks are let go.
    commands: CommandEncoder,
    open: OpenStream,
}

#[derive(Debug)]
struct OpenStream {
    timeline: Arc<Timeline>,
    stream: Stream,
}

impl Encoder {
    pub(crate) fn new(timeline: &Arc<Timeline>, commands: CommandEncoder) -> Self {
        let open = OpenStream { timeline: Arc::clone(timeline), stream: timeline.open_stream() };
        Self { commands, open }
    }

    /// Binds `span`, as elements of `dtype`, for commands that only read it.
    pub fn bind(&self, span: &Span<'_>, dtype: DType) -> Result<Binding> {
        let binding = self.binding(span, dtype)?;
        span.read_on(self.open.stream)?;
        Ok(binding)
    }

    /// Binds `span`, as elements of `dtype`, for commands that may write it.
    pub fn bind_mut(&self, span: &mut SpanMut<'_>, dtype: DType) -> Result<Binding> {
        let binding = self.binding(span, dtype)?;
        span.write_on(self.open.stream)?;
        Ok(binding)
    }

    /// Submits the commands, without waiting for them.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] with wgpu's message if they are invalid. None of them runs then.
    pub fn submit(self) -> Result<()> {
        let Self { commands, open } = self;
        let commands = open.timeline.gpu.catching(0, || commands.finish())?;
        open.timeline.submit(Some(commands), Some(open.stream)).map(drop)
    }

    fn binding(&self, span: &Span<'_>, dtype: DType) -> Result<Binding> {
        let backend = Wgpu::of(&**span.backend())?;
        if !Arc::ptr_eq(&backend.timeline, &self.open.timeline) {
            return Err(Error::Invalid("the span and the encoder are on different devices".into()));
        }
        let (size, alignment, limit) = (span.len(), backend.alignment(), backend.binding_limit);
        if !size.is_multiple_of(dtype.block_bytes().into()) {
            return Err(Error::Length(format!("{size} bytes are not whole elements of {dtype}")));
        }
        let (buffer, start) = match span.location().filter(|_| size != 0) {
            Some(at) => (At::new(at)?.buffer.clone(), at.offset),
            // One each, so that two can be bound read-only and read-write together.
            None => (backend.timeline.gpu.buffer("millpond empty", alignment, USAGE)?, 0),
        };
        Ok(Binding { buffer, start, size, dtype, alignment, limit })
    }
}

impl Deref for Encoder {
    type Target = CommandEncoder;

    fn deref(&self) -> &CommandEncoder {
        &self.commands
    }
}

impl DerefMut for Encoder {
    fn deref_mut(&mut self) -> &mut CommandEncoder {
        &mut self.commands
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.timeline.abandon(self.stream);
    }
}

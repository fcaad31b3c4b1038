//! Copies between spans and cudarc's own slices.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};
use millpond_alloc_core::{Error, Result};

use crate::context::Context;
use crate::driver::call;
use crate::span::Target;
use crate::streams::Work;
use crate::timeline::is_capturing;
use crate::{CudaSpan, CudaSpanMut};

impl<T: Pod> CudaSpan<'_, T> {
    /// Copies its elements into a slice of cudarc's, of the same length, on any device.
    ///
    /// The host waits for the copy, unless both have one stream. A capture refuses it.
    pub fn copy_to(&self, mut to: CudaViewMut<'_, T>) -> Result<()> {
        self.span.read_on(self.target.own.id)?;
        let (len, stream) = (to.len(), Arc::clone(to.stream()));
        copy(&self.target, Direction::Out, len, &stream, || to.device_ptr_mut(&stream))
    }
}

impl<T: Pod> CudaSpanMut<'_, T> {
    /// Overwrites its elements from a slice of cudarc's, as [`CudaSpan::copy_to`] does the reverse.
    pub fn copy_from(&mut self, from: CudaView<'_, T>) -> Result<()> {
        self.span.write_on(self.target.own.id)?;
        let stream = from.stream();
        copy(&self.target, Direction::In, from.len(), stream, || from.device_ptr(stream))
    }
}

enum Direction {
    In,
    Out,
}

/// Copies between `span` and a slice of `len` elements, whose `pointer` is for its own `stream`.
fn copy<'s, T>(
    span: &Target<'_, T>,
    direction: Direction,
    len: usize,
    stream: &CudaStream,
    pointer: impl FnOnce() -> (CUdeviceptr, SyncOnDrop<'s>),
) -> Result<()> {
    if len != span.len {
        let why = format!("lengths differ: {} elements here and {len} in the slice", span.len);
        return Err(Error::Length(why));
    } else if len == 0 {
        return Ok(());
    }
    let context = Context::new(Arc::clone(stream.context()));
    let entered = context.enter()?;
    if is_capturing(&entered, stream.cu_stream())? {
        let why = "the slice's stream is capturing a graph, which would not hold the slice";
        return Err(Error::Unsupported(why.into()));
    }
    let (address, _in_use) = pointer();
    let work = if *stream == *span.stream { Work::Queued } else { Work::Blocking };
    if work == Work::Blocking {
        // SAFETY: the stream is alive, and not capturing.
        unsafe { call!(cuStreamSynchronize(stream.cu_stream())) }?;
    }
    let ours = (span.address, span.stream.context().cu_ctx());
    let theirs = (address, stream.context().cu_ctx());
    let ((to, target), (from, source)) = match direction {
        Direction::In => (ours, theirs),
        Direction::Out => (theirs, ours),
    };
    let size = len * size_of::<T>();
    // SAFETY: both hold `size` bytes, and the span's stream follows their other users. The copy is
    // on the slice's own stream, or ends before the slice is given back.
    span.streams.run(span.own.id, work, |native| unsafe {
        if target == source {
            call!(cuMemcpyDtoDAsync_v2(to, from, size, native))
        } else {
            call!(cuMemcpyPeerAsync(to, target, from, source, size, native))
        }
    })
}

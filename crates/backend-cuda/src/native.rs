//! Our hold on one of the driver's streams.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use millpond_alloc_core::Result;

use crate::context::{Context, Entered, drop_stream};
use crate::driver::{call, cudarc_error};

const NON_BLOCKING: u32 = 1;

/// A stream, which is dropped inside its context.
#[derive(Debug)]
pub(crate) struct Native {
    raw: CUstream,
    /// `None` for a stream that we made, until someone asks for cudarc's form of it.
    pub(crate) shared: Option<Arc<CudaStream>>,
}

// SAFETY: the driver lets any thread use a stream, and several at once.
unsafe impl Send for Native {}
// SAFETY: as above.
unsafe impl Sync for Native {}

impl Native {
    pub(crate) fn create(_: &Entered) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut raw, NON_BLOCKING)) }?;
        Ok(Self { raw, shared: None })
    }

    pub(crate) fn adopt(stream: Arc<CudaStream>) -> Self {
        Self { raw: stream.cu_stream(), shared: Some(stream) }
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    /// Its cudarc stream. One that we made is first replaced by one of cudarc's, which follows its
    /// work: a wrapper could outlive ours, and cudarc orders its slices only among its own streams.
    pub(crate) fn share(
        &mut self,
        context: &Arc<Context>,
        entered: &Entered,
    ) -> Result<Arc<CudaStream>> {
        if let Some(shared) = &self.shared {
            return Ok(Arc::clone(shared));
        }
        let made = context.native().new_stream();
        let next = Self::adopt(made.map_err(|why| cudarc_error("making a stream", &why))?);
        let event = context.event(entered)?;
        // SAFETY: all three are alive and of this context. No one has had a handle to capture with.
        unsafe {
            call!(cuEventRecord(*event, self.raw))?;
            call!(cuStreamWaitEvent(next.raw, *event, 0))?;
        }
        *self = next;
        self.share(context, entered)
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        match self.shared.take() {
            Some(stream) => drop_stream(stream),
            // SAFETY: the stream is ours alone, and the driver lets its queued work finish.
            None => drop(unsafe { call!(cuStreamDestroy_v2(self.raw)) }),
        }
    }
}

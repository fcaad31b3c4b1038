//! Gives the caller's raw stream handles the numbers that pools know streams by.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, RwLock};

use millpond::cuda::Cuda;
use millpond::cuda::cudarc::driver::CudaStream;
use millpond::cuda::cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureStatus};
use millpond::{Backend, Error, Result, Stream};

use crate::held;

/// `cudaStreamLegacy`, which like null names the default stream, and `cudaStreamPerThread`.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// A `cudaStream_t` that is alive until it is closed.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Handle(CUstream);

impl Handle {
    pub(crate) fn is_capturing(self) -> Result<bool> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        if self.0.addr() > LEGACY {
            // SAFETY: the stream is alive, and the pointer is to a local.
            check("cuStreamIsCapturing", unsafe { sys::cuStreamIsCapturing(self.0, &mut status) })?;
        }
        Ok(status != none)
    }
}

/// One device's streams, by handle. The back end would close one whose wrapper was dropped.
#[derive(Debug, Default)]
pub(crate) struct Streams(RwLock<BTreeMap<usize, (Stream, Arc<CudaStream>)>>);

impl Streams {
    /// The number of `handle`, or `None` if it belongs to another context than `device`'s.
    pub(crate) fn number(&self, device: &Cuda, Handle(raw): Handle) -> Result<Option<Stream>> {
        if raw.addr() <= LEGACY {
            return Ok(Some(Stream::DEFAULT));
        } else if raw.addr() == PER_THREAD {
            let why = "cudaStreamPerThread cannot be fenced from other threads; make a stream";
            return Err(Error::Unsupported(why.into()));
        } else if let Some(&(stream, _)) = held(self.0.read()).get(&raw.addr()) {
            return Ok(Some(stream));
        }
        let mut context = ptr::null_mut();
        // SAFETY: the stream is alive, and the pointer is to a local.
        check("cuStreamGetCtx", unsafe { sys::cuStreamGetCtx(raw, &mut context) })?;
        if context != device.context().cu_ctx() {
            return Ok(None);
        }
        let mut known = held(self.0.write());
        if let Some(&(stream, _)) = known.get(&raw.addr()) {
            return Ok(Some(stream));
        }
        // SAFETY: the stream is of this context, and its owner closes it before destroying it.
        let native = unsafe { device.context().wrap_borrowed_stream(raw) };
        let stream = device.adopt_stream(&native)?;
        known.insert(raw.addr(), (stream, native));
        Ok(Some(stream))
    }

    /// Stops using `handle`, whose value CUDA may then give to a new stream.
    pub(crate) fn close(&self, device: &Cuda, Handle(raw): Handle) -> Result<()> {
        let mut known = held(self.0.write());
        let Some(&(stream, _)) = known.get(&raw.addr()) else { return Ok(()) };
        device.close_stream(stream);
        if device.native_stream(stream).is_ok() {
            let why = "the stream's last event could not be recorded; do not destroy it yet";
            return Err(Error::Device(why.into()));
        }
        known.remove(&raw.addr());
        Ok(())
    }
}

fn check(call: &str, code: CUresult) -> Result<()> {
    code.result().map_err(|_| Error::Device(format!("{call} failed with {code:?}")))
}

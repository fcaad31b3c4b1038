//! Gives the caller's raw stream handles the numbers that pools know streams by.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use millpond::cuda::cudarc::driver::CudaStream;
use millpond::cuda::cudarc::driver::sys::CUstream;
use millpond::cuda::{Cuda, handles};
use millpond::{Backend, Error, Result, Stream};
use millpond_alloc_core::internal::unpoisoned;

/// `cudaStreamLegacy`, which like null names the default stream, and `cudaStreamPerThread`.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// A `cudaStream_t` that is alive until it is closed.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Handle(CUstream);

impl Handle {
    pub(crate) fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is alive, and is not a default one.
        Ok(self.0.addr() > LEGACY && unsafe { handles::is_capturing(self.0) }?)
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
        } else if let Some(&(stream, _)) = unpoisoned(self.0.read()).get(&raw.addr()) {
            return Ok(Some(stream));
        }
        // SAFETY: the stream is alive, and is not a default one.
        if unsafe { handles::context_of(raw) }? != device.context().cu_ctx() {
            return Ok(None);
        }
        let mut known = unpoisoned(self.0.write());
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
        let mut known = unpoisoned(self.0.write());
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

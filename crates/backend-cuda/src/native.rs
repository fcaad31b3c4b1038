//! Our hold on one of the driver's streams.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use millpond_alloc_core::{Error, Result};

use crate::context::{Context, Entered, drop_stream};
use crate::driver::{NON_BLOCKING, call, cudarc_error};
use crate::threads::this_thread;

/// CUDA's `CU_STREAM_LEGACY`, which like null names the default stream, and `CU_STREAM_PER_THREAD`.
pub(crate) const LEGACY: CUstream = ptr::without_provenance_mut(1);
pub(crate) const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

/// What a user names a stream by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    /// The address of its `CudaStream`, which we keep alive.
    Shared(usize),
    /// The thread whose default stream it is.
    Thread(u64),
    /// A bare handle, which its owner may destroy.
    Handle(usize),
}

impl Key {
    pub(crate) fn of_handle(raw: CUstream) -> Self {
        if raw == PER_THREAD { Self::Thread(this_thread()) } else { Self::Handle(raw.addr()) }
    }
}

/// Why a stream is to be touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// To learn how far it has got, which is worth no wait and no dependency.
    Ask,
    /// To put something in order with it.
    Order,
}

/// A stream, which is dropped inside its context.
#[derive(Debug)]
pub(crate) struct Native {
    raw: CUstream,
    /// `None` for a stream that we made, until someone asks for cudarc's form of it.
    pub(crate) shared: Option<Arc<CudaStream>>,
    /// Set for a stream that we cannot keep alive.
    foreign: Option<Key>,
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
        Ok(Self { raw, shared: None, foreign: None })
    }

    pub(crate) fn adopt(stream: Arc<CudaStream>) -> Self {
        Self { raw: stream.cu_stream(), shared: Some(stream), foreign: None }
    }

    pub(crate) fn borrow(raw: CUstream) -> Self {
        Self { raw, shared: None, foreign: Some(Key::of_handle(raw)) }
    }

    pub(crate) fn key(&self) -> Option<Key> {
        self.foreign.or(self.shared.as_ref().map(|shared| Key::Shared(Arc::as_ptr(shared).addr())))
    }

    /// The handle by which this thread may touch it. A bare one must be known to be `alive`.
    pub(crate) fn reach(&self, need: Need, alive: bool) -> Option<CUstream> {
        match self.foreign {
            // The default stream takes turns with every thread's, and so can stand in for it.
            Some(Key::Thread(own)) if own != this_thread() => {
                (need == Need::Order).then_some(LEGACY)
            }
            Some(Key::Handle(_)) => alive.then_some(self.raw),
            _ => Some(self.raw),
        }
    }

    /// Its cudarc stream, if none has to be made.
    pub(crate) fn wrapper(&self, context: &Context) -> Option<Arc<CudaStream>> {
        match self.foreign {
            Some(Key::Thread(own)) if own == this_thread() => {
                Some(context.native().per_thread_stream())
            }
            Some(Key::Thread(_)) => Some(context.native().default_stream()),
            _ => self.shared.clone(),
        }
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
        } else if self.foreign.is_some() {
            return Err(Error::Unsupported("the stream is known only by a bare handle".into()));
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
            None if self.foreign.is_some() => {}
            // SAFETY: the stream is ours alone, and the driver lets its queued work finish.
            None => drop(unsafe { call!(cuStreamDestroy_v2(self.raw)) }),
        }
    }
}

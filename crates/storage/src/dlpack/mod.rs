//! Tensors to and from other libraries, through versioned DLPack and with no copy.
//!
//! [`Storage::into_dlpack`](crate::Storage::into_dlpack) makes a [`Tensor`], and
//! [`Storage::from_dlpack`](crate::Storage::from_dlpack) takes one.

mod abi;
mod export;
mod import;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, Stream};

/// Owns a `DLManagedTensorVersioned`, and calls its deleter on drop.
#[derive(Debug)]
pub struct Tensor {
    raw: NonNull<abi::Managed>,
    /// Where an export of ours has work queued. With a raw tensor, the caller answers for that.
    ready_on: Option<(Arc<dyn Backend>, Stream)>,
    /// The host pointer of an export of ours. Pinned memory is described by its page-locked
    /// address, which safe code must not get a slice of.
    host: Option<NonNull<u8>>,
    /// Whether it is an export of ours that another process may write.
    is_shared: bool,
}

// SAFETY: `from_raw` requires a deleter that any thread may call, and ours is one.
unsafe impl Send for Tensor {}
// SAFETY: a shared reference only reads the description, which nothing changes.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Takes over a `DLManagedTensorVersioned *` of any version.
    ///
    /// # Safety
    /// The caller owns the tensor, and any thread may call its deleter. Until then its description
    /// is true and unchanged, and its elements are initialised. Nothing else writes them, nor
    /// reads them while storage writes, except work queued on the stream given at import.
    pub unsafe fn from_raw(managed: NonNull<c_void>) -> Self {
        Self { raw: managed.cast(), ready_on: None, host: None, is_shared: false }
    }

    /// Gives up the `DLManagedTensorVersioned *`. Its new owner calls the deleter, once.
    #[must_use = "the tensor leaks unless its deleter is called"]
    pub fn into_raw(mut self) -> NonNull<c_void> {
        self.ready_on = None;
        ManuallyDrop::new(self).raw.cast()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let managed = self.raw.as_ptr();
        // SAFETY: we own the tensor, and every version keeps the deleter in this place.
        unsafe {
            if let Some(deleter) = (*managed).deleter {
                deleter(managed);
            }
        }
    }
}

/// Refuses a stream that `device` does not have. Memory marked with it could never be freed.
fn check_stream(device: &dyn Backend, stream: Stream) -> Result<(), Error> {
    match device.record(stream) {
        Err(unknown @ Error::Invalid(_)) => Err(unknown),
        // A stream that is capturing gives no fence, but it exists.
        _ => Ok(()),
    }
}

/// Why an export or import failed, with the storage or tensor that was passed in.
///
/// `?` turns it into an [`Error`], and drops the value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused<T> {
    /// The cause.
    pub error: Error,
    /// What was passed in.
    pub value: Box<T>,
}

impl<T> Refused<T> {
    fn new(error: Error, value: T) -> Self {
        Self { error, value: Box::new(value) }
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T: fmt::Debug> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

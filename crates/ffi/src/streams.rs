//! The caller's stream handles.

use millpond::Result;
use millpond::cuda::Cuda;
use millpond::cuda::cudarc::driver::sys::CUstream;
use millpond::cuda::handles::{self, Named};

/// A `cudaStream_t`, which is alive during the call that it is passed to.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Handle(CUstream);

impl Handle {
    /// Its stream, or `None` if that is not one of `device`. The result must not outlast the call.
    pub(crate) fn name(self, device: &Cuda) -> Result<Option<Named<'_>>> {
        // SAFETY: the stream is alive until the call returns.
        unsafe { Named::new(device, self.0) }
    }

    /// Stops using it, if `device` ever did.
    pub(crate) fn close(self, device: &Cuda) -> Result<()> {
        if !handles::is_known(device, self.0) {
            return Ok(());
        }
        self.name(device)?.map_or(Ok(()), Named::close)
    }
}

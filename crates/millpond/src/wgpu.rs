//! The wgpu back end, and shorthands that take storage to it.
//!
//! ```no_run
//! use millpond::wgpu::WgpuStorage;
//! use millpond::{Device, Storage};
//!
//! async fn bytes() -> millpond::Result<Vec<u8>> {
//!     let storage = Storage::from_slice(Device::open("wgpu")?.default_pool()?, &[1u8, 2, 3])?;
//!     storage.read_back()?.await
//! }
//! ```

use millpond_alloc_core::Result;
pub use millpond_backend_wgpu::*;
use millpond_storage::AnyBuffer;

/// Binds any buffer on a wgpu device for kernels, and reads it back without blocking.
pub trait WgpuStorage: AnyBuffer {
    /// Its elements, for commands of `encoder` that only read them.
    fn bind(&self, encoder: &Encoder) -> Result<Binding> {
        encoder.bind(&self.span()?, self.dtype())
    }

    /// Its elements, for commands of `encoder` that may write them.
    fn bind_mut(&mut self, encoder: &Encoder) -> Result<Binding> {
        let dtype = self.dtype();
        encoder.bind_mut(&mut self.span_mut()?, dtype)
    }

    /// Starts to copy its bytes, as they are now, to the host.
    fn read_back(&self) -> Result<Readback> {
        Readback::new(&self.span()?)
    }
}

impl<B: AnyBuffer + ?Sized> WgpuStorage for B {}

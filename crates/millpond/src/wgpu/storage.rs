//! Shorthands that take storage to the wgpu back end, of whichever version the parent module has.

use millpond_alloc_core::Result;
use millpond_storage::AnyBuffer;

use super::{Binding, Encoder, Readback};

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

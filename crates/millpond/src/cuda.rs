//! The CUDA back end, and shorthands that take storage to cudarc.
//!
//! ```no_run
//! use millpond::cuda::{Cuda, CudaStorage};
//! use millpond::{Device, Storage};
//!
//! let device = Device::open("cuda:0")?;
//! let stream = Cuda::of(&*device)?.context().new_stream()?;
//! let storage = Storage::from_slice(device.default_pool()?, &[1.0f32, 2.0])?;
//! let mut slice = stream.alloc_zeros::<f32>(2)?;
//! storage.cuda_on::<f32>(&stream)?.copy_to(slice.as_view_mut())?;
//! assert_eq!(stream.clone_dtoh(&slice)?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytemuck::Pod;
use millpond_alloc_core::{Backend, DType, Element, Error, Fence, Result};
use millpond_backend_cuda::cudarc::driver::CudaStream;
pub use millpond_backend_cuda::*;
use millpond_storage::{AnyBuffer, Storage};

/// Lends any buffer on a CUDA device to cudarc, and copies it to and from pinned memory.
pub trait CudaStorage: AnyBuffer {
    /// Its elements, for work that reads them on the stream that it was made on.
    fn cuda<T: Element + Pod>(&self) -> Result<CudaSpan<'_, T>> {
        self.cuda_on(&own_stream(self)?)
    }

    /// Its elements, for work that reads them on `stream`.
    fn cuda_on<T: Element + Pod>(&self, stream: &Arc<CudaStream>) -> Result<CudaSpan<'_, T>> {
        same_dtype(self.dtype(), T::DTYPE)?;
        CudaSpan::new(self.span()?, stream)
    }

    /// Its elements, for work that writes them on the stream that it was made on.
    fn cuda_mut<T: Element + Pod>(&mut self) -> Result<CudaSpanMut<'_, T>> {
        self.cuda_mut_on(&own_stream(self)?)
    }

    /// Its elements, for work that writes them on `stream`.
    fn cuda_mut_on<T: Element + Pod>(
        &mut self,
        stream: &Arc<CudaStream>,
    ) -> Result<CudaSpanMut<'_, T>> {
        same_dtype(self.dtype(), T::DTYPE)?;
        CudaSpanMut::new(self.span_mut()?, stream)
    }

    /// Starts to overwrite its elements with those of `pinned`, on `stream`. Later work on this
    /// buffer follows the copy. On an error `pinned` is dropped, so pass a clone to keep it.
    fn upload(&mut self, pinned: Storage, stream: &Arc<CudaStream>) -> Result<Transfer> {
        same_dtype(self.dtype(), pinned.dtype())?;
        let device = Arc::clone(self.device());
        Cuda::of(&*device)?;
        // SAFETY: writing the pinned bytes takes the only handle and a new span, which waits.
        let end = unsafe { copy_async(&pinned.span()?, &mut self.span_mut()?, stream) }?;
        Ok(Transfer { pinned: Some(pinned), device, end })
    }

    /// Starts to copy its elements into `pinned`, on `stream`. On an error `pinned` is dropped.
    fn download(&self, mut pinned: Storage, stream: &Arc<CudaStream>) -> Result<Transfer> {
        same_dtype(self.dtype(), pinned.dtype())?;
        let device = Arc::clone(self.device());
        Cuda::of(&*device)?;
        // SAFETY: we own the only handle, so no slice of it is left, and a new one waits.
        let end = unsafe { copy_async(&self.span()?, &mut pinned.span_mut()?, stream) }?;
        Ok(Transfer { pinned: Some(pinned), device, end })
    }
}

impl<B: AnyBuffer + ?Sized> CudaStorage for B {}

/// A copy to or from pinned storage, which it owns. Dropping or forgetting it is harmless: the
/// pinned block is not reused before the copy ends.
///
/// It is a future too. No thread is started to wake its task, so each poll wakes that at once.
#[derive(Debug)]
pub struct Transfer {
    /// Until it has been given back.
    pinned: Option<Storage>,
    device: Arc<dyn Backend>,
    end: Option<Fence>,
}

impl Transfer {
    /// Whether the copy has ended. Never blocks.
    pub fn is_done(&self) -> Result<bool> {
        self.end.map_or(Ok(true), |end| self.device.poll(end))
    }

    /// Blocks until the copy has ended, and gives the pinned storage back.
    pub fn wait(mut self) -> Result<Storage> {
        self.end.map_or(Ok(()), |end| self.device.wait(end))?;
        self.finish()
    }

    fn finish(&mut self) -> Result<Storage> {
        self.pinned
            .take()
            .ok_or_else(|| Error::Invalid("the transfer was polled after its end".into()))
    }
}

impl Future for Transfer {
    type Output = Result<Storage>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<Storage>> {
        if self.is_done()? {
            return Poll::Ready(self.finish());
        }
        std::thread::yield_now();
        task.waker().wake_by_ref();
        Poll::Pending
    }
}

fn own_stream(buffer: &(impl AnyBuffer + ?Sized)) -> Result<Arc<CudaStream>> {
    Cuda::of(&**buffer.device())?.native_stream(buffer.span()?.stream())
}

fn same_dtype(actual: DType, asked: DType) -> Result<()> {
    if actual == asked {
        Ok(())
    } else {
        Err(Error::WrongDType { actual: actual.name(), asked: asked.name() })
    }
}

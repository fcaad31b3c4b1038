//! Spans in the form that cuBLAS and cudarc's other libraries take.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use crate::{CudaSpan, CudaSpanMut};

/// A span that is a [`DevicePtr`], and if it may write a [`DevicePtrMut`].
///
/// It takes `unsafe` to get one, because cudarc's safe functions do as they like with the pointer.
/// Work on any stream of the span's context is ordered and marked, though the host waits for a
/// stream that was never adopted.
///
/// # Safety
/// The work that is given it:
/// - stays inside its elements. `memcpy_dtoh` copies as many as its *target* has, and cuFFT and
///   NCCL check no lengths;
/// - runs on the stream that cudarc takes the pointer for. `memcpy_dtod` and `clone_dtod` between
///   contexts do not, nor does work that an NCCL group puts off;
/// - is recorded into a graph only by [`Graph::capture`](crate::Graph::capture), or inside a
///   [`Capture`](millpond_alloc_core::Capture) that outlasts every launch and knows their streams.
///
/// ```no_run
/// # use millpond_backend_cuda::{CudaSpanMut, cudarc::driver::*};
/// # fn f(stream: &std::sync::Arc<CudaStream>, mut span: CudaSpanMut<f32>) {
/// // SAFETY: it sets the span's own elements, and the stream is not capturing.
/// stream.memset_zeros(unsafe { span.raw_mut() });
/// # }
/// ```
///
/// Safe code cannot copy past a span's end,
///
/// ```compile_fail,E0277
/// # use millpond_backend_cuda::{CudaSpan, cudarc::driver::*};
/// # fn f(stream: &std::sync::Arc<CudaStream>, span: CudaSpan<f32>) {
/// stream.memcpy_dtoh(&span, &mut vec![0f32; span.len() + 1]);
/// # }
/// ```
/// ```compile_fail,E0277
/// # use millpond_backend_cuda::{CudaSpanMut, cudarc::driver::*};
/// # fn f(stream: &std::sync::Arc<CudaStream>, span: CudaSpanMut<f32>) {
/// stream.memcpy_dtoh(&span, &mut vec![0f32; span.len() + 1]);
/// # }
/// ```
///
/// nor have another device read it unannounced,
///
/// ```compile_fail,E0277
/// # use millpond_backend_cuda::{CudaSpan, cudarc::driver::*};
/// # fn f(span: CudaSpan<f32>, mut elsewhere: CudaSlice<f32>) {
/// elsewhere.stream().clone().memcpy_dtod(&span, &mut elsewhere);
/// # }
/// ```
///
/// nor record work on it in a graph that outlives it,
///
/// ```compile_fail,E0277
/// # use millpond_backend_cuda::{CudaSpanMut, cudarc::driver::*};
/// # fn f(stream: &std::sync::Arc<CudaStream>, mut span: CudaSpanMut<f32>) {
/// stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
/// stream.memset_zeros(&mut span);
/// # }
/// ```
///
/// nor get the form that could:
///
/// ```compile_fail,E0133
/// fn f(span: millpond_backend_cuda::CudaSpan<f32>) { span.raw(); }
/// ```
/// ```compile_fail,E0133
/// fn f(span: millpond_backend_cuda::CudaSpanMut<f32>) { span.raw(); }
/// ```
/// ```compile_fail,E0133
/// fn f(mut span: millpond_backend_cuda::CudaSpanMut<f32>) { span.raw_mut(); }
/// ```
#[derive(Debug)]
#[repr(transparent)]
pub struct Raw<S>(S);

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<T> $name<'_, T> {
            /// Lends it to cuBLAS, or to any other function that reads a [`DevicePtr`].
            ///
            /// # Safety
            /// See [`Raw`].
            pub unsafe fn raw(&self) -> &Raw<Self> {
                // SAFETY: `Raw` is transparent.
                unsafe { &*ptr::from_ref(self).cast() }
            }
        }

        impl<T> DevicePtr<T> for Raw<$name<'_, T>> {
            fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
                self.0.pointer_to_read(stream)
            }
        }
    )*};
}

readable!(CudaSpan, CudaSpanMut);

impl<T> CudaSpanMut<'_, T> {
    /// Lends it to cuBLAS, or to any other function that writes a [`DevicePtrMut`].
    ///
    /// # Safety
    /// See [`Raw`].
    pub unsafe fn raw_mut(&mut self) -> &mut Raw<Self> {
        // SAFETY: `Raw` is transparent.
        unsafe { &mut *ptr::from_mut(self).cast() }
    }
}

impl<T> DevicePtrMut<T> for Raw<CudaSpanMut<'_, T>> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.pointer_to_write(stream)
    }
}

impl<T, S: DeviceSlice<T>> DeviceSlice<T> for Raw<S> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

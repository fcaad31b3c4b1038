//! Typed spans that cudarc's launches take in place of its own slices.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaStream, DeviceSlice, DriverError, LaunchArgs, PushKernelArg, SyncOnDrop};
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Result, Span, SpanMut, Stream};

use crate::device::streams_of;
use crate::streams::Streams;
use crate::timeline::Loan;

/// Elements on a CUDA device, borrowed for work that reads them.
///
/// Making one marks its stream as a user of the block, and orders it after the last write. It goes
/// to a kernel as it is, and to cuBLAS through [`raw`](Self::raw). cudarc does not tell a kernel's
/// arguments where they run, so its `unsafe` launch must be on the stream that this was made for.
#[derive(Debug)]
pub struct CudaSpan<'a, T> {
    pub(crate) span: Span<'a>,
    pub(crate) target: Target<'a, T>,
}

/// As [`CudaSpan`], for work that also writes. Its stream follows all the block's other users.
#[derive(Debug)]
pub struct CudaSpanMut<'a, T> {
    pub(crate) span: SpanMut<'a>,
    pub(crate) target: Target<'a, T>,
}

#[derive(Debug)]
pub(crate) struct Target<'a, T> {
    pub(crate) streams: &'a Streams,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) own: Loan,
    /// The other streams that cudarc took the pointer for.
    others: Mutex<Vec<Loan>>,
    pub(crate) address: CUdeviceptr,
    pub(crate) len: usize,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Target<'a, T> {
    fn new(span: &Span<'a>, stream: &Arc<CudaStream>) -> Result<Self> {
        let streams = streams_of(span)?;
        let (size, align) = (size_of::<T>() as u64, align_of::<T>() as u64);
        let address = span.address().unwrap_or(align);
        if size == 0 || !span.len().is_multiple_of(size) {
            let why = format!("{} bytes are not whole elements of {size} bytes", span.len());
            return Err(Error::Length(why));
        } else if !address.is_multiple_of(align) {
            return Err(Error::Invalid(format!("{address:#x} is not aligned to {align} bytes")));
        }
        let target = Self {
            streams,
            stream: Arc::clone(stream),
            own: streams.adopt_and_lend(stream)?,
            others: Mutex::default(),
            address,
            len: (span.len() / size) as usize,
            element: PhantomData,
        };
        target.note_home(span.stream(), target.own.id);
        Ok(target)
    }
}

impl<T> Target<'_, T> {
    /// Lets a graph that is being recorded on `stream` know which stream the block belongs to.
    fn note_home(&self, home: Stream, stream: Stream) {
        self.streams.captures.note_peer(stream, home);
    }

    /// The number of `stream`, if it has one. It then stays open for as long as the span lasts.
    fn keep_open(&self, stream: &CudaStream) -> Option<Stream> {
        let id = self.streams.find(stream)?;
        if id != self.own.id {
            let mut others = lock(&self.others);
            if others.iter().all(|loan| loan.id != id) {
                others.push(self.streams.lend(id)?);
            }
        }
        Some(id)
    }

    /// The pointer for work on `stream`, which is `marked` as a user if it has a number and all
    /// went well. If not, the host waits before and after the work.
    fn pointer<'s>(
        &self,
        span: &Span<'_>,
        stream: &'s CudaStream,
        marked: Option<Stream>,
    ) -> (CUdeviceptr, SyncOnDrop<'s>) {
        if let Some(id) = marked {
            self.note_home(span.stream(), id);
            (self.address, SyncOnDrop::Record(None))
        } else if span.synchronize().is_ok() {
            (self.address, SyncOnDrop::Sync(Some(stream)))
        } else {
            refuse(stream);
            (0, SyncOnDrop::Record(None))
        }
    }

    /// The pointer for a kernel, once `mark` has prepared the span again: since it was made, cuBLAS
    /// may have used it on another stream.
    fn for_launch(&self, home: Stream, mark: impl FnOnce(Stream) -> Result<()>) -> &CUdeviceptr {
        if mark(self.own.id).is_err() {
            refuse(&self.stream);
            return &0;
        }
        self.note_home(home, self.own.id);
        &self.address
    }
}

/// cudarc's traits cannot return an error, so this leaves one for its next call to report. That
/// may be another thread's, so the refused work also gets a null pointer.
fn refuse(stream: &CudaStream) {
    stream.context().record_err(Err::<(), _>(DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE)));
}

impl<'a, T: Pod> CudaSpan<'a, T> {
    /// Prepares `span` for work on `stream`, which is adopted if need be.
    pub fn new(span: Span<'a>, stream: &Arc<CudaStream>) -> Result<Self> {
        let target = Target::new(&span, stream)?;
        span.read_on(target.own.id)?;
        Ok(Self { span, target })
    }
}

impl<'a, T: Pod> CudaSpanMut<'a, T> {
    /// Prepares `span` for work on `stream`, which is adopted if need be.
    pub fn new(mut span: SpanMut<'a>, stream: &Arc<CudaStream>) -> Result<Self> {
        let target = Target::new(&span, stream)?;
        span.write_on(target.own.id)?;
        Ok(Self { span, target })
    }
}

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self.target.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.target.stream
            }
        }

        impl<T> $name<'_, T> {
            pub(crate) fn pointer_to_read<'s>(
                &self,
                stream: &'s CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'s>) {
                let open = self.target.keep_open(stream);
                let marked = open.filter(|&id| self.span.read_on(id).is_ok());
                self.target.pointer(&self.span, stream, marked)
            }
        }

        // SAFETY: the argument is a device pointer, and is borrowed for as long as the builder.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, span: &'b $name<'_, T>) -> &mut Self {
                self.arg(span.target.for_launch(span.span.stream(), |id| span.span.read_on(id)))
            }
        }
    )*};
}

readable!(CudaSpan, CudaSpanMut);

impl<T> CudaSpanMut<'_, T> {
    pub(crate) fn pointer_to_write<'s>(
        &mut self,
        stream: &'s CudaStream,
    ) -> (CUdeviceptr, SyncOnDrop<'s>) {
        let marked = self.target.keep_open(stream).filter(|&id| self.span.write_on(id).is_ok());
        self.target.pointer(&self.span, stream, marked)
    }
}

// SAFETY: the argument is a device pointer, and is borrowed for as long as the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaSpanMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, span: &'b mut CudaSpanMut<'_, T>) -> &mut Self {
        self.arg(span.target.for_launch(span.span.stream(), |id| span.span.write_on(id)))
    }
}

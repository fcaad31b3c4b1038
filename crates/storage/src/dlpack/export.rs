//! Storage to a DLPack tensor.

use std::ptr::{self, NonNull};

use millpond_alloc_core::internal::contain;
use millpond_alloc_core::{Error, Loan, Result, Stream, shape_len};

use super::abi::{self, ElementType, Layout, Managed, Place};
use super::{Refused, Tensor, check_stream};
use crate::Storage;
use crate::hold::Claim;

/// The tensor, first so that its address is the whole's, and all that it points to.
#[repr(C)]
struct Export {
    managed: Managed,
    _shape_and_strides: Vec<i64>,
    /// Before the storage, so that it drops first.
    _loan: Loan,
    _storage: Storage,
}

impl Storage {
    /// Hands its elements to another library as a dense row-major tensor, without a copy.
    ///
    /// The tensor is read-only if this is shared or read-only. `stream` is where the consumer
    /// will use it, and [`Stream::DEFAULT`] on the CPU. That stream is ordered after the work
    /// queued so far, and the memory is not reused until the stream is done with it. For memory
    /// that the host can reach, this call waits for the queued work. The pool cannot pause while
    /// the tensor lives.
    pub fn into_dlpack(mut self, shape: &[usize], stream: Stream) -> Result<Tensor, Refused<Self>> {
        let writable = self.hold.claim(self.start).is_ok();
        let prepared = self.describe(shape).and_then(|described| {
            self.hand_over(stream, writable)?;
            // SAFETY: the export keeps the storage, and drops the loan first.
            Ok((described, unsafe { Loan::new(self.hold.0.block.location()) }?))
        });
        let ((layout, shape_and_strides), loan) = match prepared {
            Ok(described) => described,
            Err(error) => return Err(Refused::new(error, self)),
        };
        let managed = Managed {
            major: abi::MAJOR,
            minor: abi::MINOR,
            context: ptr::null_mut(),
            deleter: Some(delete),
            flags: if writable { 0 } else { abi::READ_ONLY },
            layout,
        };
        let (ready_on, host) = (Some((self.device().clone(), stream)), self.host_ptr());
        let is_shared = self.hold.0.block.location().is_some_and(|at| at.region.is_shared());
        let export =
            Export { managed, _shape_and_strides: shape_and_strides, _loan: loan, _storage: self };
        Ok(Tensor {
            raw: NonNull::from(Box::leak(Box::new(export))).cast(),
            ready_on,
            host,
            is_shared,
        })
    }

    /// The layout, and the numbers that it points to.
    fn describe(&self, shape: &[usize]) -> Result<(Layout, Vec<i64>)> {
        let (place, element) = (Place::of(self.device().facts())?, ElementType::of(self.dtype)?);
        let len = shape_len(shape)?;
        if len != self.len {
            let why = format!("shape {shape:?} has {len} elements, and the storage {}", self.len);
            return Err(Error::Length(why));
        }
        let too_large = |_| Error::Length(format!("shape {shape:?} is too large for DLPack"));
        let ndim = i32::try_from(shape.len()).map_err(too_large)?;
        let extents = shape.iter().map(|&extent| i64::try_from(extent).map_err(too_large));
        let mut numbers = extents.collect::<Result<Vec<_>>>()?;
        numbers.extend(abi::dense_strides(&numbers));
        // Consumers commonly ignore `byte_offset`, so a view's start goes into the pointer.
        let data = match self.address() {
            _ if self.is_empty() => ptr::null_mut(),
            Some(address) => ptr::with_exposed_provenance_mut(address as usize),
            None => return Err(Error::Unsupported("the storage has no address".into())),
        };
        let (strides, shape) = (numbers.as_ptr().wrapping_add(shape.len()), numbers.as_ptr());
        Ok((Layout { data, place, ndim, element, shape, strides, byte_offset: 0 }, numbers))
    }

    fn hand_over(&mut self, stream: Stream, writable: bool) -> Result<()> {
        check_stream(&**self.span()?.backend(), stream)?;
        if self.device().facts().host_access {
            self.span()?.synchronize()?;
        }
        if writable { self.span_mut()?.write_on(stream) } else { self.span()?.read_on(stream) }
    }
}

/// # Safety
/// `managed` is null, or came from `into_dlpack` and is not used again.
unsafe extern "C" fn delete(managed: *mut Managed) {
    if !managed.is_null() {
        // SAFETY: it is the first field of a boxed `Export`, which the caller gives up.
        let export = unsafe { Box::from_raw(managed.cast::<Export>()) };
        // A user's allocator may panic, and the caller may be C.
        contain(|| drop(export));
    }
}

//! A DLPack tensor to storage. All is checked before the tensor is taken over.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use millpond_alloc_core::{
    Backend, DType, Error, Facts, Region, Result, Stream, ToBackend, shape_len,
};

use super::abi::{self, Layout, Managed, Place};
use super::{Refused, Tensor, check_stream};
use crate::view::misaligned;
use crate::{ForeignMemory, Storage};

impl Tensor {
    /// Its extents, outermost first.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let extents = self.extents()?;
        let bad = |_| Error::Length(format!("shape {extents:?} has an extent out of range"));
        extents.iter().map(|&extent| usize::try_from(extent).map_err(bad)).collect()
    }

    /// The name of the device to import it on: `cpu`, or one such as `cuda:0`.
    pub fn device_name(&self) -> Result<String> {
        self.managed()?.layout.place.imported().name()
    }

    fn managed(&self) -> Result<&Managed> {
        // SAFETY: every version starts with its number.
        let major = unsafe { (*self.raw.as_ptr()).major };
        if major != abi::MAJOR {
            let why = format!("the tensor is of DLPack {major}, and only {} is read", abi::MAJOR);
            return Err(Error::Unsupported(why));
        }
        // SAFETY: it has our version's layout, and stays unchanged while we own it.
        Ok(unsafe { self.raw.as_ref() })
    }

    fn extents(&self) -> Result<&[i64]> {
        let Layout { ndim, shape, .. } = self.managed()?.layout;
        match usize::try_from(ndim) {
            Ok(0) => Ok(&[]),
            // SAFETY: a shape has `ndim` numbers, and lives as long as its tensor.
            Ok(ndim) if !shape.is_null() => Ok(unsafe { slice::from_raw_parts(shape, ndim) }),
            Ok(_) => Err(Error::Invalid(format!("the tensor has {ndim} axes and no shape"))),
            Err(_) => Err(Error::Invalid(format!("the tensor has {ndim} axes"))),
        }
    }

    fn check_dense(&self) -> Result<()> {
        let (shape, strides) = (self.extents()?, self.managed()?.layout.strides);
        // Before version 1.2, this is how a dense tensor may say so.
        if strides.is_null() || shape.is_empty() {
            return Ok(());
        }
        // SAFETY: there is a stride for each extent, which lives as long as its tensor.
        let strides = unsafe { slice::from_raw_parts(strides, shape.len()) };
        let dense = abi::dense_strides(shape);
        if (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis]) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "shape {shape:?} with strides {strides:?} is not contiguous; make it so before export"
        )))
    }

    /// Orders `stream` after the work on an export of ours. Safe code can import one on any
    /// stream, and on another back end for the same device, whose streams are numbered apart.
    fn follow(&self, device: &Arc<dyn Backend>, stream: Stream) -> Result<()> {
        match &self.ready_on {
            Some((home, ready)) if !Arc::ptr_eq(home, device) => home.synchronize(*ready),
            Some((_, ready)) if *ready != stream => {
                device.record(*ready)?.map_or(Ok(()), |fence| device.order(stream, fence))
            }
            _ => Ok(()),
        }
    }

    /// Its bytes on `device`, its dtype, and whether it is read-only.
    fn contents(&self, device: &Facts) -> Result<(Region, DType, bool)> {
        let Managed { flags, layout, .. } = self.managed()?;
        let (home, read_only) = (self.device_name()?, flags & abi::READ_ONLY != 0);
        if layout.place.imported() != Place::of(device)? {
            return Err(Error::Invalid(format!("the tensor is on {home}, not {}", device.name)));
        }
        let dtype = layout.element.dtype()?;
        let size = dtype.bytes_for(shape_len(&self.shape()?)?)?;
        if size == 0 {
            return Ok((Region::new(0, ()), dtype, read_only));
        }
        self.check_dense()?;
        if layout.data.is_null() {
            return Err(Error::Invalid(format!("the tensor has {size} bytes and a null pointer")));
        }
        let offset = layout.byte_offset;
        let end = offset.checked_add(size).and_then(|reach| isize::try_from(reach).ok());
        if end.and_then(|reach| layout.data.addr().checked_add_signed(reach)).is_none() {
            let why = format!("{size} bytes at offset {offset} overflow the address space");
            return Err(Error::Length(why));
        }
        let first = layout.data.cast::<u8>().wrapping_add(offset as usize);
        let address = first.addr() as u64;
        if !address.is_multiple_of(dtype.align()) {
            return Err(misaligned(address, dtype, dtype.align()));
        }
        let region = match self.host.or(NonNull::new(first)).filter(|_| device.host_access) {
            Some(host) => Region::new(size, ()).with_host(host),
            None => Region::new(size, ()).with_address(address),
        };
        Ok((if self.is_shared { region.shared() } else { region }, dtype, read_only))
    }
}

impl Storage {
    /// Takes over a dense row-major tensor on `device`, without a copy. Storage has no shape, so
    /// read [`Tensor::shape`] first.
    ///
    /// `stream` is the one that the producer made the tensor ready on, and [`Stream::DEFAULT`] on
    /// the CPU. The last handle's drop waits for the streams that used the memory, and then calls
    /// the tensor's deleter.
    pub fn from_dlpack(
        tensor: Tensor,
        device: impl ToBackend,
        stream: Stream,
    ) -> Result<Self, Refused<Tensor>> {
        let device = device.to_backend();
        let checked = tensor.contents(device.facts()).and_then(|(region, dtype, read_only)| {
            check_stream(&*device, stream)?;
            tensor.follow(&device, stream)?;
            Ok((dtype.len_for(region.size())?, region, dtype, read_only))
        });
        let (len, region, dtype, read_only) = match checked {
            Ok(contents) => contents,
            Err(error) => return Err(Refused::new(error, tensor)),
        };
        let memory = ForeignMemory::region(device, region).stream(stream);
        let memory = if read_only { memory.read_only() } else { memory };
        // SAFETY: the tensor vouches for the bytes until it is dropped, and `stream` follows the
        // work on them. CPU and CUDA back ends need only their address, and they are whole,
        // aligned elements.
        let bytes = unsafe { Self::foreign_bytes(memory.deleter(move || drop(tensor))) };
        Ok(Self { len, dtype, ..bytes })
    }
}

//! The structs and numbers of `dlpack.h`, and ours that match them.

use std::ffi::c_void;
use std::fmt;

use millpond_alloc_core::{DType, Error, Facts, MemoryKind, Result};

pub(super) const MAJOR: u32 = 1;
/// The first with 8-bit floats.
pub(super) const MINOR: u32 = 1;
pub(super) const READ_ONLY: u64 = 1;

/// `DLManagedTensorVersioned`. Under another major version, nothing after `deleter` may be read.
#[repr(C)]
pub(super) struct Managed {
    pub(super) major: u32,
    pub(super) minor: u32,
    pub(super) context: *mut c_void,
    pub(super) deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    pub(super) flags: u64,
    pub(super) layout: Layout,
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Layout {
    pub(super) data: *mut c_void,
    pub(super) place: Place,
    pub(super) ndim: i32,
    pub(super) element: ElementType,
    pub(super) shape: *const i64,
    pub(super) strides: *const i64,
    pub(super) byte_offset: u64,
}

/// `DLDevice`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Place {
    kind: i32,
    index: i32,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;

impl Place {
    /// Where a back end's memory lies.
    pub(super) fn of(facts: &Facts) -> Result<Self> {
        let cuda = facts.name.strip_prefix("cuda:").and_then(|index| index.parse().ok());
        let (kind, index) = match (facts.kind, cuda) {
            (MemoryKind::Host, _) if facts.host_access => (CPU, 0),
            (MemoryKind::Pinned, _) if facts.name.starts_with("cuda-pinned:") => (CUDA_HOST, 0),
            (MemoryKind::Device, Some(index)) => (CUDA, index),
            _ => {
                let why = format!("DLPack serves CPU and CUDA memory, not {}", facts.name);
                return Err(Error::Unsupported(why));
            }
        };
        Ok(Self { kind, index })
    }

    /// Where it is imported. Another library's pinned memory is plain host memory to us.
    pub(super) fn imported(self) -> Self {
        if matches!(self.kind, CPU | CUDA_HOST) { Self { kind: CPU, index: 0 } } else { self }
    }

    /// The name that opens it.
    pub(super) fn name(self) -> Result<String> {
        match self.kind {
            CPU | CUDA => Ok(self.to_string()),
            _ => Err(Error::Unsupported(format!("{self} is neither the CPU nor a CUDA device"))),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            CPU => write!(f, "cpu"),
            CUDA => write!(f, "cuda:{}", self.index),
            kind => write!(f, "DLPack device type {kind}"),
        }
    }
}

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct ElementType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// Each `DLDataTypeCode`, with its dtypes.
const CODES: &[(u8, &[DType])] = &[
    (0, &[DType::I8, DType::I16, DType::I32, DType::I64]),
    (1, &[DType::U8, DType::U16, DType::U32, DType::U64]),
    (2, &[DType::F16, DType::F32, DType::F64]),
    (4, &[DType::BF16]),
    (5, &[DType::C64, DType::C128]),
    (6, &[DType::Bool]),
    // `e4m3fn`, with no infinities, which is the one that GPUs compute in.
    (10, &[DType::F8E4M3]),
    (12, &[DType::F8E5M2]),
];

impl ElementType {
    fn pairs() -> impl Iterator<Item = (Self, DType)> {
        CODES.iter().flat_map(|&(code, dtypes)| {
            let bits = |dtype: DType| (dtype.block_bytes() * 8) as u8;
            dtypes.iter().map(move |&dtype| (Self { code, bits: bits(dtype), lanes: 1 }, dtype))
        })
    }

    pub(super) fn of(dtype: DType) -> Result<Self> {
        Self::pairs().find(|pair| pair.1 == dtype).map(|pair| pair.0).ok_or_else(|| {
            Error::Unsupported(format!("DLPack has no type for {dtype}; reinterpret it as u8"))
        })
    }

    pub(super) fn dtype(self) -> Result<DType> {
        let Self { code, bits, lanes } = self;
        Self::pairs().find(|pair| pair.0 == self).map(|pair| pair.1).ok_or_else(|| {
            let why = format!("no dtype has DLPack's code {code}, {bits} bits and {lanes} lanes");
            Error::Unsupported(why)
        })
    }
}

/// The strides of a dense row-major tensor. They saturate only where it has no elements.
pub(super) fn dense_strides(shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![1i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use dlpark::ffi::{DLManagedTensorVersioned, DLTensor};

    use super::*;

    #[test]
    fn structs_match_bindings_generated_from_the_header() {
        macro_rules! same {
            ($ours:ty, $theirs:ty: $($our:ident $their:ident),*) => {
                assert_eq!(size_of::<$ours>(), size_of::<$theirs>());
                $(assert_eq!(offset_of!($ours, $our), offset_of!($theirs, $their));)*
            };
        }
        same!(Managed, DLManagedTensorVersioned:
            major version, context manager_ctx, deleter deleter, flags flags, layout dl_tensor);
        same!(Layout, DLTensor: data data, place device, ndim ndim, element dtype, shape shape,
            strides strides, byte_offset byte_offset);
    }
}

//! Element types, and the checked arithmetic that turns shapes into bytes.

use std::fmt;

use crate::{Error, Request, Result};

/// The alignment that suits every vector load, and a cache line.
pub const SIMD_ALIGN: u64 = 64;

/// The type of a tensor's elements.
///
/// ```
/// # use millpond_alloc_core::DType;
/// assert_eq!(DType::F16.bytes_for_shape(&[8, 512])?, 8192);
/// assert_eq!(DType::Q4_0.bytes_for(64)?, 36);
/// assert!(DType::Q4_0.bytes_for(33).is_err());
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// An 8-bit float with four bits of exponent and three of mantissa.
    F8E4M3,
    /// An 8-bit float with five bits of exponent and two of mantissa.
    F8E5M2,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// A complex number of two `f32`, real part first.
    C64,
    /// A complex number of two `f64`, real part first.
    C128,
    /// Elements packed in groups. Make one with [`DType::quantized`].
    Quantized(Quantized),
}

/// The name and geometry of a block-quantised [`DType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantized {
    name: &'static str,
    elements: u32,
    bytes: u32,
}

macro_rules! ggml {
    ($($constant:ident $name:literal $elements:literal $bytes:literal,)*) => {$(
        #[doc = concat!("GGML's `", $name, "`: ", $elements, " elements in ", $bytes, " bytes.")]
        pub const $constant: Self =
            Self::Quantized(Quantized { name: $name, elements: $elements, bytes: $bytes });
    )*};
}

impl DType {
    ggml! {
        Q4_0 "q4_0" 32 18,
        Q4_1 "q4_1" 32 20,
        Q5_0 "q5_0" 32 22,
        Q5_1 "q5_1" 32 24,
        Q8_0 "q8_0" 32 34,
        Q8_1 "q8_1" 32 36,
        Q2_K "q2_k" 256 84,
        Q3_K "q3_k" 256 110,
        Q4_K "q4_k" 256 144,
        Q5_K "q5_k" 256 176,
        Q6_K "q6_k" 256 210,
        Q8_K "q8_k" 256 292,
        IQ4_NL "iq4_nl" 32 18,
    }

    /// A type that packs `elements` into each block of `bytes`. The name tells apart formats of
    /// one geometry.
    pub fn quantized(name: &'static str, elements: u32, bytes: u32) -> Result<Self> {
        if elements == 0 || bytes == 0 {
            let why = format!("a block of {name} needs at least one element and one byte");
            return Err(Error::Invalid(why));
        }
        Ok(Self::Quantized(Quantized { name, elements, bytes }))
    }

    /// Its name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::C64 => "c64",
            Self::C128 => "c128",
            Self::Quantized(format) => format.name,
        }
    }

    /// A number for C and for kernels, which never changes: the variants count from 1 in the
    /// order listed, and every quantised type is 0.
    pub const fn code(self) -> u32 {
        match self {
            Self::Quantized(_) => 0,
            Self::Bool => 1,
            Self::U8 => 2,
            Self::U16 => 3,
            Self::U32 => 4,
            Self::U64 => 5,
            Self::I8 => 6,
            Self::I16 => 7,
            Self::I32 => 8,
            Self::I64 => 9,
            Self::F8E4M3 => 10,
            Self::F8E5M2 => 11,
            Self::F16 => 12,
            Self::BF16 => 13,
            Self::F32 => 14,
            Self::F64 => 15,
            Self::C64 => 16,
            Self::C128 => 17,
        }
    }

    /// Elements in a quantisation block: 1 for every other type.
    #[inline]
    pub const fn block_len(self) -> u32 {
        match self {
            Self::Quantized(format) => format.elements,
            _ => 1,
        }
    }

    /// Bytes in a quantisation block, or in one element of any other type.
    #[inline]
    pub const fn block_bytes(self) -> u32 {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
            Self::Quantized(format) => format.bytes,
        }
    }

    /// Its natural alignment. A quantised type has what its block size allows, up to an `f32`'s.
    #[inline]
    pub const fn align(self) -> u64 {
        match self {
            Self::C64 => 4,
            Self::C128 => 8,
            Self::Quantized(format) => 1 << (format.bytes | 4).trailing_zeros(),
            _ => self.block_bytes() as u64,
        }
    }

    /// Bytes in `len` elements, which must be whole blocks.
    #[inline]
    pub fn bytes_for(self, len: usize) -> Result<u64> {
        let (len, per_block) = (len as u64, u64::from(self.block_len()));
        let blocks = match self {
            Self::Quantized(_) if !len.is_multiple_of(per_block) => {
                return Err(length(format_args!(
                    "{len} elements of {self} are not whole blocks of {per_block}"
                )));
            }
            Self::Quantized(_) => len / per_block,
            _ => len,
        };
        let bytes = blocks.checked_mul(self.block_bytes().into());
        bytes.ok_or_else(|| length(format_args!("{len} elements of {self} overflow a 64-bit size")))
    }

    /// Bytes in a dense tensor of this shape.
    #[inline]
    pub fn bytes_for_shape(self, shape: &[usize]) -> Result<u64> {
        self.bytes_for(shape_len(shape)?)
    }

    /// Elements in `bytes` bytes, which must be whole elements or blocks.
    pub fn len_for(self, bytes: u64) -> Result<usize> {
        let unit = u64::from(self.block_bytes());
        if !bytes.is_multiple_of(unit) {
            return Err(length(format_args!(
                "{bytes} bytes are not a multiple of {unit}, the size of {self}"
            )));
        }
        let len = (bytes / unit).checked_mul(self.block_len().into());
        len.and_then(|len| usize::try_from(len).ok())
            .ok_or_else(|| length(format_args!("{bytes} bytes of {self} are too many to count")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Elements in a shape: one for `[]`, and none if any extent is zero, however large the others.
#[inline]
pub fn shape_len(shape: &[usize]) -> Result<usize> {
    match shape.iter().try_fold(1, |len: usize, &extent| len.checked_mul(extent)) {
        Some(len) => Ok(len),
        None if shape.contains(&0) => Ok(0),
        None => Err(length(format_args!("shape {shape:?} has too many elements to count"))),
    }
}

impl Request {
    /// A dense tensor of this shape, at the dtype's natural alignment.
    #[inline]
    pub fn for_shape(shape: &[usize], dtype: DType) -> Result<Self> {
        Ok(Self::new(dtype.bytes_for_shape(shape)?).align(dtype.align()))
    }
}

#[cold]
fn length(why: fmt::Arguments<'_>) -> Error {
    Error::Length(why.to_string())
}

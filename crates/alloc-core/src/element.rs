//! The Rust types that stand for dtypes.

use bytemuck::{NoUninit, Zeroable};

use crate::DType;

/// A Rust type that holds one element of a [`DType`], or one block of a quantised one.
///
/// `half::f16` and `half::bf16` have it with the `half` feature. A complex number is a pair.
///
/// # Safety
/// The type's size is [`DType::block_bytes`], and every bit pattern is a valid value. For
/// [`DType::Bool`] alone, only 0 and 1 need be.
pub unsafe trait Element: NoUninit + Zeroable + Send + Sync {
    /// The dtype that it stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        // SAFETY: the size is asserted below, and each of these is `bool` or plain numbers.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        const _: () = assert!(size_of::<$type>() == DType::$dtype.block_bytes() as usize);
    )*};
}

elements!(bool => Bool, f32 => F32, f64 => F64, [f32; 2] => C64, [f64; 2] => C128);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
#[cfg(target_pointer_width = "64")]
elements!(usize => U64, isize => I64);
#[cfg(target_pointer_width = "32")]
elements!(usize => U32, isize => I32);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => BF16);

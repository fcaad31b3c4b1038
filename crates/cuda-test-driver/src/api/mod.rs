//! The exported functions, with the names and signatures of `cuda.h` and of the libraries over it.

use std::mem::MaybeUninit;

use crate::driver::DEVICES;
use crate::status::{self, Result, refusal, violation};

/// Exports each function. Its first parameter names the driver, and is no part of its signature.
macro_rules! export {
    ($(fn $name:ident($driver:pat_param $(, $parameter:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            $crate::driver::enter(stringify!($name), |$driver| $body)
        }
    )*};
}

mod copy;
mod device;
mod graph;
mod green;
mod kernel;
mod libraries;
mod memory;
mod paging;
mod properties;
mod runtime;
mod stream;

/// A pointer through which a call returns a value.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result {
        present(self.0)?.write(value);
        Ok(())
    }
}

fn present<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| violation(status::INVALID_VALUE, "a pointer argument is null"))
}

fn ordinal(device: i32) -> Result<usize> {
    let index = usize::try_from(device).ok().filter(|&index| index < DEVICES);
    index.ok_or(refusal(status::INVALID_DEVICE))
}

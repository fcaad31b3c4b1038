//! The driver's own functions. Each is looked up in the driver, since by its bare name it would be ours.

use std::sync::LazyLock;

use libloading::Library;
use millpond::cuda::cudarc::driver::sys::CUstream;
use millpond::{Error, Result};

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
pub(crate) const NOT_FOUND: u32 = 500;
const UNKNOWN: u32 = 999;

/// The address of a function, or zero.
pub(crate) fn find(name: &str) -> usize {
    static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| {
        // SAFETY: this is the CUDA driver, which the program has loaded already.
        ["libcuda.so", "libcuda.so.1"]
            .into_iter()
            .find_map(|name| unsafe { Library::new(name) }.ok())
    });
    // SAFETY: it is taken as a mere address.
    DRIVER.as_ref().and_then(|driver| unsafe { driver.get::<usize>(name) }.ok()).map_or(0, |at| *at)
}

/// Calls the driver with arguments of exactly the types that it takes, and gives its code.
macro_rules! driver {
    ($name:ident($($argument:expr),*)) => {{
        static AT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let at = *AT.get_or_init(|| $crate::driver::find(stringify!($name)));
        #[allow(clippy::missing_transmute_annotations)]
        let function: Option<unsafe extern "C" fn($(driver!(@any $argument)),*) -> u32> =
            std::mem::transmute(at);
        function.map_or($crate::driver::NOT_FOUND, |function| function($($argument),*))
    }};
    (@any $argument:expr) => { _ };
}
pub(crate) use driver;

/// A code says little, so the reason goes to standard error, unless the program can act on the code.
pub(crate) fn code(result: Result<()>) -> u32 {
    match result {
        Ok(()) => 0,
        Err(Error::OutOfMemory(_) | Error::TooLarge { .. }) => OUT_OF_MEMORY,
        Err(why) => {
            warn(&why);
            UNKNOWN
        }
    }
}

pub(crate) fn warn(why: &dyn std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "millpond: {why}");
}

/// Whether it captures, or cannot be asked.
///
/// # Safety
/// The stream is alive.
pub(crate) unsafe fn is_capturing(stream: CUstream) -> bool {
    let mut status = 0u32;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    unsafe { driver!(cuStreamIsCapturing(stream, &raw mut status)) != 0 || status != 0 }
}

/// The stream that a program means which was built for per-thread default streams.
pub(crate) fn per_thread(stream: CUstream) -> CUstream {
    if stream.is_null() { std::ptr::without_provenance_mut(2) } else { stream }
}

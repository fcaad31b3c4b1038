//! Finding the driver, and turning its codes into errors.

use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;
use millpond_alloc_core::{Error, Result};

/// The names that a driver is installed under, in the order in which cudarc tries them.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Every call that this crate makes, itself or through cudarc, besides those of paging.
const CALLS: &str = "cuInit cuDeviceGet cuDeviceGetCount cuDeviceGetAttribute cuDeviceGetName \
    cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent \
    cuCtxSetCurrent cuCtxSynchronize cuThreadExchangeStreamCaptureMode cuMemGetInfo_v2 \
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuMemcpyHtoDAsync_v2 \
    cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemcpyPeerAsync cuMemsetD8Async cuStreamCreate \
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuStreamIsCapturing \
    cuStreamBeginCapture_v2 cuStreamEndCapture cuEventCreate cuEventDestroy_v2 cuEventRecord \
    cuEventQuery cuEventSynchronize cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy \
    cuGraphExecDestroy";

const PAGING_CALLS: &str = "cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree \
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess";

/// Codes after which a context can never be used again. They are numbers because cudarc names
/// only those of the CUDA version that it was built for.
const FATAL: [u32; 17] =
    [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// A driver that has all the calls that we need. cudarc panics on one that does not.
#[derive(Debug)]
pub(crate) struct Driver(Library);

impl Driver {
    pub(crate) fn load() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: this is the CUDA driver, whose initialisers ask nothing of the process.
        let library = LIBRARIES.iter().find_map(|&name| unsafe { Library::new(name) }.ok());
        let driver = library.map(Self).ok_or_else(|| {
            let names = LIBRARIES.join(" or ");
            Error::Unavailable(format!("no CUDA driver is installed: cannot load {names}"))
        })?;
        match driver.first_missing(CALLS) {
            None => Ok(DRIVER.get_or_init(|| driver)),
            Some(call) => Err(Error::Unavailable(format!(
                "the CUDA driver lacks {call}; install one for CUDA 11.4 or later"
            ))),
        }
    }

    pub(crate) fn has_paging(&self) -> bool {
        self.first_missing(PAGING_CALLS).is_none()
    }

    fn first_missing(&self, calls: &'static str) -> Option<&'static str> {
        // SAFETY: the symbol is only looked up, and never called through this type.
        let find = |call: &str| unsafe { self.0.get::<unsafe extern "C" fn()>(call.as_bytes()) };
        calls.split_whitespace().find(|call| find(call).is_err())
    }
}

/// The error for `code`, which `call` returned.
#[cold]
pub(crate) fn error(call: &str, code: CUresult) -> Error {
    let why = format!("{call} failed with {code:?}");
    if FATAL.contains(&(code as u32)) { Error::DeviceLost(why) } else { Error::Device(why) }
}

pub(crate) fn check(call: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(call, code)) }
}

/// As [`check`], for a call that needs `size` bytes, so that a pool can answer by making room.
pub(crate) fn check_room(call: &str, size: u64, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::DeviceFull(size)),
        _ => check(call, code),
    }
}

/// Calls the driver, and names the call in its error. `room:` gives the bytes that it needs.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
    ($name:ident($($argument:expr),*), room: $size:expr) => {{
        let code = cudarc::driver::sys::$name($($argument),*);
        $crate::driver::check_room(stringify!($name), $size, code)
    }};
}
pub(crate) use call;

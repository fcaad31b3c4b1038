//! Finding the driver, calling it, and turning its codes into errors.
//!
//! cudarc declares the driver's answers as enums, and a newer driver gives values that they lack.
//! So we call it through a table of our own, in which every enum is a plain number.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUcontext, CUevent, CUgraph, CUgraphExec, CUstream};
use libloading::Library;
use millpond_alloc_core::{Error, Result};

use crate::paging::{Access, Properties};

/// The names that a driver is installed under, in the order in which cudarc tries them.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

const OUT_OF_MEMORY: u32 = 2;
pub(crate) const NOT_FOUND: u32 = 500;
pub(crate) const NOT_READY: u32 = 600;
const STREAM_CAPTURE_IMPLICIT: u32 = 906;

const CAPTURE_STATUS_ACTIVE: u32 = 1;
pub(crate) const NON_BLOCKING: u32 = 1;

/// Codes after which a context can never be used again.
const FATAL: [u32; 17] =
    [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

macro_rules! table {
    (@check [$($name:ident)*]) => {};
    (@check $group:ident [$($name:ident)*]) => {
        pub(crate) fn $group(&self) -> Option<&'static str> {
            None$(.or(self.$name.is_none().then_some(stringify!($name))))*
        }
    };
    ($($($group:ident)? { $($name:ident($($parameter:ty),*);)* })*) => {
        /// The driver's functions, where it has them.
        #[derive(Debug)]
        #[allow(non_snake_case)]
        #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
        pub(crate) struct Driver {
            $($(pub(crate) $name: Option<unsafe extern "system" fn($($parameter),*) -> u32>,)*)*
            _library: Library,
        }

        impl Driver {
            fn new(library: Library) -> Self {
                Self {
                    // SAFETY: this is its signature in `cuda.h`, and the library is kept beside it.
                    $($($name: unsafe { library.get(stringify!($name)) }.ok().map(|at| *at),)*)*
                    _library: library,
                }
            }

            $(table!(@check $($group)? [$($name)*]);)*
        }
    };
}

table! {
    missing_call {
        cuInit(u32);
        cuGetErrorName(u32, *mut *const c_char);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetAttribute(*mut c_int, u32, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
        cuDevicePrimaryCtxRetain(*mut CUcontext, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxSetCurrent(CUcontext);
        cuCtxSynchronize();
        cuThreadExchangeStreamCaptureMode(*mut u32);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, u32);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, u32);
        cuMemHostUnregister(*mut c_void);
        cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, CUstream);
        cuMemcpyDtoDAsync_v2(u64, u64, usize, CUstream);
        cuMemcpyPeerAsync(u64, CUcontext, u64, CUcontext, usize, CUstream);
        cuMemsetD8Async(u64, u8, usize, CUstream);
        cuStreamCreate(*mut CUstream, u32);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamSynchronize(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, u32);
        cuStreamIsCapturing(CUstream, *mut u32);
        cuStreamBeginCapture_v2(CUstream, u32);
        cuStreamEndCapture(CUstream, *mut CUgraph);
        cuEventCreate(*mut CUevent, u32);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        cuGraphLaunch(CUgraphExec, CUstream);
        cuGraphDestroy(CUgraph);
        cuGraphExecDestroy(CUgraphExec);
    }
    missing_paging_call {
        cuMemGetAllocationGranularity(*mut usize, *const Properties, u32);
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemCreate(*mut u64, usize, *const Properties, u64);
        cuMemRelease(u64);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const Access, usize);
    }
    // Memory can be served without these, and only newer drivers have the last two.
    {
        cuDevicePrimaryCtxGetState(c_int, *mut u32, *mut c_int);
        cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
        cuCtxEnablePeerAccess(CUcontext, u32);
        cuMemExportToShareableHandle(*mut c_int, u64, u32, u64);
        cuMemImportFromShareableHandle(*mut u64, usize, u32);
        cuStreamQuery(CUstream);
        cuStreamGetFlags(CUstream, *mut u32);
        cuStreamGetCaptureInfo_v2(CUstream, *mut u32, *mut u64, usize, usize, usize);
        cuStreamGetId(CUstream, *mut u64);
        cuStreamGetCtx_v2(CUstream, *mut CUcontext, *mut *mut c_void);
    }
}

pub(crate) static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Loads a driver that has all the calls that we need. cudarc panics on one that does not.
    pub(crate) fn load() -> Result<&'static Self> {
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: this is the CUDA driver, whose initialisers ask nothing of the process.
        let library = LIBRARIES.iter().find_map(|&name| unsafe { Library::new(name) }.ok());
        let driver = library.map(Self::new).ok_or_else(|| {
            let names = LIBRARIES.join(" or ");
            Error::Unavailable(format!("no CUDA driver is installed: cannot load {names}"))
        })?;
        match driver.missing_call() {
            None => Ok(DRIVER.get_or_init(|| driver)),
            Some(call) => Err(Error::Unavailable(format!(
                "the CUDA driver lacks {call}; install one for CUDA 11.4 or later"
            ))),
        }
    }
}

/// Calls the driver, and gives its code.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        match $crate::driver::DRIVER.get().and_then(|driver| driver.$name) {
            Some(function) => function($($argument),*),
            None => $crate::driver::NOT_FOUND,
        }
    };
}

/// Calls the driver, and names the call in its error. `room:` gives the bytes that it needs.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($name), $crate::driver::code!($name($($argument),*)))
    };
    ($name:ident($($argument:expr),*), room: $size:expr) => {{
        let code = $crate::driver::code!($name($($argument),*));
        $crate::driver::check_room(stringify!($name), $size, code)
    }};
}
pub(crate) use {call, code};

/// A code's number, and its name if the driver has one.
pub(crate) fn describe(code: u32) -> String {
    let mut name = ptr::null();
    // SAFETY: the pointer is to a local.
    if unsafe { code!(cuGetErrorName(code, &mut name)) } != 0 || name.is_null() {
        return format!("code {code}");
    }
    // SAFETY: the driver gave one of its own C strings.
    format!("{} (code {code})", unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

/// The error for `code`, which `call` returned.
#[cold]
fn error(call: &str, code: u32) -> Error {
    let why = format!("{call} failed with {}", describe(code));
    if FATAL.contains(&code) { Error::DeviceLost(why) } else { Error::Device(why) }
}

/// The error of one of cudarc's constructors. Only it can make its contexts and streams, so each
/// is made after we have made the same thing, and few failures are left for it to meet.
#[cold]
pub(crate) fn cudarc_error(doing: &str, why: &DriverError) -> Error {
    // SAFETY: the field is a `u32`. A volatile read assumes nothing about its range.
    error(doing, unsafe { (&raw const why.0).cast::<u32>().read_volatile() })
}

pub(crate) fn check(call: &str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error(call, code)) }
}

/// As [`check`], for a call that needs `size` bytes, so that a pool can answer by making room.
pub(crate) fn check_room(call: &str, size: u64, code: u32) -> Result<()> {
    if code == OUT_OF_MEMORY { Err(Error::DeviceFull(size)) } else { check(call, code) }
}

/// Whether work on `stream` would go into a graph, or spoil one.
///
/// # Safety
/// A device is open, and the stream is alive. For a default stream, its context is current.
pub(crate) unsafe fn is_capturing(stream: CUstream) -> Result<bool> {
    let mut status = 0;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    match (unsafe { code!(cuStreamIsCapturing(stream, &mut status)) }, status) {
        // The default stream, while a stream that it would wait for is capturing.
        (STREAM_CAPTURE_IMPLICIT, _) => Ok(true),
        // Not capturing, capturing, and in a capture that is spoilt.
        (0, 0..=2) => Ok(status != 0),
        (0, _) => Err(Error::Device(format!("cuStreamIsCapturing gave unknown status {status}"))),
        (code, _) => Err(error("cuStreamIsCapturing", code)),
    }
}

/// Whether a call was made, which the driver may lack.
fn check_optional(call: &str, code: u32) -> Result<bool> {
    if code == NOT_FOUND { Ok(false) } else { check(call, code).map(|()| true) }
}

/// The driver's number for the capture that `stream` is in, unless that is spoilt.
///
/// # Safety
/// As for [`is_capturing`].
pub(crate) unsafe fn capture_of(stream: CUstream) -> Result<Option<u64>> {
    let (mut status, mut id) = (0, 0);
    // SAFETY: the caller vouches for the stream. The pointers are to locals, or null.
    match unsafe { code!(cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, 0, 0, 0)) } {
        STREAM_CAPTURE_IMPLICIT => Ok(None),
        code => check("cuStreamGetCaptureInfo", code)
            .map(|()| (status == CAPTURE_STATUS_ACTIVE).then_some(id)),
    }
}

/// A number that no other stream of the process has had, from CUDA 12.0 on.
///
/// # Safety
/// As for [`is_capturing`]. The call would spoil a capture of the stream.
pub(crate) unsafe fn serial_of(stream: CUstream) -> Result<Option<u64>> {
    let mut id = 0;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    let code = unsafe { code!(cuStreamGetId(stream, &mut id)) };
    Ok(check_optional("cuStreamGetId", code)?.then_some(id))
}

/// Whether `stream` takes turns with the default stream.
///
/// # Safety
/// As for [`serial_of`].
pub(crate) unsafe fn is_blocking(stream: CUstream) -> Result<bool> {
    let mut flags = 0;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    let code = unsafe { code!(cuStreamGetFlags(stream, &mut flags)) };
    Ok(!check_optional("cuStreamGetFlags", code)? || flags & NON_BLOCKING == 0)
}

/// Whether `stream` is of this context, or of a green context that shares its memory.
///
/// # Safety
/// As for [`is_capturing`].
pub(crate) unsafe fn belongs_to(stream: CUstream, context: CUcontext) -> Result<bool> {
    let (mut found, mut green) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller vouches for the stream, and the pointers are to locals.
    unsafe {
        call!(cuStreamGetCtx(stream, &mut found))?;
        if found != context {
            // For a green context's stream, this gives the primary context.
            let code = code!(cuStreamGetCtx_v2(stream, &mut found, &mut green));
            check_optional("cuStreamGetCtx_v2", code)?;
        }
    }
    Ok(found == context)
}

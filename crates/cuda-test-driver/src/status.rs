//! The driver's error codes, and the difference between a refusal and a broken rule.

use std::ffi::CStr;

macro_rules! codes {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub(crate) const $name: u32 = $code;)*

        /// A code's name and description, each ending in a zero byte.
        fn texts(code: u32) -> Option<[&'static str; 2]> {
            match code {
                0 => Some(["CUDA_SUCCESS\0", "no error\0"]),
                $($name => Some([
                    concat!("CUDA_ERROR_", stringify!($name), "\0"),
                    concat!($text, "\0"),
                ]),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "initialization error";
    DEINITIALIZED = 4, "driver shutting down";
    NO_DEVICE = 100, "no CUDA-capable device is detected";
    INVALID_DEVICE = 101, "invalid device ordinal";
    INVALID_CONTEXT = 201, "invalid device context";
    ECC_UNCORRECTABLE = 214, "uncorrectable ECC error encountered";
    INVALID_PTX = 218, "a PTX JIT compilation failed";
    OPERATING_SYSTEM = 304, "OS call failed or operation not supported on this OS";
    INVALID_HANDLE = 400, "invalid resource handle";
    ILLEGAL_STATE = 401, "the operation cannot be performed in the present state";
    NOT_FOUND = 500, "named symbol not found";
    NOT_READY = 600, "device not ready";
    ILLEGAL_ADDRESS = 700, "an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, "peer access is already enabled";
    CONTEXT_IS_DESTROYED = 709, "context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, "the memory is already registered";
    LAUNCH_FAILED = 719, "unspecified launch failure";
    NOT_PERMITTED = 800, "operation not permitted";
    NOT_SUPPORTED = 801, "operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, "operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, "operation failed due to a previous error during capture";
    STREAM_CAPTURE_MERGE = 902, "operation would merge separate capture sequences";
    STREAM_CAPTURE_UNMATCHED = 903, "capture was not ended in the stream where it began";
    STREAM_CAPTURE_UNJOINED = 904, "capturing stream has unjoined work";
    STREAM_CAPTURE_ISOLATION = 905, "dependency created on uncaptured work in another stream";
    STREAM_CAPTURE_IMPLICIT = 906, "the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, "operation not permitted on an event last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, "capture was ended from another thread";
    STREAM_DETACHED = 917, "the stream's green context has been destroyed";
    UNKNOWN = 999, "unknown error";
}

/// A code's name and description.
pub(crate) fn describe(code: u32) -> Option<[&'static CStr; 2]> {
    Some(texts(code)?.map(|text| CStr::from_bytes_with_nul(text.as_bytes()).unwrap_or_default()))
}

/// Why a call failed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: u32,
    /// The rule that the caller broke. `None` when a correct program may get this code.
    pub(crate) violation: Option<String>,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// A failure that is not the caller's fault.
pub(crate) fn refusal(code: u32) -> Failure {
    Failure { code, violation: None }
}

/// A failure that is.
pub(crate) fn violation(code: u32, rule: impl Into<String>) -> Failure {
    Failure { code, violation: Some(rule.into()) }
}

/// Returns a violation unless the condition holds.
macro_rules! require {
    ($holds:expr, $code:ident, $($rule:tt)*) => {
        if !$holds {
            return Err($crate::status::violation($crate::status::$code, format!($($rule)*)));
        }
    };
}
pub(crate) use require;

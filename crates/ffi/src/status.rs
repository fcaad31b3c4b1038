//! The border with C: errors and panics become a status, and a message for the thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use millpond::{Error, Result};

/// `millpond_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Status {
    Ok = 0,
    OutOfMemory = 1,
    Invalid = 2,
    Unavailable = 3,
    Unsupported = 4,
    Device = 5,
    Internal = 6,
    Paused = 7,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `call`, and lets no panic out.
fn contain<T>(call: impl FnOnce() -> Result<T>) -> Result<T, (Status, String)> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| (status_of(&error), error.to_string())),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err((Status::Internal, format!("internal error: {text}")))
        }
    }
}

/// Runs `call`, and keeps the message of a failure for [`millpond_last_error`].
pub(crate) fn report(call: impl FnOnce() -> Result<()>) -> Status {
    let Err((status, message)) = contain(call) else { return Status::Ok };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

fn status_of(error: &Error) -> Status {
    match error {
        Error::OutOfMemory(_) | Error::DeviceFull(_) | Error::TooLarge { .. } => {
            Status::OutOfMemory
        }
        Error::Paused => Status::Paused,
        Error::Unavailable(_) => Status::Unavailable,
        Error::Unsupported(_) | Error::Recording(_) => Status::Unsupported,
        Error::Device(_) | Error::DeviceLost(_) => Status::Device,
        _ => Status::Invalid,
    }
}

#[unsafe(no_mangle)]
extern "C" fn millpond_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;
    use std::thread;

    use super::*;

    fn last_error() -> String {
        // SAFETY: it is a C string until this thread's next failure.
        unsafe { CStr::from_ptr(millpond_last_error()) }.to_string_lossy().into_owned()
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_for_its_thread() {
        assert_eq!(report(|| panic!("a\0bug")), Status::Internal);
        assert_eq!(report(|| Ok(())), Status::Ok);
        assert_eq!(last_error(), "internal error: a bug");
        assert_eq!(thread::spawn(last_error).join().unwrap(), "");
    }
}

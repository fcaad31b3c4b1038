//! The functions for tags, pauses and handlers.

use std::ffi::{CStr, c_char, c_int, c_void};

use millpond::{Error, Handler};

use crate::api::{answer, required};
use crate::gpu::Gpu;
use crate::status::{Status, report};

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_open_tag(
    device: c_int,
    name: *const c_char,
    tag: *mut c_int,
) -> Status {
    let open = || {
        // SAFETY: the caller lends a C string.
        let name = unsafe { CStr::from_ptr(required(name.cast_mut(), "name")?.as_ptr()) };
        let name = name.to_str().map_err(|_| Error::Invalid(format!("{name:?} is not UTF-8")))?;
        Gpu::open(device)?.open_tag(name)
    };
    // SAFETY: the caller lends it for writing. A zero would name the first device, so it gets -1.
    unsafe {
        let status = answer(tag, "tag", open);
        if status != Status::Ok && !tag.is_null() {
            tag.write(-1);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_pause(tag: c_int, keep: c_int) -> Status {
    // SAFETY: the header asks the same of the caller.
    report(|| unsafe { Gpu::open(tag)?.pause(keep != 0) })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_resume(tag: c_int) -> Status {
    report(|| Gpu::open(tag)?.pool.resume())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_set_handler(
    device: c_int,
    handler: Option<unsafe extern "C" fn(*mut c_void, u64) -> c_int>,
    user: *mut c_void,
) -> Status {
    let user = user.expose_provenance();
    let wrap = |handler: unsafe extern "C" fn(*mut c_void, u64) -> c_int| {
        // SAFETY: the caller vouches for the function and its argument, on any thread.
        Handler::new(move |report| unsafe {
            handler(std::ptr::with_exposed_provenance_mut(user), report.size) != 0
        })
    };
    report(|| Gpu::open(device)?.pool.set_handler(handler.map(wrap)))
}

//! The functions for C programs. Their callers keep the rules in `millpond.h`.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::ptr::NonNull;

use millpond::cuda::{Cuda, handles};
use millpond::{Error, Request, Result, Settings};

use crate::gpu::Gpu;
use crate::groups::Group;
use crate::sharing;
use crate::status::{Status, report};
use crate::streams::Handle;

pub(crate) fn required<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| Error::Invalid(format!("`{name}` is null")))
}

/// Sets `*out` to what `call` gives, or to zero if it fails.
///
/// # Safety
/// `out` is null, or may be written.
pub(crate) unsafe fn answer<T: Default>(
    out: *mut T,
    name: &str,
    call: impl FnOnce() -> Result<T>,
) -> Status {
    report(|| {
        let out = required(out, name)?;
        // SAFETY: the caller lends it for writing.
        let set = |value| unsafe { out.write(value) };
        set(T::default());
        call().map(set)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_alloc(
    device: c_int,
    size: usize,
    stream: Handle,
    pointer: *mut *mut c_void,
) -> Status {
    let allocate = || match device {
        sharing::HOST => sharing::allocate_on_host(size),
        _ => Gpu::open(device)?.allocate(size, stream),
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(pointer, "pointer", allocate) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_free(pointer: *mut c_void) -> Status {
    report(|| if pointer.is_null() { Ok(()) } else { Gpu::free(pointer) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_record_stream(pointer: *mut c_void, stream: Handle) -> Status {
    record(pointer, |gpu| {
        gpu.record_stream(pointer, stream, std::iter::once(gpu).chain(Gpu::opened()))
    })
}

/// An import needs no marks, since its free waits for the device.
fn record(pointer: *mut c_void, mark: impl FnOnce(&'static Gpu) -> Result<()>) -> Status {
    report(|| match Gpu::holding(pointer) {
        Err(_) if pointer.is_null() || sharing::has(pointer) => Ok(()),
        gpu => mark(gpu?),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_record_device_stream(
    pointer: *mut c_void,
    device: c_int,
    stream: Handle,
) -> Status {
    record(pointer, |gpu| gpu.record_stream(pointer, stream, [Gpu::open(device)?].into_iter()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_open_stream(device: c_int, stream: Handle) -> Status {
    // SAFETY: the header asks the same of the caller.
    report(|| Gpu::open(device)?.own_stream(stream).map(|stream| unsafe { stream.vouch() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_close_stream(stream: Handle) -> Status {
    report(|| Gpu::opened().try_for_each(|gpu| stream.close(gpu.cuda)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_create_group(device: c_int, group: *mut u64) -> Status {
    // SAFETY: the caller lends it for writing.
    unsafe { answer(group, "group", || Gpu::open(device).and_then(Group::create)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_group_alloc(
    group: u64,
    size: usize,
    stream: Handle,
    at: *mut c_void,
    pointer: *mut *mut c_void,
) -> Status {
    let at = NonZeroU64::new(at.addr() as u64);
    let allocate = || match size {
        0 => Group::with(group, |_| Ok(std::ptr::null_mut())),
        // Not under the group's lock, since a handler may run.
        _ => Group::with(group, |group| group.join(stream)).and_then(|gpu| {
            let stream = gpu.own_stream(stream)?;
            let mut request = Request::new(size as u64).stream(stream.id());
            request.address = at;
            gpu.serve(&request)
        }),
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(pointer, "pointer", allocate) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_begin_capture(group: u64, stream: Handle) -> Status {
    report(|| Group::with(group, |group| group.begin(stream)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_end_capture(group: u64) -> Status {
    report(|| Group::with(group, Group::end))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_record_launch(group: u64, stream: Handle) -> Status {
    report(|| Group::with(group, |group| group.record_stream(stream)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_destroy_group(group: u64) -> Status {
    report(|| if group == 0 { Ok(()) } else { Group::destroy(group) })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_check_settings() -> Status {
    report(|| Settings::from_env().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_set_limit(device: c_int, bytes: u64) -> Status {
    report(|| Gpu::open(device)?.pool.set_limit(Some(bytes).filter(|&bytes| bytes < u64::MAX)))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_enable_peer_access(device: c_int, peer: c_int) -> Status {
    report(|| {
        if !usize::try_from(peer).is_ok_and(|peer| Cuda::count().is_ok_and(|count| peer < count)) {
            return Err(Error::Unavailable(format!("there is no cuda:{peer}")));
        }
        handles::open_pages(Gpu::open(device)?.cuda, peer)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_trim(device: c_int, released: *mut u64) -> Status {
    report(|| {
        let bytes = Gpu::open(device)?.pool.trim()?;
        if let Some(released) = NonNull::new(released) {
            // SAFETY: the caller lends it for writing.
            unsafe { released.write(bytes) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_end_step(device: c_int) -> Status {
    report(|| Gpu::open(device).map(|gpu| gpu.pool.end_step()))
}

//! The functions for C programs. Their callers keep the rules in `millpond.h`.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use millpond::{Error, PagingMode, Result};

use crate::gpu::Gpu;
use crate::groups::Group;
use crate::status::{Status, report};
use crate::streams::Handle;

fn required<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| Error::Invalid(format!("`{name}` is null")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_alloc(
    device: c_int,
    size: usize,
    stream: Handle,
    pointer: *mut *mut c_void,
) -> Status {
    report(|| {
        let pointer = required(pointer, "pointer")?;
        // SAFETY: the caller lends it for writing.
        let set = |value| unsafe { pointer.write(value) };
        set(ptr::null_mut());
        Gpu::open(device)?.allocate(size, stream).map(set)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn millpond_free(pointer: *mut c_void) -> Status {
    report(|| if pointer.is_null() { Ok(()) } else { Gpu::holding(pointer)?.free(pointer) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_record_stream(pointer: *mut c_void, stream: Handle) -> Status {
    if pointer.is_null() {
        return Status::Ok;
    }
    report(|| Gpu::holding(pointer)?.record_stream(pointer, stream))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_open_stream(device: c_int, stream: Handle) -> Status {
    // SAFETY: the header asks the same of the caller.
    report(|| Gpu::open(device)?.own_stream(stream).map(|stream| unsafe { stream.vouch() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_close_stream(stream: Handle) -> Status {
    report(|| Gpu::opened().iter().try_for_each(|gpu| gpu.close_stream(stream)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_create_group(device: c_int, group: *mut u64) -> Status {
    report(|| {
        let group = required(group, "group")?;
        // SAFETY: the caller lends it for writing.
        let set = |value| unsafe { group.write(value) };
        set(0);
        Gpu::open(device).map(Group::create).map(set)
    })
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
unsafe extern "C" fn millpond_get_stats(device: c_int, stats: *mut u64, size: usize) -> Status {
    report(|| {
        let into = required(stats, "stats")?.cast::<u8>();
        let stats = Gpu::open(device)?.pool.stats();
        // The fields of `millpond_stats`, which grows only at its end.
        let fields = [
            stats.reserved,
            stats.live,
            stats.padding,
            stats.pending,
            stats.held,
            stats.cached,
            stats.peak_reserved,
            stats.peak_live,
            stats.active,
            stats.allocations,
            stats.frees,
            stats.hits,
            stats.failures,
            stats.device_calls,
            stats.planned,
            stats.limit.unwrap_or(u64::MAX),
            match stats.paging {
                PagingMode::Stitch => 1,
                PagingMode::Move => 2,
                _ => 3,
            },
        ];
        let known = size.min(size_of_val(&fields));
        // SAFETY: the caller lends `size` bytes, and `fields` has at least `known`.
        unsafe {
            into.write_bytes(0, size);
            into.copy_from_nonoverlapping(NonNull::from(&fields).cast(), known);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_reset_peaks(device: c_int) -> Status {
    report(|| Gpu::open(device).map(|gpu| gpu.pool.reset_peaks()))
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

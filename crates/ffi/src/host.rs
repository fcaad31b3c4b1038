//! Ordinary host memory, from the pool that Rust programs use as their global allocator.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_void;
use std::ptr::NonNull;

use millpond::host::GlobalPool;
use millpond::{Error, Pool};

use crate::api::answer;
use crate::status::{Status, report};

/// The alignment, and the room before each block in which its layout is kept.
const HEADER: usize = 64;

/// Its blocks are tensors, which are filled, so it has the CPU's own back end, all on huge pages.
static HEAP: GlobalPool = GlobalPool::new().setup(|heap| {
    let pool = Pool::builder(millpond::cpu::open()?).build()?;
    pool.set_max_cached(heap.stats().max_cached).map(|()| pool)
});

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_host_alloc(size: usize, pointer: *mut *mut c_void) -> Status {
    let allocate = || {
        if size == 0 {
            return Ok(std::ptr::null_mut());
        }
        let full = || Error::DeviceFull(size as u64);
        let layout = Layout::from_size_align(size.saturating_add(HEADER), HEADER);
        let layout = layout.map_err(|_| full())?;
        // SAFETY: the layout is not empty, and its header is large and aligned enough for a copy.
        unsafe {
            let start = NonNull::new(HEAP.alloc(layout)).ok_or_else(full)?;
            start.cast().write(layout);
            Ok(start.add(HEADER).as_ptr().cast())
        }
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(pointer, "pointer", allocate) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_host_free(pointer: *mut c_void) {
    if !pointer.is_null() {
        // SAFETY: it is a live block from `millpond_host_alloc`, so its header holds its layout.
        unsafe {
            let start = pointer.cast::<u8>().sub(HEADER);
            HEAP.dealloc(start, start.cast::<Layout>().read());
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn millpond_host_trim() -> Status {
    report(|| HEAP.trim().map(drop))
}

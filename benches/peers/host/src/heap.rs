//! A global allocator that the environment chooses, so that all contenders run the same code.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::sync::OnceLock;

use millpond_alloc_host::GlobalPool;
use mimalloc::MiMalloc;
use tikv_jemallocator::Jemalloc;

pub const VARIABLE: &CStr = c"PEER_HEAP";

type Heap = &'static (dyn GlobalAlloc + Sync);

macro_rules! pool {
    ($pool:expr) => {{
        static POOL: GlobalPool = $pool;
        &POOL
    }};
}

fn chosen() -> Heap {
    static CHOSEN: OnceLock<Heap> = OnceLock::new();
    *CHOSEN.get_or_init(|| {
        // SAFETY: nothing here changes the environment. `std::env` would allocate.
        let name = unsafe { libc::getenv(VARIABLE.as_ptr()).as_ref().map(|s| CStr::from_ptr(s)) };
        match name.map(CStr::to_bytes) {
            None | Some(b"glibc") => &System,
            Some(b"mimalloc") => &MiMalloc,
            Some(b"jemalloc") => &Jemalloc,
            Some(b"millpond") => pool!(GlobalPool::new()),
            Some(b"from 16 KiB") => pool!(GlobalPool::new().threshold(16 << 10)),
            Some(b"from 64 KiB") => pool!(GlobalPool::new().threshold(64 << 10)),
            Some(b"from 128 KiB") => pool!(GlobalPool::new().threshold(128 << 10)),
            Some(b"from 512 KiB") => pool!(GlobalPool::new().threshold(512 << 10)),
            Some(b"from 2 MiB") => pool!(GlobalPool::new().threshold(2 << 20)),
            Some(b"from 8 MiB") => pool!(GlobalPool::new().threshold(8 << 20)),
            // An error could not be printed without a heap.
            Some(_) => std::process::abort(),
        }
    })
}

struct Chosen;

#[global_allocator]
static HEAP: Chosen = Chosen;

// SAFETY: every call goes unchanged to one allocator, which is chosen once.
unsafe impl GlobalAlloc for Chosen {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        unsafe { chosen().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        unsafe { chosen().alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { chosen().dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        unsafe { chosen().realloc(pointer, layout, size) }
    }
}

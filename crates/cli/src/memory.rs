//! An error in place of an abort, when the work on an input outgrows the memory that we may have.
//!
//! Pools, reports and writers keep many tables, so this is done once, beneath them all. The readers
//! stop by themselves, with the line, and must get to see a refusal.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process;
use std::sync::OnceLock;

use crate::{Status, output};

static INPUT: OnceLock<String> = OnceLock::new();

/// From now on, a refusal of memory ends the program with an error that names `input`.
pub(crate) fn blame(input: &str) {
    INPUT.get_or_init(|| input.to_owned());
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

#[inline]
fn granted(block: *mut u8) -> *mut u8 {
    if block.is_null()
        && let Some(input) = INPUT.get()
    {
        // This takes nothing from the heap.
        output::complain(format_args!(
            "{input}: the work on it passes the limit on this process's memory; \
             allow more, or record a shorter run"
        ));
        process::exit(Status::BadInput as i32);
    }
    block
}

// SAFETY: every call goes to the system's allocator as it came, and nothing here unwinds.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        granted(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

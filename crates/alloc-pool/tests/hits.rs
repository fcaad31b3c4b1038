//! A hit takes nothing from the heap.
#![cfg(test)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use millpond_alloc_core::{NullDevice, Request};
use millpond_alloc_pool::{Policy, Pool};

thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn a_steady_step_makes_no_heap_allocation() {
    for policy in Policy::all().into_iter().filter(|&policy| policy != Policy::Direct) {
        let device = NullDevice::builder().build().unwrap();
        let pool = Pool::builder(device).policy(policy).build().unwrap();
        let mut live = Vec::with_capacity(200);
        let mut step = || {
            let mut random = fastrand::Rng::with_seed(7);
            for index in 0..200 {
                let request = Request::new(random.u64(1..40) << random.u32(6..16));
                let request = if index % 50 == 0 { request.label("named") } else { request };
                live.push(pool.allocate(&request).unwrap());
                if random.bool() {
                    pool.deallocate(live.swap_remove(random.usize(..live.len()))).unwrap();
                }
            }
            live.drain(..).for_each(|block| pool.deallocate(block).unwrap());
            pool.end_step();
        };
        (0..10).for_each(|_| step());
        let before = CALLS.get();
        step();
        assert!(before > 0);
        assert_eq!(CALLS.get(), before, "{policy}");
    }
}

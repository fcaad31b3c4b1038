//! A thread ends outside any guard against re-entry, so a pool that serves the heap itself must
//! not be locked, and then use the heap, on that thread's way out.
#![cfg(test)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use millpond_alloc_core::{NullDevice, Request};
use millpond_alloc_pool::{Policy, Pool};

static POOL: OnceLock<Pool> = OnceLock::new();

thread_local! {
    static USES_POOL: Cell<bool> = const { Cell::new(false) };
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every block is the system's.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if USES_POOL.replace(false) {
            POOL.get().map(|pool| pool.stats());
            USES_POOL.set(true);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn cycle(pool: &Pool) {
    let blocks: Vec<_> = (0..40).map(|_| pool.allocate(&Request::new(4096)).unwrap()).collect();
    blocks.into_iter().for_each(|block| pool.deallocate(block).unwrap());
}

#[test]
fn a_thread_with_a_cache_can_end_while_the_heap_uses_the_pool() {
    let builder = Pool::builder(NullDevice::builder().build().unwrap()).policy(Policy::Pow2);
    let pool = POOL.get_or_init(|| builder.build().unwrap());
    let worker = thread::spawn(|| {
        // A class that has had a hit goes straight to the thread, so the pool's lists must grow
        // to take these blocks back.
        (0..2).for_each(|_| pool.deallocate(pool.allocate(&Request::new(4096)).unwrap()).unwrap());
        cycle(pool);
        USES_POOL.set(true);
    });
    let (ended, has_ended) = channel();
    thread::spawn(move || ended.send(worker.join().is_ok()));
    assert_eq!(has_ended.recv_timeout(Duration::from_secs(20)), Ok(true));
    cycle(pool);
    assert_eq!(pool.stats().misses, 40);
}

//! The heap that a pool's own records take. It counts the whole process, so it is one test alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use millpond_alloc_core::{NullDevice, Request, Result};
use millpond_alloc_pool::{Policy, Pool};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn the_bookkeeping_stays_small_over_200_000_distinct_sizes() -> Result<()> {
    const SIZES: usize = 200_000;
    for policy in Policy::all() {
        let device = NullDevice::builder();
        let pool = Pool::builder(device.build()?).policy(policy).max_cached(0).build()?;
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        for step in 1..=SIZES as u64 {
            pool.deallocate(pool.allocate(&Request::new(step * 256))?)?;
        }
        let grown = PEAK.load(Relaxed) - before;
        println!("{policy}: the heap grew by {grown} bytes");
        assert!(grown < SIZES, "{policy} keeps a byte or more for each size: {grown}");
        assert_eq!(pool.stats().reserved, 0, "{policy}");
    }
    Ok(())
}

//! Calls that come back to the global allocator, or wait for a thread that does.

use std::hint::black_box;
use std::sync::{Arc, OnceLock};
use std::thread;

use millpond_alloc_core::{Result, Tracking};
use millpond_alloc_host::GlobalPool;
use millpond_alloc_pool::Pool;

static INNER: OnceLock<Pool> = OnceLock::new();
static TRACKED: OnceLock<Arc<Tracking>> = OnceLock::new();

/// With the least threshold, a snapshot or a report is itself a large block.
#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new().threshold(0).setup(|pool| {
    let pool = INNER.get_or_init(|| pool);
    Ok(Pool::from_allocator(TRACKED.get_or_init(|| Tracking::new(pool))))
});

#[test]
fn clones_of_the_pool_and_its_adaptors_work_anywhere() -> Result<()> {
    let _blocks = black_box(vec![vec![1u8; 5000]; 2000]);
    let outer = HEAP.with_pool(Pool::clone)?;
    for pool in [&outer, INNER.get().expect("the setup ran")] {
        let extents = pool.snapshot()?.regions.into_iter().flat_map(|region| region.extents);
        assert!(extents.count() >= 2000);
    }
    assert!(!TRACKED.get().expect("the setup ran").leaks().is_empty());
    Ok(())
}

#[test]
fn a_setup_that_calls_its_own_allocator_gets_an_error() -> Result<()> {
    static OWN: GlobalPool = GlobalPool::new().setup(|pool| {
        assert!(OWN.stats().is_err_and(|error| error.to_string().contains("being set up")));
        Ok(pool)
    });
    OWN.stats().map(drop)
}

#[test]
fn a_setup_may_wait_for_a_thread_that_allocates() -> Result<()> {
    use std::alloc::{GlobalAlloc, Layout};

    static OWN: GlobalPool = GlobalPool::new().setup(|pool| {
        let layout = Layout::new::<[u8; 1 << 20]>();
        // SAFETY: the size is not zero, and the block goes back as it came.
        let other = thread::spawn(move || unsafe {
            let block = OWN.alloc(layout);
            assert!(!block.is_null());
            OWN.dealloc(block, layout);
        });
        other.join().expect("no panic");
        Ok(pool)
    });
    OWN.stats().map(drop)
}

#[test]
#[cfg(unix)]
fn a_borrower_of_the_pool_may_wait_for_a_thread_that_forks() -> Result<()> {
    // SAFETY: the child leaves at once.
    let fork = || unsafe {
        match libc::fork() {
            0 => libc::_exit(0),
            child => libc::waitpid(child, &mut 0, 0) == child,
        }
    };
    assert!(HEAP.with_pool(|_| thread::spawn(fork).join().expect("no panic"))?);
    Ok(())
}

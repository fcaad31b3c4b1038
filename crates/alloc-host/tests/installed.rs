//! `GlobalPool` as this process's allocator, where its own bookkeeping comes back through it.

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use millpond_alloc_core::Result;
use millpond_alloc_host::GlobalPool;
use millpond_alloc_pool::Pool;
use millpond_alloc_trace::Recorder;

/// The least threshold and a ring of events make much of the bookkeeping large.
#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new()
    .threshold(0)
    .setup(|pool| Ok(Pool::from_allocator(Recorder::to_ring(pool, 10_000))));

#[test]
fn threads_grow_and_free_each_others_vectors() -> Result<()> {
    let fill = |mark: u8| thread::spawn(move || vec![vec![mark; 5000]; 2000]);
    let check = |(filler, mark): (thread::JoinHandle<Vec<Vec<u8>>>, u8)| {
        thread::spawn(move || {
            for mut vector in filler.join().expect("no panic") {
                vector.extend_from_slice(&[mark; 7000]);
                assert!(vector == [mark; 12_000]);
            }
        })
    };
    for checker in [1, 2, 3, 4].map(|mark| (fill(mark), mark)).map(check) {
        checker.join().expect("no panic");
    }
    assert!(HEAP.stats()?.allocations >= 8000);
    Ok(())
}

#[test]
fn a_thread_can_allocate_while_it_exits() {
    static SERVED: AtomicBool = AtomicBool::new(false);
    struct Late(#[expect(dead_code, reason = "it is kept to be dropped")] Vec<u8>);
    impl Drop for Late {
        fn drop(&mut self) {
            let vector = black_box(vec![0u8; 64 << 20]);
            SERVED.store(HEAP.stats().is_ok_and(|stats| stats.live >= 64 << 20), Relaxed);
            drop(vector);
        }
    }
    thread_local!(static LATE: RefCell<Late> = RefCell::new(Late(vec![1; 1 << 20])));
    thread::spawn(|| LATE.with(|_| ())).join().expect("no panic");
    assert!(SERVED.load(Relaxed));
}

/// Forks a child that uses the pool, and says whether it ended well.
#[cfg(unix)]
fn child_can_allocate() -> bool {
    // SAFETY: the child only uses the heap, and leaves without running the parent's destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // A child that inherited a held lock would wait for ever.
            libc::alarm(20);
            drop(black_box((vec![1u8; 100_000], Vec::<u8>::with_capacity(16 << 20))));
            libc::_exit(i32::from(HEAP.trim().is_err()));
        }
        let mut status = -1;
        child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

#[test]
#[cfg(unix)]
fn a_child_can_allocate_whatever_other_threads_were_doing_at_the_fork() {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    drop(black_box(Vec::<u8>::with_capacity(100_000)));
                }
            });
        }
        scope.spawn(|| {
            let clone = HEAP.with_pool(Pool::clone).and_then(millpond_alloc_host::InPool::new);
            let clone = clone.expect("the pool is on");
            while !done.load(Relaxed) {
                black_box(allocator_api2::vec::Vec::<u8, _>::with_capacity_in(16 << 20, &clone));
            }
        });
        let from_inside = scope.spawn(|| HEAP.with_pool(|_| child_can_allocate()));
        let all_well = (0..500).all(|_| child_can_allocate());
        done.store(true, Relaxed);
        assert!(all_well);
        assert!(matches!(from_inside.join(), Ok(Ok(true))));
    });
}

//! Knows which threads are inside a global pool.
//!
//! A thread's own depth keeps the pool from serving its own bookkeeping. The count of all threads
//! lets `fork` wait until none holds a lock that the child could never get back.

mod count;
mod pool;

use std::cell::Cell;
use std::marker::PhantomData;

use count::THREADS;
pub(crate) use pool::around;

thread_local! {
    /// Constant and without a destructor, so it needs no heap and works while its thread exits.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// This thread's stay inside the gate. Stays nest, and any number of threads may be inside.
pub(crate) struct Inside {
    this_thread: PhantomData<*const ()>,
}

pub(crate) fn is_inside() -> bool {
    DEPTH.get() > 0
}

pub(crate) fn enter() -> Inside {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        #[cfg(unix)]
        fork::watch();
        THREADS.enter();
    }
    Inside { this_thread: PhantomData }
}

impl Drop for Inside {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            THREADS.leave();
        }
    }
}

#[cfg(unix)]
mod fork {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Release};

    use super::{Cell, DEPTH, THREADS, is_inside};

    thread_local! {
        /// Racing threads may each register the handlers, so only the outermost call acts.
        static HANDLERS: Cell<u32> = const { Cell::new(0) };
    }

    /// Not a `Once`, which a child could inherit half-done.
    pub(super) fn watch() {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if WATCHING.load(Acquire) {
            return;
        }
        // Later handlers run first. The small allocator must have registered its own by now, or it
        // would lock out the threads that we wait for.
        drop(std::hint::black_box(Box::new(0u8)));
        // SAFETY: the handlers are functions of this program, and never unwind.
        if unsafe { libc::pthread_atfork(Some(close), Some(open), Some(open)) } == 0 {
            WATCHING.store(true, Release);
        }
    }

    extern "C" fn close() {
        if HANDLERS.replace(HANDLERS.get() + 1) > 0 {
            return;
        }
        THREADS.close(is_inside());
        // Other fork handlers may allocate on this thread, and must not wait for the gate.
        DEPTH.set(DEPTH.get() + 1);
    }

    extern "C" fn open() {
        if HANDLERS.replace(HANDLERS.get().saturating_sub(1)) == 1 {
            DEPTH.set(DEPTH.get() - 1);
            THREADS.open(is_inside());
        }
    }
}

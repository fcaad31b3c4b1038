//! The count of threads inside the gate, which one thread at a time can close to all others.

#[cfg(not(loom))]
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(loom)]
use loom::sync::atomic::AtomicUsize;

/// Set in the count while a thread forks.
const CLOSED: usize = 1 << (usize::BITS - 1);

pub(super) struct Count(AtomicUsize);

#[cfg(not(loom))]
pub(super) static THREADS: Count = Count(AtomicUsize::new(0));

#[cfg(loom)]
loom::lazy_static! {
    pub(super) static ref THREADS: Count = Count(AtomicUsize::new(0));
}

impl Count {
    pub(super) fn enter(&self) {
        self.add_once_open(1);
    }

    pub(super) fn leave(&self) {
        self.0.fetch_sub(1, Release);
    }

    /// Waits until no other thread is inside, and keeps them out. A caller that is inside steps
    /// out meanwhile, or two such would wait for each other.
    #[cfg(unix)]
    pub(super) fn close(&self, inside: bool) {
        if inside {
            self.leave();
        }
        self.add_once_open(CLOSED);
        while self.0.load(Acquire) != CLOSED {
            nap();
        }
    }

    /// Undoes [`close`](Self::close). Nobody else changes the count in between.
    #[cfg(unix)]
    pub(super) fn open(&self, inside: bool) {
        self.0.store(usize::from(inside), Release);
    }

    fn add_once_open(&self, amount: usize) {
        let add = |threads| (threads & CLOSED == 0).then(|| threads + amount);
        while self.0.fetch_update(Acquire, Relaxed, add).is_err() {
            nap();
        }
    }
}

/// Waiting by polling leaves no queue of sleepers for a child process to inherit.
fn nap() {
    #[cfg(not(loom))]
    std::thread::sleep(std::time::Duration::from_micros(50));
    #[cfg(loom)]
    loom::thread::yield_now();
}

#[cfg(all(test, loom, unix))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::{AtomicUsize, Count, Relaxed};

    /// The gate, and what a thread inside it changes and a fork copies.
    struct Process(Count, UnsafeCell<u32>);

    impl Process {
        fn change(&self) -> u32 {
            // SAFETY: the gate gives us the value, and loom fails the model if it does not.
            self.1.with_mut(|value| unsafe {
                *value += 1;
                *value
            })
        }

        fn allocate(&self) -> u32 {
            self.0.enter();
            let seen = self.change();
            self.0.leave();
            seen
        }

        fn fork(&self, inside: bool) -> u32 {
            if inside {
                self.0.enter();
            }
            self.0.close(inside);
            let seen = self.change();
            self.0.open(inside);
            if inside {
                self.0.leave();
            }
            seen
        }
    }

    fn exclude_each_other(ours: fn(&Process) -> u32, theirs: fn(&Process) -> u32) {
        // Two threads that both poll have no end of schedules.
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let process = Arc::new(Process(Count(AtomicUsize::new(0)), UnsafeCell::new(0)));
            let shared = process.clone();
            let other = loom::thread::spawn(move || theirs(&shared));
            assert_eq!(ours(&process) + other.join().unwrap(), 1 + 2);
            assert_eq!(process.0.0.load(Relaxed), 0);
        });
    }

    #[test]
    fn a_fork_meets_no_thread_inside() {
        exclude_each_other(|process| process.fork(false), Process::allocate);
        exclude_each_other(|process| process.fork(true), Process::allocate);
    }

    #[test]
    fn forks_take_turns_even_from_inside() {
        exclude_each_other(|process| process.fork(false), |process| process.fork(false));
        exclude_each_other(|process| process.fork(false), |process| process.fork(true));
        exclude_each_other(|process| process.fork(true), |process| process.fork(true));
    }
}

//! A lock that its owning thread takes with no atomic read-modify-write, and others at a price.
//!
//! Owner and visitor each raise a flag and then read the other's, which needs a full fence between
//! the two on both sides. Linux can run the owner's fence for it, at the visitor's request
//! (`membarrier`). On some processors that halves the time of a hit.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, AtomicU8, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicBool, AtomicU8, fence};

use crate::lock::pause;

pub(super) use os::prepare;

const VISITED: u8 = 1;
/// The system cannot run the owner's fence for it. This never changes.
const MUST_FENCE: u8 = 2;

/// Aligned so that no two threads' values share a cache line.
#[repr(C, align(128))]
pub(super) struct Biased<T> {
    /// Only the owner writes it.
    inside: AtomicBool,
    /// `VISITED` and `MUST_FENCE`, in one byte so that the owner tests both at once.
    flags: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: the flags admit the owner or the visitor, never both, and each hands over by release.
unsafe impl<T: Send> Sync for Biased<T> {}

/// The owner's hold.
pub(super) struct Guard<'a, T> {
    lock: &'a Biased<T>,
    /// Keeps the guard on the owner's thread.
    value: PhantomData<*mut T>,
}

impl<T> Biased<T> {
    pub(super) fn new(value: T) -> Self {
        let flags = AtomicU8::new(if prepare() { 0 } else { MUST_FENCE });
        Self { inside: AtomicBool::new(false), flags, value: value.into() }
    }

    /// Lets the owner in, unless a visit is on, or it is inside already and came back through a
    /// heap that the value serves.
    ///
    /// # Safety
    /// Only one thread ever calls this.
    #[inline(always)]
    pub(super) unsafe fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.inside.load(Relaxed) {
            return None;
        }
        self.inside.store(true, Relaxed);
        let guard = Guard { lock: self, value: PhantomData };
        std::sync::atomic::compiler_fence(SeqCst);
        let admitted = self.flags.load(Acquire) == 0 || {
            std::hint::cold_path();
            fence(SeqCst);
            self.flags.load(Acquire) & VISITED == 0
        };
        admitted.then_some(guard)
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    /// Runs `work` on each value, with all their owners kept out from the first to the last.
    ///
    /// # Safety
    /// No other visit to any of them overlaps this one. If another thread may still lock one of
    /// them, `has_others` is true.
    pub(super) unsafe fn visit(
        all: &[impl Deref<Target = Self>],
        has_others: bool,
        mut work: impl FnMut(&mut T),
    ) {
        all.iter().for_each(|each| each.set_visited(VISITED, Relaxed));
        fence(SeqCst);
        if has_others && prepare() {
            os::fence_all_threads();
        }
        for each in all {
            (0..).take_while(|_| each.inside.load(Acquire)).for_each(pause);
            // SAFETY: its owner is outside, and now sees our flag.
            work(unsafe { &mut *each.value.get() });
        }
        all.iter().for_each(|each| each.set_visited(0, Release));
    }

    fn set_visited(&self, visited: u8, order: Ordering) {
        self.flags.store(self.flags.load(Relaxed) & MUST_FENCE | visited, order);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a visitor that the owner did not see will see its flag, and wait.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: likewise, and the owner's only guard is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.inside.store(false, Release);
    }
}

#[cfg(all(target_os = "linux", not(loom), not(miri)))]
mod os {
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
    use std::time::Duration;

    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: the call takes no pointer, and only orders memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    /// Whether the kernel will fence other threads for us. The first call can take milliseconds.
    pub(crate) fn prepare() -> bool {
        const UNKNOWN: u8 = 2;
        // A `OnceLock` would hang a child that was forked during the call. The first answer stands.
        static READY: AtomicU8 = AtomicU8::new(UNKNOWN);
        if READY.load(SeqCst) == UNKNOWN {
            let ready = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
            _ = READY.compare_exchange(UNKNOWN, ready.into(), SeqCst, SeqCst);
        }
        READY.load(SeqCst) == 1
    }

    pub(super) fn fence_all_threads() {
        if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
            // A sandbox entered after `prepare` may refuse. We then rely on timing: a store leaves
            // a core's buffer in well under a microsecond.
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
mod os {
    pub(crate) fn prepare() -> bool {
        false
    }

    pub(super) fn fence_all_threads() {}
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn an_owner_that_comes_back_is_turned_away() {
        let lock = Biased::new(0);
        // SAFETY: this thread is the only owner.
        let enter = || unsafe { lock.try_lock() };
        let first = enter().unwrap();
        assert!(enter().is_none() && enter().is_none());
        drop(first);
        // SAFETY: and the only visitor.
        unsafe { Biased::visit(&[&lock], false, |value| *value = enter().map_or(7, |_| 0)) };
        assert_eq!(enter().as_deref(), Some(&7));
    }

    /// loom cannot model the kernel's fence, so this runs the real one.
    #[test]
    fn no_write_is_lost_between_a_busy_owner_and_a_visitor() {
        const VISITS: u64 = 50_000;
        let (mut lock, done) = (Biased::new(0), AtomicBool::new(false));
        let add = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        let admitted = std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                let tries = (0u64..).take_while(|_| !done.load(Relaxed));
                // SAFETY: this is the only owner.
                tries.filter_map(|_| unsafe { lock.try_lock() }.map(|mut g| add(&mut g))).count()
            });
            while !lock.inside.load(Relaxed) {
                std::thread::yield_now();
            }
            // SAFETY: this is the only visitor.
            (0..VISITS).for_each(|_| unsafe { Biased::visit(&[&lock], true, add) });
            done.store(true, Relaxed);
            owner.join().unwrap()
        });
        assert!(admitted > 0);
        assert_eq!(*lock.get_mut(), admitted as u64 + VISITS);
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::Biased;

    fn add(count: &UnsafeCell<u32>) -> u32 {
        // SAFETY: the protocol gives us the value, and loom fails the model if it does not.
        count.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }

    #[test]
    fn owner_and_visitor_never_meet_and_lose_no_write() {
        loom::model(|| {
            let lock = [Arc::new(Biased::new(UnsafeCell::new(0)))];
            let owned = lock[0].clone();
            let owner = loom::thread::spawn(move || {
                // SAFETY: this is the only owner.
                (0..2).filter_map(|_| unsafe { owned.try_lock() }.map(|g| add(&g))).count() as u32
            });
            let mut seen = 0;
            // SAFETY: this is the only visitor.
            let mut visit = || unsafe { Biased::visit(&lock, true, |count| seen = add(count)) };
            visit();
            let admitted = owner.join().unwrap();
            visit();
            assert_eq!(seen, admitted + 2);
        });
    }
}

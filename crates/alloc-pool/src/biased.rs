//! A value that its owning thread reaches with no atomic read-modify-write, and others at a price.
//!
//! Owner and visitor each raise a flag and then read the other's, which needs a full fence between
//! the two on both sides. Linux can run the owner's fence for it, at the visitor's request
//! (`membarrier`), so there the owner's side is two plain stores and a load.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, AtomicU8, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicBool, AtomicU8, fence};

use crate::lock::pause;

const VISITED: u8 = 1;
/// The system cannot run the owner's fence for it. This never changes.
const MUST_FENCE: u8 = 2;

/// Aligned so that no two threads' values share a cache line.
#[repr(C, align(128))]
pub(crate) struct Biased<T> {
    owner_inside: AtomicBool,
    /// `VISITED` and `MUST_FENCE`, in one byte so that the owner tests both at once.
    flags: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: the flags admit the owner or the visitor, never both, and each hands over by release.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub(crate) fn new(value: T) -> Self {
        let flags = AtomicU8::new(if prepare() { 0 } else { MUST_FENCE });
        Self { owner_inside: AtomicBool::new(false), flags, value: value.into() }
    }

    /// Runs `work`, unless a visit is on.
    ///
    /// # Safety
    /// Only one thread ever calls this, and `work` neither calls it again nor visits.
    #[inline(always)]
    pub(crate) unsafe fn as_owner<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.owner_inside.store(true, Relaxed);
        std::sync::atomic::compiler_fence(SeqCst);
        let admitted = self.flags.load(Acquire) == 0 || {
            std::hint::cold_path();
            fence(SeqCst);
            self.flags.load(Acquire) & VISITED == 0
        };
        // SAFETY: a visitor that we do not see will see our flag, and wait.
        let result = if admitted { Some(work(unsafe { &mut *self.value.get() })) } else { None };
        self.owner_inside.store(false, Release);
        result
    }

    /// The owner's way in for `work` that may call [`as_owner`](Self::as_owner), as through a heap
    /// that the value serves. That call is then turned away.
    ///
    /// # Safety
    /// The caller is the owner, and no other visit overlaps this one.
    #[inline(always)]
    pub(crate) unsafe fn visit_own(&self, work: impl FnOnce(&mut T)) {
        self.set_visited(VISITED, Relaxed);
        // SAFETY: the owner is here, and now sees the flag.
        work(unsafe { &mut *self.value.get() });
        self.set_visited(0, Release);
    }

    pub(crate) fn into_inner(self) -> T {
        self.value.into_inner()
    }

    fn set_visited(&self, visited: u8, order: Ordering) {
        self.flags.store(self.flags.load(Relaxed) & MUST_FENCE | visited, order);
    }

    /// Runs `work` on all the values at once, with their owners kept out.
    ///
    /// # Safety
    /// No value is listed twice, and none is being visited by anyone else. `only_ours` is true
    /// only if no other thread that still runs owns any of them.
    pub(crate) unsafe fn visit<R>(
        all: &[impl std::ops::Deref<Target = Self>],
        only_ours: bool,
        work: impl FnOnce(Vec<&mut T>) -> R,
    ) -> R {
        all.iter().for_each(|each| each.set_visited(VISITED, Relaxed));
        fence(SeqCst);
        if !only_ours && prepare() {
            fence_all_threads();
        }
        for each in all {
            (0..).take_while(|_| each.owner_inside.load(Acquire)).for_each(pause);
        }
        // SAFETY: every owner is outside, and now sees our flag.
        let result = work(all.iter().map(|each| unsafe { &mut *each.value.get() }).collect());
        all.iter().for_each(|each| each.set_visited(0, Release));
        result
    }
}

use os::fence_all_threads;
pub(crate) use os::prepare;

#[cfg(all(target_os = "linux", not(loom), not(miri)))]
mod os {
    use std::sync::OnceLock;
    use std::time::Duration;

    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: the call takes no pointer, and only orders memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    /// Whether the kernel will fence other threads for us. The first call can take milliseconds.
    pub(crate) fn prepare() -> bool {
        static READY: OnceLock<bool> = OnceLock::new();
        *READY.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
    }

    pub(super) fn fence_all_threads() {
        if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
            // Only a sandbox entered after `prepare` refuses. A store leaves a core's buffer in
            // well under a microsecond, so waiting this long has the same effect.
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
    use super::Biased;

    #[test]
    fn an_owner_that_comes_back_during_its_own_visit_is_turned_away() {
        let cell = Biased::new(0);
        // SAFETY: this thread is the only owner.
        let read = || unsafe { cell.as_owner(|value| *value) };
        // SAFETY: and the only visitor.
        unsafe { cell.visit_own(|value| *value = read().unwrap_or(7)) };
        assert_eq!(read(), Some(7));
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::Biased;

    fn add(count: &mut UnsafeCell<u32>) -> u32 {
        // SAFETY: the protocol gives us the value, and loom fails the model if it does not.
        count.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }

    #[test]
    fn owner_and_visitor_never_meet_and_lose_no_write() {
        loom::model(|| {
            let cell = [Arc::new(Biased::new(UnsafeCell::new(0)))];
            let owned = cell[0].clone();
            let owner = loom::thread::spawn(move || {
                // SAFETY: this is the only owner.
                (0..2).filter_map(|_| unsafe { owned.as_owner(add) }).count() as u32
            });
            // SAFETY: this is the only visitor.
            let visit = || unsafe { Biased::visit(&cell, false, |mut all| add(all[0])) };
            visit();
            let admitted = owner.join().unwrap();
            assert_eq!(visit(), admitted + 2);
        });
    }
}

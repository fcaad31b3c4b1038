//! The lock of the hit path.
//!
//! A mutex that parks needs an atomic exchange to unlock, in order to learn of sleepers. This one
//! has none to wake: a waiter spins, then yields, then naps, so unlocking is a plain store. That
//! suits critical sections of tens of nanoseconds which never call a driver or the user.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
#[cfg(not(loom))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering;

#[cfg(loom)]
use loom::sync::atomic::AtomicBool;

pub(crate) struct Lock<T> {
    locked: AtomicBool,
    value: std::cell::UnsafeCell<T>,
}

// SAFETY: the flag lets one thread at a time reach the value, as a mutex does.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// Makes the guard as shareable as the exclusive reference that it stands for.
    value: PhantomData<&'a mut T>,
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), value: value.into() }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        if !self.try_take() {
            self.contend();
        }
        Guard { lock: self, value: PhantomData }
    }

    #[inline]
    fn try_take(&self) -> bool {
        self.locked.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self) {
        for round in 0.. {
            pause(round);
            if !self.locked.load(Ordering::Relaxed) && self.try_take() {
                return;
            }
        }
    }
}

/// Even the first pause outlasts several hits: the holder then gets a run of them with the
/// bookkeeping in its own cache, which is worth more than a prompt handover.
#[cfg(not(loom))]
pub(crate) fn pause(round: u64) {
    match round {
        0..6 => (0..32 << round.min(2)).for_each(|_| std::hint::spin_loop()),
        6..24 => std::thread::yield_now(),
        // The holder may have a lower priority, and would never run if we only yielded.
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}

#[cfg(loom)]
pub(crate) fn pause(_: u64) {
    loom::thread::yield_now();
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.locked.store(false, Ordering::Release);
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::Lock;

    #[test]
    fn holders_exclude_each_other_and_see_each_others_writes() {
        loom::model(|| {
            let lock = Arc::new(Lock::new(UnsafeCell::new(0)));
            let add = |lock: &Lock<UnsafeCell<u32>>| {
                // SAFETY: the lock is held, and loom fails the model if that is not enough.
                lock.lock().with_mut(|count| unsafe {
                    *count += 1;
                    *count
                })
            };
            let theirs = lock.clone();
            let other = loom::thread::spawn(move || add(&theirs));
            let seen = add(&lock) + add(&lock) + other.join().unwrap();
            assert_eq!(seen, 1 + 2 + 3);
        });
    }
}

//! Locking, and knowing when a thread is in millpond's own bookkeeping.
//!
//! A pool may serve the heap. It must then not serve a thread that holds one of its locks, or an
//! adaptor's, since that thread would wait for itself.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError};

thread_local! {
    /// Constant and without a destructor, so it needs no heap and works while its thread exits.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Marks this thread's heap requests as millpond's own, for as long as it lives.
#[derive(Debug)]
pub struct Bookkeeping {
    this_thread: PhantomData<*const ()>,
}

impl Bookkeeping {
    /// Marks nest.
    #[inline]
    pub fn begin() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self { this_thread: PhantomData }
    }

    /// Whether this thread has a mark.
    #[inline]
    pub fn is_on() -> bool {
        DEPTH.get() > 0
    }
}

impl Drop for Bookkeeping {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// A number, never zero, that no other running thread has. It works while a thread is ending.
#[inline]
pub fn this_thread() -> usize {
    DEPTH.with(|place| std::ptr::from_ref(place).addr())
}

/// A held mutex.
#[derive(Debug)]
pub struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    _mark: Bookkeeping,
}

/// Locks without poisoning: no user code runs under our locks, so none is left half-done.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> Locked<'_, T> {
    let guard = unpoisoned(mutex.lock());
    Locked { guard, _mark: Bookkeeping::begin() }
}

/// The guard of an `RwLock`, for the same reason. It makes no [`Bookkeeping`] mark.
#[inline]
pub fn unpoisoned<G>(lock: LockResult<G>) -> G {
    lock.unwrap_or_else(PoisonError::into_inner)
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

//! Telling threads apart, and knowing which of them could begin a capture on a stream.

use std::cell::Cell;
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering};

use millpond_alloc_core::internal::unpoisoned;

const NOBODY: u64 = 0;
const SEVERAL: u64 = u64::MAX;

/// A number that no other thread has ever had. It works while a thread is ending.
pub(crate) fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(NOBODY + 1);
    thread_local!(static ID: Cell<u64> = const { Cell::new(NOBODY) });
    if ID.get() == NOBODY {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

/// The threads that are known to have a stream's handle.
#[derive(Debug, Default)]
pub(crate) struct Users {
    who: AtomicU64,
    /// Shared by a call that relies on `who`, and exclusive to change it.
    turn: RwLock<()>,
}

impl Users {
    pub(crate) fn add_this_thread(&self) {
        let who = self.who.load(Ordering::Relaxed);
        if who != SEVERAL && who != this_thread() {
            let _alone = unpoisoned(self.turn.write());
            let who = if self.is_empty() { this_thread() } else { SEVERAL };
            self.who.store(who, Ordering::Relaxed);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.who.load(Ordering::Relaxed) == NOBODY
    }

    /// Makes `call` if no other thread is among them, and lets none join until it returns.
    pub(crate) fn if_alone<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        let _turn = self.turn.try_read().ok()?;
        [NOBODY, this_thread()].contains(&self.who.load(Ordering::Relaxed)).then(call)
    }
}

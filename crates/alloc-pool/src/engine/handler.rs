//! The user's last word before a request fails.

use std::sync::{Mutex, PoisonError};
use std::{fmt, ptr};

use millpond_alloc_core::OutOfMemory;

use super::contain;

thread_local! {
    /// Its address names a thread, even one that is ending.
    static THREAD: u8 = const { 0 };
}

pub(crate) struct Handler {
    handler: Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>,
    /// The threads that are inside it.
    running: Mutex<Vec<usize>>,
}

impl Handler {
    pub(crate) fn new(handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static) -> Self {
        Self { handler: Box::new(handler), running: Mutex::default() }
    }

    /// Whether the handler asks for a retry.
    pub(super) fn call(&self, report: &OutOfMemory) -> bool {
        // A handler that allocates, and fails, must not be asked to help itself. Another pool's may.
        let thread = THREAD.with(|place| ptr::from_ref(place).addr());
        let running = || self.running.lock().unwrap_or_else(PoisonError::into_inner);
        if running().contains(&thread) {
            return false;
        }
        running().push(thread);
        let retry = contain(|| (self.handler)(report));
        running().retain(|&other| other != thread);
        retry.unwrap_or(false)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

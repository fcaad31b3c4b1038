//! The user's last word before a request fails.

use std::fmt;
use std::sync::Mutex;

use millpond_alloc_core::OutOfMemory;
use millpond_alloc_core::internal::{contain, lock};

use crate::lock::this_thread;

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
    pub(crate) fn call(&self, report: &OutOfMemory) -> bool {
        // A handler that allocates, and fails, must not be asked to help itself. Another pool's may.
        let (thread, running) = (this_thread(), || lock(&self.running));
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

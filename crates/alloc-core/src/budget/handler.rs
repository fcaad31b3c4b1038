//! The user's last word before a request fails.

use std::fmt;
use std::sync::Mutex;

use crate::sync::this_thread;
use crate::unwind::contain;
use crate::{OutOfMemory, lock};

/// What an allocator calls when it has tried everything else. It returns whether to try again.
pub struct Handler {
    handler: Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>,
    /// The threads that are inside it.
    running: Mutex<Vec<usize>>,
}

impl Handler {
    /// Wraps `handler`. It runs on the thread that asked, under no lock. A panic counts as `false`.
    pub fn new(handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static) -> Self {
        Self { handler: Box::new(handler), running: Mutex::default() }
    }

    pub(super) fn call(&self, report: &OutOfMemory) -> bool {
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

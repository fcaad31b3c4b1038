//! The user's last word before a request fails.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use millpond_alloc_core::OutOfMemory;

pub(crate) struct Handler(Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>);

impl Handler {
    pub(crate) fn new(handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static) -> Self {
        Self(Box::new(handler))
    }

    /// Whether the handler asks for a retry.
    pub(super) fn call(&self, report: &OutOfMemory) -> bool {
        thread_local!(static RUNNING: Cell<bool> = const { Cell::new(false) });
        // A handler that allocates, and fails, must not be asked to help itself.
        if RUNNING.replace(true) {
            return false;
        }
        let retry = catch_unwind(AssertUnwindSafe(|| (self.0)(report)));
        RUNNING.set(false);
        retry.unwrap_or(false)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

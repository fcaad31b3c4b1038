//! Keeps our own state whole when user code panics: a hook, a foreign function or an adaptor.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Runs `work`, then `tidy` with its result, or with `None` before its panic goes on.
pub fn finally<R>(work: impl FnOnce() -> R, tidy: impl FnOnce(Option<&R>)) -> R {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    tidy(outcome.as_ref().ok());
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `work` inside a drop, where a panic could abort the process.
pub fn contain<R>(work: impl FnOnce() -> R) -> Option<R> {
    // What was thrown is leaked, since its own drop may panic too.
    catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

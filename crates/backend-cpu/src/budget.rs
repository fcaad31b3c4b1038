//! A count with a ceiling. The kernel promises memory that it lacks and kills the process later,
//! so the refusal has to come from here.
//!
//! Each change is one atomic step and the count guards no other data, so no ordering matters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millpond_alloc_core::{Error, Result};

#[derive(Debug)]
pub(crate) struct Budget {
    used: AtomicU64,
}

impl Budget {
    pub(crate) const fn new() -> Self {
        Self { used: AtomicU64::new(0) }
    }

    pub(crate) fn take(&self, amount: u64, total: u64) -> Result<()> {
        let add = |used: u64| used.checked_add(amount).filter(|&sum| sum <= total);
        self.used.fetch_update(Relaxed, Relaxed, add).map(drop).or(Err(Error::DeviceFull(amount)))
    }

    /// Takes `amount` for what `make` makes, and gives it back if that is nothing.
    pub(crate) fn spend<T>(
        &self,
        amount: u64,
        total: u64,
        make: impl FnOnce() -> Option<T>,
    ) -> Result<T> {
        self.take(amount, total)?;
        make().ok_or_else(|| {
            self.give_back(amount);
            Error::DeviceFull(amount)
        })
    }

    pub(crate) fn give_back(&self, amount: u64) {
        self.used.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// What is left, unless the total is unknown.
    pub(crate) fn left(&self, total: u64) -> Option<u64> {
        (total != u64::MAX).then(|| total.saturating_sub(self.used()))
    }
}

//! What an allocator has taken from its device, and the limit on that.

use std::sync::{Arc, Mutex};

use crate::unwind::finally;
use crate::{Backend, Error, Region, Result, Stats, lock};

/// Reserved bytes, which never pass the limit, and device calls. The device is called under no lock.
#[derive(Debug, Default)]
pub struct Usage {
    totals: Mutex<Totals>,
    /// The usage of its whole budget, which its own counts in.
    budget: Option<Arc<Self>>,
}

#[derive(Debug, Default)]
struct Totals {
    limit: Option<u64>,
    reserved: u64,
    /// Bytes that threads are asking the device for, which count against the limit already.
    promised: u64,
    peak: u64,
    released: u64,
    calls: u64,
}

impl Totals {
    fn room(&self, total: u64) -> u64 {
        self.limit
            .map_or(total, |limit| limit.min(total))
            .saturating_sub(self.reserved + self.promised)
    }
}

impl Usage {
    pub(crate) fn within(budget: Option<Arc<Self>>) -> Self {
        Self { totals: Mutex::default(), budget }
    }

    /// Makes a device call that takes `bytes`, or fails with [`Error::DeviceFull`] at the limit.
    pub fn take<T>(&self, bytes: u64, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.budget {
            Some(budget) => budget.take_alone(bytes, || self.take_alone(bytes, call)),
            None => self.take_alone(bytes, call),
        }
    }

    fn take_alone<T>(&self, bytes: u64, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut totals = lock(&self.totals);
        if bytes > totals.room(u64::MAX) {
            return Err(Error::DeviceFull(bytes));
        }
        totals.promised += bytes;
        totals.calls += 1;
        drop(totals);
        finally(call, |outcome| {
            let mut totals = lock(&self.totals);
            totals.promised -= bytes;
            if let Some(Ok(_)) = outcome {
                totals.reserved += bytes;
                totals.peak = totals.peak.max(totals.reserved);
            }
        })
    }

    /// Makes a device call that gives back `bytes`.
    pub fn give_back(&self, bytes: u64, call: impl FnOnce()) {
        finally(call, |_| {
            // Both at once, or the others would seem to have released what this one did.
            let mut both = [Some(self), self.budget.as_deref()].map(|one| Some(lock(&one?.totals)));
            for totals in both.iter_mut().flatten() {
                totals.calls += 1;
                totals.reserved -= bytes;
                totals.released = totals.released.wrapping_add(bytes);
            }
        });
    }

    /// Counts a device call that neither takes nor gives back memory.
    pub fn count<T>(&self, answer: T) -> T {
        lock(&self.totals).calls += 1;
        answer
    }

    /// [`Backend::acquire`], inside the limit.
    pub fn acquire(&self, backend: &dyn Backend, size: u64, align: u64) -> Result<Region> {
        self.take(size, || backend.acquire(size, align))
    }

    /// Undoes [`acquire`](Self::acquire).
    ///
    /// # Safety
    /// As for [`Backend::release`].
    pub unsafe fn release(&self, backend: &dyn Backend, region: Region) {
        // SAFETY: the caller's promise is passed on.
        self.give_back(region.size(), || unsafe { backend.release(region) });
    }

    /// Bytes taken from the device.
    pub fn reserved(&self) -> u64 {
        lock(&self.totals).reserved
    }

    /// Bytes ever given back. It wraps at 2^64.
    pub fn released(&self) -> u64 {
        lock(&self.totals).released
    }

    /// Bytes that the rest of its budget has ever given back. It wraps at 2^64.
    pub(crate) fn released_by_others(&self) -> u64 {
        let own = lock(&self.totals);
        self.budget.as_ref().map_or(0, |budget| budget.released().wrapping_sub(own.released))
    }

    /// Bytes that may still be taken, under both limits and under `total`.
    pub fn room(&self, total: u64) -> u64 {
        let own = lock(&self.totals).room(total);
        own.min(self.budget.as_ref().map_or(own, |budget| budget.room(u64::MAX)))
    }

    /// Whether its own limit leaves too little for `bytes`, and less than its budget's does.
    pub(crate) fn is_own_limit_in_way(&self, bytes: u64) -> bool {
        let own = lock(&self.totals).room(u64::MAX);
        own < bytes && self.budget.as_ref().is_none_or(|budget| own < budget.room(u64::MAX))
    }

    /// Reserved bytes beyond either limit.
    pub fn over_limit(&self) -> u64 {
        let Totals { limit, reserved, .. } = *lock(&self.totals);
        let shared = self.budget.as_ref().map_or(0, |budget| budget.over_limit());
        reserved.saturating_sub(limit.unwrap_or(u64::MAX)).max(shared)
    }

    /// The lower of its own limit and its budget's.
    pub fn limit(&self) -> Option<u64> {
        let own = lock(&self.totals).limit;
        own.into_iter().chain(self.budget.as_ref().and_then(|budget| budget.limit())).min()
    }

    /// Bounds what is taken from now on.
    pub fn set_limit(&self, limit: Option<u64>) {
        lock(&self.totals).limit = limit;
    }

    /// Starts the peak again from the present value.
    pub fn reset_peak(&self) {
        let mut totals = lock(&self.totals);
        totals.peak = totals.reserved;
    }

    /// Likewise, and forgets the calls.
    pub fn reset_counters(&self) {
        self.reset_peak();
        lock(&self.totals).calls = 0;
    }

    /// Fills in `reserved`, its peak, the limit and the device calls.
    pub fn report(&self, stats: &mut Stats) {
        let Totals { reserved, peak, calls, .. } = *lock(&self.totals);
        (stats.reserved, stats.peak_reserved) = (reserved, peak);
        (stats.limit, stats.device_calls) = (self.limit(), calls);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_being_asked_for_count_against_the_limit() -> Result<()> {
        let usage = Usage::default();
        usage.set_limit(Some(100));
        let second = usage.take(60, || Ok(usage.take(60, || Ok(()))))?;
        assert!(matches!(second, Err(Error::DeviceFull(60))));
        assert!(usage.take(40, || Err::<(), _>(Error::Frozen)).is_err());
        assert_eq!((usage.reserved(), usage.room(u64::MAX), usage.room(70)), (60, 40, 10));
        Ok(())
    }
}

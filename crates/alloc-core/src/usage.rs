//! What an allocator has taken from its device, and the limit on that.

use std::sync::Mutex;

use crate::unwind::finally;
use crate::{Backend, Error, Region, Result, Stats, lock};

/// Reserved bytes, which never pass the limit, and device calls. The device is called under no lock.
#[derive(Debug, Default)]
pub struct Usage(Mutex<Totals>);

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
    /// Makes a device call that takes `bytes`, or fails with [`Error::DeviceFull`] at the limit.
    pub fn take<T>(&self, bytes: u64, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut totals = lock(&self.0);
        if bytes > totals.room(u64::MAX) {
            return Err(Error::DeviceFull(bytes));
        }
        totals.promised += bytes;
        totals.calls += 1;
        drop(totals);
        finally(call, |outcome| {
            let mut totals = lock(&self.0);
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
            let mut totals = lock(&self.0);
            totals.calls += 1;
            totals.reserved -= bytes;
            totals.released = totals.released.wrapping_add(bytes);
        });
    }

    /// Counts a device call that neither takes nor gives back memory.
    pub fn count<T>(&self, answer: T) -> T {
        lock(&self.0).calls += 1;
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
        lock(&self.0).reserved
    }

    /// Bytes ever given back. It wraps at 2^64.
    pub fn released(&self) -> u64 {
        lock(&self.0).released
    }

    /// Bytes that may still be taken, under the limit and under `total`.
    pub fn room(&self, total: u64) -> u64 {
        lock(&self.0).room(total)
    }

    /// Reserved bytes beyond the limit.
    pub fn over_limit(&self) -> u64 {
        let totals = lock(&self.0);
        totals.reserved.saturating_sub(totals.limit.unwrap_or(u64::MAX))
    }

    /// Bounds what is taken from now on.
    pub fn set_limit(&self, limit: Option<u64>) {
        lock(&self.0).limit = limit;
    }

    /// Starts the peak again from the present value.
    pub fn reset_peak(&self) {
        let mut totals = lock(&self.0);
        totals.peak = totals.reserved;
    }

    /// Likewise, and forgets the calls.
    pub fn reset_counters(&self) {
        self.reset_peak();
        lock(&self.0).calls = 0;
    }

    /// Fills in `reserved`, its peak, the limit and the device calls.
    pub fn report(&self, stats: &mut Stats) {
        let Totals { limit, reserved, peak, calls, .. } = *lock(&self.0);
        (stats.reserved, stats.peak_reserved) = (reserved, peak);
        (stats.limit, stats.device_calls) = (limit, calls);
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

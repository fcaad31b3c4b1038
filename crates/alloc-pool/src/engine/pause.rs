//! Giving all memory back for a while, and taking it again at the same addresses.
//!
//! The other parts go on as if the pages were there. So a block that is freed meanwhile becomes idle
//! memory, which the resume drops before it maps the rest.

use std::sync::Arc;

use millpond_alloc_core::internal::{Run, Sleep, finally, pausing};
use millpond_alloc_core::{
    Allocator, Direct, Error, Keep, MemoryKind, PagingMode, PlanExit, Result, ToAllocator,
};

use super::Engine;
use crate::attempt::Attempt;
use crate::front::Front;
use crate::memory::DeviceGuard;
use crate::{Pool, report};

impl<P: Front> Engine<P> {
    /// # Safety
    /// As for [`Allocator::pause`].
    pub(super) unsafe fn go_to_sleep(&self, keep: Keep) -> Result<()> {
        self.settings.generation.check()?;
        let device = pausing(&**self.backend())?;
        if self.memory.paging() == PagingMode::Off {
            let why = "only best fit and the planned pool can pause, and only with paging";
            return Err(Error::Unsupported(why.into()));
        }
        let keep = match keep {
            Keep::Contents => Keep::ContentsIn(self.host_memory()?),
            keep => keep,
        };
        if !self.close()? {
            return self.sleep_on(matches!(keep, Keep::Nothing));
        }
        let prepare = || {
            device.synchronize_all()?;
            self.flush(Some(PlanExit::MemoryNeeded));
            self.release_all()?;
            self.state().growables.set_paused(true);
            let live = self.in_use(&self.memory.lock()?);
            // Under no lock, since the host's allocator may run its user's code.
            Sleep::new(live, &keep)
        };
        let sleep = finally(prepare, |prepared| {
            if !matches!(prepared, Some(Ok(_))) {
                let _ = self.memory.lock().map(|mut device| self.reopen(&mut device));
            }
        })?;
        let mut device = self.memory.lock()?;
        *device.sleep() = Some(sleep);
        let Err(error) = self.switch(&mut device, false) else { return Ok(()) };
        let undone = self.switch(&mut device, true).map(|()| self.reopen(&mut device));
        drop((device, undone));
        Err(error)
    }

    /// Stops requests and spans. Returns `false` if the pool is asleep already.
    fn close(&self) -> Result<bool> {
        let (mut device, state) = (self.memory.lock()?, self.state());
        let refuse = |why: &str| Err(Error::Invalid(format!("the pool cannot pause {why}")));
        if device.sleep().is_some() {
            return Ok(false);
        } else if self.deferred.is_frozen() {
            return refuse("while it is frozen");
        } else if !self.deferred.can_hit() {
            return refuse("while it records a graph, or another thread pauses it");
        }
        self.deferred.set_paused(true);
        drop(state);
        // SAFETY: the pause is not over.
        if let loans @ 1.. = unsafe { device.set_paused(true) } {
            self.reopen(&mut device);
            let holders =
                "other processes, `HostBuffer`s, collections, DLPack tensors or paused pools";
            return refuse(&format!("while {loans} of its blocks are lent to {holders}"));
        }
        Ok(true)
    }

    /// Ends a pause whose pages are all there. The copy is to be dropped under no lock.
    fn reopen(&self, device: &mut DeviceGuard<'_>) -> Option<Sleep> {
        // SAFETY: no page has gone yet, or all have come back.
        unsafe { device.set_paused(false) };
        self.state().growables.set_paused(false);
        self.deferred.set_paused(false);
        device.sleep().take()
    }

    /// A second pause finishes what a fault left of the first.
    fn sleep_on(&self, drops_contents: bool) -> Result<()> {
        let mut device = self.memory.lock()?;
        if !drops_contents && device.sleep().as_ref().is_some_and(Sleep::is_dropping) {
            let why = "a pause that keeps nothing has failed halfway; resume the pool first";
            return Err(Error::Invalid(why.into()));
        }
        self.switch(&mut device, false)?;
        let copy = device.sleep().as_mut().filter(|_| drops_contents).map(Sleep::forget_contents);
        drop((device, copy));
        Ok(())
    }

    pub(super) fn wake(&self) -> Result<()> {
        if !self.deferred.is_paused() {
            return Ok(());
        }
        self.settings.generation.check()?;
        self.release_all()?;
        let needed = self.memory.paused();
        self.settings.account.before_resuming(needed);
        let copy = self.retry((needed, needed), |device, _| {
            let needed = self.memory.paused();
            if !self.deferred.is_paused() {
                return Ok(Attempt::Done(None));
            } else if device.sleep().is_none() {
                return Err(Error::Invalid("another thread is still pausing the pool".into()));
            } else if needed > device.room_for(needed) {
                return Ok(Attempt::Hopeless);
            }
            let Err(error) = self.switch(device, true) else {
                return Ok(Attempt::Done(self.reopen(device)));
            };
            // What cannot be given back now counts as pending, and serves the next try.
            let _ = self.switch(device, false);
            if let Error::DeviceFull(_) = error { Ok(Attempt::Hopeless) } else { Err(error) }
        });
        copy.map(drop)
    }

    fn switch(&self, device: &mut DeviceGuard<'_>, is_on: bool) -> Result<()> {
        let live = self.in_use(device);
        // SAFETY: the pool is closed and has waited for the device, and the caller of `pause`
        // answers for what was lent before.
        unsafe { device.switch(is_on, live) }
    }

    fn in_use(&self, device: &DeviceGuard<'_>) -> Vec<Run> {
        report::in_use(&self.state().parts(), &self.deferred, device)
    }

    /// What a resume would reserve. It drops the pages of blocks that were freed meanwhile.
    pub(super) fn paused_bytes(&self, has_idle: bool) -> u64 {
        let device = has_idle.then(|| self.memory.lock().ok()).flatten();
        let needed = device.map_or(u64::MAX, |device| device.bytes_under(&self.in_use(&device)));
        needed.min(self.memory.paused())
    }

    fn host_memory(&self) -> Result<Arc<dyn Allocator>> {
        if let Some(host) = self.host.get() {
            return Ok(host.clone());
        }
        let memory = pausing(&**self.backend())?.host_memory()?;
        let host = match memory.facts().kind {
            MemoryKind::Pinned => Pool::builder(memory).build()?.to_allocator(),
            _ => Direct::new(memory),
        };
        Ok(self.host.get_or_init(|| host).clone())
    }

    /// Gives back the host memory that no resume will need.
    pub(super) fn trim_host(&self) -> Result<()> {
        if self.deferred.is_paused() {
            let mut device = self.memory.lock()?;
            let is_empty = self.in_use(&device).is_empty();
            let copy = device.sleep().as_mut().filter(|_| is_empty).map(Sleep::forget_contents);
            drop((device, copy));
        }
        self.host.get().map_or(Ok(()), |host| host.trim().map(drop))
    }
}

//! A pool's memory in a pause.

use std::sync::atomic::Ordering::Relaxed;

use millpond_alloc_core::Result;
use millpond_alloc_core::internal::{Run, Sleep, Sleeper};

use super::{DeviceGuard, Memory, Regions};

impl Memory {
    /// The bytes that a resume would take.
    pub(crate) fn paused(&self) -> u64 {
        self.paused.load(Relaxed)
    }

    /// The bytes of the copy on the host.
    pub(crate) fn kept(&self) -> u64 {
        self.kept.load(Relaxed)
    }
}

impl DeviceGuard<'_> {
    /// Tells every region that a pause begins or is over, and returns how many loans they have out.
    ///
    /// # Safety
    /// If it is over, all pages are mapped and filled.
    pub(crate) unsafe fn set_paused(&mut self, is_paused: bool) -> u64 {
        let all = self.regions.entries.iter().flatten();
        // SAFETY: the caller's promise is passed on.
        all.map(|(region, _)| unsafe { region.set_paused(is_paused) }).sum()
    }

    /// The bytes that `live` would need after a resume.
    pub(crate) fn bytes_under(&self, live: &[Run]) -> u64 {
        self.regions.pages.bytes_under(live)
    }

    /// What the pause has kept, from when its first page may go until all are back.
    pub(crate) fn sleep(&mut self) -> &mut Option<Sleep> {
        &mut self.regions.sleep
    }

    /// Gives all pages back, or maps them all, if there is a [`sleep`](Self::sleep).
    ///
    /// # Safety
    /// Nothing touches the pool's memory, and `live` has all the bytes of it that are in use.
    pub(crate) unsafe fn switch(&mut self, is_on: bool, live: Vec<Run>) -> Result<()> {
        let Regions { pages, entries, sleep: Some(sleep), .. } = &mut *self.regions else {
            return Ok(());
        };
        let mut sleeper =
            Sleeper::new(pages, entries.iter().flatten().map(|(one, _)| &**one), live);
        // SAFETY: the caller's promise is passed on.
        unsafe { if is_on { sleeper.resume(sleep) } else { sleeper.pause(sleep) } }
    }
}

//! Idle memory on its way to another pool of the budget, or from one of this pool's two caches to
//! the other.

use millpond_alloc_core::internal::{Account, Destination, Member};
use millpond_alloc_core::{Error, Result, Reuse, Stats};

use super::{Engine, State};
use crate::attempt::Attempt;
use crate::front::Front;
use crate::placement::Pick;

/// Idle memory is worth the driver calls once it is this fraction of the pool, and this many bytes.
const WORTHWHILE_SHARE: u64 = 100;
const WORTHWHILE: u64 = 4 << 20;

/// What holds idle memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cache {
    Blocks,
    Growables,
    Both,
}

impl<P: Front> Engine<P> {
    /// The idle bytes of a cache, and a clock that moves when it is used.
    fn look_at(&self, state: &State<P>, cache: Cache) -> (u64, u64) {
        let (pages, Stats { cached: all, allocations, .. }) =
            (state.growables.cached(), self.totals(state));
        let clocks = (allocations, state.growables.stamps.clock());
        match cache {
            Cache::Blocks => (all.saturating_sub(pages), clocks.0),
            Cache::Growables => (pages, clocks.1),
            Cache::Both => (all, clocks.0 + clocks.1),
        }
    }

    /// If `cache` has less than `size`, tells the others that it is about to grow.
    pub(super) fn before_growing(&self, cache: Cache, size: u64) {
        if self.deferred.can_hit() && self.look_at(&self.state(), cache).0 < size {
            self.offer(if cache == Cache::Blocks { Cache::Growables } else { Cache::Blocks });
            self.settings.account.before_growing();
        }
    }

    /// Releases what needs no wait, if the cache seems to have no use for it.
    fn offer(&self, cache: Cache) {
        let (usage, mut state) = (self.memory.usage(), self.state());
        let (idle, clock) = self.look_at(&state, cache);
        let is_due = state.patience[cache as usize].has_run_out(clock)
            && idle >= WORTHWHILE.max(usage.reserved() / WORTHWHILE_SHARE)
            && self.deferred.can_hit();
        drop(state);
        if is_due {
            let before = usage.released();
            // The request that is served next, or a trim, reports an error.
            let _ = self.release_unused(cache);
            if usage.released() != before {
                self.state().patience[cache as usize].note_gift();
            }
        }
    }

    fn release_unused(&self, cache: Cache) -> Result<()> {
        if cache != Cache::Growables {
            drop(self.reclaim()?);
            self.share(None, u64::MAX)?;
            let state = &mut *self.state();
            let idle = self.withdraw(state, Pick::Idle(u64::MAX), |stream| stream.is_none());
            self.send(state, idle, Destination::Device);
        }
        if cache != Cache::Blocks {
            self.ask_about_pages()?;
            self.release_pages(&mut self.memory.lock()?, u64::MAX)?;
        }
        self.collect().map(drop)
    }
}

impl<P: Front> Member for Engine<P> {
    fn account(&self) -> &Account {
        &self.settings.account
    }

    fn apply_limit(&self) -> Result<()> {
        self.apply_caps(false)
    }

    fn may_wait(&self) -> bool {
        self.deferred.can_release()
    }

    fn settle(&self) -> Result<()> {
        if self.settings.facts.reuse == Reuse::SameStream {
            self.drain()?;
            self.gather(1);
            self.wait_for_pages(usize::MAX)?;
        }
        self.drain()
    }

    fn give_way(&self, bytes: u64, may_wait: bool) -> Result<()> {
        let (usage, before) = (self.memory.usage(), self.memory.usage().released());
        let totals = self.totals(&self.state());
        if totals.cached + totals.pending == 0 || !self.deferred.can_hit() {
            return Ok(());
        } else if !may_wait {
            return self.release_unused(Cache::Both);
        }
        // Streams that are idle need no wait.
        self.share(None, bytes)?;
        let released = || usage.released().wrapping_sub(before);
        self.try_each_step(&mut |_, _| match bytes.saturating_sub(released()) {
            0 => Ok(Attempt::Done(())),
            rest => Err(Error::DeviceFull(rest)),
        })
        .map(drop)
    }

    fn step_aside(&self) {
        self.offer(Cache::Both);
    }
}

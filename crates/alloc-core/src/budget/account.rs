//! A pool's place in its budget, and whom it turns to when it has tried all that it can alone.

use std::sync::{Arc, Mutex, Weak};

use super::{Budget, Handler};
use crate::usage::Usage;
use crate::{Allocator, OutOfMemory, Result, Stats, events, lock};

/// How often in a row one request may start again while live bytes reach no new low. Entries of a
/// cache may share their memory, so that only the last one's eviction frees any.
const FRUITLESS_RETRIES: u32 = 100_000;

/// What a pool does for the others of its budget. Each call comes under no lock.
pub trait Member: Allocator {
    /// Its account.
    fn account(&self) -> &Account;

    /// Releases what it can, until the limit holds.
    fn apply_limit(&self) -> Result<()>;

    /// Whether it may wait for queued work, as it may not in a capture's scope.
    fn may_wait(&self) -> bool;

    /// Releases `bytes` of idle memory, or all that it has, or else all that needs no wait.
    fn give_way(&self, bytes: u64, may_wait: bool) -> Result<()>;

    /// Waits until no queued work can touch its idle memory.
    fn settle(&self) -> Result<()>;

    /// Hears that another is growing, and may release idle memory. It never waits.
    fn step_aside(&self) {}
}

/// A pool's usage, tag, budget and handler.
#[derive(Debug, Default)]
pub struct Account {
    usage: Arc<Usage>,
    tag: Option<String>,
    budget: Option<Budget>,
    /// Whether its limit is the budget's, as a device's default pool's is.
    leads: bool,
    handler: Mutex<Option<Arc<Handler>>>,
}

impl Account {
    /// An account with no limit and no handler.
    pub fn new(tag: Option<String>, budget: Option<Budget>, leads: bool) -> Self {
        let usage = Arc::new(Usage::within(budget.as_ref().map(|budget| budget.0.usage.clone())));
        Self { usage, tag, budget, leads, handler: Mutex::default() }
    }

    /// Makes `pool` known to its budget.
    pub fn enrol<M: Member>(pool: Arc<M>) -> Arc<M> {
        if let Some(budget) = &pool.account().budget {
            let mut pools = lock(&budget.0.pools);
            pools.retain(|other| other.strong_count() > 0);
            pools.push(Arc::downgrade(&pool) as Weak<dyn Member>);
        }
        pool
    }

    /// What the pool has taken.
    pub fn usage(&self) -> &Arc<Usage> {
        &self.usage
    }

    /// The pool's name in its budget.
    pub fn tag(&self) -> Option<String> {
        self.tag.clone()
    }

    /// The budget, if the pool's limit is that budget's.
    pub fn led_budget(&self) -> Option<&Budget> {
        self.budget.as_ref().filter(|_| self.leads)
    }

    /// Replaces the handler.
    pub fn set_handler(&self, handler: Option<Handler>) {
        // The old one owns the user's values, so it is dropped under no lock.
        let _old = std::mem::replace(&mut *lock(&self.handler), handler.map(Arc::new));
    }

    /// Tells the other pools that this one is about to grow.
    pub fn before_growing(&self) {
        self.siblings().iter().for_each(|sibling| sibling.step_aside());
    }

    /// Takes back up to `bytes` of what the others grew by during a pause, whether or not room is short.
    pub fn before_resuming(&self, bytes: u64) {
        self.take_idle(&self.siblings(), (bytes, true), self.usage.released_by_others());
    }

    /// Has the other pools do the waiting that they could not inside this one's capture.
    pub fn before_capturing(&self) {
        for sibling in self.siblings().iter().filter(|sibling| sibling.may_wait()) {
            // Another pool's trouble is for its own calls to report.
            let _ = sibling.settle();
        }
    }

    /// Repeats `attempt` for as long as the other pools or the handlers help.
    ///
    /// The request needs `size` more reserved bytes, and cannot succeed if `is_too_large` says so. `report`
    /// describes the pool.
    pub fn persist<T>(
        &self,
        (pool, size): (&dyn Member, u64),
        is_too_large: impl Fn() -> bool,
        report: impl Fn() -> OutOfMemory,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut least_live, mut fruitless, mut latest) = (u64::MAX, 0, None::<OutOfMemory>);
        loop {
            let given = self.usage.released_by_others();
            if let Some(value) = attempt()? {
                return Ok(value);
            } else if is_too_large() || fruitless == FRUITLESS_RETRIES {
                break;
            }
            // They cannot help against the pool's own limit.
            let siblings =
                if self.usage.is_own_limit_in_way(size) { vec![] } else { self.siblings() };
            // If the limit leaves room, the device is full.
            let lacking = size.checked_sub(self.usage.room(u64::MAX)).unwrap_or(size).max(1);
            if self.take_idle(&siblings, (lacking, pool.may_wait()), given) {
                fruitless += 1;
                continue;
            }
            // What takes a look at every block is found only once.
            let state = match &mut latest {
                Some(state) => {
                    state.stats = pool.stats();
                    state
                }
                None => latest.insert(report()),
            };
            state.others = self.others();
            let live = state.others.iter().fold(state.stats.live, |sum, other| sum + other.live);
            fruitless = if live < least_live { 1 } else { fruitless + 1 };
            least_live = least_live.min(live);
            events::out_of_memory(state);
            let mut accounts = [self].into_iter().chain(siblings.iter().map(|one| one.account()));
            if !accounts.any(|account| account.call_handler(state)) {
                return Err(self.complete(report()).into());
            }
        }
        let mut report = self.complete(report());
        report.gave_up_after = (fruitless == FRUITLESS_RETRIES).then_some(fruitless);
        events::out_of_memory(&report);
        Err(report.into())
    }

    /// Returns whether the others have released anything since their count stood at `given`.
    fn take_idle(
        &self,
        siblings: &[Arc<dyn Member>],
        (lacking, may_wait): (u64, bool),
        given: u64,
    ) -> bool {
        let gained = || self.usage.released_by_others().wrapping_sub(given);
        for sibling in siblings {
            if let rest @ 1.. = lacking.saturating_sub(gained()) {
                // Another pool's trouble is for its own calls to report.
                let _ = sibling.give_way(rest, may_wait);
            }
        }
        !siblings.is_empty() && gained() > 0
    }

    fn call_handler(&self, report: &OutOfMemory) -> bool {
        let handler = lock(&self.handler).clone();
        handler.is_some_and(|handler| handler.call(report))
    }

    fn complete(&self, report: OutOfMemory) -> OutOfMemory {
        OutOfMemory { others: self.others(), ..report }
    }

    fn others(&self) -> Vec<Stats> {
        self.siblings().iter().map(|sibling| sibling.stats()).collect()
    }

    fn siblings(&self) -> Vec<Arc<dyn Member>> {
        let shared = self.budget.as_ref().filter(|budget| lock(&budget.0.pools).len() > 1);
        let mut pools = shared.map(Budget::pools).unwrap_or_default();
        pools.retain(|pool| !std::ptr::eq(pool.account(), self));
        pools
    }
}

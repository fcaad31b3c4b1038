//! Per-thread caches in front of a size-class pool: how a thread finds its own, and how others
//! reach it. They do so only under the pool's lock, and whatever needs all idle memory first
//! *recalls* what the caches hold.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use millpond_alloc_core::{Block, Owner, Request};

use super::Engine;
use super::cache::Cache;
use super::state::State;
use crate::biased::Biased;
use crate::lock::Lock;
use crate::placement::Placement;

pub(super) type Shared = Arc<Biased<Cache>>;

/// This thread's cache in one pool. Dropping it, as the thread ends, gives the pool all it holds.
struct Membership {
    owner: Owner,
    cache: Shared,
    /// The bookkeeping alone, so that an ending thread is never the one to release a pool's memory.
    pool: Weak<dyn Host>,
}

trait Host {
    /// Empties and forgets the calling thread's own cache.
    fn retire(&self, cache: &Shared);
}

thread_local! {
    static MEMBERSHIPS: RefCell<Vec<Membership>> = const { RefCell::new(Vec::new()) };
    /// The entry of `MEMBERSHIPS` that was used last. With no destructor, it is a bare load away.
    static LAST: Cell<(Option<Owner>, *const Biased<Cache>)> = const { Cell::new(NONE) };
}

const NONE: (Option<Owner>, *const Biased<Cache>) = (None, ptr::null());

impl Drop for Membership {
    fn drop(&mut self) {
        LAST.set(NONE);
        if let Some(pool) = self.pool.upgrade() {
            pool.retire(&self.cache);
        }
    }
}

impl<P: Placement> Host for CachePadded<Lock<State<P>>> {
    fn retire(&self, cache: &Shared) {
        let mut state = self.lock();
        state.threads.retain(|other| !Arc::ptr_eq(other, cache));
        // SAFETY: a membership never leaves its thread, and `empty` touches no other cache.
        unsafe { cache.as_owner(|cache| cache.empty(&mut state)) };
    }
}

/// Keeps all threads' caches empty while it lives.
pub(super) struct Recall<'a, P: Placement>(&'a Engine<P>);

impl<P: Placement> Drop for Recall<'_, P> {
    fn drop(&mut self) {
        if P::THREAD_CACHES {
            self.0.state().recalls -= 1;
        }
    }
}

impl<P: Placement> Engine<P> {
    /// Runs `work` on this thread's cache, if this is the pool that the thread used last.
    #[inline(always)]
    pub(super) fn with_cache<T>(&self, work: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
        let (owner, cache) = LAST.get();
        (owner == Some(self.owner)).then_some(())?;
        // SAFETY: `LAST` is cleared before its entry of `MEMBERSHIPS` goes. No other thread has
        // that entry, and `work` is a method of the cache, which knows no engine to come back to.
        unsafe { (*cache).as_owner(work) }?
    }

    /// Makes this the pool that the thread used last, if it has a cache here and is not ending.
    #[inline]
    pub(super) fn find_cache(&self) -> bool {
        LAST.get().0 == Some(self.owner) || self.switch_cache()
    }

    /// Likewise, but false also if this was that pool already.
    pub(super) fn switch_cache(&self) -> bool {
        let find = |all: &RefCell<Vec<Membership>>| {
            let all = all.try_borrow().ok()?;
            let ours = all.iter().find(|each| each.owner == self.owner)?;
            LAST.set((Some(self.owner), Arc::as_ptr(&ours.cache)));
            Some(())
        };
        LAST.get().0 != Some(self.owner) && matches!(MEMBERSHIPS.try_with(find), Ok(Some(())))
    }

    /// Serves a plain request.
    #[inline(always)]
    pub(super) fn take_from_thread(&self, request: &Request) -> Option<Block> {
        let (size, class) = (request.size, self.classifier.round(request.size));
        let mut block = self.with_cache(|cache| cache.take(size, class, request.stream))?;
        // SAFETY: the block has a whole region of its class, which holds `size` bytes.
        unsafe { block.reframe(0, size) };
        Some(block)
    }

    /// Gives the block back if this thread's cache does not take it.
    #[inline(always)]
    pub(super) fn give_to_thread(&self, block: Block, token: u64) -> Option<Block> {
        let mut block = Some(block);
        self.with_cache(
            #[inline(always)]
            |cache| cache.keep(&mut block, token),
        );
        block
    }

    /// Runs `work` on this thread's cache, which it makes if need be, unless threads may not keep
    /// blocks now.
    #[inline]
    pub(super) fn stock_cache(
        &self,
        state: &mut State<P>,
        work: impl FnOnce(&mut Cache, &mut State<P>),
    ) {
        if state.recalls > 0 || !state.is_calm() {
            return;
        }
        if !self.find_cache() {
            self.enrol(state);
        }
        self.with_cache(|cache| {
            work(cache, state);
            Some(())
        });
    }

    #[cold]
    #[inline(never)]
    fn enrol(&self, state: &mut State<P>) {
        // A thread that is ending gets no cache, and goes to the pool each time.
        let _ = MEMBERSHIPS.try_with(|all| {
            let Ok(mut all) = all.try_borrow_mut() else { return };
            // Only those of pools that are gone, which takes no second lock.
            all.retain(|each| each.pool.strong_count() > 0);
            let cache = Arc::new(Biased::new(Cache::new(self.owner)));
            state.threads.push(cache.clone());
            let pool = Arc::downgrade(&self.state);
            all.push(Membership { owner: self.owner, cache, pool });
        });
        self.find_cache();
    }

    /// Enters what this thread did in the pool's books, which keeps one thread's peak exact.
    #[inline]
    pub(super) fn report_in(&self, state: &mut State<P>) {
        if !state.threads.is_empty() && self.find_cache() {
            self.with_cache(|cache| {
                state.books.absorb(&mut cache.books);
                Some(())
            });
        }
    }

    /// Runs `work` on all the caches, as they are at one instant.
    fn visit(&self, state: &mut State<P>, mut work: impl FnMut(&mut Cache, &mut State<P>)) {
        if state.threads.is_empty() {
            return;
        }
        let only_ours = state.threads.len() == usize::from(self.find_cache());
        let threads = std::mem::take(&mut state.threads);
        let each =
            |caches: Vec<&mut Cache>| caches.into_iter().for_each(|cache| work(cache, state));
        // SAFETY: each cache is listed once, and `state` proves that we hold the pool's lock.
        unsafe { Biased::visit(&threads, only_ours, each) };
        state.threads = threads;
    }

    pub(super) fn recall(&self) -> Recall<'_, P> {
        if P::THREAD_CACHES {
            let mut state = self.state();
            state.recalls += 1;
            self.visit(&mut state, Cache::empty);
        }
        Recall(self)
    }

    /// Brings the books up to date, and returns the blocks and the bytes that threads keep.
    pub(super) fn audit(&self, state: &mut State<P>) -> (u64, u64) {
        let mut sum = (0, 0);
        self.visit(state, |cache, state| {
            state.books.absorb(&mut cache.books);
            cache.stock().for_each(|(count, class)| sum = (sum.0 + count, sum.1 + count * class));
        });
        sum
    }
}

//! Per-thread caches in front of a size-class pool: how a thread finds its own, and how others
//! reach it. They do so only under the pool's lock, and whatever needs all idle memory first
//! *recalls* what the caches hold.

use std::cell::{Cell, RefCell};
use std::ptr;

use millpond_alloc_core::{Block, Owner, Request};

use super::Engine;
use super::cache::Cache;
use super::state::State;
use crate::biased::Biased;
use crate::departures::{Arc, Watched};
use crate::placement::Placement;

pub(super) type Shared = Arc<Biased<Cache>>;

/// This thread's cache in one pool.
///
/// A thread that ends only lets go of its cache and says so, and whoever next takes the pool's lock
/// empties it. The pool may serve the heap, whose guards against re-entry and `fork` do not cover
/// a thread's destructors.
struct Membership {
    owner: Owner,
    cache: Watched<Biased<Cache>>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        LAST.set(NONE);
    }
}

thread_local! {
    static MEMBERSHIPS: RefCell<Vec<Membership>> = const { RefCell::new(Vec::new()) };
    /// The entry of `MEMBERSHIPS` that was used last. With no destructor, it is a bare load away.
    static LAST: Cell<(Option<Owner>, *const Biased<Cache>)> = const { Cell::new(NONE) };
}

const NONE: (Option<Owner>, *const Biased<Cache>) = (None, ptr::null());

impl<P: Placement> State<P> {
    /// Empties and forgets the caches whose threads have ended.
    #[cold]
    #[inline(never)]
    fn inherit_caches(&mut self) {
        for cache in self.departures.collect(&mut self.threads) {
            cache.into_inner().empty(self);
        }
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
        // that entry, and `work` uses neither an engine nor the heap, so it cannot come back here.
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
            LAST.set((Some(self.owner), Arc::as_ptr(&ours.cache.value)));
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
        let (owner, cache) = LAST.get();
        if owner == Some(self.owner) {
            // SAFETY: the cache is alive and this thread's, as in `with_cache`. Visitors hold the
            // pool's lock, and `state` proves that we do.
            unsafe { (*cache).visit_own(|cache| work(cache, state)) };
        }
    }

    #[cold]
    #[inline(never)]
    fn enrol(&self, state: &mut State<P>) {
        // A thread that is ending gets no cache, and goes to the pool each time.
        let _ = MEMBERSHIPS.try_with(|all| {
            let Ok(mut all) = all.try_borrow_mut() else { return };
            // A pool that is gone has let go of its caches.
            all.retain(|each| Arc::strong_count(&each.cache.value) > 1);
            let cache = Arc::new(Biased::new(Cache::new(self.owner)));
            all.push(Membership { owner: self.owner, cache: state.departures.watch(&cache) });
            state.threads.push(cache);
        });
        self.find_cache();
    }

    /// Enters what this thread did in the pool's books, which keeps one thread's peak exact, and
    /// takes in what ended threads left.
    #[inline]
    pub(super) fn report_in(&self, state: &mut State<P>) {
        if state.threads.is_empty() {
            return;
        }
        if state.departures.any() {
            state.inherit_caches();
        }
        if self.find_cache() {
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

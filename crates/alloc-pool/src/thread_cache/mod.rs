//! A cache for each thread in front of a size-class pool, so that threads do not share a lock.
//!
//! Each cache has a biased lock, which other threads take only under the pool's. Whatever
//! needs all idle memory first *flushes* the caches.

mod biased;
mod cache;

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use millpond_alloc_core::{Block, Owner, PlanExit, Request, Stats, Stream};

use biased::{Biased, Guard};
use cache::{Cache, Key, LEAST_BATCH, Shared};

use crate::blocks::Blocks;
use crate::front::{Flush, Front, Locked};
use crate::lock::Lock;
use crate::piece::{List, Piece, Slot, Want};
use crate::placement::{Classifier, Placement, SizeClasses};

/// This thread's cache in one pool.
///
/// A thread that ends only lets go of it, and the pool empties it at its next miss. The pool may
/// serve the heap, whose guards against re-entry and `fork` do not cover a thread's destructors.
struct Membership(Owner, Arc<Biased<Cache>>);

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

/// All threads' caches of one pool.
pub(crate) struct ThreadCaches {
    owner: Owner,
    classifier: Classifier,
    all: Lock<Vec<Arc<Biased<Cache>>>>,
    /// While this is not zero, no thread gets a quota. It rises only under the pool's lock.
    flushes: AtomicU32,
}

impl Front for SizeClasses {
    type Caches = ThreadCaches;
    const KEEPS_BLOCKS: bool = true;

    #[inline(always)]
    fn take_kept(caches: &ThreadCaches, request: &Request) -> Option<Block> {
        let (size, class) = (request.size, caches.classifier.round(request.size));
        let mut block = caches.own()?.take(size, class, request.stream)?;
        // SAFETY: the block has a whole region of its class, which holds `size` bytes.
        unsafe { block.reframe(0, size) };
        Some(block)
    }

    #[inline(always)]
    fn keep(caches: &ThreadCaches, block: Block) -> Option<Block> {
        let mut block = Some(block);
        caches.own().and_then(
            #[inline(always)]
            |mut cache| cache.keep(&mut block),
        );
        block
    }

    #[inline]
    fn offer(
        &mut self,
        (caches, blocks): Locked<'_, Self>,
        block: Block,
        slot: Slot,
        list: List,
    ) -> Option<Block> {
        let (key, mut block) = (caches.key(self, slot, list, block.stream()), Some(block));
        let pool = &mut Shared { classes: self, blocks };
        if let Some(key) = key
            && let Some(mut cache) = caches.own().or_else(|| caches.enrol(pool))
        {
            cache.make_room(pool, key);
            cache.keep(&mut block);
        }
        block
    }

    /// It also fetches a batch of such blocks for the thread.
    #[inline(always)]
    fn hit(
        &mut self,
        (caches, blocks): Locked<'_, Self>,
        want: Want,
        stream: Stream,
    ) -> Option<Piece> {
        let piece = self.take(want)?;
        let pool = &mut Shared { classes: self, blocks };
        if let Some(key) = caches.key(pool.classes, piece.slot, want.list, stream)
            && let free @ LEAST_BATCH.. = pool.classes.free_of(key.kind)
            && let Some(mut cache) = caches.own().or_else(|| caches.enrol(pool))
        {
            cache.refill(pool, key, free);
        }
        Some(piece)
    }

    fn missed(&mut self, (caches, blocks): Locked<'_, Self>, _: List) -> bool {
        caches.sweep(&mut Shared { classes: self, blocks });
        false
    }

    fn flush<'a>(
        &mut self,
        caches: &'a ThreadCaches,
        blocks: &mut Blocks,
        _: Option<PlanExit>,
    ) -> Option<Flush<'a>> {
        caches.flushes.fetch_add(1, Relaxed);
        let pool = &mut Shared { classes: self, blocks };
        caches.sweep(pool);
        caches.visit(|cache| cache.flush(pool));
        Some(Flush(&caches.flushes))
    }

    #[inline]
    fn on_lock((caches, blocks): Locked<'_, Self>) {
        caches.own().into_iter().for_each(|mut cache| cache.report(blocks));
    }

    fn audit(&mut self, (caches, blocks): Locked<'_, Self>) -> Stats {
        caches.sweep(&mut Shared { classes: self, blocks });
        let mut stats = Stats::default();
        // All at one instant, or a block on its way between two threads could count twice.
        caches.visit(|cache| {
            cache.report(blocks);
            for (count, class) in cache.stock() {
                stats.cached_blocks += count;
                stats.cached += count * class;
            }
        });
        stats
    }
}

impl ThreadCaches {
    pub(crate) fn new(owner: Owner, classifier: Classifier) -> Self {
        // Now, rather than under the pool's lock.
        biased::prepare();
        Self { owner, classifier, all: Lock::new(Vec::new()), flushes: AtomicU32::new(0) }
    }

    /// This thread's cache, unless it has none or another thread is looking at it.
    #[inline(always)]
    fn own(&self) -> Option<Guard<'_, Cache>> {
        // SAFETY: `LAST` is cleared before its entry of `MEMBERSHIPS` goes, and an entry goes only
        // when its pool, which `self` keeps alive, or its thread has. No other thread has
        // the entry, so this one is the lock's only owner.
        unsafe { self.find().as_ref()?.try_lock() }
    }

    /// This thread's cache, or null.
    #[inline(always)]
    fn find(&self) -> *const Biased<Cache> {
        let (owner, last) = LAST.get();
        if owner == Some(self.owner) { last } else { self.switch() }
    }

    /// Runs `work` on every cache, while no thread can use any.
    fn visit(&self, work: impl FnMut(&mut Cache)) {
        let (all, own) = (self.all.lock(), self.find());
        let has_others = all.iter().any(|cache| Arc::as_ptr(cache) != own);
        // SAFETY: the lock on `all` keeps out other visitors, and only this thread locks `own`.
        unsafe { Biased::visit(&all, has_others, work) };
    }

    /// Makes this the pool that the thread used last, if it has a cache here and is not ending.
    #[cold]
    #[inline(never)]
    fn switch(&self) -> *const Biased<Cache> {
        let find = |all: &RefCell<Vec<Membership>>| {
            let all = all.try_borrow().ok()?;
            let cache = Arc::as_ptr(&all.iter().find(|each| each.0 == self.owner)?.1);
            LAST.set((Some(self.owner), cache));
            Some(cache)
        };
        MEMBERSHIPS.try_with(find).ok().flatten().unwrap_or(ptr::null())
    }

    /// The bin for blocks like `slot`, if threads may keep such blocks now.
    #[inline]
    fn key(&self, classes: &SizeClasses, slot: Slot, list: List, stream: Stream) -> Option<Key> {
        let kind =
            classes.cacheable_kind(slot, list).filter(|_| self.flushes.load(Relaxed) == 0)?;
        Some(Key { class: classes.piece(slot).size, stream, kind })
    }

    /// Gives this thread a cache, if it has none. One that is ending goes to the pool each time.
    #[cold]
    #[inline(never)]
    fn enrol(&self, pool: &mut Shared<'_>) -> Option<Guard<'_, Cache>> {
        if !self.find().is_null() {
            return None;
        }
        self.sweep(pool);
        let _ = MEMBERSHIPS.try_with(|memberships| {
            let Ok(mut memberships) = memberships.try_borrow_mut() else { return };
            // A pool that is gone has let go of its caches.
            memberships.retain(|each| Arc::strong_count(&each.1) > 1);
            let cache = Arc::new(Biased::new(Cache::new(self.owner)));
            memberships.push(Membership(self.owner, cache.clone()));
            self.all.lock().push(cache);
        });
        self.own()
    }

    /// Empties and forgets the caches whose threads have ended.
    fn sweep(&self, pool: &mut Shared<'_>) {
        for mut cache in self.all.lock().extract_if(.., |cache| Arc::strong_count(cache) == 1) {
            Arc::get_mut(&mut cache).into_iter().for_each(|cache| cache.get_mut().flush(pool));
        }
    }
}

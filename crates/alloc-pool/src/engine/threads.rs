//! Per-thread caches in front of a size-class pool, so that threads do not share a lock.
//!
//! A thread keeps blocks only on *permits*, which the pool counts as cached whether they are in
//! use or not, so the caps hold without any shared counter. Whatever needs all idle memory first
//! *recalls* every permit. Other threads visit a cache only under the pool's lock.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::Arc;

use millpond_alloc_core::{Block, Books, Owner, Request, Stream};

use super::Engine;
use super::lanes::MAIN;
use super::state::State;
use crate::biased::Biased;
use crate::placement::{Placement, Slot};

/// The most that one thread may keep, and so the most by which it can put `peak_live` off.
const MAX_BYTES: u64 = 64 << 20;
const MAX_BLOCKS_PER_CLASS: usize = 32;
const SHELVES: usize = 128;
const SHELF_SHIFT: u32 = 64 - SHELVES.ilog2();

pub(super) type Shared = Arc<Biased<Cache>>;

/// This thread's cache in each pool. A pool knows that the thread is gone, and a thread that the
/// pool is, when it is left with the only handle.
struct Caches(RefCell<Vec<(Owner, Shared)>>);

thread_local! {
    static CACHES: Caches = const { Caches(RefCell::new(Vec::new())) };
    /// The entry of `CACHES` that was used last. With no destructor, it is a bare load away.
    static LAST: Cell<Option<(Owner, NonNull<Biased<Cache>>)>> = const { Cell::new(None) };
}

impl Drop for Caches {
    fn drop(&mut self) {
        LAST.set(None);
    }
}

#[repr(C)]
pub(super) struct Cache {
    /// What this thread did since the pool last looked.
    books: Books,
    permitted_bytes: u64,
    shelves: [Shelf; SHELVES],
}

/// The blocks of one class. A class whose shelf another has taken goes to the pool instead.
#[derive(Default)]
#[repr(align(64))]
struct Shelf {
    class: u64,
    permits: usize,
    /// The placement counts the blocks as taken. They are plain, unmarked and of the default
    /// stream. The one on top is two dependent loads nearer than the rest.
    top: Option<Block>,
    rest: Vec<Block>,
}

impl Shelf {
    fn len(&self) -> usize {
        self.rest.len() + usize::from(self.top.is_some())
    }
}

/// The part of a token that names the shelf for its class, so that a free need not work it out.
#[inline]
pub(super) fn shelf_bits(class: u64) -> u64 {
    (shelf_of(class) as u64) << SHELF_SHIFT
}

#[inline]
fn shelf_of(class: u64) -> usize {
    (class.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> SHELF_SHIFT) as usize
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
    fn with_cache<T>(&self, work: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
        let (_, cache) =
            LAST.try_with(Cell::get).ok()?.filter(|&(owner, _)| owner == self.owner)?;
        // SAFETY: `LAST` is cleared before its entry of `CACHES` goes. No other thread has that
        // entry, and `work` is code of this file that does not come back here.
        unsafe { cache.as_ref().as_owner(work) }?
    }

    /// Makes this the pool that the thread used last, if it has a cache here and is not ending.
    pub(super) fn find_cache(&self) -> bool {
        let find = |caches: &Caches| {
            let caches = caches.0.try_borrow().ok()?;
            let (owner, cache) = caches.iter().find(|(owner, _)| *owner == self.owner)?;
            LAST.set(Some((*owner, NonNull::from(&**cache))));
            Some(())
        };
        LAST.get().is_some_and(|(owner, _)| owner == self.owner)
            || matches!(CACHES.try_with(find), Ok(Some(())))
    }

    /// Serves a plain request.
    #[inline(always)]
    pub(super) fn take_from_thread(&self, request: &Request) -> Option<Block> {
        let (size, class) = (request.size, self.classifier.round(request.size));
        if request.stream != Stream::DEFAULT {
            return None;
        }
        let mut block = self.with_cache(|cache| {
            let shelf = &mut cache.shelves[shelf_of(class)];
            (shelf.class == class).then_some(())?;
            let block = shelf.top.take().or_else(|| shelf.rest.pop())?;
            cache.books.allocated(size, class);
            Some(block)
        })?;
        // SAFETY: the block has a whole region of its class, which holds `size` bytes.
        unsafe { block.reframe(0, size) };
        Some(block)
    }

    /// Gives the block back if this thread's cache does not take it.
    #[inline(always)]
    pub(super) fn give_to_thread(&self, block: Block, token: u64) -> Option<Block> {
        let Some(at) = block.location().filter(|_| block.stream() == Stream::DEFAULT) else {
            return Some(block);
        };
        let (size, class, mut block) = (block.size(), at.region.size(), Some(block));
        self.with_cache(
            #[inline(always)]
            |cache| {
                let shelf = &mut cache.shelves[(token >> SHELF_SHIFT) as usize];
                (shelf.class == class && shelf.len() < shelf.permits).then_some(())?;
                match &mut shelf.top {
                    top @ None => *top = block.take(),
                    Some(_) => shelf.rest.push(block.take()?),
                }
                cache.books.freed(size, class);
                Some(())
            },
        );
        block
    }

    /// Gives this thread a permit for one more block like the one in `slot`, if the caps allow.
    pub(super) fn permit(&self, state: &mut State<P>, slot: Slot) -> bool {
        let class = state.placement.piece(slot).size;
        let fits = class <= MAX_BYTES && state.placement.idle() + class <= state.idle_allowed;
        if !(fits && state.recalls == 0 && state.is_calm() && state.placement.may_lend(slot)) {
            return false;
        }
        if !self.find_cache() {
            self.enrol(state);
        }
        let granted = self.with_cache(|cache| {
            let shelf = &mut cache.shelves[shelf_of(class)];
            let has_room =
                shelf.permits < MAX_BLOCKS_PER_CLASS && cache.permitted_bytes + class <= MAX_BYTES;
            (has_room && (shelf.permits == 0 || shelf.class == class)).then(|| {
                (shelf.class, shelf.permits) = (class, shelf.permits + 1);
                shelf.rest.reserve(shelf.permits);
                cache.permitted_bytes += class;
            })
        });
        granted.map(|()| state.placement.lend(class)).is_some()
    }

    #[cold]
    fn enrol(&self, state: &mut State<P>) {
        self.adopt_orphans(state);
        // A thread that is ending gets no cache, and goes to the pool each time.
        let _ = CACHES.try_with(|caches| {
            let Ok(mut caches) = caches.0.try_borrow_mut() else { return };
            LAST.set(None);
            caches.retain(|(_, cache)| Arc::strong_count(cache) > 1);
            let shelves = std::array::from_fn(|_| Shelf::default());
            let cache = Cache { books: Books::default(), permitted_bytes: 0, shelves };
            let shared = Arc::new(Biased::new(cache));
            state.threads.push(shared.clone());
            caches.push((self.owner, shared));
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
    fn visit<T>(
        &self,
        state: &mut State<P>,
        work: impl FnOnce(&mut State<P>, Vec<&mut Cache>) -> T,
    ) -> T {
        let only_ours = state.threads.len() == usize::from(self.find_cache());
        let threads = std::mem::take(&mut state.threads);
        // SAFETY: each cache is listed once, and `state` proves that we hold the pool's lock.
        let result = unsafe { Biased::visit(&threads, only_ours, |caches| work(state, caches)) };
        state.threads = threads;
        result
    }

    pub(super) fn recall(&self) -> Recall<'_, P> {
        if P::THREAD_CACHES {
            let mut state = self.state();
            state.recalls += 1;
            self.visit(&mut state, |state, caches| {
                caches.into_iter().for_each(|cache| self.empty(state, cache));
            });
        }
        Recall(self)
    }

    fn empty(&self, state: &mut State<P>, cache: &mut Cache) {
        state.books.absorb(&mut cache.books);
        if std::mem::take(&mut cache.permitted_bytes) == 0 {
            return;
        }
        for shelf in cache.shelves.iter_mut().filter(|shelf| shelf.permits > 0) {
            state.placement.end_loan(shelf.class, std::mem::take(&mut shelf.permits));
            let blocks = shelf.rest.drain(..).chain(shelf.top.take());
            for token in blocks.filter_map(|block| block.token(self.owner)) {
                state.placement.put(token as Slot, MAIN);
            }
        }
    }

    /// Takes back the caches of threads that have ended.
    pub(super) fn adopt_orphans(&self, state: &mut State<P>) {
        let orphans = state.threads.extract_if(.., |cache| Arc::strong_count(cache) == 1);
        for orphan in orphans.filter_map(Arc::into_inner).collect::<Vec<_>>() {
            self.empty(state, &mut orphan.into_inner());
        }
    }

    /// Brings the books up to date, and returns the blocks and the bytes that threads keep.
    pub(super) fn audit(&self, state: &mut State<P>) -> (u64, u64) {
        if state.threads.is_empty() {
            return (0, 0);
        }
        self.visit(state, |state, mut caches| {
            caches.iter_mut().for_each(|cache| state.books.absorb(&mut cache.books));
            let shelves = caches.iter().flat_map(|cache| &cache.shelves);
            let stock = shelves.map(|shelf| (shelf.len() as u64, shelf.class));
            stock.fold((0, 0), |sum, (count, class)| (sum.0 + count, sum.1 + count * class))
        })
    }
}

//! The blocks that one thread keeps of a size-class pool, so that threads do not share a lock.
//!
//! A thread keeps blocks only on *permits*, which the pool counts as cached whether they are in
//! use or not, so the caps hold without any shared counter. Blocks travel between a shelf and the
//! pool in batches, so a thread that only takes, or only frees, seldom needs the lock either.

use millpond_alloc_core::{Block, Books, Owner, Stream};

use super::serve::token;
use super::state::State;
use crate::placement::{Placement, Slot};
use crate::size_class::Kind;

/// The most that one thread may keep, and so the most by which it can put `peak_live` off.
const MAX_BYTES: u64 = 64 << 20;
const MAX_BLOCKS_PER_SHELF: usize = 64;
const SHELVES: usize = 128;
const SHELF_SHIFT: u32 = 64 - SHELVES.ilog2();

/// Fewer blocks than this are not worth moving together.
pub(super) const LEAST_BATCH: usize = 4;

/// After lacking room this often, a cache starts afresh, since the sizes that it has room for may
/// no longer be in use.
const PATIENCE: u32 = 4096;

#[repr(C)]
pub(super) struct Cache {
    /// What this thread did since the pool last looked.
    pub(super) books: Books,
    owner: Owner,
    permitted_bytes: u64,
    refusals: u32,
    shelves: [Shelf; SHELVES],
}

/// The blocks of one class and stream. Those whose shelf others have taken go to the pool instead.
#[derive(Default)]
#[repr(align(64))]
struct Shelf {
    class: u64,
    stream: Stream,
    kind: Kind,
    permits: usize,
    /// The placement counts the blocks as taken. They are plain and unmarked. The one on top is
    /// two dependent loads nearer than the rest.
    top: Option<Block>,
    rest: Vec<Block>,
}

impl Shelf {
    fn len(&self) -> usize {
        self.rest.len() + usize::from(self.top.is_some())
    }

    #[inline(always)]
    fn is_for(&self, class: u64, stream: Stream) -> bool {
        self.class == class && self.stream == stream
    }
}

/// The part of a token that names the block's shelf, so that a free need not work it out.
#[inline]
pub(super) fn shelf_bits(class: u64, stream: Stream) -> u64 {
    (shelf_of(class, stream) as u64) << SHELF_SHIFT
}

#[inline]
fn shelf_of(class: u64, stream: Stream) -> usize {
    ((class ^ stream.id()).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> SHELF_SHIFT) as usize
}

impl Cache {
    pub(super) fn new(owner: Owner) -> Self {
        let shelves = std::array::from_fn(|_| Shelf::default());
        Self { books: Books::default(), owner, permitted_bytes: 0, refusals: 0, shelves }
    }

    /// Takes a block, and enters it in the books with `size` bytes.
    #[inline(always)]
    pub(super) fn take(&mut self, size: u64, class: u64, stream: Stream) -> Option<Block> {
        let shelf = &mut self.shelves[shelf_of(class, stream)];
        shelf.is_for(class, stream).then_some(())?;
        let block = shelf.top.take().or_else(|| shelf.rest.pop())?;
        self.books.allocated(size, class);
        Some(block)
    }

    /// Takes a freed block out of `offered`, if there is a permit for it.
    #[inline(always)]
    pub(super) fn keep(&mut self, offered: &mut Option<Block>, token: u64) -> Option<()> {
        let block = offered.as_ref()?;
        let (size, class) = (block.size(), block.location()?.region.size());
        let shelf = &mut self.shelves[(token >> SHELF_SHIFT) as usize];
        (shelf.is_for(class, block.stream()) && shelf.len() < shelf.permits).then_some(())?;
        match &mut shelf.top {
            top @ None => *top = offered.take(),
            // Always true, but it spares this path the code that would grow the list.
            Some(_) if shelf.rest.len() < shelf.rest.capacity() => shelf.rest.push(offered.take()?),
            Some(_) => return None,
        }
        self.books.freed(size, class);
        Some(())
    }

    /// The count and the class of the blocks on each shelf.
    pub(super) fn stock(&self) -> impl Iterator<Item = (u64, u64)> {
        self.shelves.iter().map(|shelf| (shelf.len() as u64, shelf.class))
    }

    /// The permits that it has for such blocks.
    fn held(&self, wish: Wish) -> usize {
        let shelf = &self.shelves[wish.shelf()];
        if shelf.is_for(wish.class, wish.stream) { shelf.permits } else { 0 }
    }

    /// Makes room on a full shelf if it can: by more permits, or else by giving up its older half.
    #[inline]
    pub(super) fn make_room<P: Placement>(&mut self, state: &mut State<P>, wish: Wish) {
        if self.refusals >= PATIENCE {
            self.empty(state);
        }
        let held = self.held(wish);
        if !self.ask(state, wish, held.max(1)) && held / 2 >= LEAST_BATCH {
            self.give_up(state, wish.shelf(), held / 2);
            self.ask(state, wish, held / 2);
        }
    }

    /// Moves some of the pool's `free` blocks to an empty shelf: twice as many each time, so that
    /// a thread that takes few keeps few from the others.
    pub(super) fn refill<P: Placement>(&mut self, state: &mut State<P>, wish: Wish, free: usize) {
        let count = free.min(LEAST_BATCH.max(2 * self.held(wish)));
        if let lacking @ 1.. = count.saturating_sub(self.held(wish)) {
            self.ask(state, wish, lacking);
        }
        let count = count.min(self.held(wish));
        let shelf = &mut self.shelves[wish.shelf()];
        for _ in shelf.len()..count {
            let Some(piece) = state.placement.size_classes().and_then(|all| all.pop(wish.kind))
            else {
                break;
            };
            let token = token::<P>(piece, wish.stream, 0);
            shelf.rest.push(state.block(piece, wish.class, wish.stream, self.owner, token));
        }
    }

    /// Asks for up to `count` more permits, and returns whether any were granted.
    #[inline]
    fn ask<P: Placement>(&mut self, state: &mut State<P>, wish: Wish, count: usize) -> bool {
        let Wish { class, stream, kind } = wish;
        let (held, unused) = (self.held(wish), MAX_BYTES - self.permitted_bytes);
        // Beyond one block, a shelf leaves as much unused as it has, so large classes cannot
        // crowd out small ones.
        let share = unused.saturating_sub(class * held as u64) / 2;
        let share = if held == 0 { share.max(class).min(unused) } else { share };
        let shelf = &mut self.shelves[wish.shelf()];
        if share < class || shelf.permits != held {
            self.refusals = self.refusals.saturating_add(u32::from(class <= MAX_BYTES));
            return false;
        }
        let bytes = share.min(state.idle_allowed.saturating_sub(state.placement.idle()));
        let count = count.min(MAX_BLOCKS_PER_SHELF - held).min((bytes / class) as usize);
        let lend = state.placement.size_classes().map(|all| all.lend(kind, held, count));
        let Some(granted @ 1..) = lend else { return false };
        (shelf.class, shelf.stream, shelf.kind, shelf.permits) =
            (class, stream, kind, held + granted);
        shelf.rest.reserve(shelf.permits - shelf.rest.len());
        self.permitted_bytes += class * granted as u64;
        true
    }

    /// Returns `count` permits of a shelf, with as many of its oldest blocks.
    fn give_up<P: Placement>(&mut self, state: &mut State<P>, index: usize, count: usize) {
        let shelf = &mut self.shelves[index];
        let Some(classes) = state.placement.size_classes() else { return };
        shelf.rest.extend(shelf.top.take());
        shelf.permits -= count;
        self.permitted_bytes -= shelf.class * count as u64;
        classes.end_loan(shelf.kind, count);
        for block in shelf.rest.drain(..count.min(shelf.rest.len())) {
            if let Some(token) = block.token(self.owner) {
                classes.put(token as Slot, shelf.kind.lane);
                state.husks.push(block);
            }
        }
    }

    /// Gives the pool all blocks and permits, and brings its books up to date.
    pub(super) fn empty<P: Placement>(&mut self, state: &mut State<P>) {
        state.books.absorb(&mut self.books);
        self.refusals = 0;
        for index in 0..SHELVES {
            if self.permitted_bytes == 0 {
                break;
            }
            if let permits @ 1.. = self.shelves[index].permits {
                self.give_up(state, index, permits);
            }
        }
    }
}

/// Blocks that a thread would like to keep.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    pub(super) class: u64,
    pub(super) stream: Stream,
    pub(super) kind: Kind,
}

impl Wish {
    fn shelf(self) -> usize {
        shelf_of(self.class, self.stream)
    }
}

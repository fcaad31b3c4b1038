//! A pool in the terms of Rust's allocator traits: layouts in, pointers out.

use std::alloc::Layout;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use millpond_alloc_core::{AddressTable, Block, Error, Loan, MemoryKind, Request, Result, Reuse};
use millpond_alloc_pool::Pool;

use crate::gate;
use crate::pages::Pages;

/// From this size on a block is placed so that its pages can move, which wastes a few at most. One that
/// has been resized is likely to be so again, and is placed so from an eighth of that.
const MOVABLE_FROM: usize = 32 << 20;

/// What a new block must hold.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    Any,
    Zeros,
    /// Those of a block that is being resized.
    Moved,
}

/// The table is never locked during a call to the pool, since the pool's own use of the heap can
/// lead back to the table.
#[derive(Debug)]
pub(crate) struct ByPointer {
    pub(crate) pool: Pool,
    blocks: AddressTable,
}

impl ByPointer {
    /// Fails unless the host may touch a new block at once.
    pub(crate) fn new(pool: Pool) -> Result<Self> {
        let facts = pool.backend().facts();
        if facts.kind != MemoryKind::Host || facts.reuse != Reuse::Immediate {
            return Err(Error::Unsupported(format!(
                "Rust values need plain host memory, which {} does not have; use a pool on cpu",
                facts.name
            )));
        }
        Ok(Self { pool, blocks: AddressTable::new() })
    }

    fn pages(&self) -> Option<&Pages> {
        (&**self.pool.backend() as &dyn Any).downcast_ref()
    }

    /// Takes a block of at least one byte.
    pub(crate) fn allocate(&self, layout: Layout, contents: Contents) -> Result<NonNull<u8>> {
        let from = if let Contents::Moved = contents { MOVABLE_FROM / 8 } else { MOVABLE_FROM };
        let moves = layout.size() >= from && self.pages().is_some();
        let align = layout.align().max(if moves { Pages::MOVABLE } else { 1 });
        let request = Request::new(layout.size() as u64).align(align as u64);
        let is_zeroed = matches!(contents, Contents::Zeros);
        let block = if is_zeroed {
            self.pool.allocate_zeroed(&request)
        } else {
            self.pool.allocate(&request)
        }?;
        // SAFETY: nobody else has the block yet, and it was promised zeros or nothing.
        self.if_watched(&block, |pages| unsafe { pages.keep_or_discard(&block, 0) });
        self.advise(&block, !is_zeroed);
        self.keep(block)
            .ok_or_else(|| Error::Unsupported("the block has no pointer of its own".into()))
    }

    fn if_watched<R>(&self, block: &Block, call: impl FnOnce(&Pages) -> R) -> Option<R> {
        let pages = self.pages().filter(|pages| pages.watches(block))?;
        // The call takes locks of the whole process, which a `fork` must not find held.
        let _inside = gate::enter();
        Some(call(pages))
    }

    fn advise(&self, block: &Block, is_filled_in_order: bool) {
        self.if_watched(block, |pages| pages.advise_block(block, is_filled_in_order));
    }

    fn forget(&self, block: &Block) -> bool {
        self.if_watched(block, |pages| pages.forget_block(block)).unwrap_or(true)
    }

    /// Gives the block at `to` the first `len` bytes of that at `from`, and frees the latter. If it
    /// fails, `from` is as it was and `to` is gone.
    ///
    /// # Safety
    /// Both are the caller's and have that many bytes. `from` is in the table, and `to` may be.
    pub(crate) unsafe fn relocate(&self, from: *mut u8, to: *mut u8, len: usize) -> bool {
        let [old, new] = [from, to].map(|at| self.blocks.remove(at.addr() as u64));
        // Before any byte moves, so that a sparse block is not copied onto huge pages.
        let is_filled_in_order = old.as_ref().is_none_or(|old| self.forget(old));
        new.as_ref().inspect(|new| _ = self.forget(new));
        let moved = match (self.pages(), &old, &new) {
            // SAFETY: the caller's promise is passed on.
            (Some(pages), Some(old), Some(new)) => unsafe { pages.transplant(old, new, len) },
            _ => Ok(false),
        };
        // SAFETY: as above.
        unsafe {
            if let Ok(false) = moved {
                Pages::copy_sparsely(from, to, len);
            }
            if let (Some(pages), Some(old), Ok(_)) = (self.pages(), &old, &moved)
                && old.size() as usize >= len + Pages::MOVABLE
            {
                pages.discard_from(old, len);
            }
        }
        // Moved pages bring their old advice with them.
        if let Some(kept) = if moved.is_ok() { &new } else { &old } {
            self.forget(kept);
            self.advise(kept, is_filled_in_order);
        }
        // Neither can be refused: both are still live, so no other has taken their addresses.
        old.into_iter()
            .chain(new.filter(|_| moved.is_ok()))
            .for_each(|block| _ = self.blocks.insert(block));
        moved.is_ok() && self.free(from)
    }

    /// Gives back the pages of a block that stays where it is, though it shrinks to `size`.
    ///
    /// # Safety
    /// Nobody needs its bytes past that.
    pub(crate) unsafe fn cut(&self, pointer: *mut u8, size: usize) {
        let Some(pages) = self.pages() else { return };
        self.blocks.with(pointer.addr() as u64, |block| {
            if block.size() as usize >= size + Pages::MOVABLE {
                // SAFETY: the caller's promise is passed on.
                unsafe { pages.discard_from(block, size) };
            }
        });
    }

    /// Frees the block at `pointer`, and says whether there was one.
    pub(crate) fn free(&self, pointer: *mut u8) -> bool {
        let Some(block) = self.blocks.remove(pointer.addr() as u64) else { return false };
        // SAFETY: `keep` forgot a loan for each block in the table.
        drop(unsafe { Loan::recover(block.location()) });
        self.give_back(block);
        true
    }

    /// Says whether the block at `pointer` now suits `size` bytes; `None` if there is no such block.
    ///
    /// Blocks cannot shrink, so one suits a smaller size only if at most a quarter would go unused.
    pub(crate) fn resize(&self, pointer: *mut u8, size: usize) -> Option<bool> {
        let (mut block, size) = (self.blocks.remove(pointer.addr() as u64)?, size as u64);
        let (is_filled_in_order, had) = (self.forget(&block), block.size() as usize);
        // Growing may run the user's out-of-memory handler, and the block must outlast its panic.
        let suits = catch_unwind(AssertUnwindSafe(|| match block.size().checked_sub(size) {
            Some(unused) => unused <= block.size() / 4,
            None => self.pool.grow(&mut block, size).is_ok(),
        }));
        // SAFETY: its owner is in this call, and is promised nothing of the bytes that it gained.
        self.if_watched(&block, |pages| unsafe { pages.keep_or_discard(&block, had) });
        self.advise(&block, is_filled_in_order);
        // Cannot be refused: the block is still live, so no other has taken its address.
        let _ = self.blocks.insert(block);
        Some(suits.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    fn keep(&self, block: Block) -> Option<NonNull<u8>> {
        let pointer = block.host().filter(|host| block.address() == Some(host.addr().get() as u64));
        // SAFETY: the loan is dropped before the block is given back, here or in `free`.
        let kept = match unsafe { Loan::new(block.location()) } {
            Ok(loan) if pointer.is_some() => {
                self.blocks.insert(block).map(|_| std::mem::forget(loan))
            }
            _ => Err(block),
        };
        kept.map_err(|block| self.give_back(block)).ok().and(pointer)
    }

    fn give_back(&self, block: Block) {
        self.forget(&block);
        self.if_watched(&block, |pages| pages.unmark(&block));
        // Only another allocator's block is refused, and these all came from this one.
        let _ = self.pool.deallocate(block);
    }
}

//! A pool in the terms of Rust's allocator traits: layouts in, pointers out.

use std::alloc::Layout;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use millpond_alloc_core::{AddressTable, Block, Error, Loan, MemoryKind, Request, Result, Reuse};
use millpond_alloc_pool::Pool;

/// What a new block must hold.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    Any,
    Zeros,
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

    /// Takes a block of at least one byte.
    pub(crate) fn allocate(&self, layout: Layout, contents: Contents) -> Option<NonNull<u8>> {
        let request = Request::new(layout.size() as u64).align(layout.align() as u64);
        let block = match contents {
            Contents::Any => self.pool.allocate(&request),
            Contents::Zeros => self.pool.allocate_zeroed(&request),
        };
        self.keep(block.ok()?)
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
        // Growing may run the user's out-of-memory handler, and the block must outlast its panic.
        let suits = catch_unwind(AssertUnwindSafe(|| match block.size().checked_sub(size) {
            Some(unused) => unused <= block.size() / 4,
            None => self.pool.grow(&mut block, size).is_ok(),
        }));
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
        // Only another allocator's block is refused, and these all came from this one.
        let _ = self.pool.deallocate(block);
    }
}

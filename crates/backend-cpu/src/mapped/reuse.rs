//! Whether a heap's large block keeps the resident pages that earlier blocks left under it.
//!
//! They save it page faults, but if it never writes them it holds them for its whole life. That does
//! harm only once other blocks fault in new pages, so that is when we look.
//!
//! `MADV_FREE` would let the kernel decide, but many x86 kernels from before September 2026 lose what
//! is then written to a huge page, if `mprotect` or NUMA balancing comes between.

use std::collections::BTreeMap;
use std::sync::Mutex;

use millpond_alloc_core::Block;
use millpond_alloc_core::internal::lock;

use super::heap::{bytes_of, whole};
use super::{Mapped, PAGE, os};

/// How many of a block's pages are asked whether they are resident.
const SAMPLES: usize = 8;

/// A few bytes of a block as it got them, by which to tell whether it has been written.
struct Mark {
    address: usize,
    bytes: [u8; 64],
}

impl Mark {
    fn at(address: usize) -> Option<Self> {
        Some(Self { address, bytes: os::peek(address)? })
    }

    fn is_unwritten(&self) -> bool {
        os::peek(self.address) == Some(self.bytes)
    }
}

struct Reuse {
    /// By address, the blocks that kept old pages and are not known to have written them.
    marks: BTreeMap<usize, Mark>,
    /// How many more blocks lose their old pages, unless those in `marks` are written or freed first.
    wary_for: u64,
    /// Where that count starts when a block needs new pages.
    patience: u64,
}

static REUSE: Mutex<Reuse> =
    Mutex::new(Reuse { marks: BTreeMap::new(), wary_for: 0, patience: 16 });

impl Reuse {
    fn allows(&mut self, needs_new_pages: bool) -> bool {
        if needs_new_pages {
            self.wary_for = self.patience;
        }
        if self.wary_for == 0 {
            return true;
        }
        self.marks.retain(|_, mark| mark.is_unwritten());
        self.wary_for = if self.marks.is_empty() { 0 } else { self.wary_for - 1 };
        if self.wary_for == 0 && !self.marks.is_empty() {
            // One unwritten block must not slow the program for ever, nor rare ones add up.
            self.marks.clear();
            self.patience = self.patience.saturating_mul(4);
        }
        self.wary_for == 0
    }
}

#[doc(hidden)]
impl Mapped {
    /// Lets a new block keep the old pages under it, or gives them to the system.
    ///
    /// # Safety
    /// The block is the caller's alone, and zeros will do in place of its bytes.
    pub unsafe fn keep_or_discard(&self, block: &Block) {
        let Some((start, len)) = bytes_of(block) else { return };
        let Some((offset, len)) = whole(start, 0, len, PAGE) else { return };
        let (first, last) = (start.addr().get() + offset + PAGE / 2, len / PAGE - 1);
        let samples = (0..SAMPLES).map(|at| first + last * at / (SAMPLES - 1) * PAGE);
        let old = Vec::from_iter(samples.filter(|&at| os::is_resident(at)));
        let mut reuse = lock(&REUSE);
        if reuse.allows(old.len() < SAMPLES)
            && let Some(&middle) = old.get(old.len() / 2)
        {
            reuse.marks.extend(Mark::at(middle).map(|mark| (start.addr().get(), mark)));
        } else {
            drop(reuse);
            // SAFETY: the caller's promise. If the kernel keeps them, no harm is done.
            unsafe { os::discard_unless_locked(start.add(offset), len) };
        }
    }
}

/// Stops watching a block that is about to be freed or resized.
pub(super) fn forget(block: &Block) {
    bytes_of(block).inspect(|(start, _)| _ = lock(&REUSE).marks.remove(&start.addr().get()));
}

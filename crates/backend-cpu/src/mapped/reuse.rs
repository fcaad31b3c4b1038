//! Whether a heap's large block keeps the resident pages that earlier blocks left under it.
//!
//! They save it page faults, but if it never writes them it holds them for its whole life. That does
//! harm only while the process grows, so that is when we look.
//!
//! `MADV_FREE` would let the kernel decide, but an x86 kernel that lacks the 2026 fix to `pmd_modify`
//! can lose what is then written to a huge page, if `mprotect` or NUMA balancing comes between.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Mutex;

use millpond_alloc_core::Block;
use millpond_alloc_core::internal::lock;

use super::heap::{bytes_of, whole};
use super::{Mapped, PAGE, os};

/// A smaller rise above a peak is not growth, or a log that fills slowly would keep us wary.
const GROWTH: u64 = 4 * PAGE as u64;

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
    /// Where that count starts when the process grows.
    patience: u64,
    /// Of the process's resident bytes, and of the heap's reserved ones, which may be untouched.
    peaks: [u64; 2],
}

static REUSE: Mutex<Reuse> =
    Mutex::new(Reuse { marks: BTreeMap::new(), wary_for: 0, patience: 16, peaks: [0; 2] });

impl Reuse {
    fn allows(&mut self, sizes: [u64; 2]) -> bool {
        for (peak, size) in iter::zip(&mut self.peaks, sizes) {
            if size >= *peak + GROWTH {
                (*peak, self.wary_for) = (size, self.patience);
            }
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

/// A resident page about halfway through those that `len` bytes at `first` have.
fn old_page(first: usize, len: usize) -> Option<usize> {
    // Old pages lie at the start, however much capacity follows them.
    let pages = iter::successors(Some(0), |page| Some(page + 1 + page / 4));
    let offsets = pages.map(|page| page * PAGE + PAGE / 2).take_while(|&at| at < len);
    let old = Vec::from_iter(offsets.filter(|at| os::is_resident(first + at)));
    let half = old.last()? / 2;
    old.into_iter().find(|&at| at >= half).map(|at| first + at)
}

#[doc(hidden)]
impl Mapped {
    /// Lets a block keep the old pages under its new bytes, which begin at `offset`, or gives them
    /// to the system.
    ///
    /// # Safety
    /// The block is the caller's alone, and zeros will do in place of those bytes.
    pub unsafe fn keep_or_discard(&self, block: &Block, offset: usize) {
        let Some((start, len)) = bytes_of(block) else { return };
        let Some((offset, len)) = whole(start, offset, len, PAGE) else { return };
        let old = old_page(start.addr().get() + offset, len);
        let sizes = [os::resident_bytes().unwrap_or(0), self.budget.used()];
        let mut reuse = lock(&REUSE);
        if reuse.allows(sizes)
            && let Some(old) = old
        {
            reuse.marks.extend(Mark::at(old).map(|mark| (start.addr().get(), mark)));
        } else {
            drop(reuse);
            // SAFETY: the caller's promise. If the kernel keeps them, no harm is done.
            unsafe { os::discard_unless_locked(start.add(offset), len) };
        }
    }

    /// Stops watching a block that is about to be freed.
    pub fn unmark(&self, block: &Block) {
        bytes_of(block).inspect(|(start, _)| _ = lock(&REUSE).marks.remove(&start.addr().get()));
    }
}

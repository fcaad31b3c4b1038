//! What a heap needs, whose blocks may be mostly untouched: huge pages only where the bytes will be,
//! and zeroing and moving that make no page resident.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use millpond_alloc_core::{Block, Location, Result};

use super::os::{self, Pointer};
use super::range::Range;
use super::{Mapped, PAGE, clear};

/// A block is filled from its start, as far as anyone knows. One that has come this far wastes
/// at most a quarter of that on its last huge page.
const SMALL_PAGES: usize = 4 * PAGE;

/// Each block with huge pages divides a mapping, of which a process has few.
const MOST_ADVISED: usize = 4096;

static LARGE_BLOCKS: AtomicUsize = AtomicUsize::new(0);

/// The bytes of a block, if they are private pages of a range.
fn bytes_of(block: &Block) -> Option<(Pointer, usize)> {
    // SAFETY: a live block's region is not released.
    let at = block.location().filter(|at| unsafe { Range::of(at.region) }.is_some())?;
    Some((at.host()?, block.size() as usize))
}

/// The whole units of a block from `skip` on, as an offset and a length.
fn whole(start: Pointer, skip: usize, len: usize, unit: usize) -> Option<(usize, usize)> {
    let first = (start.addr().get() + skip).next_multiple_of(unit) - start.addr().get();
    Some((first, len.checked_sub(first)? / unit * unit)).filter(|&(_, len)| len > 0)
}

#[doc(hidden)]
impl Mapped {
    /// Blocks that start on such a boundary can move without a copy.
    pub const MOVABLE: usize = PAGE;

    /// With no capacity, since untouched bytes cost nothing, and with small pages until told otherwise.
    pub fn for_heap() -> Self {
        Self { is_lazy: true, ..Self::new().with_capacity(u64::MAX) }
    }

    /// The cap on the process's addresses, if it has one.
    pub fn address_limit() -> Option<u64> {
        os::address_limit()
    }

    /// Notes a new block, or with `None` one that is about to be freed or resized. A block that was
    /// asked for zeroed may be touched anywhere, so it does not count as `Some(true)`: filled in order.
    pub fn advise_block(&self, block: &Block, is_filled_in_order: Option<bool>) {
        let bytes = bytes_of(block).filter(|_| self.is_lazy && self.huge);
        let Some((start, (offset, len))) =
            bytes.and_then(|(start, len)| Some((start, whole(start, SMALL_PAGES, len, PAGE)?)))
        else {
            return;
        };
        // SAFETY: it lies in the block.
        let rest = unsafe { start.add(offset) };
        match is_filled_in_order {
            Some(is) if LARGE_BLOCKS.fetch_add(1, Relaxed) < MOST_ADVISED && is => {
                os::advise(rest, len, true)
            }
            Some(_) => {}
            None => {
                LARGE_BLOCKS.fetch_sub(1, Relaxed);
                // Those that it has touched stay huge.
                os::advise(rest, len, false);
            }
        }
    }

    /// Gives the system the whole pages of a block from `offset` on.
    ///
    /// # Safety
    /// Nobody needs what they hold.
    pub unsafe fn discard_from(&self, block: &Block, offset: usize) {
        if let Some((start, len)) = bytes_of(block)
            && let Some((offset, len)) = whole(start, offset, len, os::base_page())
        {
            // SAFETY: the caller's promise. If the kernel keeps them, no harm is done.
            let _ = unsafe { os::discard(start.add(offset), len) };
        }
    }

    /// Gives `to` the first `len` bytes of `from`, by moving pages where it can. Returns whether it
    /// did anything. After an error `from` is as it was, and `to` must never be used or freed.
    ///
    /// # Safety
    /// Both blocks are the caller's alone, and have that many bytes. Those of `from` are given up.
    pub unsafe fn transplant(&self, from: &Block, to: &Block, len: usize) -> Result<bool> {
        let (Some((source, _)), Some((target, _))) = (bytes_of(from), bytes_of(to)) else {
            return Ok(false);
        };
        let mut moved = 0;
        if let (Some(old), Some(new)) = (from.location(), to.location())
            && len >= PAGE
            && (old.offset | new.offset).is_multiple_of(PAGE as u64)
        {
            let pages = (old, new, (len / PAGE * PAGE) as u64);
            // SAFETY: the caller vouches for both, and what was moved before a failure is still there.
            unsafe {
                let outcome =
                    self.move_some(pages, &mut moved, |from, to| os::remap(from, to, PAGE));
                outcome.inspect_err(|_| copy_sparsely(target, source, moved))?;
            }
        }
        // SAFETY: as above.
        unsafe { copy_sparsely(source.add(moved), target.add(moved), len - moved) };
        Ok(true)
    }
}

/// Copies, but writes no zeros over zeros, so untouched pages stay so.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], in mapped memory.
unsafe fn copy_sparsely(from: Pointer, to: Pointer, len: usize) {
    static ZEROS: [u8; 4096] = [0; 4096];
    for at in (0..len).step_by(ZEROS.len()) {
        // SAFETY: the caller's promise. To C, mapped bytes are never uninitialised.
        unsafe {
            let (from, to, len) = (from.add(at), to.add(at), ZEROS.len().min(len - at));
            let is_zero = |bytes: Pointer| {
                libc::memcmp(bytes.as_ptr().cast(), ZEROS.as_ptr().cast(), len) == 0
            };
            if !is_zero(from) || !is_zero(to) {
                ptr::copy_nonoverlapping(from.as_ptr(), to.as_ptr(), len);
            }
        }
    }
}

/// Zeroes bytes of a range, and leaves alone the pages that are not resident. Returns whether it did.
///
/// # Safety
/// As for `Backend::fill`.
pub(super) unsafe fn zero(at: Location<'_>, len: usize) -> bool {
    let page = os::base_page();
    // SAFETY: the caller says that the region is not released.
    let start = at.host().filter(|_| len >= PAGE / 4 && unsafe { Range::of(at.region) }.is_some());
    let Some((start, (mut done, inner))) =
        start.and_then(|at| Some((at, whole(at, 0, len, page)?)))
    else {
        return false;
    };
    let (end, mut states) = (done + inner, [0; 4096]);
    // SAFETY: all these bytes are the caller's. Discarding a page that was swapped out zeroes it too.
    unsafe {
        start.write_bytes(0, done);
        start.add(end).write_bytes(0, len - end);
        while done < end {
            let states = &mut states[..((end - done) / page).min(4096)];
            os::residence(start.add(done), states);
            for run in states.chunk_by(|a, b| (a ^ b) & 1 == 0) {
                let (first, bytes) = (start.add(done), run.len() * page);
                if run[0] & 1 == 1 {
                    first.write_bytes(0, bytes)
                } else {
                    clear(first, bytes)
                }
                done += bytes;
            }
        }
    }
    true
}

//! What a heap needs, whose blocks may be mostly untouched: huge pages only where the bytes will be,
//! and zeroing and moving that make no page resident.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::Mutex;

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Block, Location, Result};

use super::os::{self, Pointer};
use super::range::Range;
use super::{Mapped, PAGE, clear};

/// A block is filled from its start, as far as anyone knows. One that has come this far wastes
/// at most a quarter of that on its last huge page.
const SMALL_PAGES: usize = 4 * PAGE;

/// Each block with huge pages divides a mapping, of which a process has few.
const MOST_ADVISED: usize = 4096;

/// Most large blocks are filled, so a few at a time get huge pages from their start. Each that is
/// not filled wastes one huge page. That outlasts the block, so it counts until another fills it.
const MOST_GUESSES: usize = 4;

/// The blocks that are large enough for huge pages, by their first one past [`SMALL_PAGES`].
struct LargeBlocks {
    is_filled_in_order: BTreeMap<usize, bool>,
    /// Those that got huge pages from their start, and are not known to have been filled.
    guesses: BTreeSet<usize>,
}

impl LargeBlocks {
    fn drop_right_guesses(&mut self) {
        // The middle of a page, since another block may once have started at its edge.
        self.guesses.retain(|&part| !os::is_resident(part + PAGE / 2));
    }
}

static LARGE_BLOCKS: Mutex<LargeBlocks> =
    Mutex::new(LargeBlocks { is_filled_in_order: BTreeMap::new(), guesses: BTreeSet::new() });

static ZEROS: [u8; 4096] = [0; 4096];

/// The bytes of a block, if they are private pages of a range.
pub(super) fn bytes_of(block: &Block) -> Option<(Pointer, usize)> {
    // SAFETY: a live block's region is not released.
    let at = block.location().filter(|at| unsafe { Range::of(at.region) }.is_some())?;
    Some((at.host()?, block.size() as usize))
}

/// The whole units of a block from `skip` on, as an offset and a length.
pub(super) fn whole(
    start: Pointer,
    skip: usize,
    len: usize,
    unit: usize,
) -> Option<(usize, usize)> {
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

    /// Whether a block is a large one of a heap. No other is advised or marked.
    pub fn watches(&self, block: &Block) -> bool {
        self.is_lazy && block.size() >= SMALL_PAGES as u64
    }

    /// The whole huge pages of a block from `skip` on.
    fn huge_part(&self, block: &Block, skip: usize) -> Option<(Pointer, usize)> {
        let (start, len) = bytes_of(block).filter(|_| self.huge)?;
        // SAFETY: it lies in the block.
        whole(start, skip, len, PAGE).map(|(offset, len)| (unsafe { start.add(offset) }, len))
    }

    /// Notes a new block. One that was asked for zeroed may be touched anywhere, and not in order.
    pub fn advise_block(&self, block: &Block, is_filled_in_order: bool) {
        let Some((part, _)) = self.huge_part(block, SMALL_PAGES) else { return };
        let (part, mut all) = (part.addr().get(), lock(&LARGE_BLOCKS));
        all.is_filled_in_order.insert(part, is_filled_in_order);
        if !is_filled_in_order || all.is_filled_in_order.len() > MOST_ADVISED {
            return;
        }
        all.drop_right_guesses();
        if all.guesses.len() < MOST_GUESSES {
            all.guesses.insert(part);
        }
        let skip = if all.guesses.contains(&part) { 0 } else { SMALL_PAGES };
        self.huge_part(block, skip).inspect(|&(start, len)| os::advise(start, len, true));
    }

    /// Undoes that, before a free or a resize. Returns what it was told, or `true` for a small block.
    pub fn forget_block(&self, block: &Block) -> bool {
        let Some((part, _)) = self.huge_part(block, SMALL_PAGES) else { return true };
        // Those that it has touched stay huge.
        self.huge_part(block, 0).inspect(|&(start, len)| os::advise(start, len, false));
        let mut all = lock(&LARGE_BLOCKS);
        // While the pages that tell are still in place.
        all.drop_right_guesses();
        all.is_filled_in_order.remove(&part.addr().get()).unwrap_or(true)
    }

    /// Copies, but writes no zeros over zeros, so untouched pages stay so.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    pub unsafe fn copy_sparsely(from: *mut u8, to: *mut u8, len: usize) {
        for at in (0..len).step_by(ZEROS.len()) {
            // SAFETY: the caller's promise.
            unsafe {
                let (from, to, len) = (from.add(at), to.add(at), ZEROS.len().min(len - at));
                if !is_zero(from, len) || !is_zero(to, len) {
                    ptr::copy_nonoverlapping(from, to, len);
                }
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
                outcome.inspect_err(|_| {
                    Self::copy_sparsely(target.as_ptr(), source.as_ptr(), moved)
                })?;
            }
        }
        // SAFETY: as above.
        unsafe {
            Self::copy_sparsely(source.add(moved).as_ptr(), target.add(moved).as_ptr(), len - moved)
        };
        Ok(true)
    }
}

/// # Safety
/// So many bytes are mapped there, and no more than a small page.
unsafe fn is_zero(bytes: *const u8, len: usize) -> bool {
    // SAFETY: the caller's promise. To C, mapped bytes are never uninitialised.
    unsafe { libc::memcmp(bytes.cast(), ZEROS.as_ptr().cast(), len) == 0 }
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
                    // A page that was only read counts as resident, and takes no memory until written.
                    let pages = (0..bytes).step_by(ZEROS.len()).map(|at| first.add(at).as_ptr());
                    pages
                        .filter(|&at| !is_zero(at, ZEROS.len()))
                        .for_each(|at| at.write_bytes(0, ZEROS.len()));
                } else {
                    clear(first, bytes)
                }
                done += bytes;
            }
        }
    }
    true
}

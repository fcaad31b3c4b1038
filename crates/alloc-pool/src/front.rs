//! What may stand between the engine and a placement: threads' caches, or a plan.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use millpond_alloc_core::{Block, PlanExit, Request, Stats, Stream};

use crate::blocks::Blocks;
use crate::piece::{List, Piece, Slot, Want};
use crate::placement::{BestFit, Placement};

/// The moments at which a cache or a plan has a say. By default there is neither.
pub(crate) trait Front: Placement {
    /// What serves threads outside the pool's lock.
    type Caches: Send + Sync;
    const KEEPS_BLOCKS: bool = false;

    /// Serves a request at the device's own alignment from this thread's cache.
    fn take_kept(_: &Self::Caches, _: &Request) -> Option<Block> {
        None
    }

    /// Keeps a plain, unmarked block there, or gives it back.
    fn keep(_: &Self::Caches, block: Block) -> Option<Block> {
        Some(block)
    }

    /// Likewise, after making room if it can.
    fn offer(&mut self, _: Locked<'_, Self>, block: Block, _: Slot, _: List) -> Option<Block> {
        Some(block)
    }

    /// Takes a free piece for a plain request, which has then been [served](Self::served).
    /// It may leave the rare ways of finding one to [`take`](Placement::take).
    fn hit(&mut self, pool: Locked<'_, Self>, want: Want, stream: Stream) -> Option<Piece>;

    /// Hears of each piece that went to a request, however it was found.
    fn served(&mut self, _: Piece, _: Want) {}

    /// Hears that `list` could not serve a request. Returns whether a plan should start first.
    fn missed(&mut self, _: Locked<'_, Self>, _: List) -> bool {
        false
    }

    /// Gives back its idle memory: kept blocks always, and a plan's if there is a reason.
    fn flush<'a>(
        &mut self,
        _: &'a Self::Caches,
        _: &mut Blocks,
        _: Option<PlanExit>,
    ) -> Option<Flush<'a>> {
        None
    }

    /// Whether it could do anything for a request that needs the pool to reserve this much.
    fn relax(&mut self, _: u64) -> bool {
        false
    }

    /// Hears that the stream of `list` has been idle at some time since the clock last moved.
    fn note_idle(&mut self, _: List) {}

    /// Adds what this thread did to the pool's counts, which keeps one thread's peak exact.
    fn on_lock(_: Locked<'_, Self>) {}

    /// Brings all counts up to date. Returns its own stats: a plan's, or what threads have cached.
    fn audit(&mut self, _: Locked<'_, Self>) -> Stats {
        Stats::default()
    }

    fn reset(&mut self) {}
}

/// The threads' caches, and the blocks of the pool whose lock is held.
pub(crate) type Locked<'a, P> = (&'a <P as Front>::Caches, &'a mut Blocks);

impl Front for BestFit {
    type Caches = ();

    #[inline(always)]
    fn hit(&mut self, _: Locked<'_, Self>, want: Want, _: Stream) -> Option<Piece> {
        self.cut(want.size, want.list).or_else(|| {
            std::hint::cold_path();
            self.hit_stitched(want.size, want.list).map(|slot| self.piece(slot))
        })
    }
}

/// Keeps all threads' caches empty while it lives.
pub(crate) struct Flush<'a>(pub(crate) &'a AtomicU32);

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

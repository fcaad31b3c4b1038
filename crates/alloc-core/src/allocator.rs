//! The second seam: who gets which bytes.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{
    Backend, Block, CaptureId, Error, ForeignBlock, Handler, Keep, Request, Result, Snapshot,
    Stats, Stream,
};

/// Hands out blocks of one back end's memory.
///
/// Allocators live in an [`Arc`], whose clones share them. An *adaptor* wraps another allocator
/// and names it in [`upstream`](Self::upstream); the provided methods then forward there, so an
/// adaptor writes only those that concern it. Three do not. `allocate_zeroed` calls the adaptor's
/// own `allocate`, and fills the block. `shrink` and `fork` are refused, since an adaptor that
/// keeps track of blocks must see them.
///
/// # Safety
/// - A block has the size, alignment and stream that were asked, lies in memory of
///   [`backend`](Self::backend), and overlaps no other live block, but for what a
///   [`fork`](Self::fork) shares.
/// - Its bytes are not reused, moved or released while it is live, while a capture holds it, or
///   while work queued on its streams may touch them.
/// - A block that the allocator did not make is refused.
/// - `backend` never changes. `allocate_zeroed` gives zeros, in order on the block's stream.
///   `mark_used` leaves the stream [noted](Block::note_stream) in the block. `grow` keeps the
///   block's place and bytes, never shrinks it, and on success leaves it the size asked.
///   `shrink` keeps its place and its first bytes.
/// - Only a [`pause`](Self::pause) takes the memory from under a live block.
pub unsafe trait Allocator: Any + Debug + Send + Sync {
    /// The back end whose memory this hands out.
    fn backend(&self) -> &Arc<dyn Backend>;

    /// Takes a block. Its bytes are unspecified.
    fn allocate(&self, request: &Request) -> Result<Block>;

    /// Gives a block back. One that belongs to another allocator is returned in the error.
    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock>;

    /// The stats, as they stand.
    fn stats(&self) -> Stats;

    /// The allocator that this one wraps, if it is an adaptor.
    fn upstream(&self) -> Option<&dyn Allocator> {
        None
    }

    /// Takes a block whose bytes are zero.
    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        let block = self.allocate(request)?;
        let Some(at) = block.location() else { return Ok(block) };
        // SAFETY: the block is new, so its bytes are ours, and reuse is safe on its own stream.
        match unsafe { self.backend().fill(at, block.size(), 0, block.stream()) } {
            Ok(()) => Ok(block),
            Err(error) => {
                self.deallocate(block)?;
                Err(error)
            }
        }
    }

    /// Says that work on `stream` may touch `block`, at any time until the block is freed. Its
    /// bytes are then not reused until that work has finished.
    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        match self.upstream() {
            Some(upstream) => upstream.mark_used(block, stream),
            None => {
                block.note_stream(stream, &**self.backend());
                Ok(())
            }
        }
    }

    /// Takes a block that can [`grow`](Self::grow) in place to `max_size`. Only the bytes in use
    /// count against the limit. Without paging this fails with [`Error::Unsupported`].
    fn allocate_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        forward(self.upstream(), "growable blocks")?.allocate_growable(request, max_size)
    }

    /// Makes `block` `size` bytes long, where it is. The new bytes are unspecified.
    ///
    /// A block that was not made growable may still grow if the bytes after it are free; if not,
    /// this fails with [`Error::Unsupported`]. On any error the block is unchanged.
    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        forward(self.upstream(), "growing in place")?.grow(block, size)
    }

    /// Makes a growable block `size` bytes long. The whole pages past that may then serve others,
    /// once the work that is queued on them has finished. On any error the block is unchanged.
    fn shrink(&self, _block: &mut Block, _size: u64) -> Result<()> {
        Err(unsupported("shrinking in place"))
    }

    /// Takes a growable block that starts with the same pages as `from`: the whole ones among its
    /// first `request.size` bytes. Its size tells how many bytes those are, and its stream is that
    /// of `from`. If there is nothing that it can share, this fails with [`Error::Unsupported`].
    ///
    /// Either block, once shrunk into those pages, can no longer grow.
    ///
    /// # Safety
    /// Nothing writes those bytes again, through either block.
    unsafe fn fork(&self, _from: &Block, _request: &Request, _max_size: u64) -> Result<Block> {
        Err(unsupported("forks"))
    }

    /// Gives all idle memory back to the system, waiting for queued work as needed, and returns
    /// how many bytes that was. While frozen or capturing, nothing is given back.
    fn trim(&self) -> Result<u64> {
        self.upstream().map_or(Ok(0), Allocator::trim)
    }

    /// Bounds reserved bytes. Lowering it releases what can be released.
    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        forward(self.upstream(), "a limit")?.set_limit(limit)
    }

    /// Replaces the out-of-memory handler. `Pool::on_out_of_memory` is the way to call this.
    fn set_handler(&self, handler: Option<Handler>) -> Result<()> {
        forward(self.upstream(), "a handler")?.set_handler(handler)
    }

    /// Bounds the bytes kept in whole idle regions or pages; the oldest go first.
    fn set_max_cached(&self, max_cached: Option<u64>) -> Result<()> {
        self.upstream().map_or(Ok(()), |upstream| upstream.set_max_cached(max_cached))
    }

    /// Drops the cache and the counters, or fails with [`Error::Busy`] while blocks are live.
    /// A frozen allocator stays frozen, and keeps its memory until it is unfrozen.
    fn reset(&self) -> Result<()> {
        forward(self.upstream(), "reset")?.reset()
    }

    /// Starts the peaks again from the present values.
    fn reset_peaks(&self) {
        if let Some(upstream) = self.upstream() {
            upstream.reset_peaks();
        }
    }

    /// Makes allocation fail with [`Error::Frozen`], and keeps all memory from going back to the
    /// device, until [`unfreeze`](Self::unfreeze).
    fn freeze(&self) -> Result<()> {
        forward(self.upstream(), "freezing")?.freeze()
    }

    /// Ends a freeze.
    fn unfreeze(&self) {
        if let Some(upstream) = self.upstream() {
            upstream.unfreeze();
        }
    }

    /// Whether allocation is frozen.
    fn is_frozen(&self) -> bool {
        self.upstream().is_some_and(Allocator::is_frozen)
    }

    /// Waits for the whole device, and gives all the pool's memory back. Its addresses stay.
    ///
    /// Until [`resume`](Self::resume), allocation and every use of its storage fail with
    /// [`Error::Paused`]. Blocks may be freed. A pool that is paused already stays so, and drops
    /// its copy if told to keep nothing.
    ///
    /// After an error no byte is lost that was to be kept, and the pool runs on. Only if undoing the pause fails too is
    /// it left paused, as its stats then say; either call may come next.
    ///
    /// # Safety
    /// No other thread uses its blocks' bytes during the call. No slice of them that was taken before
    /// is used again, and no pointer, graph or kernel argument before the resume.
    unsafe fn pause(&self, keep: Keep) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            forward(self.upstream(), "pausing, as best fit and the planned pool do")?.pause(keep)
        }
    }

    /// Puts memory behind a paused pool's blocks again, with their bytes or with zeros, and waits
    /// for that. After an error, such as a lack of room, the pool is still paused and its copy whole.
    fn resume(&self) -> Result<()> {
        self.upstream().map_or(Ok(()), Allocator::resume)
    }

    /// Whether it is paused.
    fn is_paused(&self) -> bool {
        self.upstream().is_some_and(Allocator::is_paused)
    }

    /// Opens a capture's scope on `stream`. [`Capture`](crate::Capture) is the way to call this.
    fn begin_capture(&self, stream: Stream) -> Result<CaptureId> {
        forward(self.upstream(), "captures")?.begin_capture(stream)
    }

    /// Opens a further scope of `capture`. While another is open, `stream` has forked into the same
    /// graph. Otherwise this is the next graph of a group, which may reuse what the others freed.
    ///
    /// # Safety
    /// The caller began this capture, and has not released it.
    unsafe fn resume_capture(&self, capture: CaptureId, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { forward(self.upstream(), "graph groups")?.resume_capture(capture, stream) }
    }

    /// Closes a capture's scopes. It goes on holding its blocks.
    ///
    /// # Safety
    /// The caller began this capture, and the device no longer records work for it.
    unsafe fn end_capture(&self, capture: CaptureId) {
        if let Some(upstream) = self.upstream() {
            // SAFETY: the caller's promise is passed on.
            unsafe { upstream.end_capture(capture) };
        }
    }

    /// Lets go of a capture's blocks, once the work queued on `streams` has finished.
    ///
    /// # Safety
    /// The caller began and ended this capture. Its graph ran only on `streams`, and will not be
    /// launched again.
    unsafe fn release_capture(&self, capture: CaptureId, streams: &[Stream]) {
        if let Some(upstream) = self.upstream() {
            // SAFETY: the caller's promise is passed on.
            unsafe { upstream.release_capture(capture, streams) };
        }
    }

    /// Marks the end of one iteration of the program's main loop.
    fn end_step(&self) {
        if let Some(upstream) = self.upstream() {
            upstream.end_step();
        }
    }

    /// Lists the regions and blocks, with their states and labels.
    fn snapshot(&self) -> Result<Snapshot> {
        forward(self.upstream(), "snapshots")?.snapshot()
    }

    /// Checks the allocator's own structures against its stats, for tests. It takes time in
    /// proportion to their size, and needs no other call to be in flight.
    fn verify(&self) -> Result<()> {
        self.upstream().map_or(Ok(()), Allocator::verify)
    }
}

fn forward<'a>(upstream: Option<&'a dyn Allocator>, what: &str) -> Result<&'a dyn Allocator> {
    upstream.ok_or_else(|| unsupported(what))
}

fn unsupported(what: &str) -> Error {
    Error::Unsupported(format!("this allocator does not offer {what}"))
}

/// Anything that holds an allocator: an `Arc` of one, or a `Pool`.
pub trait ToAllocator {
    /// Another handle to the same allocator.
    fn to_allocator(&self) -> Arc<dyn Allocator>;
}

impl<A: Allocator> ToAllocator for Arc<A> {
    fn to_allocator(&self) -> Arc<dyn Allocator> {
        self.clone()
    }
}

impl ToAllocator for Arc<dyn Allocator> {
    fn to_allocator(&self) -> Arc<dyn Allocator> {
        self.clone()
    }
}

impl<T: ToAllocator + ?Sized> ToAllocator for &T {
    fn to_allocator(&self) -> Arc<dyn Allocator> {
        (**self).to_allocator()
    }
}

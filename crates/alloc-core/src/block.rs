//! The proof that its holder owns some bytes.

use std::fmt;
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use once_cell::race::OnceBox;

use crate::uses::Uses;
use crate::{CaptureId, Location, Locked, Region, Stream, lock};

/// Names one allocator, so that it can tell its own blocks from any other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner(NonZeroU64);

impl Owner {
    /// A name that nothing else in this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NonZeroU64::MIN.saturating_add(NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

/// Bytes of a region, owned until the block is given back to its allocator.
///
/// Dropping a block leaks its bytes. It cannot be copied, and freeing consumes it:
///
/// ```compile_fail,E0382
/// # use millpond_alloc_core::{Allocator, Block};
/// fn free_twice(allocator: &dyn Allocator, block: Block) {
///     let _ = allocator.deallocate(block);
///     let _ = allocator.deallocate(block);
/// }
/// ```
#[must_use = "a dropped block leaks: give it back with `deallocate`"]
pub struct Block(Box<Header>);

/// Boxed, so that a block travels in one register. Allocators [renew](Block::renew) the boxes of
/// freed blocks, and so need no heap allocation on a hit. Each has a cache line to itself, since
/// neighbours end up on different threads, which write them at every hit.
#[repr(align(64))]
struct Header {
    region: Option<NonNull<Region>>,
    /// With no region, the alignment, which stands in for an address.
    offset: u64,
    size: u64,
    stream: Stream,
    owner: Option<Owner>,
    token: u64,
    /// Kept here rather than in the allocator, so that marking a block takes no shared lock, and
    /// freeing an unmarked one tests a single pointer.
    uses: OnceBox<Mutex<Uses>>,
}

// SAFETY: the pointer stands for a `&Region`, which is `Send`, and outlives the block.
unsafe impl Send for Block {}
// SAFETY: as above; `&Region` is `Sync` too, and all mutation through `&self` is synchronised.
unsafe impl Sync for Block {}

impl Block {
    /// Makes a block. `token` is for the allocator's own use.
    ///
    /// # Safety
    /// `size` bytes at `at` are backed memory that no other block owns. They, and the [`Region`]
    /// value itself, stay where they are until the block is freed, even if the allocator is
    /// dropped first. `owner` is the caller's own.
    #[inline]
    pub unsafe fn new(
        at: Location<'_>,
        size: u64,
        stream: Stream,
        owner: Owner,
        token: u64,
    ) -> Self {
        let region = Some(NonNull::from(at.region));
        Self(Box::new(Header {
            region,
            offset: at.offset,
            size,
            stream,
            owner: Some(owner),
            token,
            uses: OnceBox::new(),
        }))
    }

    /// A block of no bytes, in no region and in nobody's stats. Any allocator takes it back.
    #[inline]
    pub fn empty(align: u64, stream: Stream) -> Self {
        let offset = align.max(1);
        let uses = OnceBox::new();
        Self(Box::new(Header {
            region: None,
            offset,
            size: 0,
            stream,
            owner: None,
            token: 0,
            uses,
        }))
    }

    /// Bytes requested.
    #[inline]
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The stream that it was allocated on.
    #[inline]
    pub fn stream(&self) -> Stream {
        self.0.stream
    }

    /// Its region and offset, unless it is [empty](Self::empty).
    #[inline]
    pub fn location(&self) -> Option<Location<'_>> {
        // SAFETY: `new` requires the region to outlive the block.
        self.0.region.map(|region| unsafe { region.as_ref() }.at(self.0.offset))
    }

    /// Its address, on a device that has addresses. An empty block's is aligned and not zero.
    #[inline]
    pub fn address(&self) -> Option<u64> {
        self.location().map_or(Some(self.0.offset), Location::address)
    }

    /// Its host pointer, where the host can reach it. An empty block's is aligned and dangling.
    #[inline]
    pub fn host(&self) -> Option<NonNull<u8>> {
        match self.location() {
            Some(at) => at.host(),
            None => NonNull::new(ptr::without_provenance_mut(self.0.offset as usize)),
        }
    }
}

/// For those who write allocators.
impl Block {
    /// The token given to [`Block::new`], if `owner` made this block.
    #[inline]
    pub fn token(&self, owner: Owner) -> Option<u64> {
        (self.0.owner == Some(owner)).then_some(self.0.token)
    }

    /// Replaces the token, if `owner` made this block.
    #[doc(hidden)]
    #[inline]
    pub fn set_token(&mut self, owner: Owner, token: u64) {
        if self.0.owner == Some(owner) {
            self.0.token = token;
        }
    }

    /// Turns a freed block into a new one, as [`Block::new`] would make it, with no heap allocation.
    ///
    /// # Safety
    /// As for [`Block::new`]. The caller made this block, and it [is unmarked](Self::is_unmarked).
    #[inline]
    pub unsafe fn renew(&mut self, at: Location<'_>, size: u64, stream: Stream, token: u64) {
        let header = &mut *self.0;
        (header.region, header.offset) = (Some(NonNull::from(at.region)), at.offset);
        (header.size, header.stream, header.token) = (size, stream, token);
    }

    /// Changes which bytes of its region the block covers.
    ///
    /// # Safety
    /// As for [`Block::new`], and the block is not [empty](Self::empty). It must cover what its
    /// allocator expects again before it is passed to that allocator to be grown or freed.
    #[inline]
    pub unsafe fn reframe(&mut self, offset: u64, size: u64) {
        self.0.offset = offset;
        self.0.size = size;
    }

    /// Notes that work on `stream` may touch the block.
    #[inline]
    pub fn note_stream(&self, stream: Stream, backend: &dyn crate::Backend) {
        if stream != self.0.stream {
            self.uses().add_stream(stream, backend);
        }
    }

    /// Notes that `capture` holds the block.
    pub fn note_capture(&self, capture: CaptureId) {
        self.uses().add_capture(capture);
    }

    /// Whether no other stream and no capture was ever noted.
    #[inline]
    pub fn is_unmarked(&self) -> bool {
        self.0.uses.get().is_none()
    }

    /// The streams noted, not counting its own.
    pub fn other_streams(&self) -> Vec<Stream> {
        self.0.uses.get().map_or_else(Vec::new, |uses| lock(uses).streams.clone())
    }

    /// The captures noted.
    pub fn captures(&self) -> Vec<CaptureId> {
        self.0.uses.get().map_or_else(Vec::new, |uses| lock(uses).captures.clone())
    }

    pub(crate) fn uses(&self) -> Locked<'_, Uses> {
        lock(self.0.uses.get_or_init(|| Box::new(Mutex::new(Uses::new(self.0.stream)))))
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("at", &self.location().map(|at| (at.region.id(), at.offset)))
            .field("size", &self.0.size)
            .field("stream", &self.0.stream)
            .finish_non_exhaustive()
    }
}

//! Borrowed bytes of a block: the safe way to touch them, and where streams get ordered.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use crate::backend::no_host_access;
use crate::{Allocator, Backend, Block, Error, Location, Result, Reuse, Stream};

/// Bytes of a block, borrowed for reading.
#[derive(Debug)]
pub struct Span<'a> {
    allocator: &'a dyn Allocator,
    block: &'a Block,
    start: u64,
    len: u64,
}

impl<'a> Span<'a> {
    /// Borrows all of `block`.
    ///
    /// # Safety
    /// `allocator` made the block. Bytes that are read through the span are initialised, and
    /// nothing writes them during `'a`, except work already queued on the block's streams.
    #[inline]
    pub unsafe fn new(allocator: &'a dyn Allocator, block: &'a Block) -> Self {
        Self { allocator, block, start: 0, len: block.size() }
    }

    /// Narrows it to `len` bytes from `start`. Like all that touches them, this fails while their
    /// pool is paused.
    #[inline]
    pub fn slice(self, start: u64, len: u64) -> Result<Self> {
        self.check_unpaused()?;
        match start.checked_add(len) {
            Some(end) if end <= self.len => Ok(Self { start: self.start + start, len, ..self }),
            _ => Err(Error::OutOfBounds { start, len, bound: self.len }),
        }
    }

    /// Borrows it again. A span is not `Clone`, so that none can outlive a [`SpanMut`]'s loan.
    #[inline]
    pub fn reborrow(&self) -> Span<'_> {
        Span { ..*self }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The back end that holds the bytes.
    pub fn backend(&self) -> &'a Arc<dyn Backend> {
        self.allocator.backend()
    }

    /// The stream that its block was allocated on, where its transfers run.
    pub fn stream(&self) -> Stream {
        self.block.stream()
    }

    /// Every stream whose work may touch its block.
    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        self.block.other_streams().into_iter().chain([self.stream()])
    }

    /// Its first byte, unless its block is empty.
    #[inline]
    pub fn location(&self) -> Option<Location<'a>> {
        self.block.location().map(|at| at.region.at(at.offset + self.start))
    }

    /// Its address, on a device that has addresses.
    #[inline]
    pub fn address(&self) -> Option<u64> {
        Some(self.block.address()? + self.start)
    }

    /// Its host pointer, where the host can reach it. This waits for nothing.
    #[inline]
    pub fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.block.host()?.as_ptr().wrapping_add(self.start as usize))
    }

    /// Prepares for work on `stream` that reads these bytes: marks the stream as a user, and
    /// orders it after the block's last write.
    pub fn read_on(&self, stream: Stream) -> Result<()> {
        self.mark_used(stream)?;
        if self.block.is_unmarked() || self.is_empty() {
            return Ok(());
        }
        let uses = self.block.uses();
        let (writer, split) = (uses.writer, uses.split);
        if uses.readers.contains(&stream) || (writer == stream && !split) {
            return Ok(());
        }
        drop(uses);
        if split { self.join(stream) } else { self.order(stream, writer) }?;
        // Beside a part, another part's writer may not have queued its work yet.
        if !split || self.is_whole() {
            self.block.uses().readers.push(stream);
        }
        Ok(())
    }

    /// Blocks until every stream that used the block has finished its work.
    pub fn synchronize(&self) -> Result<()> {
        self.check_unpaused()?;
        self.streams().try_for_each(|stream| self.backend().synchronize(stream))
    }

    /// Copies all its bytes to the host, after the work of every stream that used the block.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        same_length(self.len, into.len() as u64)?;
        let Some(from) = self.bytes() else { return Ok(()) };
        self.join(self.stream())?;
        // SAFETY: `new` vouches for the bytes, and every other stream is now ordered before this.
        unsafe { self.backend().read(from, into, self.stream()) }
    }

    /// The bytes themselves, where the host can reach them, once all their streams are done.
    pub fn into_host_slice(self) -> Result<&'a [u8]> {
        let start = self.settled_host()?;
        // SAFETY: the bytes are initialised host memory, no queued work is left, and no write can
        // be queued during `'a`.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr(), self.len as usize) })
    }

    fn settled_host(&self) -> Result<NonNull<u8>> {
        let start = self.host().filter(|_| self.backend().facts().host_access);
        let start = start.ok_or_else(no_host_access)?;
        if self.is_shared() {
            let why = "another process may write this memory, so it gives no slice; use `read` \
                       and `write`, or `host_ptr`";
            return Err(Error::Unsupported(why.into()));
        }
        self.synchronize()?;
        Ok(start)
    }

    fn is_shared(&self) -> bool {
        self.location().is_some_and(|at| at.region.is_shared())
    }

    #[inline]
    fn check_unpaused(&self) -> Result<()> {
        self.block.location().map_or(Ok(()), |at| at.region.check_unpaused())
    }

    fn mark_used(&self, stream: Stream) -> Result<()> {
        self.check_unpaused().and_then(|()| self.allocator.mark_used(self.block, stream))
    }

    /// Its first byte, unless it has none.
    fn bytes(&self) -> Option<Location<'a>> {
        self.location().filter(|_| self.len != 0)
    }

    /// Whether it covers its block, which proves that no other bytes of it are lent for writing.
    fn is_whole(&self) -> bool {
        self.len == self.block.size()
    }

    /// Marks `stream` as a user, and orders it after all the others.
    fn join(&self, stream: Stream) -> Result<()> {
        self.mark_used(stream)?;
        if self.block.is_unmarked() {
            return Ok(());
        }
        self.streams().filter(|&user| user != stream).try_for_each(|user| self.order(stream, user))
    }

    fn order(&self, stream: Stream, after: Stream) -> Result<()> {
        let backend = self.backend();
        backend.record(after)?.map_or(Ok(()), |fence| backend.order(stream, fence))
    }
}

/// Bytes of a block, borrowed exclusively. It can do all that a [`Span`] can.
#[derive(Debug)]
pub struct SpanMut<'a>(Span<'a>);

impl<'a> SpanMut<'a> {
    /// Borrows all of `block`. It takes a shared reference so that disjoint parts can be lent.
    /// Parts that are in use at once must first be divided with [`split_at`](Self::split_at).
    ///
    /// # Safety
    /// `allocator` made the block. Bytes that are read through the span are initialised. Nothing
    /// else touches the span's bytes during `'a`, except work already queued on the block's
    /// streams.
    #[inline]
    pub unsafe fn new(allocator: &'a dyn Allocator, block: &'a Block) -> Self {
        // SAFETY: the caller promises more than a shared span needs.
        Self(unsafe { Span::new(allocator, block) })
    }

    /// Narrows it to `len` bytes from `start`.
    #[inline]
    pub fn slice(self, start: u64, len: u64) -> Result<Self> {
        self.0.slice(start, len).map(Self)
    }

    /// Divides it in two at `mid`. Until the block is next written whole, a stream that uses it
    /// is ordered after all the others, since each part may have had its own writer.
    pub fn split_at(self, mid: u64) -> Result<(Self, Self)> {
        let head = Span { ..self.0 }.slice(0, mid)?;
        let rest = self.len - mid;
        if mid != 0 && rest != 0 && self.backend().facts().reuse != Reuse::Immediate {
            self.block.uses().split = true;
        }
        Ok((Self(head), self.slice(mid, rest)?))
    }

    /// Borrows it again, for a shorter time.
    #[inline]
    pub fn reborrow_mut(&mut self) -> SpanMut<'_> {
        SpanMut(self.0.reborrow())
    }

    /// Gives up the right to write.
    #[inline]
    pub fn into_span(self) -> Span<'a> {
        self.0
    }

    /// Prepares for work on `stream` that writes these bytes: marks the stream as a user, and
    /// orders it after the block's other users.
    pub fn write_on(&mut self, stream: Stream) -> Result<()> {
        let follows_itself = !self.block.is_unmarked() && {
            let uses = self.block.uses();
            uses.writer == stream && uses.readers.is_empty() && !uses.split
        };
        // An empty span writes nothing, so it must not take the place of the real writer.
        if follows_itself || self.is_empty() {
            self.mark_used(stream)
        } else {
            self.join_to_write(stream)
        }
    }

    /// Overwrites all its bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        same_length(self.len, bytes.len() as u64)?;
        let Some(to) = self.bytes() else { return Ok(()) };
        self.join_to_write(self.stream())?;
        // SAFETY: the span is exclusive, and every other stream is now ordered before this.
        unsafe { self.backend().write(to, bytes, self.stream()) }
    }

    /// Sets all its bytes to `byte`.
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        let Some(to) = self.bytes() else { return Ok(()) };
        self.join_to_write(self.stream())?;
        // SAFETY: as in `write`.
        unsafe { self.backend().fill(to, self.len, byte, self.stream()) }
    }

    /// Overwrites all its bytes with those of `source`, which may be on another device.
    pub fn copy_from(&mut self, source: &Span<'_>) -> Result<()> {
        same_length(self.len, source.len)?;
        let (Some(from), Some(to)) = (source.bytes(), self.bytes()) else { return Ok(()) };
        if !ptr::addr_eq(Arc::as_ptr(self.backend()), Arc::as_ptr(source.backend())) {
            source.check_unpaused()?;
            self.join_to_write(self.stream())?;
            // SAFETY: as in `write`.
            let copied = unsafe { self.backend().copy_from_peer(source, to, self.stream()) }?;
            return if copied { Ok(()) } else { self.copy_through_host(source) };
        }
        let stream = self.stream();
        source.join(stream)?;
        source.read_on(stream)?;
        self.join_to_write(stream)?;
        // SAFETY: an exclusive span overlaps no other, and `stream` follows all users of both.
        unsafe { self.backend().copy(from, to, self.len, stream) }
    }

    /// The bytes themselves, where the host can reach them, once all their streams are done.
    pub fn into_host_slice_mut(self) -> Result<&'a mut [u8]> {
        let start = self.settled_host()?;
        // SAFETY: the bytes are initialised host memory, no queued work is left, and they are
        // ours alone during `'a`.
        Ok(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len as usize) })
    }

    fn copy_through_host(&mut self, source: &Span<'_>) -> Result<()> {
        const CHUNK: u64 = 8 << 20;
        if source.backend().facts().host_access && !source.is_shared() {
            return self.write(source.reborrow().into_host_slice()?);
        }
        let mut staging = vec![0; self.len.min(CHUNK) as usize];
        for start in (0..self.len).step_by(CHUNK as usize) {
            let len = CHUNK.min(self.len - start);
            let staging = &mut staging[..len as usize];
            source.reborrow().slice(start, len)?.read(staging)?;
            self.reborrow_mut().slice(start, len)?.write(staging)?;
        }
        Ok(())
    }

    fn join_to_write(&mut self, stream: Stream) -> Result<()> {
        self.join(stream)?;
        if !self.block.is_unmarked() {
            let mut uses = self.block.uses();
            uses.writer = stream;
            uses.readers.clear();
            uses.split &= !self.is_whole();
        }
        Ok(())
    }
}

impl<'a> Deref for SpanMut<'a> {
    type Target = Span<'a>;

    fn deref(&self) -> &Span<'a> {
        &self.0
    }
}

fn same_length(span: u64, other: u64) -> Result<()> {
    if span == other {
        Ok(())
    } else {
        Err(Error::Invalid(format!("lengths differ: {span} bytes here and {other} there")))
    }
}

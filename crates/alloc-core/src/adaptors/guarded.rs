//! One block with guard bytes on both sides: writing them, and reading them back.

use std::fmt;

use super::Debugging;
use crate::{Backend, Block, Label, Location, MemoryKind, Result, Stream};

/// Bytes in each guard.
pub(super) const GUARD_LEN: u64 = 64;

/// A write outside a block, found by a [`Debugging`] adaptor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The block's label.
    pub label: Option<Label>,
    /// The block's size.
    pub size: u64,
    /// The first changed byte of a guard, from the block's start: negative for an underrun.
    pub offset: i64,
    /// How many bytes of that guard changed.
    pub changed: u64,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.offset < 0 { "before the start" } else { "past the end" };
        write!(f, "a write {side} of a block of {} bytes", self.size)?;
        if let Some(label) = &self.label {
            write!(f, " labelled {label:?}")?;
        }
        write!(f, ": {} changed, from offset {}", crate::Bytes(self.changed), self.offset)
    }
}

/// The upstream's block: `front` bytes that end in a guard, the user's bytes, and another guard.
#[derive(Debug)]
pub(super) struct Guarded {
    pub(super) whole: Block,
    pub(super) front: u64,
    pub(super) label: Option<Label>,
    /// Whether the guards were written.
    pub(super) armed: bool,
}

impl Guarded {
    /// The user's bytes.
    pub(super) fn size(&self) -> u64 {
        self.whole.size() - self.overhead()
    }

    pub(super) fn overhead(&self) -> u64 {
        self.front + GUARD_LEN
    }

    /// The byte at `offset` in the whole block.
    pub(super) fn at(&self, offset: u64) -> Option<Location<'_>> {
        self.whole.location().map(|at| at.region.at(at.offset + offset))
    }

    fn guards(&self) -> [u64; 2] {
        [self.front - GUARD_LEN, self.front + self.size()]
    }

    /// The block's own stream, unless that is closed.
    fn stream(&self, backend: &dyn Backend) -> Stream {
        let own = self.whole.stream();
        if backend.is_finished(own) { Stream::DEFAULT } else { own }
    }

    /// Waits for every stream that may touch the block.
    pub(super) fn settle(&self, backend: &dyn Backend) -> Result<()> {
        let mut streams = self.whole.other_streams().into_iter().chain([self.whole.stream()]);
        streams.try_for_each(|stream| backend.synchronize(stream))
    }

    /// Sets the user's bytes from `start` on to `byte`, writes both guards, and waits for that.
    ///
    /// # Safety
    /// Nothing touches those bytes except work already queued on the block's own stream.
    pub(super) unsafe fn paint(&self, backend: &dyn Backend, start: u64, byte: u8) -> Result<()> {
        if backend.facts().kind == MemoryKind::Null {
            return Ok(());
        }
        let stream = self.stream(backend);
        let guards = self.guards().map(|offset| (offset, GUARD_LEN, Debugging::GUARD));
        let body = (self.front + start, self.size() - start, byte);
        for (offset, len, byte) in guards.into_iter().chain([body]) {
            if let Some(to) = self.at(offset).filter(|_| len > 0) {
                // SAFETY: the guards are ours, and the caller vouches for the rest.
                unsafe { backend.fill(to, len, byte, stream) }?;
            }
        }
        // The user does not know of these fills, so would not order another stream after them.
        match backend.synchronize(stream) {
            Err(crate::Error::Recording(_)) => Ok(()),
            result => result,
        }
    }

    /// The guards that have changed.
    pub(super) fn inspect(&self, backend: &dyn Backend) -> Result<Vec<Violation>> {
        let mut found = Vec::new();
        if !self.armed || backend.facts().kind == MemoryKind::Null {
            return Ok(found);
        }
        for offset in self.guards() {
            let Some(from) = self.at(offset) else { continue };
            let mut bytes = [0; GUARD_LEN as usize];
            // SAFETY: the guard lies in our live block, was written, and is lent to nobody.
            unsafe { backend.read(from, &mut bytes, self.stream(backend)) }?;
            let mut changed = (offset..).zip(bytes).filter(|&(_, byte)| byte != Debugging::GUARD);
            if let Some((first, _)) = changed.next() {
                found.push(Violation {
                    label: self.label.clone(),
                    size: self.size(),
                    offset: first.wrapping_sub(self.front).cast_signed(),
                    changed: 1 + changed.count() as u64,
                });
            }
        }
        Ok(found)
    }
}

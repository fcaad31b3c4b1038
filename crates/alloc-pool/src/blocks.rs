//! The blocks that a pool has handed out: their headers, tokens, labels and counts.

use std::collections::HashMap;
use std::sync::Arc;

use millpond_alloc_core::{Block, Counters, Error, Label, Owner, Region, Request, Result, Stream};

use crate::piece::{Piece, RegionIndex, Slot};

/// What a header takes of the heap, at least.
pub(crate) const HEADER_BYTES: usize = 64;

/// A trim leaves so many cached headers and records, so that ordinary jobs' hits never need the heap.
pub(crate) const SPARE_RECORDS: usize = 4096;

/// A block's token is its slot, and these flags for the rare blocks that need more at their free.
pub(crate) mod flag {
    pub(super) const LABELLED: u64 = 1 << 32;
    pub(crate) const LONG_LIVED: u64 = 1 << 33;
    pub(super) const GROWABLE: u64 = 1 << 34;
    pub(crate) const MADE_IN_CAPTURE: u64 = 1 << 35;
    /// Its piece does not follow from its size, so no thread's cache may take it.
    pub(crate) const ODD_SIZE: u64 = 1 << 36;
    pub(crate) const ANY: u64 = !(u32::MAX as u64);
}

/// The memory under a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Backing {
    Piece(Slot),
    /// An address range of its own, which the placement does not know.
    Growable(RegionIndex),
}

impl Backing {
    pub(crate) fn of(token: u64) -> Self {
        match token & flag::GROWABLE {
            0 => Self::Piece(token as Slot),
            _ => Self::Growable(token as RegionIndex),
        }
    }
}

pub(crate) struct Blocks {
    owner: Owner,
    pub(crate) counters: Counters,
    /// What blocks point at, by index.
    regions: Vec<Option<Arc<Region>>>,
    /// The label and size of each labelled block, by token.
    labels: HashMap<u64, (Label, u64)>,
    /// The header cache: a stack of freed blocks, whose boxes the next ones reuse. `Vec::push`
    /// would do, but is not always inlined, and then costs a hit a tenth more.
    headers: Vec<Option<Block>>,
    headers_len: usize,
}

impl Blocks {
    pub(crate) fn new(owner: Owner) -> Self {
        let (counters, regions, labels, headers) = Default::default();
        Self { owner, counters, regions, labels, headers, headers_len: 0 }
    }

    /// Says which region has this index now, if any.
    pub(crate) fn set_region(&mut self, index: RegionIndex, region: Option<Arc<Region>>) {
        self.regions.resize(self.regions.len().max(index as usize + 1), None);
        self.regions[index as usize] = region;
    }

    /// The region that has this address, and the offset in it.
    pub(crate) fn locate(&self, address: u64) -> Option<(RegionIndex, u64)> {
        (0..).zip(&self.regions).find_map(|(index, region)| {
            let region = region.as_ref()?;
            let offset = address.checked_sub(region.address()?)?;
            (offset < region.size()).then_some((index, offset))
        })
    }

    /// Lets go of all regions, unless a block is live. Returns whether it did.
    pub(crate) fn forget_regions(&mut self) -> bool {
        (self.counters.active() == 0).then(|| self.regions.clear()).is_some()
    }

    /// Counts a piece that was just taken for `request` as live, and makes its block.
    #[inline(always)]
    pub(crate) fn hand_out(&mut self, piece: Piece, request: &Request, flags: u64) -> Block {
        self.counters.allocated(request.size, piece.size);
        self.make(
            piece.region,
            piece.offset,
            request.size,
            request.stream,
            u64::from(piece.slot) | flags,
        )
    }

    /// Likewise for a growable block, which starts with no bytes.
    pub(crate) fn hand_out_growable(&mut self, range: RegionIndex, stream: Stream) -> Block {
        self.counters.allocated(0, 0);
        self.make(range, 0, 0, stream, u64::from(range) | flag::GROWABLE)
    }

    /// Makes a block, uncounted, of bytes that are backed and nobody else's.
    #[inline(always)]
    pub(crate) fn make(
        &mut self,
        region: RegionIndex,
        offset: u64,
        size: u64,
        stream: Stream,
        token: u64,
    ) -> Block {
        let Some(Some(region)) = self.regions.get(region as usize) else {
            unreachable!("a piece outlived its region")
        };
        let cached = self.headers.get_mut(self.headers_len.wrapping_sub(1)).and_then(Option::take);
        // SAFETY: a region stays in its `Arc` until every piece of it is free, and is leaked if
        // the pool is dropped first. Cached headers are of unmarked blocks of our own.
        unsafe {
            let Some(mut block) = cached else {
                std::hint::cold_path();
                return Block::new(region.at(offset), size, stream, self.owner, token);
            };
            self.headers_len -= 1;
            block.renew(region.at(offset), size, stream, token);
            block
        }
    }

    /// Keeps the header of a block that is done with, and was never marked.
    #[inline(always)]
    pub(crate) fn keep_header(&mut self, block: Block) {
        match self.headers.get_mut(self.headers_len) {
            // The place is empty, so there is nothing to drop.
            Some(place) => std::mem::forget(place.replace(block)),
            None => self.grow_headers(block),
        }
        self.headers_len += 1;
    }

    /// Takes out the cached headers that a trim frees.
    pub(crate) fn take_headers(&mut self) -> Vec<Option<Block>> {
        let excess = self.headers.split_off(self.headers.len().min(SPARE_RECORDS));
        self.headers.shrink_to(SPARE_RECORDS);
        self.headers_len = self.headers_len.min(SPARE_RECORDS);
        excess
    }

    #[cold]
    fn grow_headers(&mut self, block: Block) {
        self.headers.push(Some(block));
    }

    /// Gives a block that was just made the label of its request, if that has one.
    pub(crate) fn label(&mut self, block: &mut Block, request: &Request) {
        if let (Some(label), Some(token)) = (&request.label, block.token(self.owner)) {
            self.labels.insert(token | flag::LABELLED, (label.clone(), block.size()));
            block.set_token(self.owner, token | flag::LABELLED);
        }
    }

    /// Counts a live block as having changed its size, given live bytes, and those with their
    /// padding, before and after.
    pub(crate) fn resized(&mut self, block: &Block, old: (u64, u64), new: (u64, u64)) {
        self.counters.shrunk(old.0.saturating_sub(new.0), old.1.saturating_sub(new.1));
        self.counters.grown(new.0.saturating_sub(old.0), new.1.saturating_sub(old.1));
        if let Some((_, size)) =
            block.token(self.owner).and_then(|token| self.labels.get_mut(&token))
        {
            *size = (*size + new.0).saturating_sub(old.0);
        }
    }

    /// Counts any block as freed. It took up `padded` bytes.
    pub(crate) fn count_free(&mut self, token: u64, size: u64, padded: u64) {
        self.counters.freed(size, padded);
        if token & flag::LABELLED != 0 {
            self.labels.remove(&token);
        }
    }

    /// Likewise, and keeps its header if it can.
    pub(crate) fn take_back(&mut self, block: Block, token: u64, padded: u64) {
        self.count_free(token, block.size(), padded);
        if block.is_unmarked() {
            self.keep_header(block);
        }
    }

    /// Each live block that has a label, with its size.
    pub(crate) fn labels(&self) -> impl Iterator<Item = (Backing, &Label, u64)> {
        self.labels.iter().map(|(&token, (label, size))| (Backing::of(token), label, *size))
    }
}

/// The token of a block that may try to grow to `size`, unless it is empty and stays so.
pub(crate) fn check_growth(block: &Block, owner: Owner, size: u64) -> Result<Option<u64>> {
    if size < block.size() {
        return Err(Error::Invalid(format!(
            "a block of {} bytes cannot grow to {size}",
            block.size()
        )));
    }
    let Some(at) = block.location() else {
        return if size == 0 { Ok(None) } else { Err(no_space_after()) };
    };
    let (token, bound) =
        (block.token(owner).ok_or(Error::ForeignBlock)?, at.region.size() - at.offset);
    match Backing::of(token) {
        Backing::Piece(_) if size > bound => Err(no_space_after()),
        _ => Ok(Some(token)),
    }
}

pub(crate) fn no_space_after() -> Error {
    Error::Unsupported(
        "the block cannot grow in place: the bytes after it are taken, or it lies in a stitch"
            .into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_follows_its_block_as_it_grows_and_goes_with_it() {
        let (owner, request) = (Owner::unique(), Request::new(100).label("keys"));
        let mut blocks = Blocks::new(owner);
        blocks.set_region(3, Some(Arc::new(Region::new(4096, ()))));
        let mut block =
            blocks.hand_out(Piece { slot: 7, region: 3, offset: 512, size: 256 }, &request, 0);
        blocks.label(&mut block, &request);
        let token = block.token(owner).unwrap();
        blocks.resized(&block, (100, 0), (150, 0));
        let labels: Vec<_> =
            blocks.labels().map(|(at, label, size)| (at, &**label, size)).collect();
        assert_eq!(labels, [(Backing::Piece(7), "keys", 150)]);
        assert!(!blocks.forget_regions());
        blocks.take_back(block, token, 256);
        assert_eq!((blocks.labels().count(), blocks.headers_len), (0, 1));

        let next = blocks.hand_out_growable(3, Stream::new(2));
        assert_eq!(
            (next.token(owner).map(Backing::of), blocks.headers_len),
            (Some(Backing::Growable(3)), 0)
        );
    }
}

//! Proof that each block is what was asked for, and stays its owner's until its streams have passed
//! its free.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use millpond_alloc_core::{
    Allocator, Backend, Block, Error, Fence, Location, NullDevice, Request, Result, Reuse, Stream,
};

use super::freed::{Free, Freed};

const TAG_BYTES: u64 = 8;

pub(super) struct Checker<'a> {
    backend: &'a dyn Backend,
    null: Option<&'a NullDevice>,
    /// The id and the streams of the block in each slot. The streams are the trace's word, since an
    /// allocator may have lost a mark.
    slots: Vec<(u64, Vec<Stream>)>,
    /// On a null device: the end and the block's id of each run of live physical bytes, by its
    /// start. Addresses would not do, since a page may have several.
    extents: BTreeMap<u128, (u128, u64)>,
    freed: Freed,
}

impl<'a> Checker<'a> {
    pub(super) fn new(allocator: &'a dyn Allocator, null: Option<&'a NullDevice>) -> Self {
        Self {
            backend: &**allocator.backend(),
            null,
            slots: Vec::new(),
            extents: BTreeMap::new(),
            freed: Freed::default(),
        }
    }

    pub(super) fn admit(
        &mut self,
        slot: usize,
        id: u64,
        request: &Request,
        block: &Block,
    ) -> Result<()> {
        self.slots.resize(self.slots.len().max(slot + 1), Default::default());
        self.slots[slot] = (id, vec![request.stream]);
        let size = block.size();
        if size != request.size {
            return Err(damage(id, &format!("has {size} bytes, not {}", request.size)));
        }
        let Some(at) = block.location() else { return Ok(()) };
        if at.offset.checked_add(size).is_none_or(|end| end > at.region.size()) {
            return Err(damage(id, "runs past the end of its region"));
        }
        if !at.address().unwrap_or(at.offset).is_multiple_of(request.align)
            || !at.offset.is_multiple_of(self.backend.facts().alignment)
        {
            return Err(damage(id, "is not aligned"));
        }
        if let Some(null) = self.null {
            return physical(null, id, at, size)?.into_iter().try_for_each(|run| {
                self.inherit(null, id, request.stream, &run)?;
                self.claim(id, run)
            });
        }
        for (to, len) in ends(at, size) {
            // SAFETY: the bytes lie in a live block that only the replay holds.
            unsafe { self.backend.write(to, &tag(id, to)[..len], block.stream()) }?;
        }
        Ok(())
    }

    pub(super) fn mark(&mut self, slot: usize, stream: Stream) {
        let (_, streams) = &mut self.slots[slot];
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }

    pub(super) fn dismiss(&mut self, slot: usize, block: &Block) -> Result<()> {
        let Some(at) = block.location() else { return Ok(()) };
        let (id, ref streams) = self.slots[slot];
        if let Some(null) = self.null {
            // Straight from the device, so that the meter counts only the allocator's.
            let fences = streams.iter().filter_map(|&stream| null.record(stream).transpose());
            let free = Rc::new(Free { id, fences: fences.collect::<Result<_>>()? });
            self.freed.sweep(|fence| null.poll(fence).unwrap_or(false));
            return physical(null, id, at, block.size())?.into_iter().try_for_each(|run| {
                let unchanged = self.extents.remove(&run.start) == Some((run.end, id));
                self.freed.add(run, &free);
                unchanged
                    .then_some(())
                    .ok_or_else(|| damage(id, "got other memory while it was live"))
            });
        }
        for (from, len) in ends(at, block.size()) {
            let found = &mut [0; TAG_BYTES as usize][..len];
            // SAFETY: `admit` wrote these bytes on this stream, and the block is still live.
            unsafe { self.backend.read(from, found, block.stream()) }?;
            if *found != tag(id, from)[..len] {
                let byte = from.offset - at.offset;
                return Err(damage(
                    id,
                    &format!("was overwritten at byte {byte} while it was live"),
                ));
            }
        }
        Ok(())
    }

    /// Takes `run` over from the blocks that had it last.
    fn inherit(
        &mut self,
        null: &NullDevice,
        id: u64,
        own: Stream,
        run: &Range<u128>,
    ) -> Result<()> {
        let must_pass = |fence: &&Fence| match null.facts().reuse {
            Reuse::Immediate => false,
            Reuse::SameStream => fence.stream() != own,
            _ => true,
        };
        while let Some(free) = self.freed.take(run) {
            for &fence in free.fences.iter().filter(must_pass) {
                if !null.poll(fence)? {
                    let earlier = free.id;
                    let what =
                        format!("has bytes of freed block {earlier}, which a stream may still use");
                    return Err(damage(id, &what));
                }
            }
        }
        Ok(())
    }

    fn claim(&mut self, id: u64, run: Range<u128>) -> Result<()> {
        // Live extents are disjoint, so only the last that starts before our end can reach us.
        if let Some((_, &(other_end, other))) = self.extents.range(..run.end).next_back()
            && other_end > run.start
        {
            return Err(damage(id, &format!("overlaps live block {other}")));
        }
        self.extents.insert(run.start, (run.end, id));
        Ok(())
    }
}

fn physical(null: &NullDevice, id: u64, at: Location<'_>, size: u64) -> Result<Vec<Range<u128>>> {
    let runs = null.physical(at.region.id(), at.offset, size);
    runs.ok_or_else(|| damage(id, "has bytes with no memory behind them"))
}

/// Where a block's tags go, and how long they are: in a tiny block they shrink, so as not to meet.
fn ends(at: Location<'_>, size: u64) -> impl Iterator<Item = (Location<'_>, usize)> {
    let head = size.min(TAG_BYTES);
    let tail = (size - head).min(TAG_BYTES);
    [(at, head as usize), (at.region.at(at.offset + size - tail), tail as usize)]
        .into_iter()
        .filter(|&(_, len)| len > 0)
}

/// Differs from block to block and from place to place, and is unlike fresh zeroes.
fn tag(id: u64, at: Location<'_>) -> [u8; TAG_BYTES as usize] {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (!id ^ at.offset.rotate_left(32)).wrapping_mul(GOLDEN_RATIO).to_be_bytes()
}

fn damage(id: u64, what: &str) -> Error {
    Error::Corrupt(format!("block {id} {what}"))
}

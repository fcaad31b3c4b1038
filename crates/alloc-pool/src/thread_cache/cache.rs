//! The blocks that one thread keeps.
//!
//! A thread keeps blocks only within a *quota*, which the pool counts as cached whether it is used
//! or not, so the caps hold without any shared counter. Blocks travel between a bin and the pool
//! in batches, so a thread that only takes, or only frees, seldom needs the pool's lock either.

use millpond_alloc_core::{Block, Counters, Owner, Stream};

use crate::blocks::Blocks;
use crate::piece::Slot;
use crate::placement::{Kind, Placement, SizeClasses};

/// The most that one thread may keep, and so the most by which it can put `peak_live` off.
const MAX_BYTES: u64 = 64 << 20;
const MAX_BLOCKS_PER_BIN: usize = 64;
const BINS: usize = u128::BITS as usize;

/// Fewer blocks than this are not worth moving together.
pub(super) const LEAST_BATCH: usize = 4;

/// After lacking room this often, a cache starts afresh, since the sizes that it has room for may
/// no longer be in use.
const PATIENCE: u32 = 4096;

/// The parts of a pool that blocks come from and go back to, borrowed under its lock.
pub(super) struct Shared<'a> {
    pub(super) classes: &'a mut SizeClasses,
    pub(super) blocks: &'a mut Blocks,
}

/// The blocks that a bin is for.
#[derive(Clone, Copy, Default)]
pub(super) struct Key {
    pub(super) class: u64,
    pub(super) stream: Stream,
    pub(super) kind: Kind,
}

#[repr(C)]
pub(super) struct Cache {
    /// What this thread did since the pool last looked.
    counters: Counters,
    owner: Owner,
    quota_bytes: u64,
    refusals: u32,
    /// A bit for each bin that has had a quota since the last flush.
    used: u128,
    bins: [Bin; BINS],
}

/// Blocks whose bin is taken by another key go to the pool instead.
#[derive(Default)]
#[repr(align(64))]
struct Bin {
    key: Key,
    quota: usize,
    /// The placement counts the blocks as taken. They are plain and unmarked. The one on top is
    /// two dependent loads nearer than the rest.
    top: Option<Block>,
    rest: Vec<Block>,
}

impl Bin {
    fn len(&self) -> usize {
        self.rest.len() + usize::from(self.top.is_some())
    }

    #[inline(always)]
    fn is_for(&self, class: u64, stream: Stream) -> bool {
        self.key.class == class && self.key.stream == stream
    }
}

#[inline]
fn bin_of(class: u64, stream: Stream) -> usize {
    ((class ^ stream.id()).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BINS.ilog2())) as usize
}

impl Cache {
    pub(super) fn new(owner: Owner) -> Self {
        let bins = std::array::from_fn(|_| Bin::default());
        Self { counters: Counters::default(), owner, quota_bytes: 0, refusals: 0, used: 0, bins }
    }

    /// Takes a block, and counts it as `size` live bytes.
    #[inline(always)]
    pub(super) fn take(&mut self, size: u64, class: u64, stream: Stream) -> Option<Block> {
        let bin = &mut self.bins[bin_of(class, stream)];
        bin.is_for(class, stream).then_some(())?;
        let block = bin.top.take().or_else(|| bin.rest.pop())?;
        self.counters.allocated(size, class);
        Some(block)
    }

    /// Takes a freed block out of `offered`, if the quota has room for it.
    #[inline(always)]
    pub(super) fn keep(&mut self, offered: &mut Option<Block>) -> Option<()> {
        let block = offered.as_ref()?;
        let (size, class) = (block.size(), block.location()?.region.size());
        let bin = &mut self.bins[bin_of(class, block.stream())];
        (bin.is_for(class, block.stream()) && bin.len() < bin.quota).then_some(())?;
        match &mut bin.top {
            top @ None => *top = offered.take(),
            // Always true, but it spares this path the code that would grow the list.
            Some(_) if bin.rest.len() < bin.rest.capacity() => bin.rest.push(offered.take()?),
            Some(_) => return None,
        }
        self.counters.freed(size, class);
        Some(())
    }

    /// Moves what this thread has counted to the pool's counters.
    #[inline]
    pub(super) fn report(&mut self, blocks: &mut Blocks) {
        blocks.counters.absorb(&mut self.counters);
    }

    /// The count and the class of the blocks in each bin.
    pub(super) fn stock(&self) -> impl Iterator<Item = (u64, u64)> {
        self.bins.iter().map(|bin| (bin.len() as u64, bin.key.class))
    }

    fn quota(&self, key: Key) -> usize {
        let bin = &self.bins[bin_of(key.class, key.stream)];
        if bin.is_for(key.class, key.stream) { bin.quota } else { 0 }
    }

    /// Makes room in a full bin if it can: by a larger quota, or else by giving up its older half.
    #[inline]
    pub(super) fn make_room(&mut self, pool: &mut Shared<'_>, key: Key) {
        if self.refusals >= PATIENCE {
            self.flush(pool);
        }
        let quota = self.quota(key);
        if !self.ask(pool, key, quota.max(1)) && quota / 2 >= LEAST_BATCH {
            self.give_up(pool, bin_of(key.class, key.stream), quota / 2);
            self.ask(pool, key, quota / 2);
        }
    }

    /// Moves some of the pool's `free` blocks to an empty bin: twice as many each time, so that a
    /// thread that takes few keeps few from the others.
    pub(super) fn refill(&mut self, pool: &mut Shared<'_>, key: Key, free: usize) {
        let count = free.min(LEAST_BATCH.max(2 * self.quota(key)));
        if let lacking @ 1.. = count.saturating_sub(self.quota(key)) {
            self.ask(pool, key, lacking);
        }
        let count = count.min(self.quota(key));
        let bin = &mut self.bins[bin_of(key.class, key.stream)];
        for piece in (bin.len()..count).map_while(|_| pool.classes.pop(key.kind)) {
            bin.rest.push(pool.blocks.make(
                piece.region,
                0,
                key.class,
                key.stream,
                piece.slot.into(),
            ));
        }
    }

    /// Asks for up to `count` more blocks of quota, and returns whether any were granted.
    #[inline]
    fn ask(&mut self, pool: &mut Shared<'_>, key: Key, count: usize) -> bool {
        let (class, quota, unused) = (key.class, self.quota(key), MAX_BYTES - self.quota_bytes);
        // Beyond one block, a bin leaves as much unused as it has, so large classes cannot crowd
        // out small ones.
        let share = unused.saturating_sub(class * quota as u64) / 2;
        let share = if quota == 0 { share.max(class).min(unused) } else { share };
        let bin = &mut self.bins[bin_of(class, key.stream)];
        if share < class || bin.quota != quota {
            self.refusals = self.refusals.saturating_add(u32::from(class <= MAX_BYTES));
            return false;
        }
        let count = count.min(MAX_BLOCKS_PER_BIN - quota).min((share / class) as usize);
        let granted @ 1.. = pool.classes.grant(key.kind, quota, count) else { return false };
        (bin.key, bin.quota) = (key, quota + granted);
        bin.rest.reserve(bin.quota - bin.rest.len());
        self.quota_bytes += class * granted as u64;
        self.used |= 1 << bin_of(class, key.stream);
        true
    }

    /// Returns `count` of a bin's quota, with as many of its oldest blocks.
    fn give_up(&mut self, pool: &mut Shared<'_>, index: usize, count: usize) {
        let bin = &mut self.bins[index];
        bin.rest.extend(bin.top.take());
        bin.quota -= count;
        self.quota_bytes -= bin.key.class * count as u64;
        pool.classes.revoke(bin.key.kind, count);
        for block in bin.rest.drain(..count.min(bin.rest.len())) {
            if let Some(token) = block.token(self.owner) {
                pool.classes.put(token as Slot, bin.key.kind.list);
                pool.blocks.keep_header(block);
            }
        }
    }

    /// Gives the pool all blocks, quotas and counts.
    pub(super) fn flush(&mut self, pool: &mut Shared<'_>) {
        self.report(pool.blocks);
        self.refusals = 0;
        while self.used != 0 {
            let index = self.used.trailing_zeros() as usize;
            self.used &= self.used - 1;
            if let quota @ 1.. = self.bins[index].quota {
                self.give_up(pool, index, quota);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millpond_alloc_core::{Facts, MemoryKind, Region};

    use super::*;
    use crate::piece::{Area, MAIN, Want};
    use crate::placement::{Classifier, Rounding, Site};

    #[test]
    fn a_cache_takes_no_more_than_its_quota_and_a_flush_returns_it_all() {
        let facts = Facts::new("test", MemoryKind::Null, 256);
        let classes =
            &mut SizeClasses::new(Classifier::new(&facts, Rounding::pow2(1).unwrap()), 20);
        let (owner, want) = (Owner::unique(), Want { size: 256, align: 1, list: MAIN });
        let (blocks, mut cache) = (&mut Blocks::new(owner), Cache::new(owner));
        for index in 0..10 {
            blocks.set_region(index, Some(Arc::new(Region::new(256, ()))));
            classes.claim(want, Site::New(Area { index, size: 256, address: 0 }));
            classes.put(index, MAIN);
        }
        let slot = classes.take(want).unwrap().slot;
        let key = Key {
            class: 256,
            stream: Stream::DEFAULT,
            kind: classes.cacheable_kind(slot, MAIN).unwrap(),
        };
        let pool = &mut Shared { classes, blocks };
        cache.refill(pool, key, 9);
        assert_eq!(pool.classes.count(MAIN), 9 - LEAST_BATCH as u64);
        assert!(cache.take(200, 256, Stream::new(1)).is_none());
        assert!(
            cache
                .keep(&mut Some(pool.blocks.make(slot, 0, 256, key.stream, slot.into())))
                .is_none()
        );
        cache.flush(pool);
        assert_eq!((pool.classes.count(MAIN), pool.classes.verify()), (9, Ok(())));
    }
}

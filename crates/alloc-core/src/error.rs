//! Everything that can go wrong, as values.

use std::collections::HashMap;
use std::fmt;

use crate::{Block, Bytes, Label, PagingMode, Stats, Stream};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It leaked nothing, and the allocator still works.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An allocator tried everything that it could, and found no room.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),
    /// A back end had no room. Allocators answer this by making some.
    #[error("the device has no room for {}", Bytes(*.0))]
    DeviceFull(u64),
    /// No region of the device could hold the request, however much memory were free.
    /// [`Facts::too_large`](crate::Facts::too_large) makes one.
    #[error(
        "too large for {device}: asked for {} ({size} bytes), and its largest block is {} \
         ({largest} bytes)", Bytes(*.size), Bytes(*.largest)
    )]
    #[non_exhaustive]
    TooLarge {
        /// The device's name.
        device: Box<str>,
        /// Bytes asked for.
        size: u64,
        /// The largest block that it can hold.
        largest: u64,
    },
    /// The device is gone, with all its memory.
    #[error("device lost: {0}")]
    DeviceLost(String),
    /// The driver refused a call.
    #[error("device error: {0}")]
    Device(String),
    /// The device, or its driver, is not on this machine or in this build.
    #[error("{0}")]
    Unavailable(String),
    /// The allocator is frozen.
    #[error("the allocator is frozen; unfreeze it to allocate")]
    Frozen,
    /// The pool is paused, so its blocks have no memory.
    #[error("the pool is paused; resume it first")]
    Paused,
    /// Blocks are still live.
    #[error("{active} blocks are still in use; free them, and drop any capture, first")]
    Busy {
        /// How many, counting those that a capture holds.
        active: u64,
    },
    /// A stream's work is still being recorded, so waiting for it could never end.
    #[error("{0} is still being recorded and cannot be waited for; submit or end it first")]
    Recording(Stream),
    /// The block came from another allocator.
    #[error("the block belongs to another allocator")]
    ForeignBlock,
    /// A range does not lie inside what it indexes.
    #[error("out of bounds: {len} from {start}, in a length of {bound}")]
    OutOfBounds {
        /// Where the range starts.
        start: u64,
        /// How long it is.
        len: u64,
        /// The length that it had to fit in.
        bound: u64,
    },
    /// Elements of one dtype were used as another.
    #[error("the elements are {actual}, not {asked}; use `reinterpret` to treat them as such")]
    WrongDType {
        /// The name of the dtype that they have.
        actual: &'static str,
        /// The name of the one that was asked for.
        asked: &'static str,
    },
    /// A length or a shape overflows, is not whole elements or blocks, or differs from another.
    #[error("{0}")]
    Length(String),
    /// Storage cannot be written while other handles share it.
    #[error("the storage is shared; drop its clones and views, or copy it with `make_mut`")]
    Shared,
    /// The memory's owner forbids writes, or a fork has shared the bytes.
    #[error(
        "the storage is read-only, or a fork has shared these elements; write to a copy, as from `make_mut`"
    )]
    ReadOnly,
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The device or allocator lacks this ability.
    #[error("{0}")]
    Unsupported(String),
    /// A check found memory or bookkeeping damaged.
    #[error("corruption found: {0}")]
    Corrupt(String),
}

/// What stood in the way of a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's name.
    pub device: String,
    /// Bytes asked for.
    pub size: u64,
    /// The stats at that moment, with the limit.
    pub stats: Stats,
    /// The largest range that was free.
    pub largest_free: u64,
    /// The label with the most live bytes, and those bytes.
    pub largest_label: Option<(Label, u64)>,
    /// The stats of the other pools of its [`Budget`](crate::Budget).
    pub others: Vec<Stats>,
    /// Set if a handler was still asking for retries: how many in a row had freed nothing.
    pub gave_up_after: Option<u32>,
}

impl OutOfMemory {
    /// Finds the largest label, given the label and size of each live block that has one.
    pub fn note_labels<'a>(&mut self, blocks: impl IntoIterator<Item = (&'a Label, u64)>) {
        let mut by_label = HashMap::<&Label, u64>::new();
        blocks.into_iter().for_each(|(label, size)| *by_label.entry(label).or_default() += size);
        let largest = by_label.into_iter().max_by_key(|&(label, size)| (size, &**label));
        self.largest_label = largest.map(|(label, size)| (label.clone(), size));
    }

    /// A report with no free range and no label.
    pub fn new(device: impl Into<String>, size: u64, stats: Stats) -> Self {
        let (largest_free, largest_label, others, gave_up_after) = Default::default();
        let device = device.into();
        Self { device, size, stats, largest_free, largest_label, others, gave_up_after }
    }
}

impl From<OutOfMemory> for Error {
    fn from(report: OutOfMemory) -> Self {
        Self::OutOfMemory(Box::new(report))
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = &self.stats;
        write!(f, "out of memory on {}", self.device)?;
        stats.tag.as_ref().map_or(Ok(()), |tag| write!(f, " in {tag:?}"))?;
        let purpose = if stats.paused.is_some() { " to resume," } else { "" };
        write!(f, ": asked for {}{purpose}", Bytes(self.size))?;
        let reserved = self.others.iter().fold(stats.reserved, |sum, other| sum + other.reserved);
        match stats.limit {
            Some(limit) => write!(f, " under a limit of {}", Bytes(limit))?,
            None => write!(f, " with {} reserved and no more to be had", Bytes(reserved))?,
        }
        write!(f, "\n  {}; largest free range {}", stats.breakdown(), Bytes(self.largest_free))?;
        if let Some((label, bytes)) = &self.largest_label {
            write!(f, "; largest: {label:?} {}", Bytes(*bytes))?;
        }
        if stats.paging == PagingMode::Stitch && stats.cached >= self.size {
            write!(f, "\n  live blocks pin the handles of the cached bytes; try paging=move")?;
        }
        self.others.iter().try_for_each(|other| write!(f, "\n  beside {}", other.summary()))?;
        if let Some(retries) = self.gave_up_after {
            write!(f, "\n  gave up after {retries} retries that freed nothing; a handler must ")?;
            write!(f, "return false when it has no more to free")?;
        }
        Ok(())
    }
}

/// A block that was given to the wrong allocator, handed back so that it is not lost.
#[derive(Debug, thiserror::Error)]
#[error("the block belongs to another allocator")]
pub struct ForeignBlock(Block);

impl ForeignBlock {
    /// Refuses `block`.
    #[cold]
    pub fn new(block: Block) -> Self {
        Self(block)
    }

    /// The block, still live in its own allocator.
    pub fn into_block(self) -> Block {
        self.0
    }
}

impl From<ForeignBlock> for Error {
    fn from(_: ForeignBlock) -> Self {
        Self::ForeignBlock
    }
}

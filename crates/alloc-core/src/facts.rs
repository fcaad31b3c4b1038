//! What a back end says about its device. Pools shape their policy from this alone.

use crate::{Error, Result};

/// Where a back end's memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Host memory that a device can reach directly.
    Pinned,
    /// A device's own memory.
    Device,
    /// No memory at all: it only counts.
    Null,
}

/// When a freed block may be handed out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reuse {
    /// At once, on any stream: the device queues no work.
    Immediate,
    /// At once on the block's own stream, which runs all work on the memory in order.
    SameStream,
    /// Only after a fence, as when the host writes through a mapping and so overtakes the stream.
    AfterFence,
}

/// The fixed facts of a device. Start from [`Facts::new`] and set what differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Facts {
    /// The name that opens it, such as `cuda:0`.
    pub name: String,
    /// What it is, for people.
    pub description: String,
    /// Where its memory lies.
    pub kind: MemoryKind,
    /// A power of two. Every block's offset and padded size are multiples of it.
    pub alignment: u64,
    /// The largest region, and so the largest block.
    pub max_region: u64,
    /// How many regions may exist at once.
    pub max_regions: u64,
    /// All of its memory, or `u64::MAX` where that is not known.
    pub total: u64,
    /// When a freed block may be handed out again.
    pub reuse: Reuse,
    /// Whether every region has a coherent host pointer.
    pub host_access: bool,
    /// Whether blocks may share a region without constraining the user's kernels.
    pub shares_regions: bool,
    /// Whether new regions and newly committed pages always read as zero.
    pub fresh_is_zero: bool,
}

impl Facts {
    /// A device with no limits. Host memory starts as host-accessible with no queued work, and
    /// other kinds as neither.
    pub fn new(name: impl Into<String>, kind: MemoryKind, alignment: u64) -> Self {
        let host = kind == MemoryKind::Host;
        Self {
            name: name.into(),
            description: String::new(),
            kind,
            alignment,
            max_region: 1 << 62,
            max_regions: u64::MAX,
            total: u64::MAX,
            reuse: if host { Reuse::Immediate } else { Reuse::AfterFence },
            host_access: host,
            shares_regions: true,
            fresh_is_zero: false,
        }
    }

    /// Rounds a request up to the alignment, or says that no region can hold it.
    pub fn padded(&self, size: u64) -> Result<u64> {
        size.checked_next_multiple_of(self.alignment)
            .filter(|&padded| padded <= self.max_region)
            .ok_or_else(|| self.too_large(size))
    }

    /// The error for a request of `size` bytes that no region can hold.
    #[cold]
    pub fn too_large(&self, size: u64) -> Error {
        Error::TooLarge { device: self.name.as_str().into(), size, largest: self.max_region }
    }
}

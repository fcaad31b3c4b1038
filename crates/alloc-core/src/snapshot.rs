//! A picture of an allocator's memory at one moment.

use std::fmt;

use crate::{Bytes, CaptureId, Label, Region};

/// Every region of an allocator, and what its bytes are doing. It prints as a map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// In the order in which they were taken.
    pub regions: Vec<RegionMap>,
}

/// One region or address range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionMap {
    /// Its [id](crate::Region::id).
    pub id: u64,
    /// Its size, with or without memory behind it.
    pub size: u64,
    /// Its address, on a device that has addresses.
    pub address: Option<u64>,
    /// By offset. Addresses with no memory behind them are left out.
    pub extents: Vec<Extent>,
}

impl Region {
    /// Its entry in a [`Snapshot`].
    pub fn map(&self, extents: Vec<Extent>) -> RegionMap {
        RegionMap { id: self.id(), size: self.size(), address: self.address(), extents }
    }
}

/// A block with its padding, or a free range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Bytes from the start of its region.
    pub offset: u64,
    /// Its length in bytes.
    pub size: u64,
    /// Which column of the stats it is in.
    pub state: ExtentState,
    /// The label of a live block.
    pub label: Option<Label>,
    /// The capture or graph group that holds freed bytes; the first, if several do.
    pub capture: Option<CaptureId>,
}

/// The columns of [`Stats`](crate::Stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExtentState {
    /// A block that is not yet freed.
    #[default]
    Live,
    /// Freed, and waiting for a fence.
    Pending,
    /// Freed, and kept for a capture.
    Held,
    /// Ready to be handed out.
    Cached,
}

impl fmt::Display for ExtentState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Live => "live",
            Self::Pending => "pending",
            Self::Held => "held",
            Self::Cached => "cached",
        })
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for region in &self.regions {
            let reserved = Bytes(region.extents.iter().map(|extent| extent.size).sum());
            writeln!(f, "region {}: {reserved} reserved of {}", region.id, Bytes(region.size))?;
            for Extent { offset, size, state, label, .. } in &region.extents {
                write!(f, "  {offset:#14x} {:>10}  {state}", Bytes(*size))?;
                label.as_ref().map_or(Ok(()), |label| write!(f, "  {label:?}"))?;
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

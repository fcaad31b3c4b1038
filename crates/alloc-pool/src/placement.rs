//! The seam between the engine and the policy that decides where blocks go.
#![forbid(unsafe_code)]

use millpond_alloc_core::Facts;

use crate::best_fit::Ranges;
use crate::size_class::SizeClasses;

/// Names a piece that is out of the placement's hands: live, pending, held or being released.
pub(crate) type Slot = u32;

/// An index into the engine's table of regions.
pub(crate) type RegionIndex = u32;

/// A set of free pieces that may stand in for one another, such as those freed on one stream.
/// Pieces of different lanes never merge. The engine alone knows what each lane means.
pub(crate) type Lane = u32;

/// The largest piece on a device. With sizes this far below 2^64, sums of a few cannot overflow.
pub(crate) fn largest_piece(facts: &Facts) -> u64 {
    facts.max_region.min(1 << 60) / facts.alignment * facts.alignment
}

/// Bytes of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) slot: Slot,
    pub(crate) region: RegionIndex,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

/// A request as a placement sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Want {
    /// Already [rounded](Placement::round).
    pub(crate) size: u64,
    /// At least the device's alignment.
    pub(crate) align: u64,
    pub(crate) lane: Lane,
}

/// A new region's place and extent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Area {
    pub(crate) index: RegionIndex,
    pub(crate) size: u64,
    /// Zero on a device without addresses.
    pub(crate) address: u64,
}

/// What a placement holds free.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Survey {
    pub(crate) bytes: u64,
    pub(crate) largest: u64,
}

/// Bookkeeping of free and taken bytes. It runs under the engine's lock and calls no device.
///
/// *Idle* memory is what the device could take back as it is: whole free regions or pages.
pub(crate) trait Placement: Send + 'static {
    /// Whether blocks share regions. If so, long-lived blocks get regions of their own, and empty
    /// regions go back before new ones are taken.
    const SPLITS: bool;

    /// Whether it has [size classes](Self::size_classes), which threads keep caches in front of.
    const THREAD_CACHES: bool = false;

    /// The bytes that a request of `size`, from 1 to the largest region, takes up.
    fn round(&self, size: u64) -> u64;

    /// Takes a free piece of the wanted lane.
    fn take(&mut self, want: Want) -> Option<Piece>;

    /// Hears of each piece that went to a request, however it was found.
    fn served(&mut self, _piece: Piece, _want: Want) {}

    /// [`take`](Self::take) and then [`served`](Self::served), at the device's own alignment.
    fn hit(&mut self, want: Want) -> Option<Piece>;

    /// Makes a piece free in `lane`, and returns its size.
    fn put(&mut self, slot: Slot, lane: Lane) -> u64;

    /// Where a taken piece is.
    fn piece(&self, slot: Slot) -> Piece;

    /// How large a region to ask for when `need` bytes do not fit in the `regions` that exist.
    fn region_size(&self, need: u64, reserved: u64, regions: u64) -> u64;

    /// Adds a backed region, and takes the wanted piece from its start.
    fn add_region(&mut self, area: Area, want: Want) -> Piece;

    /// Takes idle memory of the chosen lanes, oldest first, until it amounts to `bytes`.
    fn withdraw_idle(&mut self, bytes: u64, from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)>;

    /// Takes every free piece of `lane`.
    fn withdraw_lane(&mut self, lane: Lane) -> Vec<Piece>;

    /// Whether it holds more free pieces than a bound of its own allows.
    fn has_surplus(&self) -> bool {
        false
    }

    /// Takes those pieces, from the chosen lanes.
    fn withdraw_surplus(&mut self, _from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)> {
        Vec::new()
    }

    /// Forgets an idle piece whose memory is gone. Returns its region if nothing is left in it.
    fn forget(&mut self, slot: Slot) -> Option<RegionIndex>;

    /// Says whether [`idle`](Self::idle) will be asked, since keeping count may cost time.
    fn count_idle(&mut self, _count: bool) {}

    /// Idle bytes in all lanes.
    fn idle(&self) -> u64;

    /// Free pieces in `lane`.
    fn free_pieces(&self, lane: Lane) -> u64;

    /// Every backed piece, with its lane if it is free.
    fn pieces(&self) -> Vec<(Piece, Option<Lane>)>;

    /// Adds up the free pieces of `lane`.
    fn survey(&self, lane: Lane) -> Survey;

    #[inline(always)]
    fn size_classes(&mut self) -> Option<&mut SizeClasses> {
        None
    }

    /// The address-ordered structure underneath, for a placement that can use pages.
    fn ranges(&mut self) -> Option<&mut Ranges> {
        None
    }

    #[cfg(feature = "plan")]
    fn planned(&mut self) -> Option<&mut crate::planned::Planned> {
        None
    }

    /// Checks the structure, and returns the backed bytes that it knows of, free or taken.
    fn verify(&self) -> Result<u64, String>;
}

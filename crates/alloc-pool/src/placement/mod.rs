//! Where blocks go: the record of free and taken bytes. It calls no device and takes no lock.
#![forbid(unsafe_code)]

mod best_fit;
mod size_class;
mod window;

pub(crate) use best_fit::BestFit;
pub use size_class::SizeClass;
pub(crate) use size_class::{Classifier, Kind, Rounding, SizeClasses};
pub(crate) use window::Window;

use crate::piece::{Area, List, Piece, RegionIndex, Slot, Sources, Want};

/// A time on a placement's [clock](Placement::clock) that is after every free.
pub(crate) const EVER: u64 = u64::MAX;

/// Where a piece that no free one can give may lie.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Site {
    /// The pool may grow by this many bytes before it should look for a tighter way.
    Anywhere { from: Sources, headroom: u64 },
    /// Right after a taken piece, which it then joins.
    After(Slot),
    /// At the start of the region or range that the last claim asked for.
    New(Area),
}

/// What such a piece takes.
#[derive(Debug)]
pub(crate) enum Claim {
    Ready(Piece),
    /// Memory behind these addresses.
    Pages(Window),
    /// A new region, of this size if possible.
    Region(u64),
    /// A new address range.
    Addresses,
    /// It cannot lie there.
    Blocked,
}

/// Which free pieces to take out. *Idle* ones are whole regions or pages, which the device could
/// take back as they are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pick {
    /// The oldest idle ones, until they amount to this many bytes. `u64::MAX` takes unused
    /// stitches too.
    Idle(u64),
    /// The idle ones that put it [over its cap](Placement::is_over_cap), and stitches past their bound.
    Excess,
}

/// A policy for dividing regions among blocks. It gives each byte to one piece at a time.
pub(crate) trait Placement: Send + 'static {
    /// Whether blocks share regions.
    const SPLITS: bool;

    /// The bytes that a request of `size`, from 1 to the largest region, takes up.
    fn round(&self, size: u64) -> u64;

    /// Takes a free piece of the wanted list.
    fn take(&mut self, want: Want) -> Option<Piece>;

    /// Takes free bytes of any of these lists, or of several. Unless some are far, the first has
    /// failed alone.
    fn borrow(&mut self, want: Want, from: Sources) -> Option<Piece>;

    /// Takes the wanted bytes at this offset of a region, if they are all free in these lists.
    fn take_at(&mut self, want: Want, at: (RegionIndex, u64), lists: &[List]) -> Option<Piece>;

    /// Makes a piece free in `list`, and returns its size.
    fn put(&mut self, slot: Slot, list: List) -> u64;

    /// Where a taken piece is.
    fn piece(&self, slot: Slot) -> Piece;

    /// Finds a place for a piece that needs more memory.
    fn claim(&mut self, want: Want, site: Site) -> Claim;

    /// Turns a window into its piece or, if it still lacks memory, gives it up. The error is its
    /// address range, if nothing is left in that.
    fn settle(&mut self, window: Window) -> Result<Piece, Option<RegionIndex>>;

    /// Takes free pieces out of the chosen lists.
    fn withdraw(&mut self, pick: Pick, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)>;

    /// Takes all that was free in `list` by this time on its [clock](Self::clock), oldest first.
    fn empty(&mut self, list: List, time: u64) -> Vec<Piece>;

    /// Forgets an idle piece whose memory is gone. Returns its region if nothing is left in it.
    fn forget(&mut self, slot: Slot) -> Option<RegionIndex>;

    /// Goes over to whole regions. It has no piece yet.
    fn stop_paging(&mut self) {}

    /// Frees the bookkeeping that it has no use for, and returns its bytes.
    fn shrink_to_fit(&mut self) -> u64 {
        0
    }

    /// Sets how many idle bytes it should hold at most.
    fn cap_idle(&mut self, cap: Option<u64>);

    /// Whether it holds more than that, or more of a size class than it should.
    fn is_over_cap(&self) -> bool;

    /// It moves on at each [`put`](Self::put).
    fn clock(&self) -> u64;

    /// Free bytes in `list`.
    fn bytes(&self, list: List) -> u64;

    /// Free pieces in `list`.
    fn count(&self, list: List) -> u64;

    /// Every backed piece at its home address, with its list if it is free.
    fn pieces(&self) -> Vec<(Piece, Option<List>)>;

    /// Checks its own structure.
    fn verify(&self) -> Result<(), String>;
}

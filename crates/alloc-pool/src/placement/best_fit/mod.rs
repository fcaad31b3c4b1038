//! Best fit: the smallest free range that fits, with splitting and merging.

#[cfg(feature = "plan")]
mod arena;
mod bins;
mod borrow;
mod claim;
mod handles;
mod idle;
mod node;
mod ranges;
mod stitches;
mod stitching;
mod verify;

use std::collections::{BTreeSet, HashMap};

use millpond_alloc_core::Facts;

use bins::Bins;
use handles::Handles;
use node::{NIL, Nodes, STITCHED};
use stitches::Stitches;

use super::{Claim, Pick, Placement, Site, Window};
use crate::piece::{Area, List, Piece, RegionIndex, Slot, Sources, Want};

/// The least that is worth a device call, and what region sizes are rounded to.
const REGION_STEP: u64 = 2 << 20;

/// A new region adds at least this fraction of what its list has taken. Larger steps leave more of the
/// last region unused; smaller ones leave more regions, each with an end too small to use.
const GROWTH_DIVISOR: u64 = 16;

/// A block is small if it has less than this fraction of the largest handle.
const SMALL_SHARE: u64 = 8;

/// Regions, tiled by nodes that are free, taken or unbacked.
///
/// Unbacked addresses are nodes of their own that merge with no free node. So all that the bins
/// hold is ready to use, and a hit never looks at pages.
#[derive(Debug, Default)]
pub(crate) struct BestFit {
    nodes: Nodes,
    /// By list.
    bins: Vec<Bins>,
    /// By region index. Regions and ranges that are gone have no bytes.
    areas: Vec<Area>,
    /// By list, the bytes of all the regions that were ever added for it.
    grown: Vec<u64>,
    /// The `END` node of each address range.
    ends: Vec<Slot>,
    gaps: BTreeSet<Slot>,
    quantum: u64,
    page: Option<u64>,
    max_regions: u64,
    clock: u64,
    /// Idle bytes. Counting them costs time, so it is done only under a cap.
    idle: u64,
    idle_cap: u64,
    counts_idle: bool,
    /// Whether pages come in handles of many sizes, which may be stitched.
    stitching: bool,
    handles: Handles,
    /// Blocks below this size are cut from the back of a large hole or a tail. It grows with the handles.
    small: u64,
    stitches: Stitches,
    /// Room for a search among the stitches, so that it needs no heap allocation.
    holes: Vec<Piece>,
}

impl BestFit {
    pub(crate) fn new(facts: &Facts, page: Option<u64>) -> Self {
        Self { quantum: facts.alignment, page, max_regions: facts.max_regions, ..Self::default() }
    }

    pub(crate) fn with_stitching(self, stitching: bool) -> Self {
        Self { stitching, ..self }
    }

    /// How large a new region for `want` should be, if `ignored` bytes did not exist.
    pub(crate) fn region_size(&self, want: Want, ignored: u64) -> u64 {
        let sizes = self.areas.iter().map(|area| area.size).filter(|&size| size > 0);
        // Where the device allows few regions, the last ones have to go further.
        let scarce = self.max_regions.saturating_sub(sizes.clone().count() as u64) / 8;
        let all = sizes.sum::<u64>() - ignored;
        let step = match scarce {
            // Or each of many busy streams would take its fraction of the whole pool.
            GROWTH_DIVISOR.. => {
                all.min(self.grown.get(want.list as usize).map_or(0, |&bytes| bytes))
                    / GROWTH_DIVISOR
            }
            _ => all / scarce.max(1),
        };
        want.size.max(step).next_multiple_of(REGION_STEP.max(self.quantum))
    }
}

impl Placement for BestFit {
    const SPLITS: bool = true;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        (size + self.quantum - 1) & !(self.quantum - 1)
    }

    fn take(&mut self, want: Want) -> Option<Piece> {
        let at_home =
            if want.align > 1 { self.take_aligned(want) } else { self.cut(want.size, want.list) };
        at_home.or_else(|| self.take_stitched(want, &[want.list]))
    }

    fn borrow(&mut self, want: Want, from: Sources) -> Option<Piece> {
        if !from.has_far() {
            let has_others = from.near[1..].iter().any(|&list| self.count(list) > 0);
            return has_others.then(|| self.take_quickly(want, &from.near))?;
        }
        self.take_among(want, &from.near).or_else(|| match self.could_stitch(want, &from.near) {
            true => self.take_stitched(want, &from.all()),
            false => self.take_among(want, &from.all()),
        })
    }

    fn take_at(&mut self, want: Want, at: (RegionIndex, u64), lists: &[List]) -> Option<Piece> {
        self.take_place(Piece { slot: NIL, region: at.0, offset: at.1, size: want.size }, lists)
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, list: List) -> u64 {
        self.merge(slot, list)
    }

    #[inline]
    fn piece(&self, slot: Slot) -> Piece {
        self.nodes.piece(slot)
    }

    fn claim(&mut self, want: Want, site: Site) -> Claim {
        match (site, self.page) {
            (Site::Anywhere { .. }, None) => Claim::Region(self.region_size(want, 0)),
            (Site::Anywhere { from, headroom }, _) => {
                self.claim_anywhere(want, from, headroom).map_or(Claim::Addresses, Claim::Pages)
            }
            (Site::New(area), None) => Claim::Ready(self.add_region(area, want)),
            (Site::New(area), _) => Claim::Pages(self.add_range(area, want)),
            (Site::After(slot), _) => {
                self.claim_after(slot, want).map_or(Claim::Blocked, Claim::Pages)
            }
        }
    }

    fn settle(&mut self, window: Window) -> Result<Piece, Option<RegionIndex>> {
        for &handle in &window.handles {
            self.handles.add(handle);
            if Some(handle.size) > self.page {
                self.small = self.small.max(handle.size / SMALL_SHARE);
            }
        }
        match window.stitch {
            Some(area) => Ok(self.complete_stitch(&window, area)),
            None if window.missing() > 0 || window.needs_stitch() => Err(self.abandon(window)),
            None => Ok(self.complete(window)),
        }
    }

    fn withdraw(&mut self, pick: Pick, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)> {
        let (mut pieces, stitches) = match pick {
            Pick::Idle(u64::MAX) => {
                (self.withdraw_idle(u64::MAX, from), self.stitches.unused(true, &self.handles))
            }
            Pick::Idle(bytes) => (self.withdraw_idle(bytes, from), Vec::new()),
            Pick::Excess => (
                self.withdraw_idle(self.idle.saturating_sub(self.idle_cap), from),
                self.stitches.unused(false, &self.handles),
            ),
        };
        pieces.extend(self.withdraw_stitches(stitches, from));
        pieces
    }

    fn empty(&mut self, list: List, time: u64) -> Vec<Piece> {
        let mut slots = self.free_nodes(list, 0);
        slots.retain(|&slot| self.nodes[slot].freed_at <= time);
        // Whoever puts them back in this order keeps their ages in order.
        slots.sort_unstable_by_key(|&slot| self.nodes[slot].freed_at);
        let mut pieces: Vec<_> = slots.into_iter().map(|slot| self.piece(slot)).collect();
        pieces.iter().for_each(|p| _ = self.isolate(p.slot, p.offset, p.offset + p.size));
        let stitches =
            self.withdraw_stitches(self.stitches.used_by(list, time), &|other| other == list);
        pieces.extend(stitches.into_iter().map(|(piece, _)| piece));
        pieces
    }

    fn stop_paging(&mut self) {
        (self.page, self.stitching) = (None, false);
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        if self.nodes[slot].state == STITCHED {
            return self.remove_head(slot, None);
        }
        let region = self.nodes[slot].region;
        if self.page.is_some() && !self.make_gap(slot) {
            return None;
        } else if self.page.is_none() {
            self.nodes.remove(slot);
        }
        self.areas[region as usize].size = 0;
        Some(region)
    }

    fn shrink_to_fit(&mut self) -> u64 {
        self.nodes.shrink_to_fit()
    }

    fn cap_idle(&mut self, cap: Option<u64>) {
        self.idle_cap = cap.unwrap_or(u64::MAX);
        if std::mem::replace(&mut self.counts_idle, cap.is_some()) != cap.is_some() {
            self.idle = self.idle_bytes(&|_| cap.is_some());
        }
    }

    #[inline]
    fn is_over_cap(&self) -> bool {
        self.idle > self.idle_cap
    }

    fn clock(&self) -> u64 {
        self.clock
    }

    fn bytes(&self, list: List) -> u64 {
        let mut bytes = 0;
        self.visit_free(list, 0, |slot| bytes += self.nodes[slot].size);
        bytes
    }

    fn count(&self, list: List) -> u64 {
        self.bins.get(list as usize).map_or(0, Bins::len) + self.tails(list).count() as u64
    }

    fn pieces(&self) -> Vec<(Piece, Option<List>)> {
        let (nodes, mut all) = (&self.nodes, self.nodes.all());
        let heads: Vec<_> = all.extract_if(.., |slot| nodes[*slot].state == STITCHED).collect();
        // A part goes by the slot of its piece.
        let heads: HashMap<_, _> =
            heads.iter().flat_map(|&head| self.parts(head).map(move |part| (part, head))).collect();
        let describe = |slot| {
            let piece =
                Piece { slot: heads.get(&slot).copied().unwrap_or(slot), ..nodes.piece(slot) };
            (piece, nodes[slot].is_free().then_some(nodes[slot].state))
        };
        all.into_iter().filter(|&slot| !nodes[slot].is_unbacked()).map(describe).collect()
    }

    fn verify(&self) -> Result<(), String> {
        self.verify_all()
    }
}

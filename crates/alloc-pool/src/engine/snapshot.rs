//! A picture of the pool: the placement knows where pieces are, and the engine what each is doing.

use std::collections::{BTreeMap, HashMap};

use millpond_alloc_core::{Extent, ExtentState, RegionMap, Snapshot};

use super::pending::Then;
use super::{Engine, flag};
use crate::placement::{Piece, Placement, Slot};

impl<P: Placement> Engine<P> {
    pub(super) fn picture(&self) -> Snapshot {
        let (_recall, _turn) = (self.recall(), self.turn());
        let state = self.state();
        // Growable blocks have slots of their own kind, so a piece is named by both.
        let pending = state.pending.all().map(|parked| (parked, ExtentState::Pending));
        let held = state.captures.parked().map(|parked| (parked, ExtentState::Held));
        let mut freed = HashMap::new();
        for (parked, what) in pending.chain(held) {
            let growable = parked.then == Then::ReleaseRange;
            freed.extend(parked.pieces.iter().map(|piece| ((growable, piece.slot), what)));
        }
        let name = |token: u64| (token & flag::GROWABLE != 0, token as Slot);
        let labels: HashMap<_, _> = state.labels.iter().map(|(&t, (l, _))| (name(t), l)).collect();

        let placed = state.placement.pieces().into_iter().map(|(piece, lane)| (false, piece, lane));
        let growables = state
            .growables
            .iter()
            .map(|(&region, &size)| (true, Piece { slot: region, region, offset: 0, size }, None));
        let mut maps = BTreeMap::<u64, RegionMap>::new();
        for (growable, piece, lane) in placed.chain(growables).filter(|(_, p, _)| p.size > 0) {
            let mut extent = Extent::default();
            (extent.offset, extent.size) = (piece.offset, piece.size);
            match lane {
                Some(lane) if state.lanes.is_cached(lane) && !state.frozen => {
                    extent.state = ExtentState::Cached
                }
                Some(_) => extent.state = ExtentState::Held,
                None => {
                    extent.state = freed.get(&(growable, piece.slot)).copied().unwrap_or_default();
                    extent.label = labels.get(&(growable, piece.slot)).map(|&label| label.clone());
                }
            }
            let region = state.regions.get(piece.region);
            let map = maps.entry(region.id()).or_default();
            (map.id, map.size, map.address) = (region.id(), region.size(), region.address());
            map.extents.push(extent);
        }
        let mut snapshot = Snapshot::default();
        snapshot.regions.extend(maps.into_values());
        for map in &mut snapshot.regions {
            map.extents.sort_unstable_by_key(|extent| extent.offset);
        }
        snapshot
    }
}

//! A picture of a pool: the placement knows where pieces are, and the other parts what each is doing.

use std::collections::{BTreeMap, HashMap};

use millpond_alloc_core::internal::Deferred;
use millpond_alloc_core::{Error, Extent, ExtentState, Result, Snapshot, Stats};

use crate::blocks::{Backing, Blocks};
use crate::free_lists::{FreeLists, Freed};
use crate::memory::DeviceGuard;
use crate::placement::Placement;

pub(crate) fn snapshot(
    placement: &impl Placement,
    lists: &FreeLists,
    blocks: &Blocks,
    deferred: &Deferred<Freed>,
    device: &DeviceGuard<'_>,
) -> Snapshot {
    let mut freed = HashMap::new();
    deferred.for_each(|free, state| {
        let state = (state, free.captures.first().copied());
        match &free.item {
            Freed::Pieces(pieces, _) => {
                freed.extend(pieces.iter().map(|p| (Backing::Piece(p.slot), state)))
            }
            &Freed::Range(range) => freed.extend([(Backing::Growable(range), state)]),
        }
    });
    let labels: HashMap<_, _> =
        blocks.labels().map(|(backing, label, _)| (backing, label)).collect();
    let frozen = deferred.is_frozen();

    let mut regions = BTreeMap::new();
    let mut add = |backing, region, offset, size, list| {
        let mut extent = Extent::default();
        (extent.offset, extent.size) = (offset, size);
        (extent.state, extent.capture) = match list {
            Some(list) if lists.is_cached(list) && !frozen => (ExtentState::Cached, None),
            Some(list) => (ExtentState::Held, lists.capture(list)),
            None => freed.get(&backing).copied().unwrap_or_default(),
        };
        extent.label = labels.get(&backing).filter(|_| list.is_none()).copied().cloned();
        let region = device.region(region);
        regions.entry(region.id()).or_insert_with(|| region.map(Vec::new())).extents.push(extent);
    };
    for (piece, list) in placement.pieces().into_iter().filter(|(piece, _)| piece.size > 0) {
        add(Backing::Piece(piece.slot), piece.region, piece.offset, piece.size, list);
    }
    for (range, growable) in device.growables().filter(|(_, growable)| growable.committed > 0) {
        add(Backing::Growable(range), range, 0, growable.committed, None);
    }
    let mut snapshot = Snapshot::default();
    snapshot.regions.extend(regions.into_values());
    for map in &mut snapshot.regions {
        map.extents.sort_unstable_by_key(|extent| extent.offset);
    }
    snapshot
}

/// Checks the stats against a snapshot of the same moment. The snapshot shows the `kept` bytes of
/// thread caches as live, and leaves out the `stale` ones that the driver would not take back.
pub(crate) fn verify(stats: &Stats, snapshot: &Snapshot, kept: u64, stale: u64) -> Result<()> {
    let extents = snapshot.regions.iter().flat_map(|region| &region.extents);
    let sum = |state| extents.clone().filter(|e| e.state == state).map(|e| e.size).sum::<u64>();
    for (name, counted, found) in [
        ("reserved", stats.reserved, extents.clone().map(|e| e.size).sum::<u64>() + stale),
        ("in use", stats.live + stats.padding + kept, sum(ExtentState::Live)),
        ("pending", stats.pending, sum(ExtentState::Pending) + stale),
        ("held", stats.held, sum(ExtentState::Held)),
    ] {
        if counted != found {
            return Err(Error::Corrupt(format!(
                "the stats have {counted} bytes {name}, and {found} are"
            )));
        }
    }
    Ok(())
}

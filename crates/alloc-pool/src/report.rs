//! A picture of a pool: the placement knows where pieces are, and the other parts what each is doing.

use std::collections::{BTreeMap, HashMap};

use millpond_alloc_core::internal::{Deferred, Run};
use millpond_alloc_core::{CaptureId, Error, Extent, ExtentState, Result, Snapshot, Stats};

use crate::blocks::{Backing, Blocks};
use crate::free_lists::{FreeLists, Freed};
use crate::growables::{Growables, PageId, Shown};
use crate::memory::DeviceGuard;
use crate::piece::RegionIndex;
use crate::placement::Placement;

pub(crate) struct Parts<'a, P> {
    pub(crate) placement: &'a P,
    pub(crate) lists: &'a FreeLists,
    pub(crate) blocks: &'a Blocks,
    pub(crate) growables: &'a Growables,
}

type Doing = (ExtentState, Option<CaptureId>);

/// What the pages in deferred frees are doing. A capture's hold outlasts any fence.
fn waiting_pages(deferred: &Deferred<Freed>) -> HashMap<PageId, Doing> {
    let mut pages = HashMap::new();
    deferred.for_each(|free, state| {
        if let Freed::Pages(left) = &free.item {
            pages
                .extend(left.pages.iter().map(|&id| (id, (state, free.captures.first().copied()))));
        }
    });
    pages
}

/// The bytes of growable blocks' pages that only captures have.
pub(crate) fn held_pages(growables: &Growables, deferred: &Deferred<Freed>) -> u64 {
    if growables.waiting() == 0 {
        return 0;
    }
    let is_held =
        |(id, doing): &(PageId, Doing)| doing.0 == ExtentState::Held && !growables.is_used(*id);
    waiting_pages(deferred).into_iter().filter(is_held).count() as u64 * growables.page_size()
}

/// Each reserved byte once, with how many bytes at the end of its extent nobody needs.
fn extents<P: Placement>(
    parts: &Parts<'_, P>,
    deferred: &Deferred<Freed>,
) -> Vec<(RegionIndex, Extent, u64)> {
    let Parts { placement, lists, blocks, growables } = parts;
    let mut freed = HashMap::new();
    deferred.for_each(|free, state| {
        if let Freed::Pieces(pieces, _) = &free.item {
            freed.extend(pieces.iter().map(|p| (p.slot, (state, free.captures.first().copied()))));
        }
    });
    let labels: HashMap<_, _> =
        blocks.labels().map(|(backing, label, _)| (backing, label)).collect();
    let idle = (if deferred.is_frozen() { ExtentState::Held } else { ExtentState::Cached }, None);
    let extent = |offset, size, doing: Doing, backing| {
        let mut extent = Extent::default();
        (extent.offset, extent.size, (extent.state, extent.capture)) = (offset, size, doing);
        extent.label =
            labels.get(&backing).filter(|_| doing.0 == ExtentState::Live).copied().cloned();
        extent
    };

    let (page, waiting, mut all) = (growables.page_size(), waiting_pages(deferred), Vec::new());
    for Shown { id, place: (range, at), live } in growables.shown() {
        let doing = live.map_or(waiting.get(&id).copied().unwrap_or(idle), |_| Doing::default());
        let one = extent(at as u64 * page, page, doing, Backing::Growable(range));
        all.push((range, one, page - live.unwrap_or(page)));
    }
    all.dedup_by(|(range, next, rest), (same, run, unneeded)| {
        let joins = (*range, next.offset, next.state, next.capture)
            == (*same, run.offset + run.size, run.state, run.capture);
        if joins {
            (run.size, *unneeded) = (run.size + next.size, *rest);
        }
        joins
    });
    for (piece, list) in placement.pieces().into_iter().filter(|(piece, _)| piece.size > 0) {
        let doing = match list {
            Some(list) if lists.is_cached(list) => idle,
            Some(list) => (ExtentState::Held, lists.capture(list)),
            None => freed.get(&piece.slot).copied().unwrap_or_default(),
        };
        all.push((
            piece.region,
            extent(piece.offset, piece.size, doing, Backing::Piece(piece.slot)),
            0,
        ));
    }
    all
}

/// The bytes that a block, a graph or queued work may need.
pub(crate) fn in_use<P: Placement>(
    parts: &Parts<'_, P>,
    deferred: &Deferred<Freed>,
    device: &DeviceGuard<'_>,
) -> Vec<Run> {
    let used =
        extents(parts, deferred).into_iter().filter(|(_, one, _)| one.state != ExtentState::Cached);
    used.map(|(index, one, rest)| ((device.region(index).id(), one.offset), one.size - rest))
        .collect()
}

pub(crate) fn snapshot<P: Placement>(
    parts: &Parts<'_, P>,
    deferred: &Deferred<Freed>,
    device: &DeviceGuard<'_>,
) -> Snapshot {
    let mut regions = BTreeMap::new();
    for (index, extent, _) in extents(parts, deferred) {
        let region = device.region(index);
        regions.entry(region.id()).or_insert_with(|| region.map(Vec::new())).extents.push(extent);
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

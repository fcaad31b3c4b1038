//! All that the engine's `state` lock guards.

use std::collections::HashMap;
use std::sync::Arc;

use millpond_alloc_core::{Books, Label, OutOfMemory, Region, Reuse, Stats, Stream};

use super::capture::Captures;
use super::husks::Husks;
use super::lanes::Lanes;
use super::pending::{Pending, Withdrawn};
use super::threads::Shared;
use crate::departures::Departures;
use crate::placement::{Area, Lane, Placement, RegionIndex};

/// The regions that a pool holds. Blocks point into the `Arc`s, which therefore never move.
#[derive(Debug, Default)]
pub(super) struct Regions {
    entries: Vec<Option<Arc<Region>>>,
    unused: Vec<RegionIndex>,
}

impl Regions {
    pub(super) fn add(&mut self, region: Region) -> Area {
        let index = self.unused.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() as RegionIndex - 1
        });
        let area = Area { index, size: region.size(), address: region.address().unwrap_or(0) };
        self.entries[index as usize] = Some(Arc::new(region));
        area
    }

    #[inline]
    pub(super) fn get(&self, index: RegionIndex) -> &Arc<Region> {
        match self.entries.get(index as usize) {
            Some(Some(region)) => region,
            _ => unreachable!("a piece outlived its region"),
        }
    }

    /// Clones of the `Arc` exist only under the `device` lock, which the caller holds.
    pub(super) fn remove(&mut self, index: RegionIndex) -> Option<Region> {
        let region = self.entries.get_mut(index as usize)?.take()?;
        self.unused.push(index);
        Arc::into_inner(region)
    }

    pub(super) fn len(&self) -> u64 {
        (self.entries.len() - self.unused.len()) as u64
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Arc<Region>> {
        self.entries.drain(..).flatten()
    }
}

impl Drop for Regions {
    /// Leaks what is left: a live block points at it, or queued work may still touch it.
    fn drop(&mut self) {
        self.drain().for_each(std::mem::forget);
    }
}

pub(super) struct State<P> {
    pub(super) placement: P,
    pub(super) books: Books,
    pub(super) regions: Regions,
    pub(super) lanes: Lanes,
    pub(super) pending: Pending,
    pub(super) captures: Captures,
    /// The committed bytes of each growable block's range.
    pub(super) growables: HashMap<RegionIndex, u64>,
    /// The label and size of each labelled block, by token.
    pub(super) labels: HashMap<u64, (Label, u64)>,
    pub(super) limit: Option<u64>,
    pub(super) max_cached: Option<u64>,
    /// Once a pool has planned, idle pages move before it grows past this. It is not a limit.
    pub(super) ceiling: u64,
    /// More idle bytes than this call for an eviction. It follows from both caps.
    pub(super) idle_allowed: u64,
    /// Bytes ever given back, from which `trim` tells its own share.
    pub(super) released: u64,
    pub(super) husks: Husks,
    pub(super) threads: Vec<Shared>,
    pub(super) departures: Departures,
    /// While this is not zero, threads get no permits.
    pub(super) recalls: u32,
    pub(super) frozen: bool,
    /// A `reset` came during a freeze or a capture's scope, and could not drop the cache.
    pub(super) trim_at_thaw: bool,
}

impl<P: Placement> State<P> {
    pub(super) fn new(placement: P, reuse: Reuse) -> Self {
        Self {
            placement,
            books: Books::default(),
            regions: Regions::default(),
            lanes: Lanes::new(reuse),
            pending: Pending::default(),
            captures: Captures::default(),
            growables: HashMap::new(),
            labels: HashMap::new(),
            limit: None,
            max_cached: None,
            ceiling: u64::MAX,
            idle_allowed: u64::MAX,
            released: 0,
            husks: Husks::default(),
            threads: Vec::new(),
            departures: Departures::default(),
            recalls: 0,
            frozen: false,
            trim_at_thaw: false,
        }
    }

    /// Whether neither a freeze nor a capture's scope is on. Only then may memory be moved or
    /// released, or the device be waited for.
    #[inline]
    pub(super) fn is_calm(&self) -> bool {
        !self.frozen && !self.captures.any_recording()
    }

    /// Bytes that may still be taken from a device of `total` bytes.
    pub(super) fn room(&self, total: u64) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(total).saturating_sub(self.books.reserved())
    }

    /// Bytes over the limit that are not on their way back to the device already.
    pub(super) fn over_limit(&self) -> u64 {
        let staying = self.books.reserved() - self.pending.leaving;
        staying.saturating_sub(self.limit.unwrap_or(u64::MAX))
    }

    pub(super) fn note_caps(&mut self) {
        let cap = if self.over_limit() > 0 { Some(0) } else { self.max_cached };
        self.placement.count_idle(cap.is_some());
        self.idle_allowed = cap.unwrap_or(u64::MAX);
    }

    /// Idle bytes beyond `max_cached`.
    pub(super) fn over_cache(&self) -> u64 {
        self.placement.idle().saturating_sub(self.max_cached.unwrap_or(u64::MAX))
    }

    /// Moves all free memory of one lane to another. The caller knows that to be safe.
    pub(super) fn move_lane(&mut self, from: Lane, to: Lane) {
        for piece in self.placement.withdraw_lane(from) {
            self.placement.put(piece.slot, to);
        }
    }

    /// Withdraws idle memory from the cached lanes whose stream `chosen` accepts. There is none to
    /// be had unless the pool [is calm](Self::is_calm).
    pub(super) fn withdraw_idle(
        &mut self,
        bytes: u64,
        chosen: impl Fn(Option<Stream>) -> bool,
    ) -> Withdrawn {
        if !self.is_calm() {
            return Withdrawn::new();
        }
        let lanes = &self.lanes;
        let from = |lane| lanes.is_cached(lane) && chosen(lanes.stream(lane));
        let pieces = self.placement.withdraw_idle(bytes, &from);
        pieces.into_iter().map(|(piece, lane)| (piece, lanes.stream(lane))).collect()
    }

    pub(super) fn withdraw_surplus(&mut self) -> Withdrawn {
        let pieces = self.placement.withdraw_surplus(&|lane| self.lanes.is_cached(lane));
        pieces.into_iter().map(|(piece, lane)| (piece, self.lanes.stream(lane))).collect()
    }

    /// The cached lanes that hold anything.
    pub(super) fn stocked_lanes(&self) -> Vec<Lane> {
        self.lanes.cached().filter(|&lane| self.placement.free_pieces(lane) > 0).collect()
    }

    pub(super) fn stats(&self, shelved: u64) -> Stats {
        let mut stats = self.books.stats();
        stats.cached_blocks =
            shelved + self.lanes.cached().map(|l| self.placement.free_pieces(l)).sum::<u64>();
        if self.frozen {
            // None of it can be handed out or given back.
            (stats.held, stats.cached, stats.cached_blocks) = (stats.held + stats.cached, 0, 0);
        }
        (stats.limit, stats.max_cached) = (self.limit, self.max_cached);
        stats
    }

    pub(super) fn out_of_memory(&self, device: &str, size: u64) -> OutOfMemory {
        let mut report = OutOfMemory::new(device, size, self.stats(0));
        let free = self.lanes.cached().map(|lane| self.placement.survey(lane).largest);
        report.largest_free = free.max().unwrap_or(0);
        let mut by_label = HashMap::<&Label, u64>::new();
        for (label, size) in self.labels.values() {
            *by_label.entry(label).or_default() += size;
        }
        let largest = by_label.into_iter().max_by_key(|&(label, size)| (size, &**label));
        report.largest_label = largest.map(|(label, size)| (label.clone(), size));
        report
    }

    pub(super) fn verify(&self, shelved_bytes: u64) -> Result<(), String> {
        let stats = self.books.stats();
        let backed = self.placement.verify()? + self.growables.values().sum::<u64>();
        let cached = self.lanes.cached().map(|lane| self.placement.survey(lane).bytes).sum::<u64>()
            + shelved_bytes;
        let columns = stats.live + stats.padding + stats.pending + stats.held + stats.cached;
        for (name, booked, found) in [
            ("reserved", stats.reserved, backed),
            ("reserved", stats.reserved, columns),
            ("cached", stats.cached, cached),
            ("pending", stats.pending, self.pending.bytes()),
            ("held", stats.held, self.captures.held_bytes(&self.placement)),
        ] {
            if booked != found {
                return Err(format!("the books have {booked} bytes {name}, and {found} are"));
            }
        }
        Ok(())
    }
}

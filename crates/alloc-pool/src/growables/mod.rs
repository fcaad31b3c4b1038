//! The record of growable blocks' address ranges and pages. It calls no device and takes no lock.
//!
//! A freed block's range keeps its mappings, and so does the end that a block gives up. The next
//! block of the same shape then needs no driver call. A page is mapped in several ranges only
//! through forks, and of those ranges it serves either one block, or all as a prefix that none writes.
#![forbid(unsafe_code)]

mod pages;
mod stamps;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use millpond_alloc_core::Stream;

use pages::Pages;
pub(crate) use pages::{PageId, Place};
pub(crate) use stamps::Busy;
use stamps::{Stamp, Stamps};

use crate::piece::{Area, RegionIndex};

/// A block takes a new range, rather than one that needs more driver calls, until there are this
/// many for each block that was ever live at once.
const RANGES_A_BLOCK: u64 = 2;

#[derive(Debug, Default)]
struct Range {
    span: u64,
    pages: Vec<Option<PageId>>,
    /// Its last block's free.
    stamp: Option<Stamp>,
    /// Its block's size, the most that it may grow to, and its first bytes that are read-only.
    size: u64,
    bound: u64,
    shared: u64,
}

impl Range {
    fn page(&self, position: usize) -> Option<PageId> {
        self.pages.get(position).copied().flatten()
    }
}

/// What a new block needs of its range.
#[derive(Debug)]
pub(crate) struct Shape {
    /// The most that it may grow to, in whole pages.
    pub(crate) bound: u64,
    /// The pages that it shares.
    pub(crate) prefix: Vec<PageId>,
    /// The stream whose earlier frees it may follow.
    pub(crate) stream: Option<Stream>,
}

impl Shape {
    /// Ranges come in few sizes, so that blocks of unlike bounds can reuse them.
    pub(crate) fn span(&self) -> u64 {
        self.bound.next_power_of_two()
    }
}

/// Pages that a block has let go of, with its range if it is freed.
#[derive(Debug, Default)]
pub(crate) struct Left {
    pub(crate) pages: Vec<PageId>,
    pub(crate) range: Option<RegionIndex>,
    /// The last free that its stream will have passed when these come back.
    pub(crate) after: Option<Stamp>,
}

/// A page, at one of its places.
#[derive(Debug)]
pub(crate) struct Shown {
    pub(crate) id: PageId,
    pub(crate) place: Place,
    /// The bytes of it that are live, unless no live block reaches it.
    pub(crate) live: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Growables {
    page: u64,
    pages: Pages,
    ranges: BTreeMap<RegionIndex, Range>,
    /// Those with no block, by span.
    idle: BTreeSet<(u64, RegionIndex)>,
    pub(crate) stamps: Stamps,
    /// The bytes of blocks' last pages that they do not reach.
    slack: u64,
    peak_used: u64,
    peak_open: u64,
    /// During a pause, the place under which each page's bytes were saved.
    saved_at: HashMap<PageId, Place>,
}

/// Blocks.
impl Growables {
    pub(crate) fn new(page: u64) -> Self {
        Self { page, ..Self::default() }
    }

    fn range(&mut self, index: RegionIndex) -> &mut Range {
        self.ranges.get_mut(&index).unwrap_or_else(|| unreachable!("a block outlived its range"))
    }

    fn count(&self, size: u64) -> usize {
        size.div_ceil(self.page) as usize
    }

    /// The idle range that takes the fewest driver calls to give `shape`, unless a new one is better.
    /// Without `may_unmap`, it has nothing in the way.
    pub(crate) fn choose(&self, shape: &Shape, may_unmap: bool) -> Option<RegionIndex> {
        let are_few = (self.ranges.len() as u64) < RANGES_A_BLOCK * self.peak_open;
        let (mut best, mut least) =
            (None, if are_few { shape.prefix.len() + 2 } else { usize::MAX });
        for &(_, index) in self.idle.range((shape.bound, 0)..=(shape.span(), RegionIndex::MAX)) {
            let range = &self.ranges[&index];
            let may_unmap = may_unmap && self.stamps.allows(range.stamp, None);
            let wrong =
                self.in_the_way(range, shape).take(if may_unmap { least } else { 1 }).count();
            if wrong >= least
                || wrong > 0 && !may_unmap
                || !self.stamps.allows(range.stamp, shape.stream)
            {
                continue;
            }
            // Beside the prefix, the block is sure to need one page of its own.
            let lacks = |&at: &usize| {
                range.page(at).is_none_or(|id| shape.prefix.get(at).is_some_and(|&one| one != id))
            };
            let calls = wrong + (0..=shape.prefix.len()).filter(lacks).count();
            if calls < least {
                (best, least) = (Some(index), calls);
            }
            if calls == 0 {
                break;
            }
        }
        best
    }

    /// The positions of an idle range that must be unmapped before it can have `shape`.
    fn in_the_way(&self, range: &Range, shape: &Shape) -> impl Iterator<Item = usize> {
        let is_wrong = |at: usize, id: PageId| match (shape.prefix.get(at), &self.pages[id]) {
            (Some(&wanted), _) => id != wanted,
            (None, page) => {
                page.users + page.waits + page.claims > 0
                    || !self.stamps.allows(page.stamp, shape.stream)
            }
        };
        (0..range.pages.len()).filter(move |&at| range.page(at).is_some_and(|id| is_wrong(at, id)))
    }

    /// Whether an idle range has `shape` as it stands.
    pub(crate) fn is_ready(&self, index: RegionIndex, shape: &Shape) -> bool {
        let range = &self.ranges[&index];
        shape.prefix.iter().enumerate().all(|(at, &id)| range.page(at) == Some(id))
    }

    /// Notes a new range.
    pub(crate) fn add(&mut self, area: Area) -> RegionIndex {
        self.ranges.insert(area.index, Range { span: area.size, ..Range::default() });
        area.index
    }

    /// Gives a range to a block of no bytes. Returns the places that the caller must unmap.
    pub(crate) fn open(&mut self, index: RegionIndex, shape: &Shape) -> Vec<Place> {
        let range = &self.ranges[&index];
        let wrong: Vec<_> = self.in_the_way(range, shape).map(|at| (index, at)).collect();
        self.idle.remove(&(range.span, index));
        self.claim(index, 1);
        wrong.iter().for_each(|&place| self.detach(place));
        self.range(index).bound = shape.bound;
        self.peak_open = self.peak_open.max((self.ranges.len() - self.idle.len()) as u64);
        wrong
    }

    fn claim(&mut self, index: RegionIndex, change: i32) {
        for &id in self.ranges[&index].pages.iter().flatten() {
            self.pages.change(id, |page| page.claims = page.claims.wrapping_add_signed(change));
        }
    }

    /// The size that a block may grow to. One that has shrunk into a shared page cannot grow.
    pub(crate) fn bound(&self, index: RegionIndex) -> Option<u64> {
        let range = &self.ranges[&index];
        (range.size >= range.shared).then_some(range.bound)
    }

    /// The positions that need a page before a block can have `size` bytes.
    pub(crate) fn missing(&self, index: RegionIndex, size: u64) -> impl Iterator<Item = usize> {
        let range = &self.ranges[&index];
        (self.count(range.size)..self.count(size)).filter(|&at| range.page(at).is_none())
    }

    /// The whole pages among a block's first `size` bytes.
    pub(crate) fn prefix(&self, index: RegionIndex, size: u64) -> Vec<PageId> {
        let range = &self.ranges[&index];
        range.pages[..(size.min(range.size) / self.page) as usize]
            .iter()
            .flatten()
            .copied()
            .collect()
    }

    /// Makes a block's first bytes read-only. They are whole pages that it reaches.
    pub(crate) fn share(&mut self, index: RegionIndex, size: u64) {
        let range = self.range(index);
        range.shared = range.shared.max(size);
    }

    /// Gives a block another size, for which no page is [missing](Self::missing). The pages that it
    /// leaves wait, until they are [taken back](Self::take_back).
    pub(crate) fn resize(&mut self, index: RegionIndex, size: u64) -> Vec<PageId> {
        let (page, now) = (self.page, self.stamps.tick());
        let slack = |range: &Range| match range.size > range.shared {
            true => range.size.next_multiple_of(page) - range.size,
            false => 0,
        };
        let (old, new) = (self.count(self.ranges[&index].size), self.count(size));
        self.slack -= slack(&self.ranges[&index]);
        self.range(index).size = size;
        let range = &self.ranges[&index];
        self.slack += slack(range);
        for &id in range.pages[old.min(new)..new].iter().flatten() {
            self.pages.change(id, |page| page.users += 1);
        }
        let left: Vec<_> = range.pages[new..old.max(new)].iter().flatten().copied().collect();
        for &id in &left {
            self.pages.change(id, |page| {
                (page.users, page.waits, page.idle_since) = (page.users - 1, page.waits + 1, now);
            });
        }
        self.peak_used = self.peak_used.max(self.pages.used());
        left
    }

    /// Lets others have what a block left. Only work that is queued on `stream` may still touch it.
    pub(crate) fn take_back(&mut self, left: Left, stream: Option<Stream>) {
        left.after.inspect(|after| self.stamps.hear(after.stream, after.time, None));
        let stamp = stream.map(|stream| self.stamps.stamp(stream));
        for &id in &left.pages {
            self.pages.change(id, |page| {
                (page.waits, page.stamp) = (page.waits - 1, stamp.or(page.stamp))
            });
        }
        if let Some(index) = left.range {
            self.claim(index, -1);
            let range = self.range(index);
            (range.shared, range.stamp) = (0, stamp.or(range.stamp));
            let span = range.span;
            self.idle.insert((span, index));
        }
    }
}

/// Mappings. The caller makes each change on the device too, before it lets go of the device guard.
impl Growables {
    /// Puts a page, or a new one, at an empty place of an open range.
    pub(crate) fn attach(&mut self, place @ (index, at): Place, id: Option<PageId>) {
        id.inspect(|&id| self.pages.change(id, |page| page.places.push(place)));
        let id = id.unwrap_or_else(|| self.pages.add(place));
        self.pages.change(id, |page| page.claims += 1);
        let pages = &mut self.range(index).pages;
        pages.resize(pages.len().max(at + 1), None);
        pages[at] = Some(id);
    }

    fn detach(&mut self, place @ (index, at): Place) {
        let is_open = !self.idle.contains(&(self.ranges[&index].span, index));
        if let Some(id) = self.range(index).pages[at].take() {
            self.pages.change(id, |page| {
                page.places.retain(|&other| other != place);
                page.claims -= u32::from(is_open);
            });
        }
    }

    /// Forgets an idle page that no work can touch, and returns its places. Those of `spared`, up to
    /// its size, stay.
    pub(crate) fn withdraw(&mut self, spared: Option<(RegionIndex, u64)>) -> Option<Vec<Place>> {
        let id = self.settled(spared).next()?;
        let places = self.pages[id].places.clone();
        places.iter().for_each(|&place| self.detach(place));
        Some(places)
    }

    /// Has up to `bytes` of the idle pages that work may still touch wait, by their streams.
    pub(crate) fn send_off(&mut self, bytes: u64) -> Vec<Left> {
        let stamped = self.pages.idle().filter_map(|id| Some((id, self.pages[id].stamp?)));
        let busy = stamped.filter(|&(_, stamp)| !self.stamps.allows(Some(stamp), None));
        let mut busy: Vec<_> = busy.take(self.count(bytes)).collect();
        busy.sort_unstable_by_key(|(_, stamp)| (stamp.stream, stamp.time));
        busy.iter().for_each(|&(id, _)| self.pages.change(id, |page| page.waits += 1));
        let left = |run: &[(PageId, Stamp)]| Left {
            pages: run.iter().map(|&(id, _)| id).collect(),
            range: None,
            after: run.last().map(|&(_, stamp)| stamp),
        };
        busy.chunk_by(|a, b| a.1.stream == b.1.stream).map(left).collect()
    }

    /// The pages that [`withdraw`](Self::withdraw) would give.
    pub(crate) fn settled(
        &self,
        spared: Option<(RegionIndex, u64)>,
    ) -> impl Iterator<Item = PageId> {
        let spared = spared.map(|(index, size)| (index, 0)..(index, self.count(size)));
        self.pages.idle().filter(move |&id| {
            let page = &self.pages[id];
            let is_spared = |place| spared.as_ref().is_some_and(|spared| spared.contains(place));
            self.stamps.allows(page.stamp, None) && !page.places.iter().any(is_spared)
        })
    }

    /// Forgets the idle ranges that no work can touch, and the pages that only they map.
    pub(crate) fn withdraw_ranges(&mut self) -> Vec<RegionIndex> {
        let needed = self.saved_at.iter().filter(|(id, _)| self.pages[**id].is_needed());
        let needed: HashSet<_> = needed.map(|(_, &(index, _))| index).collect();
        let all = self.idle.iter().map(|&(_, index)| index).filter(|at| !needed.contains(at));
        let settled: Vec<_> =
            all.filter(|at| self.stamps.allows(self.ranges[at].stamp, None)).collect();
        for &index in &settled {
            (0..self.ranges[&index].pages.len()).for_each(|at| self.detach((index, at)));
            self.idle.remove(&(self.ranges[&index].span, index));
            self.ranges.remove(&index);
        }
        settled
    }

    /// How many pages may be added, for a block that is about to use `more`, before idle ones should
    /// move instead. With a spare page for each block, blocks of unlike lengths stop taking each other's.
    pub(crate) fn allowance(&self, more: u64) -> u64 {
        let needed = self.peak_used.max(self.pages.used() + more);
        (needed + self.peak_open).saturating_sub(self.pages.len())
    }
}

/// Counts.
impl Growables {
    /// Live bytes, and those with their padding. Shared pages count once.
    pub(crate) fn live(&self) -> (u64, u64) {
        let used = self.pages.used() * self.page;
        (used - self.slack, used)
    }

    /// The bytes of idle pages.
    pub(crate) fn cached(&self) -> u64 {
        self.pages.idle().len() as u64 * self.page
    }

    /// The bytes of the pages that only deferred frees have.
    pub(crate) fn waiting(&self) -> u64 {
        (self.pages.len() - self.pages.used()) * self.page - self.cached()
    }

    pub(crate) fn page_size(&self) -> u64 {
        self.page
    }

    pub(crate) fn is_used(&self, id: PageId) -> bool {
        self.pages[id].users > 0
    }

    /// During a pause each page is [shown](Self::shown) where it was at the start, even if only another
    /// fork is left to need it.
    pub(crate) fn set_paused(&mut self, is_paused: bool) {
        let all = if is_paused { self.shown() } else { Vec::new() };
        self.saved_at = all.into_iter().map(|one| (one.id, one.place)).collect();
    }

    /// Each page once: in a block that reaches it, if any does.
    pub(crate) fn shown(&self) -> Vec<Shown> {
        let (mut seen, mut all) = (HashSet::new(), Vec::new());
        for is_live in [true, false] {
            for (&index, range) in &self.ranges {
                let end = if is_live { self.count(range.size) } else { range.pages.len() };
                for (at, id) in (0..end).filter_map(|at| Some((at, range.page(at)?))) {
                    let rest = || range.size.max(range.shared) - at as u64 * self.page;
                    let live = is_live.then(|| rest().min(self.page));
                    let saved_at = self.saved_at.get(&id).filter(|_| self.pages[id].is_needed());
                    let place = saved_at.copied().unwrap_or((index, at));
                    all.extend(seen.insert(id).then_some(Shown { id, place, live }));
                }
            }
        }
        all
    }

    /// Checks each page's counts against the ranges.
    pub(crate) fn verify(&self) -> Result<(), String> {
        for Shown { id, .. } in self.shown() {
            let page = &self.pages[id];
            let count = |counts: &dyn Fn(&Range, Place) -> bool| {
                page.places.iter().filter(|place| counts(&self.ranges[&place.0], **place)).count()
            };
            let found = [
                count(&|range, (_, at)| range.page(at) == Some(id)),
                count(&|range, (_, at)| at < self.count(range.size)),
                count(&|range, (index, _)| !self.idle.contains(&(range.span, index))),
            ];
            let writers = count(&|range, (index, at)| {
                at >= self.count(range.shared) && !self.idle.contains(&(range.span, index))
            });
            if found != [page.places.len(), page.users as usize, page.claims as usize]
                || writers > 0 && page.claims > 1
            {
                return Err(format!("{page:?} has {found:?} places, users and claims"));
            }
        }
        Ok(())
    }
}

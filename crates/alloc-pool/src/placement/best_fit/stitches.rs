//! The stitches that exist: address ranges in which handles from all over are mapped side by side.

use std::ops::Range;

use super::handles::Handles;
use crate::piece::{List, Piece, RegionIndex, Want};

/// Mappings that stitches may have, beside two for each handle. The steps of a job whose shapes
/// keep changing need a few thousand, and with fewer it would make the same stitches again.
const MAPPINGS: u64 = 8192;

/// What a stitch counts as, beside its mappings. It bounds their number, and so a search.
const OVERHEAD: u64 = 8;

/// Handles that lie side by side at home too.
#[derive(Clone, Copy, Debug)]
struct Segment {
    /// Its offset in the stitch.
    at: u64,
    region: RegionIndex,
    offset: u64,
    size: u64,
}

#[derive(Debug, Default)]
struct Stitch {
    /// Zero where no stitch has this index.
    size: u64,
    /// In order, without the handles that have gone back to the device.
    segments: Vec<Segment>,
    mappings: u64,
    /// Taken pieces of it.
    users: u32,
    /// The lists that its pieces were freed in, whose work may still come through its addresses.
    lists: Vec<List>,
    used_at: u64,
}

impl Stitch {
    /// The first offset from which the wanted bytes all lie in `holes`.
    fn find_run(&self, holes: &[Piece], want: Want) -> Option<u64> {
        let (mut start, mut end) = (0, 0);
        for &Segment { at, region, offset, size } in &self.segments {
            if end != at && self.size - at < want.size {
                return None;
            }
            let first =
                holes.partition_point(|h| (h.region, h.offset + h.size) <= (region, offset));
            for hole in
                holes[first..].iter().take_while(|h| (h.region, h.offset) < (region, offset + size))
            {
                let from = at + hole.offset.saturating_sub(offset);
                if from != end {
                    start = (from + want.align - 1) & !(want.align - 1);
                }
                end = at + size.min(hole.offset + hole.size - offset);
                if end >= start + want.size {
                    return Some(start);
                }
            }
        }
        None
    }
}

/// By region index.
#[derive(Debug, Default)]
pub(super) struct Stitches {
    all: Vec<Stitch>,
}

impl Stitches {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn contains(&self, index: RegionIndex) -> bool {
        self.all.get(index as usize).is_some_and(|stitch| stitch.size > 0)
    }

    /// Notes that `pieces`, which are whole handles, are mapped in this order.
    pub(super) fn add(
        &mut self,
        index: RegionIndex,
        pieces: impl Iterator<Item = Piece>,
        handles: &Handles,
    ) {
        let mut stitch = Stitch::default();
        for Piece { region, offset, size, .. } in pieces {
            stitch.segments.push(Segment { at: stitch.size, region, offset, size });
            stitch.mappings += handles.count(region, offset..offset + size);
            stitch.size += size;
        }
        self.all.resize_with(self.all.len().max(index as usize + 1), Stitch::default);
        self.all[index as usize] = stitch;
    }

    /// A stitch and an offset in it for `want`, given the free `holes` in address order.
    pub(super) fn find(&self, holes: &[Piece], want: Want) -> Option<(RegionIndex, u64)> {
        let mut large = (0..).zip(&self.all).filter(|(_, stitch)| stitch.size >= want.size);
        large.find_map(|(index, stitch)| Some((index, stitch.find_run(holes, want)?)))
    }

    /// Where the first of these bytes of a stitch are at home, as far as they lie side by side.
    pub(super) fn home(
        &self,
        index: RegionIndex,
        bytes: Range<u64>,
    ) -> Option<(RegionIndex, Range<u64>)> {
        let segments = &self.all.get(index as usize)?.segments;
        let segment = segments.get(segments.partition_point(|s| s.at + s.size <= bytes.start))?;
        let start = segment.offset + bytes.start.checked_sub(segment.at)?;
        let end = segment.offset + segment.size.min(bytes.end - segment.at);
        (start < end).then_some((segment.region, start..end))
    }

    pub(super) fn add_user(&mut self, index: RegionIndex) {
        self.all[index as usize].users += 1;
    }

    /// A piece of it was freed in `list`, or else is gone. Returns whether the stitch is gone too.
    pub(super) fn remove_user(&mut self, index: RegionIndex, list: Option<List>, now: u64) -> bool {
        let stitch = &mut self.all[index as usize];
        (stitch.users, stitch.used_at) = (stitch.users - 1, now);
        if let Some(list) = list.filter(|list| !stitch.lists.contains(list)) {
            stitch.lists.push(list);
        }
        let is_gone = stitch.users == 0 && stitch.lists.is_empty();
        if is_gone {
            *stitch = Stitch::default();
            self.all.truncate(self.all.iter().rposition(|s| s.size > 0).map_or(0, |last| last + 1));
        }
        is_gone
    }

    /// Takes these handles out of every stitch.
    pub(super) fn cut_out(&mut self, region: RegionIndex, gone: Range<u64>, handles: &Handles) {
        let overlap = |s: &Segment| gone.start.max(s.offset)..gone.end.min(s.offset + s.size);
        for stitch in &mut self.all {
            while let Some(index) =
                stitch.segments.iter().position(|s| s.region == region && !overlap(s).is_empty())
            {
                let whole = stitch.segments[index];
                let cut = overlap(&whole);
                let rest = [whole.offset..cut.start, cut.end..whole.offset + whole.size];
                let rest =
                    rest.into_iter().filter(|rest| !rest.is_empty()).map(|Range { start, end }| {
                        Segment {
                            at: whole.at + start - whole.offset,
                            region,
                            offset: start,
                            size: end - start,
                        }
                    });
                stitch.segments.splice(index..=index, rest);
                stitch.mappings -= handles.count(region, cut);
            }
        }
    }

    fn bound(handles: &Handles) -> u64 {
        MAPPINGS + 2 * handles.len()
    }

    fn load(&self, counts: impl Fn(&Stitch) -> bool) -> u64 {
        self.all.iter().filter(|s| s.size > 0 && counts(s)).map(|s| s.mappings + OVERHEAD).sum()
    }

    /// Whether another may be made. Those past the bound go only once their streams let them.
    pub(super) fn has_room(&self, handles: &Handles) -> bool {
        self.load(|_| true) < 2 * Self::bound(handles)
    }

    /// Those with no taken piece, if `all`; else the ones that map nothing or pass the bound.
    pub(super) fn unused(&self, all: bool, handles: &Handles) -> Vec<RegionIndex> {
        let mut excess = self.load(|s| !s.lists.is_empty()).saturating_sub(Self::bound(handles));
        let mut unused: Vec<_> =
            (0..).zip(&self.all).filter(|(_, s)| s.size > 0 && s.users == 0).collect();
        unused.sort_unstable_by_key(|(_, stitch)| stitch.used_at);
        unused.retain(|(_, stitch)| {
            let goes = all || excess > 0 || stitch.mappings == 0;
            excess = excess.saturating_sub(stitch.mappings + OVERHEAD);
            goes
        });
        unused.into_iter().map(|(index, _)| index).collect()
    }

    /// Those that `list` has used, and of which no piece was freed after `time`.
    pub(super) fn used_by(&self, list: List, time: u64) -> Vec<RegionIndex> {
        (0..)
            .zip(&self.all)
            .filter(|(_, stitch)| stitch.used_at <= time && stitch.lists.contains(&list))
            .map(|(index, _)| index)
            .collect()
    }

    /// Forgets which of the chosen lists have used a stitch, and returns them.
    pub(super) fn take_lists(
        &mut self,
        index: RegionIndex,
        from: &dyn Fn(List) -> bool,
    ) -> Vec<List> {
        self.all[index as usize].lists.extract_if(.., |&mut list| from(list)).collect()
    }

    /// Checks each stitch, given its taken pieces.
    pub(super) fn verify(&self, users: impl Fn(RegionIndex) -> u32, handles: &Handles) -> bool {
        let is_whole = |s: &Segment| {
            [s.offset, s.offset + s.size]
                .iter()
                .all(|&end| handles.across(s.region, end).is_empty())
        };
        (0..).zip(&self.all).all(|(index, stitch)| {
            let counts = stitch
                .segments
                .iter()
                .map(|s| handles.count(s.region, s.offset..s.offset + s.size));
            let mut homes = stitch.segments.clone();
            homes.sort_unstable_by_key(|s| (s.region, s.offset));
            stitch.users == users(index)
                && homes.is_sorted_by(|a, b| (a.region, a.offset + a.size) <= (b.region, b.offset))
                && (stitch.size > 0) == (stitch.users > 0 || !stitch.lists.is_empty())
                && stitch.mappings == counts.sum()
                && stitch.segments.iter().all(is_whole)
        })
    }
}

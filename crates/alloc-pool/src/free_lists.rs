//! Which free list serves which stream or capture, and what a list's memory must wait for before
//! it may serve others.

use std::collections::BTreeMap;

use millpond_alloc_core::internal::{Destination, Free};
use millpond_alloc_core::{CaptureId, Request, Reuse, Stream};

use crate::piece::{List, MAIN, Piece, RegionIndex, SPARE, Want};
use crate::placement::{Pick, Placement};

/// What a list is for. It outlasts the list's number, which is used again once the list closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Freed blocks, which work that is queued on the stream, if any, may still touch.
    Blocks {
        stream: Option<Stream>,
        long_lived: bool,
    },
    Spare,
    /// Blocks that were made and freed inside an open scope. They count as held, not cached.
    Capture(CaptureId),
    Closed,
}

/// The memory of a deferred free.
#[derive(Debug)]
pub(crate) enum Freed {
    /// With the list that they join, unless they go to the device.
    Pieces(Vec<Piece>, Role),
    /// A whole address range: a growable block's, or one that is empty.
    Range(RegionIndex),
}

/// Pieces taken out of their lists, by the stream whose work may still touch them.
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct Withdrawn(BTreeMap<Option<Stream>, Vec<Piece>>);

impl Withdrawn {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn last_stream(&self) -> Option<Stream> {
        *self.0.keys().next_back()?
    }

    pub(crate) fn into_pieces(self) -> Vec<Piece> {
        self.0.into_values().flatten().collect()
    }

    /// One deferred free for each stream. In the cache they become spare.
    pub(crate) fn into_frees(self, to: Destination) -> impl Iterator<Item = Free<Freed>> {
        self.0.into_iter().map(move |(stream, pieces)| Free {
            streams: Vec::from_iter(stream),
            ..free_of(pieces, Role::Spare, to)
        })
    }
}

/// A deferred free of `pieces` that waits for nothing yet.
pub(crate) fn free_of(pieces: Vec<Piece>, role: Role, to: Destination) -> Free<Freed> {
    let bytes = pieces.iter().map(|piece| piece.size).sum();
    Free::new(Freed::Pieces(pieces, role), bytes, to)
}

#[derive(Debug)]
pub(crate) struct FreeLists {
    roles: Vec<Role>,
    per_stream: bool,
    /// Whether a long-lived block would pin a shared region. Pages are too small for that to matter.
    separates_long_lived: bool,
    /// Bytes in the lists of captures.
    held: u64,
}

impl FreeLists {
    pub(crate) fn new(reuse: Reuse, separates_long_lived: bool) -> Self {
        let per_stream = reuse == Reuse::SameStream;
        let mut lists = Self { roles: Vec::new(), per_stream, separates_long_lived, held: 0 };
        lists.roles = vec![lists.role(Stream::DEFAULT, false), Role::Spare];
        lists
    }

    pub(crate) fn separate_long_lived(&mut self) {
        self.separates_long_lived = true;
    }

    /// Whether the request's block is kept away from short-lived ones.
    pub(crate) fn sets_apart(&self, request: &Request) -> bool {
        request.long_lived && self.separates_long_lived
    }

    pub(crate) fn role(&self, stream: Stream, long_lived: bool) -> Role {
        Role::Blocks { stream: self.per_stream.then_some(stream), long_lived }
    }

    /// The list for blocks of `stream`.
    #[inline]
    pub(crate) fn of(&mut self, stream: Stream, long_lived: bool) -> List {
        if stream == Stream::DEFAULT && !long_lived {
            return MAIN;
        }
        self.open(self.role(stream, long_lived))
    }

    fn find(&self, role: Role) -> Option<List> {
        self.roles.iter().position(|&other| other == role).map(|list| list as List)
    }

    /// The list with this role, which is made if need be.
    pub(crate) fn open(&mut self, role: Role) -> List {
        let list = self.find(role).or_else(|| self.find(Role::Closed)).unwrap_or_else(|| {
            self.roles.push(role);
            self.roles.len() as List - 1
        });
        self.roles[list as usize] = role;
        list
    }

    /// Closes the list with this role, and returns what it held.
    pub(crate) fn close(&mut self, placement: &mut impl Placement, role: Role) -> Vec<Piece> {
        let Some(list) = self.find(role) else { return Vec::new() };
        let pieces: Vec<_> = empty(placement, list).collect();
        if let Role::Capture(_) = std::mem::replace(&mut self.roles[list as usize], Role::Closed) {
            self.held -= pieces.iter().map(|piece| piece.size).sum::<u64>();
        }
        pieces
    }

    /// Takes what the capture on the wanted stream has freed, or else what the stream has.
    pub(crate) fn take(
        &mut self,
        placement: &mut impl Placement,
        want: Want,
        capture: Option<CaptureId>,
    ) -> Option<Piece> {
        if let Some(list) = capture.and_then(|capture| self.find(Role::Capture(capture)))
            && let Some(piece) = placement.take(Want { list, ..want })
        {
            self.held -= piece.size;
            return Some(piece);
        }
        placement.take(want)
    }

    /// Where a freed block of `role` that waits for no stream can go at once, given the captures
    /// that hold it. Only one that was made inside an open scope is reused there.
    pub(crate) fn reuse_now(
        &self,
        role: Role,
        captures: &[CaptureId],
        made_inside: bool,
    ) -> Option<Role> {
        match *captures {
            [] => Some(role),
            [only] if made_inside => self.find(Role::Capture(only)).and(Some(Role::Capture(only))),
            _ => None,
        }
    }

    /// Frees pieces that wait for nothing but what their role implies.
    pub(crate) fn put(&mut self, placement: &mut impl Placement, pieces: &[Piece], role: Role) {
        let list = self.open(role);
        let bytes: u64 = pieces.iter().map(|piece| placement.put(piece.slot, list)).sum();
        if let Role::Capture(_) = role {
            self.held += bytes;
        }
    }

    /// Gives all spare memory to `list`. Spare ranges merge with nothing, so leaving them would
    /// fragment the pool.
    pub(crate) fn adopt_spare(&self, placement: &mut impl Placement, list: List) {
        for piece in empty(placement, SPARE) {
            placement.put(piece.slot, list);
        }
    }

    /// Takes pieces out of the cached lists whose stream `chosen` accepts.
    pub(crate) fn withdraw(
        &self,
        placement: &mut impl Placement,
        pick: Pick,
        chosen: impl Fn(Option<Stream>) -> bool,
    ) -> Withdrawn {
        let from = |list| self.is_cached(list) && chosen(self.stream(list));
        self.by_stream(placement.withdraw(pick, &from))
    }

    /// Empties the cached lists, if at least `least` of them hold anything.
    pub(crate) fn gather(&self, placement: &mut impl Placement, least: usize) -> Withdrawn {
        let stocked: Vec<_> = self.cached().filter(|&list| placement.count(list) > 0).collect();
        let lists = if stocked.len() < least { Vec::new() } else { stocked };
        self.by_stream(
            lists.into_iter().flat_map(|list| placement.withdraw(Pick::All, &|l| l == list)),
        )
    }

    fn by_stream(&self, pieces: impl IntoIterator<Item = (Piece, List)>) -> Withdrawn {
        let mut all = Withdrawn::default();
        for (piece, list) in pieces {
            all.0.entry(self.stream(list)).or_default().push(piece);
        }
        all
    }

    /// The lists that may close when their stream has finished.
    pub(crate) fn closable(&self) -> Vec<(Role, Stream)> {
        let lists = (0..).zip(&self.roles).filter(|&(list, _)| list != MAIN);
        lists.filter_map(|(list, &role)| Some((role, self.stream(list)?))).collect()
    }

    /// The stream whose queued work may still touch the memory of a cached list.
    pub(crate) fn stream(&self, list: List) -> Option<Stream> {
        match self.roles.get(list as usize) {
            Some(&Role::Blocks { stream, .. }) => stream,
            _ => None,
        }
    }

    pub(crate) fn is_cached(&self, list: List) -> bool {
        matches!(self.roles.get(list as usize), Some(Role::Blocks { .. } | Role::Spare))
    }

    fn cached(&self) -> impl Iterator<Item = List> {
        (0..self.roles.len() as List).filter(|&list| self.is_cached(list))
    }

    /// Free pieces in the cached lists, or else in those of captures.
    pub(crate) fn count(&self, placement: &impl Placement, cached: bool) -> u64 {
        let lists = (0..self.roles.len() as List).filter(|&list| self.is_cached(list) == cached);
        lists.map(|list| placement.count(list)).sum()
    }

    /// The largest free piece of the cached lists.
    pub(crate) fn largest(&self, placement: &impl Placement) -> u64 {
        let pieces = placement.pieces().into_iter();
        let cached = pieces.filter(|(_, list)| list.is_some_and(|list| self.is_cached(list)));
        cached.map(|(piece, _)| piece.size).max().unwrap_or(0)
    }

    /// Bytes in the lists of captures.
    pub(crate) fn held(&self) -> u64 {
        self.held
    }
}

fn empty<P: Placement>(placement: &mut P, list: List) -> impl Iterator<Item = Piece> + use<P> {
    placement.withdraw(Pick::All, &|other| other == list).into_iter().map(|(piece, _)| piece)
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::{Facts, MemoryKind};

    use super::*;
    use crate::piece::Area;
    use crate::placement::{BestFit, Claim, Site};

    const WANT: Want = Want { size: 256, align: 1, list: MAIN };

    /// One taken piece for each of `count` regions.
    fn taken(count: u32) -> (BestFit, Vec<Piece>) {
        let mut fit = BestFit::new(&Facts::new("test", MemoryKind::Null, 256), None);
        let add = |index| match fit.claim(WANT, Site::New(Area { index, size: 256, address: 0 })) {
            Claim::Ready(piece) => piece,
            other => panic!("{other:?}"),
        };
        let pieces = (0..count).map(add).collect();
        (fit, pieces)
    }

    #[test]
    fn withdrawn_memory_waits_for_the_stream_of_its_list_alone() {
        for (reuse, expected) in
            [(Reuse::SameStream, vec![Stream::new(5)]), (Reuse::Immediate, vec![])]
        {
            let ((mut fit, pieces), mut lists) = (taken(1), FreeLists::new(reuse, false));
            lists.put(&mut fit, &pieces, lists.role(Stream::new(5), false));
            let frees: Vec<_> = lists.gather(&mut fit, 1).into_frees(Destination::Cache).collect();
            assert_eq!((frees.len(), frees[0].bytes, &frees[0].streams), (1, 256, &expected));
        }
    }

    #[test]
    fn a_captures_list_serves_only_that_capture_and_is_never_withdrawn() {
        let ((mut fit, pieces), mut lists) = (taken(2), FreeLists::new(Reuse::SameStream, false));
        let capture = CaptureId::unique();
        lists.put(&mut fit, &pieces, Role::Capture(capture));
        assert!(lists.take(&mut fit, WANT, None).is_none() && lists.gather(&mut fit, 0).is_empty());
        assert!(lists.take(&mut fit, WANT, Some(capture)).is_some());
        assert_eq!((lists.held(), lists.close(&mut fit, Role::Capture(capture)).len()), (256, 1));
        assert_eq!((lists.held(), lists.reuse_now(Role::Spare, &[capture], true)), (0, None));
    }
}

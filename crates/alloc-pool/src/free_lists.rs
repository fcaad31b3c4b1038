//! Which free list serves which stream or capture, and what a list's memory must wait for before
//! it may serve others.

use std::collections::{BTreeMap, HashMap, VecDeque};

use foldhash::fast::FixedState;
use millpond_alloc_core::internal::{Destination, Free};
use millpond_alloc_core::{CaptureId, Fence, Request, Reuse, Stream};

use crate::front::Front;
use crate::growables::Left;
use crate::piece::{List, MAIN, Piece, RegionIndex, SPARE, Sources};
use crate::placement::{EVER, Pick, Placement};

/// How many lists are asked about out of turn.
const RECENT: usize = 4;

/// What a list is for. It outlasts the list's number, which is used again once the list closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Freed blocks, which work that is queued on the stream, if any, may still touch.
    Blocks {
        stream: Option<Stream>,
        long_lived: bool,
    },
    /// What such a list held when a fence was recorded on its stream. That stream may still take
    /// it, but it merges with no later free, so what is left is spare once the fence has passed.
    Fenced {
        stream: Stream,
        long_lived: bool,
    },
    Spare,
    /// Scratch of an open capture, which counts as held: what this graph has freed on one stream
    /// or, with no stream, what earlier graphs of its group have.
    Capture(CaptureId, Option<Stream>),
    Closed,
}

impl Role {
    fn fenced(self) -> Option<Self> {
        let Self::Blocks { stream, long_lived } = self else { return None };
        Some(Self::Fenced { stream: stream?, long_lived })
    }
}

/// The memory of a deferred free.
#[derive(Debug)]
pub(crate) enum Freed {
    /// With the list that they join, unless they go to the device.
    Pieces(Vec<Piece>, Role),
    /// What a growable block has left.
    Pages(Left),
    /// An address range that is empty.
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

/// A list whose stream may have passed its frees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Question {
    pub(crate) stream: Stream,
    /// The fence that the last question left behind.
    pub(crate) fence: Option<Fence>,
    role: Role,
    /// The placement's clock.
    now: u64,
}

impl Question {
    /// The same question, asked again now.
    pub(crate) fn at(self, placement: &impl Placement) -> Self {
        Self { now: placement.clock(), ..self }
    }
}

/// What the device said of it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Answer {
    /// It is idle, and gets no more work.
    Finished,
    Idle,
    /// It is busy, but has passed the former fence, if any. This is the next.
    Fenced(Fence),
    /// It has passed nothing that we know of.
    Unknown,
}

#[derive(Debug)]
pub(crate) struct FreeLists {
    roles: Vec<Role>,
    by_role: HashMap<Role, List, FixedState>,
    closed: Vec<List>,
    /// The stream that was looked up last, and its list.
    last: (Stream, List),
    /// The lists that have a stream, in the order in which they will be asked about.
    queue: VecDeque<Role>,
    /// Those that last needed more than they had, and so are likeliest to hold much. Newest first.
    recent: VecDeque<Role>,
    /// The fence that each [`Role::Fenced`] list waits for, by the role that it came from.
    fences: HashMap<Role, Fence, FixedState>,
    /// The lists of open captures.
    scratch: Vec<List>,
    per_stream: bool,
    /// The first stream that was served, and whether there has been another.
    first: Option<Stream>,
    several: bool,
    /// Whether a long-lived block would pin a shared region. Pages are too small for that to matter.
    separates_long_lived: bool,
}

impl FreeLists {
    pub(crate) fn new(reuse: Reuse, separates_long_lived: bool) -> Self {
        let (roles, by_role, closed, scratch, first, several) = Default::default();
        let (queue, recent, fences) = Default::default();
        let (last, per_stream) = ((Stream::DEFAULT, MAIN), reuse == Reuse::SameStream);
        let mut lists = Self {
            roles,
            by_role,
            closed,
            last,
            queue,
            recent,
            fences,
            scratch,
            per_stream,
            first,
            several,
            separates_long_lived,
        };
        lists.open(lists.role(Stream::DEFAULT, false));
        lists.open(Role::Spare);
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

    /// The list for short-lived blocks of `stream`.
    #[inline]
    pub(crate) fn of(&mut self, stream: Stream) -> List {
        if stream == Stream::DEFAULT {
            return MAIN;
        }
        if self.last.0 != stream {
            self.last = (stream, self.open(self.role(stream, false)));
        }
        self.last.1
    }

    /// The list whose memory a block of `stream` may take. A graph may be launched on any stream,
    /// so it gets nothing that earlier work on this one may touch.
    pub(crate) fn serving(
        &mut self,
        stream: Stream,
        long_lived: bool,
        capture: Option<CaptureId>,
    ) -> List {
        match capture {
            Some(_) if self.per_stream => SPARE,
            _ => self.open(self.role(stream, long_lived)),
        }
    }

    /// The list with this role, which is made if need be.
    pub(crate) fn open(&mut self, role: Role) -> List {
        if let Some(&list) = self.by_role.get(&role) {
            return list;
        }
        let list = self.closed.pop().unwrap_or(self.roles.len() as List);
        self.roles.resize(self.roles.len().max(list as usize + 1), role);
        self.roles[list as usize] = role;
        self.by_role.insert(role, list);
        match role {
            Role::Blocks { stream: Some(_), .. } => self.queue.push_back(role),
            Role::Capture(..) => self.scratch.push(list),
            _ => {}
        }
        list
    }

    /// Closes a list, and returns what it held.
    fn close(&mut self, placement: &mut impl Placement, list: List) -> Vec<Piece> {
        self.by_role.remove(&std::mem::replace(&mut self.roles[list as usize], Role::Closed));
        self.closed.push(list);
        self.last = (Stream::DEFAULT, MAIN);
        placement.empty(list, EVER)
    }

    /// Closes the lists of a capture, and returns what they held.
    pub(crate) fn end_capture(
        &mut self,
        placement: &mut impl Placement,
        capture: CaptureId,
    ) -> Vec<Piece> {
        let is_its = |role| matches!(role, Role::Capture(of, _) if of == capture);
        let lists: Vec<_> =
            self.scratch.extract_if(.., |list| is_its(self.roles[*list as usize])).collect();
        lists.into_iter().flat_map(|list| self.close(placement, list)).collect()
    }

    /// What a request on `stream`, whose blocks go to `list`, may draw on.
    pub(crate) fn sources(
        &mut self,
        stream: Stream,
        list: List,
        capture: Option<CaptureId>,
    ) -> Sources {
        self.several |= self.per_stream && *self.first.get_or_insert(stream) != stream;
        let role = self.roles[list as usize];
        if self.several && role.fenced().is_some() && self.recent.front() != Some(&role) {
            self.recent.retain(|&other| other != role);
            self.recent.truncate(RECENT - 1);
            self.recent.push_front(role);
        }
        let spare = if list == SPARE { Sources::NONE } else { SPARE };
        let cache = [list, self.fenced(list), spare];
        let Some(capture) = capture else { return Sources { near: cache, ..Sources::of(list) } };
        // What a graph takes from the cache is lost to it, so its own scratch goes first.
        let [own, earlier] = [Some(stream), None].map(|on| self.open(Role::Capture(capture, on)));
        Sources { near: [own, earlier, Sources::NONE], far: cache }
    }

    /// Frees pieces that wait for nothing but what their role implies.
    pub(crate) fn put(&mut self, placement: &mut impl Placement, pieces: &[Piece], role: Role) {
        let list = self.open(role);
        pieces.iter().for_each(|piece| _ = placement.put(piece.slot, list));
    }

    /// Gives all spare memory to `list`, if no other stream has ever wanted any. Spare ranges merge
    /// with nothing, so leaving them would fragment the pool.
    pub(crate) fn adopt_spare(&self, placement: &mut impl Placement, list: List) {
        if !self.several && placement.count(SPARE) > 0 {
            self.adopt(placement, list);
        }
    }

    /// Gives `list` all that its stream could borrow.
    pub(crate) fn adopt(&self, placement: &mut impl Placement, list: List) {
        for other in [self.fenced(list), SPARE] {
            placement.empty(other, EVER).iter().for_each(|p| _ = placement.put(p.slot, list));
        }
    }

    fn fenced(&self, list: List) -> List {
        let role = self.roles[list as usize].fenced().filter(|_| !self.fences.is_empty());
        role.and_then(|role| self.by_role.get(&role).copied()).unwrap_or(Sources::NONE)
    }

    /// Whether it has served more than one stream, of those that it must keep apart.
    pub(crate) fn has_several(&self) -> bool {
        self.several
    }

    /// How many turns it takes to ask about every list.
    pub(crate) fn turns(&self) -> usize {
        RECENT + self.queue.len()
    }

    /// The question of this turn, unless it would be about `own`. After the recent lists come those
    /// that have gone longest without one.
    pub(crate) fn ask(
        &mut self,
        placement: &impl Placement,
        own: Option<Stream>,
        turn: usize,
    ) -> Option<Question> {
        let role = if turn < RECENT {
            // Among so few, each has its turn anyway.
            *self.recent.get(turn).filter(|_| self.queue.len() > RECENT)?
        } else {
            self.queue.rotate_left(self.queue.len().min(1));
            *self.queue.back()?
        };
        let (list, fence) = (*self.by_role.get(&role)?, self.fences.get(&role).copied());
        // Other lists are asked about even when they are empty, so that they close.
        let is_moot = list == MAIN && fence.is_none() && placement.count(MAIN) == 0;
        let stream = self.stream(list).filter(|&stream| Some(stream) != own && !is_moot)?;
        Some(Question { stream, fence, role, now: placement.clock() })
    }

    /// Makes spare what the stream has passed. Returns whether the list has closed.
    pub(crate) fn hear(
        &mut self,
        placement: &mut impl Front,
        asked: Question,
        answer: Answer,
    ) -> bool {
        let Question { role, now, .. } = asked;
        // Another thread may have heard of it since.
        let list =
            self.by_role.get(&role).filter(|_| self.fences.get(&role) == asked.fence.as_ref());
        let (Some(&list), Some(fenced)) = (list, role.fenced()) else { return false };
        let (time, fence) = match answer {
            Answer::Finished => (EVER, None),
            Answer::Idle => (now, None),
            Answer::Fenced(fence) if self.several => (now, Some(fence)),
            _ => return false,
        };
        self.fences.remove(&role);
        self.fences.extend(fence.map(|fence| (role, fence)));
        let is_unchanged = placement.clock() == now;
        let mut pieces = placement.empty(list, time);
        let is_done = fence.is_none() && (is_unchanged || time == EVER);
        if is_done {
            placement.note_idle(list);
        }
        // A list that was used since the last question keeps its number, by which a plan knows it.
        let is_unused = time == EVER || is_done && pieces.is_empty();
        let closes = is_unused
            && list != MAIN
            && placement.count(list) == 0
            && self.queue.pop_back_if(|last| *last == role).is_some();
        if closes {
            pieces.extend(self.close(placement, list));
        }
        if let Some(&passed) = self.by_role.get(&fenced) {
            let passed = self.close(placement, passed);
            self.put(placement, &passed, Role::Spare);
        }
        if !pieces.is_empty() {
            self.put(placement, &pieces, if fence.is_some() { fenced } else { Role::Spare });
        }
        closes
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
            lists
                .into_iter()
                .flat_map(|list| placement.empty(list, EVER).into_iter().map(move |p| (p, list))),
        )
    }

    fn by_stream(&self, pieces: impl IntoIterator<Item = (Piece, List)>) -> Withdrawn {
        let mut all = Withdrawn::default();
        for (piece, list) in pieces {
            all.0.entry(self.stream(list)).or_default().push(piece);
        }
        all
    }

    /// The stream whose queued work may still touch the memory of a cached list.
    pub(crate) fn stream(&self, list: List) -> Option<Stream> {
        match self.roles.get(list as usize) {
            Some(&Role::Blocks { stream, .. }) => stream,
            Some(&Role::Fenced { stream, .. }) => Some(stream),
            _ => None,
        }
    }

    /// The open capture whose scratch a list holds.
    pub(crate) fn capture(&self, list: List) -> Option<CaptureId> {
        let Role::Capture(capture, _) = *self.roles.get(list as usize)? else { return None };
        Some(capture)
    }

    pub(crate) fn is_cached(&self, list: List) -> bool {
        !matches!(self.roles.get(list as usize), None | Some(Role::Capture(..) | Role::Closed))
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
    pub(crate) fn held(&self, placement: &impl Placement) -> u64 {
        self.scratch.iter().map(|&list| placement.bytes(list)).sum()
    }
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::{Facts, MemoryKind};

    use super::*;
    use crate::piece::{Area, Want};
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
        lists.put(&mut fit, &pieces, Role::Capture(capture, None));
        let [outside, inside] =
            [None, Some(capture)].map(|on| lists.sources(Stream::DEFAULT, MAIN, on));
        assert!(fit.borrow(WANT, outside).is_none() && lists.gather(&mut fit, 0).is_empty());
        assert!(fit.borrow(WANT, inside).is_some());
        assert_eq!((lists.held(&fit), lists.end_capture(&mut fit, capture).len()), (256, 1));
    }

    #[test]
    fn only_what_was_freed_before_a_question_becomes_spare() {
        let ((mut fit, pieces), mut lists) = (taken(3), FreeLists::new(Reuse::SameStream, false));
        let (stream, own) = (Stream::new(5), Some(Stream::DEFAULT));
        lists.several = true;
        let [first, second] = [1, 2].map(|number| Answer::Fenced(Fence::new(stream, number)));
        let answers = [first, second, Answer::Idle];
        lists.put(&mut fit, &pieces[..1], lists.role(stream, false));
        for (index, answer) in answers.into_iter().enumerate() {
            let asked = (0..lists.turns()).find_map(|turn| lists.ask(&fit, own, turn)).unwrap();
            if index != 1 {
                lists.put(&mut fit, &pieces[1 + index / 2..][..1], lists.role(stream, false));
            }
            assert!(!lists.hear(&mut fit, asked, answer));
            assert_eq!(fit.count(SPARE), index as u64);
        }
    }
}

//! Best fit, with a precomputed place for each request of a repeating step.
//!
//! The plan is never trusted to match the program. Each planned block is counted as *due* at the
//! request before which the plan expects it to be freed, and a request is served from the plan
//! only while nothing is due at it. Requests are taken in order and the plan has passed its check,
//! so no block is still live when its bytes are needed again. Anything else leaves the plan.
#![forbid(unsafe_code)]

mod learn;
mod schedule;
mod steps;

use std::ops::Range;
use std::sync::Arc;

use millpond_alloc_core::{PlanExit, Stats, Stream};
use millpond_alloc_plan::Plan;

use learn::Learner;
pub(crate) use learn::Next;
use schedule::Schedule;
use steps::Former;
pub(crate) use steps::{Start, solve};

use crate::blocks::Blocks;
use crate::front::{Flush, Front, Locked};
use crate::piece::{List, MAIN, Piece, RegionIndex, SPARE, Slot, Sources, Want};
use crate::placement::{BestFit, Claim, EVER, Pick, Placement, Site, Window};

#[derive(Debug, Default)]
pub(crate) struct Planner {
    fit: BestFit,
    /// The one list whose requests are planned.
    list: List,
    on_plan: bool,
    schedule: Schedule,
    /// The memory that the plan holds, while we are on it or taking its regions.
    arenas: Vec<Piece>,
    /// Whether no queued work can touch that memory, but for the places that this step has used.
    is_untouched: bool,
    plan: Option<Arc<Plan>>,
    former: Option<Former>,
    /// The plan's step that is under way, or would be.
    step: usize,
    learner: Learner,
    /// The bytes that this step has asked of other lists.
    elsewhere: u64,
    /// The plan was made ahead. It waits for the first request, and is then taken at any cost.
    given: bool,
    /// A thread is solving a plan or taking its regions.
    starting: bool,
    /// Once a pool has planned, idle pages move before it grows past this. It is not a limit.
    ceiling: Option<u64>,
    /// The most that the pool may reserve before the plan costs more than it saves.
    budget: Option<u64>,
    served: u64,
    last_exit: Option<PlanExit>,
}

impl Planner {
    pub(crate) fn new(fit: BestFit, plan: Option<Plan>) -> Self {
        Self { fit, list: MAIN, given: plan.is_some(), plan: plan.map(Arc::new), ..Self::default() }
    }

    pub(crate) fn plan(&self) -> Option<Arc<Plan>> {
        self.plan.clone()
    }

    /// Makes planned blocks ordinary, and the plan's idle bytes free. Returns whether it had any.
    #[cold]
    fn leave(&mut self, why: PlanExit) -> bool {
        let was_on_plan = std::mem::take(&mut self.on_plan);
        if !was_on_plan && self.arenas.is_empty() {
            return false;
        }
        self.last_exit = Some(why);
        let (blocks, untouched) = (self.fit.planned(), self.untouched());
        for arena in std::mem::take(&mut self.arenas) {
            let before =
                |end| blocks.partition_point(|(p, _)| (p.region, p.offset) < (arena.region, end));
            let inside = &blocks[before(arena.offset)..before(arena.offset + arena.size)];
            self.fit.dissolve(arena.slot, inside.iter().map(|&(piece, _)| piece), self.list);
        }
        for piece in self.fit.take_exactly(&untouched, self.list).unwrap_or_default() {
            self.fit.put(piece.slot, SPARE);
        }
        if was_on_plan && let Some(plan) = &self.plan {
            self.learner.take_over(
                plan,
                plan.step(self.step).start..self.schedule.position(),
                &blocks,
            );
        }
        true
    }

    /// The bytes that other streams could have had, were it not for the plan. In address order.
    fn untouched(&mut self) -> Vec<(RegionIndex, Range<u64>)> {
        let used = self.schedule.bytes_of(0..self.schedule.position());
        let Some(used) = used.filter(|_| std::mem::take(&mut self.is_untouched)) else {
            return Vec::new();
        };
        let mut rest = Vec::new();
        for arena in &self.arenas {
            let (mut from, end) = (arena.offset, arena.offset + arena.size);
            for (_, bytes) in used.iter().filter(|(region, _)| *region == arena.region) {
                rest.push((arena.region, from..bytes.start.min(end)));
                from = from.max(bytes.end);
            }
            rest.push((arena.region, from..end));
        }
        rest.retain(|(_, bytes)| !bytes.is_empty());
        rest.sort_unstable_by_key(|(region, bytes)| (*region, bytes.start));
        rest
    }

    fn held(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.size).sum()
    }
}

impl Front for Planner {
    type Caches = ();

    #[inline(always)]
    fn hit(&mut self, _: Locked<'_, Self>, want: Want, _: Stream) -> Option<Piece> {
        if let Some(piece) = self.follow(want) {
            return Some(piece);
        }
        let slot = self.hit_unplanned(want.size, want.list)?;
        Some(Piece { size: want.size, ..self.fit.piece(slot) })
    }

    fn served(&mut self, piece: Piece, want: Want) {
        if !self.fit.is_planned(piece.slot) {
            self.served_unplanned(piece.slot, want);
        }
    }

    /// A given plan starts with the first request, and serves its list.
    fn missed(&mut self, _: Locked<'_, Self>, list: List) -> bool {
        let starts = self.given && !self.starting;
        if starts {
            (self.list, self.starting) = (list, true);
        }
        starts
    }

    fn flush<'a>(&mut self, _: &'a (), _: &mut Blocks, why: Option<PlanExit>) -> Option<Flush<'a>> {
        self.leave(why?);
        None
    }

    /// It raises the ceiling while that keeps the plan worth having, and else leaves the plan.
    fn relax(&mut self, bytes: u64) -> bool {
        let too_dear = self.on_plan && self.budget.is_some_and(|budget| bytes > budget);
        if !too_dear && self.ceiling.is_some_and(|ceiling| ceiling < bytes) {
            self.ceiling = Some(bytes);
            return true;
        }
        self.leave(PlanExit::MemoryNeeded)
    }

    fn note_idle(&mut self, list: List) {
        self.is_untouched |= self.on_plan && list == self.list;
    }

    fn audit(&mut self, _: Locked<'_, Self>) -> Stats {
        let mut stats = Stats::default();
        (stats.planned, stats.plan_exit) = (self.served, self.last_exit);
        stats
    }

    fn reset(&mut self) {
        (self.ceiling, self.served, self.last_exit) = (None, 0, None);
    }
}

impl Placement for Planner {
    const SPLITS: bool = true;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        self.fit.round(size)
    }

    fn take(&mut self, want: Want) -> Option<Piece> {
        self.follow(want).or_else(|| self.fit.take(want))
    }

    fn borrow(&mut self, want: Want, from: Sources) -> Option<Piece> {
        self.fit.borrow(want, from)
    }

    fn take_at(&mut self, want: Want, at: (RegionIndex, u64), lists: &[List]) -> Option<Piece> {
        self.fit.take_at(want, at, lists)
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, list: List) -> u64 {
        if list == self.list
            && let Some((size, index)) = self.fit.remove_planned(slot)
        {
            self.schedule.freed(index);
            return size;
        }
        self.put_unplanned(slot, list)
    }

    fn piece(&self, slot: Slot) -> Piece {
        self.fit.piece(slot)
    }

    fn claim(&mut self, want: Want, site: Site) -> Claim {
        match self.fit.claim(want, site) {
            // A plan's own regions need no room to spare.
            Claim::Region(_) if self.starting => Claim::Region(want.size),
            Claim::Region(_) => Claim::Region(self.fit.region_size(want, self.held())),
            Claim::Pages(mut window) => {
                window.ceiling = self.ceiling.unwrap_or(window.ceiling);
                Claim::Pages(window)
            }
            claim => claim,
        }
    }

    fn settle(&mut self, window: Window) -> Result<Piece, Option<RegionIndex>> {
        self.fit.settle(window)
    }

    fn withdraw(&mut self, pick: Pick, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)> {
        self.fit.withdraw(pick, from)
    }

    fn empty(&mut self, list: List, time: u64) -> Vec<Piece> {
        if (list, time) == (self.list, EVER) {
            self.leave(PlanExit::MemoryNeeded);
        }
        self.fit.empty(list, time)
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        self.fit.forget(slot)
    }

    fn stop_paging(&mut self) {
        self.fit.stop_paging();
    }

    fn shrink_to_fit(&mut self) -> u64 {
        self.fit.shrink_to_fit()
    }

    fn cap_idle(&mut self, cap: Option<u64>) {
        self.fit.cap_idle(cap);
    }

    #[inline]
    fn is_over_cap(&self) -> bool {
        self.fit.is_over_cap()
    }

    fn clock(&self) -> u64 {
        self.fit.clock()
    }

    fn bytes(&self, list: List) -> u64 {
        self.fit.bytes(list)
    }

    /// Arenas count, so that their list stays open.
    fn count(&self, list: List) -> u64 {
        self.fit.count(list) + if list == self.list { self.arenas.len() as u64 } else { 0 }
    }

    fn pieces(&self) -> Vec<(Piece, Option<List>)> {
        let (mut pieces, blocks) = (self.fit.pieces(), self.fit.planned());
        pieces.retain(|(piece, _)| self.arenas.iter().all(|arena| arena.slot != piece.slot));
        for &arena in &self.arenas {
            let between =
                |offset, end| (Piece { offset, size: end - offset, ..arena }, Some(self.list));
            let (mut from, end) = (arena.offset, arena.offset + arena.size);
            for &(block, _) in &blocks {
                if block.region == arena.region && (from..end).contains(&block.offset) {
                    pieces.extend([between(from, block.offset), (block, None)]);
                    from = block.offset + block.size;
                }
            }
            pieces.push(between(from, end));
        }
        let at_home = |(piece, list)| self.fit.at_home(piece).into_iter().map(move |p| (p, list));
        pieces.into_iter().flat_map(at_home).collect()
    }

    fn verify(&self) -> Result<(), String> {
        let blocks = self.fit.planned();
        let within = |inner: &Piece, outer: &Piece| {
            inner.region == outer.region
                && inner.offset >= outer.offset
                && inner.offset + inner.size <= outer.offset + outer.size
        };
        let apart = blocks
            .is_sorted_by(|(a, _), (b, _)| (a.region, a.offset + a.size) <= (b.region, b.offset));
        if !apart || !blocks.iter().all(|(p, _)| self.arenas.iter().any(|arena| within(p, arena))) {
            return Err("planned blocks overlap, or lie outside the plan's memory".into());
        }
        self.fit.verify()
    }
}

impl Planner {
    /// Serves a request from the plan, or leaves the plan if it was not expected.
    #[inline(always)]
    fn follow(&mut self, want: Want) -> Option<Piece> {
        if !self.on_plan || want.list != self.list {
            return None;
        }
        match self.schedule.next(want) {
            Ok(Some((region, offset, index))) => {
                self.served += 1;
                return Some(self.fit.add_planned(region, offset, want.size, index));
            }
            Ok(None) => {}
            Err(why) => drop(self.leave(why)),
        }
        None
    }

    /// Out of line, and with arguments that fit in registers, so that following the plan needs few.
    #[inline(never)]
    fn hit_unplanned(&mut self, size: u64, list: List) -> Option<Slot> {
        let want = Want { size, align: 1, list };
        let slot = self.fit.cut(size, list)?.slot;
        self.served_unplanned(slot, want);
        Some(slot)
    }

    #[inline(always)]
    fn served_unplanned(&mut self, slot: Slot, want: Want) {
        if self.on_plan
            && want.list == self.list
            && let Err(why) = self.schedule.skip()
        {
            self.leave(why);
        }
        self.learner.vote(want.list);
        if want.list != self.list {
            self.elsewhere = self.elsewhere.saturating_add(want.size);
        }
        // With no plan to widen, only the last two steps of a rest could go into one.
        if want.list == self.list
            && !self.on_plan
            && (self.learner.is_awake() || self.plan.is_some())
        {
            self.learner.allocated(slot, Want { align: want.align.max(self.fit.round(1)), ..want });
        }
    }

    #[inline(never)]
    fn put_unplanned(&mut self, slot: Slot, list: List) -> u64 {
        if self.fit.is_planned(slot) {
            self.leave(PlanExit::OtherUse);
        }
        self.learner.freed(slot);
        self.fit.put(slot, list)
    }
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::{Facts, MemoryKind};

    use super::*;
    use crate::piece::Area;

    const WANT: Want = Want { size: 1024, align: 1, list: MAIN };

    fn serve(planner: &mut Planner) -> Piece {
        let piece = planner.take(WANT).unwrap();
        planner.served(piece, WANT);
        piece
    }

    #[test]
    fn two_like_steps_make_a_plan_and_a_late_free_ends_it() {
        let facts = Facts::new("test", MemoryKind::Null, 256);
        let mut planner = Planner::new(BestFit::new(&facts, None), None);
        let area = Area { index: 0, size: 4096, address: 0 };
        let Claim::Ready(first) = planner.claim(WANT, Site::New(area)) else { panic!() };
        planner.put(first.slot, MAIN);
        let mut step = || {
            for _ in 0..2 {
                let piece = serve(&mut planner);
                planner.put(piece.slot, MAIN);
            }
            planner.end_step(&Stats::default())
        };
        let (Next::Nothing, Next::Solve(step)) = (step(), step()) else { panic!("no plan") };
        planner.replace_plan(solve(&step, &facts));
        let Start::Needs(wants) = planner.prepare(&Stats::default(), false, true) else { panic!() };
        let arena = planner.take(wants[0]).unwrap();
        planner.add_arena(arena);
        assert!(planner.start(true) && planner.conclude(true));

        let [kept, next] = [(); 2].map(|()| serve(&mut planner));
        assert_eq!((planner.served, planner.last_exit), (1, Some(PlanExit::LateFree)));
        assert_ne!(kept.offset, next.offset);
        assert_eq!(planner.verify(), Ok(()));
    }
}

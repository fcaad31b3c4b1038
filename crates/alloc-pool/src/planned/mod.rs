//! Best fit, with a precomputed place for each request of a repeating step.
//!
//! The plan is never trusted to match the program. Each planned block is counted as *due* at the
//! request before which the plan expects it to be freed, and a request is served from the plan
//! only while nothing is due at it. Requests are taken in order and the plan has passed its check,
//! so no block is still live when its bytes are needed again. Anything else leaves the plan.
#![forbid(unsafe_code)]

mod course;
mod learn;

use std::sync::Arc;

use millpond_alloc_core::PlanExit;
use millpond_alloc_plan::Plan;

use course::Course;
use learn::Learner;
pub(crate) use learn::{Former, Next};

use crate::best_fit::{BestFit, Ranges};
use crate::placement::{Area, Lane, Piece, Placement, RegionIndex, Slot, Survey, Want};

#[derive(Debug)]
pub(crate) struct Planned {
    fit: BestFit,
    /// The one lane whose requests are planned.
    lane: Lane,
    on_plan: bool,
    course: Course,
    /// The memory that the plan holds, while we are on it or taking its regions.
    hosts: Vec<Piece>,
    plan: Option<Arc<Plan>>,
    /// The plan's step that is under way, or would be.
    step: usize,
    learner: Learner,
    /// A plan that was given to us waits for the first request.
    unstarted: bool,
    /// Regions are being taken for a plan, and need no room to spare.
    pub(crate) arming: bool,
    /// The most that the pool may reserve before the plan costs more than it saves.
    pub(crate) budget: u64,
    pub(crate) served: u64,
    pub(crate) last_exit: Option<PlanExit>,
}

impl Planned {
    pub(crate) fn new(fit: BestFit, plan: Option<Plan>) -> Self {
        Self {
            fit,
            lane: 0,
            on_plan: false,
            course: Course::default(),
            hosts: Vec::new(),
            unstarted: plan.is_some(),
            plan: plan.map(Arc::new),
            step: 0,
            learner: Learner::default(),
            arming: false,
            budget: u64::MAX,
            served: 0,
            last_exit: None,
        }
    }

    pub(crate) fn lane(&self) -> Lane {
        self.lane
    }

    pub(crate) fn is_on_plan(&self) -> bool {
        self.on_plan
    }

    pub(crate) fn plan(&self) -> Option<Arc<Plan>> {
        self.plan.clone()
    }

    /// Whether a given plan should start now, with the requests of `lane`. True only once.
    pub(crate) fn starts_with(&mut self, lane: Lane) -> bool {
        if self.unstarted {
            self.lane = lane;
        }
        std::mem::take(&mut self.unstarted)
    }

    /// Keeps a taken piece for the plan's next region. [`leave`](Self::leave) frees them all.
    pub(crate) fn add_host(&mut self, host: Piece) {
        self.hosts.push(host);
    }

    pub(crate) fn host_count(&self) -> usize {
        self.hosts.len()
    }

    /// Goes on the plan in new memory, once each of its regions has a host.
    pub(crate) fn arm(&mut self, plan: &Plan) {
        let hosts = std::mem::take(&mut self.hosts);
        self.course = Course::new(plan, &hosts);
        self.resume(plan, hosts);
    }

    /// Goes back on the plan where it was, if all the bytes that it still needs are free.
    pub(crate) fn rearm(&mut self, plan: &Plan) -> bool {
        let start = plan.step(self.step).start;
        // A region may have gone, and left its index to one at another address.
        let aligned = |(region, offset, align)| self.fit.ranges.is_aligned(region, offset, align);
        if !self.course.places_from(start).all(aligned) {
            return false;
        }
        let needed = self.course.bytes_from(start);
        let hosts = needed.and_then(|needed| self.fit.ranges.take_exactly(&needed, self.lane));
        hosts.map(|hosts| self.resume(plan, hosts)).is_some()
    }

    fn resume(&mut self, plan: &Plan, hosts: Vec<Piece>) {
        self.course.restart(plan.step(self.step));
        self.learner.discard_step();
        (self.hosts, self.on_plan) = (hosts, true);
    }

    /// Makes planned blocks ordinary, and the plan's idle bytes free. Returns whether it had any.
    #[cold]
    pub(crate) fn leave(&mut self, why: PlanExit) -> bool {
        let was_on_plan = std::mem::take(&mut self.on_plan);
        if !was_on_plan && self.hosts.is_empty() {
            return false;
        }
        self.last_exit = Some(why);
        let lodgers = self.fit.ranges.lodgers();
        for host in std::mem::take(&mut self.hosts) {
            let before =
                |end| lodgers.partition_point(|(p, _)| (p.region, p.offset) < (host.region, end));
            let inside = &lodgers[before(host.offset)..before(host.offset + host.size)];
            self.fit.ranges.dissolve(host.slot, inside.iter().map(|&(piece, _)| piece), self.lane);
        }
        if was_on_plan && let Some(plan) = &self.plan {
            self.learner.take_over(
                plan,
                plan.step(self.step).start..self.course.position(),
                &lodgers,
            );
        }
        true
    }

    fn held(&self) -> u64 {
        self.hosts.iter().map(|host| host.size).sum()
    }
}

impl Placement for Planned {
    const SPLITS: bool = true;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        self.fit.round(size)
    }

    fn take(&mut self, want: Want) -> Option<Piece> {
        self.follow(want).or_else(|| self.fit.take(want))
    }

    fn served(&mut self, piece: Piece, want: Want) {
        if !self.fit.ranges.is_lodger(piece.slot) {
            self.served_unplanned(piece.slot, want);
        }
    }

    #[inline(always)]
    fn hit(&mut self, want: Want) -> Option<Piece> {
        if let Some(piece) = self.follow(want) {
            return Some(piece);
        }
        let slot = self.hit_unplanned(want.size, want.align, want.lane)?;
        Some(Piece { size: want.size, ..self.fit.ranges.piece(slot) })
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, lane: Lane) -> u64 {
        if lane == self.lane
            && let Some((size, index)) = self.fit.ranges.dislodge(slot)
        {
            self.course.freed(index);
            return size;
        }
        self.put_unplanned(slot, lane)
    }

    fn piece(&self, slot: Slot) -> Piece {
        self.fit.piece(slot)
    }

    fn region_size(&self, need: u64, reserved: u64, regions: u64) -> u64 {
        if self.arming { need } else { self.fit.region_size(need, reserved - self.held(), regions) }
    }

    fn add_region(&mut self, area: Area, want: Want) -> Piece {
        self.fit.add_region(area, want)
    }

    fn withdraw_idle(&mut self, bytes: u64, from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)> {
        self.fit.withdraw_idle(bytes, from)
    }

    fn withdraw_lane(&mut self, lane: Lane) -> Vec<Piece> {
        if lane == self.lane {
            self.leave(PlanExit::MemoryNeeded);
        }
        self.fit.withdraw_lane(lane)
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        self.fit.forget(slot)
    }

    fn count_idle(&mut self, count: bool) {
        self.fit.count_idle(count);
    }

    #[inline]
    fn idle(&self) -> u64 {
        self.fit.idle()
    }

    fn free_pieces(&self, lane: Lane) -> u64 {
        self.fit.free_pieces(lane)
    }

    fn pieces(&self) -> Vec<(Piece, Option<Lane>)> {
        let (mut pieces, lodgers) = (self.fit.pieces(), self.fit.ranges.lodgers());
        pieces.retain(|(piece, _)| !self.hosts.contains(piece));
        for &host in &self.hosts {
            let between =
                |offset, end| (Piece { offset, size: end - offset, ..host }, Some(self.lane));
            let (mut from, end) = (host.offset, host.offset + host.size);
            for &(lodger, _) in &lodgers {
                if lodger.region == host.region && (from..end).contains(&lodger.offset) {
                    pieces.extend([between(from, lodger.offset), (lodger, None)]);
                    from = lodger.offset + lodger.size;
                }
            }
            pieces.push(between(from, end));
        }
        pieces
    }

    fn survey(&self, lane: Lane) -> Survey {
        let mut survey = self.fit.survey(lane);
        if lane == self.lane {
            let lodged: u64 = self.fit.ranges.lodgers().iter().map(|(piece, _)| piece.size).sum();
            survey.bytes += self.held() - lodged;
        }
        survey
    }

    fn ranges(&mut self) -> Option<&mut Ranges> {
        self.fit.ranges()
    }

    fn planned(&mut self) -> Option<&mut Planned> {
        Some(self)
    }

    fn verify(&self) -> Result<u64, String> {
        let lodgers = self.fit.ranges.lodgers();
        let within = |inner: &Piece, outer: &Piece| {
            inner.region == outer.region
                && inner.offset >= outer.offset
                && inner.offset + inner.size <= outer.offset + outer.size
        };
        let apart = lodgers
            .is_sorted_by(|(a, _), (b, _)| (a.region, a.offset + a.size) <= (b.region, b.offset));
        if !apart || !lodgers.iter().all(|(p, _)| self.hosts.iter().any(|host| within(p, host))) {
            return Err("planned blocks overlap, or lie outside the plan's memory".into());
        }
        self.fit.verify()
    }
}

impl Planned {
    /// Serves a request from the plan, or leaves the plan if it was not expected.
    #[inline(always)]
    fn follow(&mut self, want: Want) -> Option<Piece> {
        if !self.on_plan || want.lane != self.lane {
            return None;
        }
        match self.course.next(want) {
            Ok(Some((region, offset, index))) => {
                self.served += 1;
                return Some(self.fit.ranges.lodge(region, offset, want.size, index));
            }
            Ok(None) => {}
            Err(why) => drop(self.leave(why)),
        }
        None
    }

    /// Out of line, and with arguments that fit in registers, so that following the plan needs few.
    #[inline(never)]
    fn hit_unplanned(&mut self, size: u64, align: u64, lane: Lane) -> Option<Slot> {
        let want = Want { size, align, lane };
        let slot = self.fit.hit(want)?.slot;
        self.served_unplanned(slot, want);
        Some(slot)
    }

    #[inline(always)]
    fn served_unplanned(&mut self, slot: Slot, want: Want) {
        if self.on_plan
            && want.lane == self.lane
            && let Err(why) = self.course.skip()
        {
            self.leave(why);
        }
        self.learner.vote(want.lane);
        if want.lane == self.lane && self.is_recording() {
            self.learner.allocated(slot, want);
        }
    }

    #[inline(never)]
    fn put_unplanned(&mut self, slot: Slot, lane: Lane) -> u64 {
        if self.fit.ranges.is_lodger(slot) {
            self.leave(PlanExit::OtherUse);
        }
        self.learner.freed(slot);
        self.fit.put(slot, lane)
    }
}

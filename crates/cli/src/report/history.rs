//! What a trace says by itself, whatever the pool: each block's life, the peak and the failures.
//!
//! Events count from 1. Blocks that are older than the recording are all born at event 1.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use millpond::trace::{Demand, Event, Trace};

use super::curve::Curve;
use super::growth::{Growth, GrowthWatch, Leak};

/// Where blocks are allocated. Either text may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Site<'a> {
    /// The one line to blame.
    pub(super) label: &'a str,
    /// A frame on each line, innermost first.
    pub(super) stack: &'a str,
}

impl<'a> Site<'a> {
    /// A label stands in for a missing stack, and may have several lines.
    pub(super) fn of(Demand { label, stack, .. }: Demand<'a>) -> Self {
        let first = label.or(stack).and_then(|text| text.lines().next());
        Self { label: first.unwrap_or_default(), stack: stack.or(label).unwrap_or_default() }
    }
}

/// A block is live from event `born` until just before event `died`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Life {
    pub(super) born: u64,
    pub(super) died: u64,
    pub(super) size: u64,
    pub(super) site: usize,
}

impl Life {
    pub(super) fn is_live_at(&self, event: u64) -> bool {
        (self.born..self.died).contains(&event)
    }
}

/// A request, and the state of things just before it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moment {
    pub(super) event: u64,
    pub(super) size: u64,
    pub(super) site: usize,
    pub(super) live: u64,
    /// The most that could be reserved, if the file tells.
    pub(super) limit: Option<u64>,
    pub(super) failed: bool,
}

impl Moment {
    /// The bytes that are live if the request succeeds.
    pub(super) fn need(&self) -> u64 {
        self.live.saturating_add(self.size)
    }
}

/// The bytes that the recorded allocator could not have handed out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Busy {
    live: u64,
    pub(super) waiting: u64,
    pub(super) in_graphs: u64,
}

impl Busy {
    pub(super) fn sum(&self) -> u64 {
        self.live.saturating_add(self.waiting).saturating_add(self.in_graphs)
    }
}

/// Blocks that have something in common.
#[derive(Debug)]
pub(super) struct Group<K> {
    pub(super) key: K,
    pub(super) blocks: u64,
    pub(super) bytes: u64,
}

/// Follows one of the recorded allocator's figures.
struct Level<'a> {
    ahead: &'a [(u64, u64)],
    now: u64,
}

impl Level<'_> {
    /// Goes on to the end of an event of the trace, and returns the most on the way.
    fn reach(&mut self, event: u64) -> u64 {
        let mut most = self.now;
        while let [(after, bytes), rest @ ..] = self.ahead
            && *after <= event
        {
            (self.ahead, self.now, most) = (rest, *bytes, most.max(*bytes));
        }
        most
    }
}

#[derive(Debug, Default)]
pub(super) struct History<'a> {
    pub(super) events: u64,
    /// How many of the trace's events are folded into the first.
    folded: u64,
    /// The bytes that were live when the recording began.
    pub(super) at_start: u64,
    pub(super) is_one_moment: bool,
    pub(super) sites: Vec<Site<'a>>,
    /// For each site, the first that has its stack.
    pub(super) same_stack: Vec<usize>,
    /// One for each allocation, in order.
    pub(super) lives: Vec<Life>,
    pub(super) live: Curve,
    pub(super) reserved: Curve,
    /// The number of events at the end of each step.
    pub(super) steps: Vec<u64>,
    pub(super) working_steps: u64,
    /// The first request that needs the most, failed or not.
    pub(super) peak: Moment,
    pub(super) busiest: Busy,
    pub(super) failures: Vec<Moment>,
    /// Each change of the recorded limit, after so many events.
    pub(super) limits: Vec<(u64, Option<u64>)>,
    /// `None` if there are too few steps to tell.
    pub(super) growth: Option<Vec<Growth>>,
    pub(super) leak: Option<Leak>,
}

impl<'a> History<'a> {
    pub(super) fn new(trace: &'a Trace, devices: usize) -> Self {
        let recorded = trace.recorded();
        let folded = recorded.earlier.saturating_sub(1);
        let events = trace.event_count() - folded;
        let [live, reserved] = [(); 2].map(|()| Curve::new(events, devices));
        let is_one_moment = recorded.earlier > 0;
        let mut history = Self { events, folded, live, reserved, is_one_moment, ..Self::default() };
        let [mut reserved, mut waiting, mut in_graphs] =
            [&recorded.reserved, &recorded.waiting, &recorded.in_graphs]
                .map(|ahead| Level { ahead, now: 0 });
        let (mut site_indices, mut stack_indices) = (HashMap::new(), HashMap::new());
        let mut life_of_id = HashMap::new();
        history.working_steps = working_steps(trace);
        let mut growth = GrowthWatch::new(history.working_steps);
        let (mut count, mut live) = (0, 0);

        for entry in trace.events() {
            let is_event = matches!(
                entry,
                Event::Alloc { .. } | Event::Fail(_) | Event::Free { .. } | Event::Use { .. }
            );
            count += u64::from(is_event);
            let event = history.moment(count);
            match entry {
                // It passed on a retry.
                Event::Fail(demand) if demand.size == 0 => {}
                Event::Alloc { demand, .. } | Event::Fail(demand) => {
                    // A trace has one copy of each text, and a stack is slow to hash.
                    let key = [demand.label, demand.stack].map(|text| text.map(str::as_ptr));
                    let site = *site_indices.entry(key).or_insert_with(|| {
                        let (site, index) = (Site::of(demand), history.sites.len());
                        history
                            .same_stack
                            .push(*stack_indices.entry(site.stack.as_ptr()).or_insert(index));
                        history.sites.push(site);
                        history.sites.len() - 1
                    });
                    let (size, failed) = (demand.size, matches!(entry, Event::Fail(_)));
                    let room = recorded.room.binary_search_by_key(&count, |&(event, _)| event);
                    let room = room.ok().map(|at| recorded.room[at].1);
                    let limit = history.limits.last().and_then(|&(_, limit)| limit).or(room);
                    history.note_request(Moment { event, size, site, live, limit, failed });
                    history.is_one_moment &= count <= recorded.earlier;
                    if let Event::Alloc { id, .. } = entry {
                        life_of_id.insert(id, history.lives.len());
                        history.lives.push(Life { born: event, died: events + 1, size, site });
                        live += size;
                        *growth.live_mut(site) += size;
                    }
                }
                Event::Free { id, .. } => {
                    if let Some(index) = life_of_id.remove(&id) {
                        let life = &mut history.lives[index];
                        life.died = event;
                        live -= life.size;
                        *growth.live_mut(life.site) -= life.size;
                    }
                }
                Event::Step => {
                    history.steps.push(event);
                    if history.steps.len() as u64 <= history.working_steps {
                        growth.end_step(live);
                    }
                }
                Event::Limit(limit) => history.limits.push((event, limit)),
                _ => {}
            }
            if count <= recorded.earlier {
                history.at_start = live;
                history.reserved.note(event, recorded.reserved.first().map_or(0, |first| first.1));
            } else {
                // What an allocator reserves after one event is for the next.
                history.reserved.note(event, reserved.reach(count - 1));
            }
            history.live.note(event, live);
            waiting.reach(count);
            in_graphs.reach(count);
            let busy = Busy { live, waiting: waiting.now, in_graphs: in_graphs.now };
            if busy.sum() > history.busiest.sum() {
                history.busiest = busy;
            }
        }
        history.growth = growth
            .sites_that_grow(&history.lives, &history.steps[..history.working_steps as usize]);
        history.leak = growth.leak();
        history
    }

    /// Our number for one of the trace's events.
    pub(super) fn moment(&self, event: u64) -> u64 {
        event.saturating_sub(self.folded).max(event.min(1))
    }

    fn note_request(&mut self, moment: Moment) {
        if moment.need() > self.peak.need() {
            self.peak = moment;
        }
        self.failures.extend(moment.failed.then_some(moment));
    }

    /// Each distinct one.
    pub(super) fn stacks(&self) -> impl Iterator<Item = &'a str> {
        let firsts = self.same_stack.iter().enumerate().filter(|&(index, &first)| index == first);
        firsts.map(|(index, _)| self.sites[index].stack)
    }

    /// The line that holds the most at the peak, and whether blocks with no line hold more.
    pub(super) fn largest_line(&self) -> Option<(Group<&'a str>, bool)> {
        let groups = self.groups_at(self.peak.event, |life| self.sites[life.site].label);
        let mut groups = groups.into_iter().enumerate();
        let found = groups.find(|(_, group)| !group.key.is_empty() && !group.key.starts_with('('));
        found.map(|(rank, group)| (group, rank > 0))
    }

    /// The recorded limit that an event ran under.
    pub(super) fn limit_at(&self, event: u64) -> Option<u64> {
        let changes = self.limits.partition_point(|&(after, _)| after < event);
        self.limits[..changes].last()?.1
    }

    /// The blocks that are live at an event, and a request that failed there, with the most bytes first.
    pub(super) fn groups_at<K: Copy + Ord + Hash>(
        &self,
        event: u64,
        key: impl Fn(&Life) -> K,
    ) -> Vec<Group<K>> {
        let failed = self.failures.iter().filter(|failure| failure.event == event);
        let failed = failed.map(|&Moment { size, site, .. }| Life {
            born: event,
            died: event + 1,
            size,
            site,
        });
        let mut groups = HashMap::new();
        for life in self.lives.iter().copied().filter(|life| life.is_live_at(event)).chain(failed) {
            let key = key(&life);
            let group = groups.entry(key).or_insert(Group { key, blocks: 0, bytes: 0 });
            group.blocks += 1;
            group.bytes = group.bytes.saturating_add(life.size);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_unstable_by_key(|group| (Reverse(group.bytes), group.key));
        groups
    }
}

/// The steps up to the last that allocates. Later ones are a job's end, or marks that had no time.
fn working_steps(trace: &Trace) -> u64 {
    let (mut steps, mut working) = (0, 0);
    for event in trace.events() {
        match event {
            Event::Step => steps += 1,
            Event::Alloc { .. } => working = steps + 1,
            _ => {}
        }
    }
    working.min(steps)
}

//! What a trace says by itself, whatever the pool: each block's life, the peak and the failures.

use std::cmp::Reverse;
use std::collections::HashMap;

use millpond::trace::{Event, Trace};

use super::curve::Curve;
use super::growth::{Growth, GrowthWatch};

/// The index of the label that blocks without one share.
pub(super) const NO_LABEL: usize = 0;

/// A block is live from event `born` until just before event `died`. Events count from 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Life {
    pub(super) born: u64,
    pub(super) died: u64,
    pub(super) size: u64,
    pub(super) label: usize,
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
    pub(super) label: usize,
    pub(super) live: u64,
    pub(super) limit: Option<u64>,
    pub(super) failed: bool,
}

impl Moment {
    /// The bytes that are live if the request succeeds.
    pub(super) fn need(&self) -> u64 {
        self.live.saturating_add(self.size)
    }
}

/// Blocks that have something in common.
#[derive(Debug)]
pub(super) struct Group<K> {
    pub(super) key: K,
    pub(super) blocks: u64,
    pub(super) bytes: u64,
}

#[derive(Debug)]
pub(super) struct History<'a> {
    pub(super) events: u64,
    pub(super) labels: Vec<&'a str>,
    /// One for each allocation, in order.
    pub(super) lives: Vec<Life>,
    pub(super) live: Curve,
    /// The number of events at the end of each step.
    pub(super) steps: Vec<u64>,
    /// The first request that needs the most, failed or not.
    pub(super) peak: Moment,
    pub(super) first_failure: Option<Moment>,
    pub(super) failures: u64,
    /// Each change of the recorded limit, after so many events.
    pub(super) limits: Vec<(u64, Option<u64>)>,
    pub(super) growth: Option<Vec<Growth>>,
}

impl<'a> History<'a> {
    pub(super) fn new(trace: &'a Trace) -> Self {
        let mut history = Self {
            events: trace.event_count(),
            labels: vec![""],
            lives: Vec::new(),
            live: Curve::new(trace.event_count()),
            steps: Vec::new(),
            peak: Moment::default(),
            first_failure: None,
            failures: 0,
            limits: Vec::new(),
            growth: None,
        };
        let mut label_indices = HashMap::from([("", NO_LABEL)]);
        let mut life_of_id = HashMap::new();
        let mut growth = GrowthWatch::new(trace.step_count());
        let (mut event, mut live) = (0, 0);

        for entry in trace.events() {
            let mut refused = 0;
            match entry {
                Event::Alloc { demand, .. } | Event::Fail(demand) => {
                    event += 1;
                    let text = demand.label.unwrap_or_default();
                    let label = *label_indices.entry(text).or_insert_with(|| {
                        history.labels.push(text);
                        history.labels.len() - 1
                    });
                    let (size, failed) = (demand.size, matches!(entry, Event::Fail(_)));
                    let limit = history.limits.last().and_then(|&(_, limit)| limit);
                    history.note_request(Moment { event, size, label, live, limit, failed });
                    if let Event::Alloc { id, .. } = entry {
                        life_of_id.insert(id, history.lives.len());
                        history.lives.push(Life {
                            born: event,
                            died: history.events + 1,
                            size,
                            label,
                        });
                        live += size;
                        *growth.live_mut(label) += size;
                    } else {
                        refused = size;
                    }
                }
                Event::Free { id, .. } => {
                    event += 1;
                    if let Some(index) = life_of_id.remove(&id) {
                        let life = &mut history.lives[index];
                        life.died = event;
                        live -= life.size;
                        *growth.live_mut(life.label) -= life.size;
                    }
                }
                Event::Use { .. } => event += 1,
                Event::Step => {
                    history.steps.push(event);
                    growth.end_step();
                }
                Event::Limit(limit) => history.limits.push((event, limit)),
                _ => {}
            }
            history.live.note(event, live.saturating_add(refused));
        }
        history.growth = growth.finish(&history.lives, &history.steps);
        history
    }

    fn note_request(&mut self, moment: Moment) {
        if moment.need() > self.peak.need() {
            self.peak = moment;
        }
        if moment.failed {
            self.failures += 1;
            self.first_failure.get_or_insert(moment);
        }
    }

    /// The recorded limit that an event ran under.
    pub(super) fn limit_at(&self, event: u64) -> Option<u64> {
        let changes = self.limits.partition_point(|&(after, _)| after < event);
        self.limits[..changes].last()?.1
    }

    /// The blocks that are live at an event, grouped, with the most bytes first.
    pub(super) fn groups_at<K: Copy + Ord + std::hash::Hash>(
        &self,
        event: u64,
        key: impl Fn(&Life) -> K,
    ) -> Vec<Group<K>> {
        let mut groups = HashMap::new();
        for life in self.lives.iter().filter(|life| life.is_live_at(event)) {
            let key = key(life);
            let group = groups.entry(key).or_insert(Group { key, blocks: 0, bytes: 0 });
            group.blocks += 1;
            group.bytes += life.size;
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_unstable_by_key(|group| (Reverse(group.bytes), group.key));
        groups
    }
}

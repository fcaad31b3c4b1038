//! All that is known of one device, and its form as JSON.

use anyhow::Result;
use millpond::Policy;
use millpond::trace::{ReplayError, Trace};
use serde::Serialize;

use super::caveats;
use super::history::{Group, History};
use super::kinds::Kind;
use super::pools::{self, Replays};

#[derive(Debug)]
pub(super) struct Findings<'a> {
    pub(super) trace: &'a Trace,
    pub(super) history: History<'a>,
    pub(super) replays: Replays,
    /// Of each site.
    pub(super) kinds: Vec<Kind>,
    /// The failed requests that passed on a retry.
    pub(super) retried: Vec<u64>,
    /// What waited for streams or was kept for graphs. A replay knows nothing of it, and needs that much more.
    pub(super) held: u64,
    /// The user's, which stands in for those in the trace.
    pub(super) limit: Option<u64>,
    /// Under that limit or those: where the default pool stops, if it does.
    pub(super) under_limit: Option<Result<(), ReplayError>>,
}

/// Blocks with one whole stack, or the change in them.
#[derive(Debug, Serialize)]
pub(super) struct StackLine<'a, N> {
    pub(super) bytes: N,
    pub(super) blocks: N,
    pub(super) stack: Vec<&'a str>,
}

#[derive(Debug, Serialize)]
struct Line<'a> {
    device: Option<&'a str>,
    needs: u64,
    recorded_reserved: Option<u64>,
    lost: Option<u64>,
    waiting: u64,
    in_graphs: u64,
    default_reserved: Option<u64>,
    smallest_limit: Option<u64>,
    failed_request: Option<u64>,
    growth_per_step: u64,
    caveats: Vec<String>,
    at_peak: Vec<StackLine<'a, u64>>,
}

impl<'a> Findings<'a> {
    /// Only a page compares pools. Its curves share their room with those of the other `devices`.
    pub(super) fn new(
        trace: &'a mut Trace,
        limit: Option<u64>,
        for_page: bool,
        devices: usize,
    ) -> Result<Self> {
        let retried = trace.forget_retried_failures();
        let history = History::new(trace, devices);
        let policies = if for_page { &Policy::all()[..] } else { &[Policy::BestFit] };
        let replays = Replays::new(trace, &history, policies)?;
        let has_limit = limit.is_some() || history.limits.iter().any(|(_, limit)| limit.is_some());
        let held = history.busiest.sum() - trace.peak_live();
        let rest = limit.map(|limit| limit.saturating_sub(held));
        let under_limit = has_limit.then(|| pools::under(trace, rest)).transpose()?;
        let kinds = Kind::of_sites(&history);
        Ok(Self { trace, history, replays, kinds, retried, held, limit, under_limit })
    }

    pub(super) fn device(&self) -> Option<&'a str> {
        self.trace.recorded().device.as_deref()
    }

    pub(super) fn need(&self) -> u64 {
        self.history.peak.need().saturating_add(self.held)
    }

    /// What millpond would reserve with default settings.
    pub(super) fn ours(&self) -> Option<u64> {
        Some(self.replays.default_reserved()?.saturating_add(self.held))
    }

    pub(super) fn smallest_limit(&self) -> Option<u64> {
        Some(self.replays.smallest_limit?.saturating_add(self.held))
    }

    /// What the recorded allocator reserved beyond all that was in use at once.
    pub(super) fn lost(&self) -> Option<u64> {
        Some(self.trace.recorded_reserved()?.saturating_sub(self.history.busiest.sum()))
    }

    pub(super) fn json(&self) -> serde_json::Result<String> {
        let history = &self.history;
        let groups = history.groups_at(history.peak.event, |life| history.same_stack[life.site]);
        let line = |Group { key, blocks, bytes }: Group<usize>| StackLine {
            bytes,
            blocks,
            stack: history.sites[key].stack.lines().collect(),
        };
        serde_json::to_string(&Line {
            device: self.device(),
            needs: history.peak.need(),
            recorded_reserved: self.trace.recorded_reserved(),
            lost: self.lost(),
            waiting: history.busiest.waiting,
            in_graphs: history.busiest.in_graphs,
            default_reserved: self.replays.default_reserved(),
            smallest_limit: self.smallest_limit(),
            failed_request: history.failures.first().map(|failure| failure.size),
            growth_per_step: history.leak.as_ref().map_or(0, |leak| leak.per_step),
            caveats: self.trace.warnings().iter().cloned().chain(caveats::of(self)).collect(),
            at_peak: groups.into_iter().map(line).collect(),
        })
    }
}

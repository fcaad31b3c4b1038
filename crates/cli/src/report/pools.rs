//! The replays behind a report: each pool left to itself, and best fit under tight limits.

use anyhow::Result;
use millpond::trace::{Meter, Replay, ReplayError, Trace};
use millpond::{NullDevice, Policy, Pool};

use super::curve::Curve;
use crate::progress::Progress;

/// The page size of the `null` device, and so the step between limits that are worth trying.
pub(super) const PAGE: u64 = 2 << 20;

/// Overrides the limits in a trace with one that bounds nothing.
const NO_LIMIT: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Run {
    pub(super) policy: Policy,
    pub(super) reserved: Curve,
    /// Device calls, or where the pool ran out of memory.
    pub(super) outcome: Result<u64, ReplayError>,
}

#[derive(Debug)]
pub(super) struct Replays {
    /// Each pool that was asked for, with no limit.
    pub(super) unlimited: Vec<Run>,
    /// Where best fit put each allocation with no limit: region and offset.
    pub(super) places: Vec<Option<(u64, u64)>>,
    /// The smallest limit under which best fit finishes, and that run.
    pub(super) tightest: Option<(u64, Run)>,
}

impl Replays {
    /// No limit under `need` can be enough.
    pub(super) fn new(trace: &Trace, need: u64, policies: &[Policy]) -> Result<Self> {
        let mut replays = Self { unlimited: Vec::new(), places: Vec::new(), tightest: None };
        for &policy in policies {
            let mut replay = Replay::new(trace).limit(NO_LIMIT);
            if policy == Policy::BestFit {
                replay = replay.on_placement(|placement| replays.places.push(placement.at));
            }
            let run = measure(trace, policy, replay)?;
            if policy == Policy::BestFit && run.outcome.is_ok() {
                replays.tightest = tightest(trace, need, run.reserved.peak())?;
            }
            replays.unlimited.push(run);
        }
        Ok(replays)
    }
}

/// Where best fit runs out of memory under `limit`, or else under the trace's own limits.
pub(super) fn shortfall(trace: &Trace, limit: Option<u64>) -> Result<Option<ReplayError>> {
    let replay = Replay::new(trace);
    let replay = if let Some(limit) = limit { replay.limit(limit) } else { replay };
    Ok(pass(Policy::BestFit, replay)?.err())
}

fn tightest(trace: &Trace, need: u64, unlimited: u64) -> Result<Option<(u64, Run)>> {
    // The answer is mostly a few pages over the need, so the search strides up from there.
    let (mut low, mut high) = (need.div_ceil(PAGE), unlimited.div_ceil(PAGE));
    let (mut stride, mut best) = (1, None);
    let under = |pages| -> Result<_> {
        let run = measure(trace, Policy::BestFit, Replay::new(trace).limit(pages * PAGE))?;
        Ok(run.outcome.is_ok().then_some((pages * PAGE, run)))
    };
    while low < high {
        let pages = (low + stride - 1).min(low.midpoint(high));
        if let Some(fit) = under(pages)? {
            (high, best) = (pages, Some(fit));
        } else {
            low = pages + 1;
            stride = (stride * 4).min(high);
        }
    }
    if best.is_some() { Ok(best) } else { under(high) }
}

fn measure(trace: &Trace, policy: Policy, replay: Replay<'_>) -> Result<Run> {
    let mut reserved = Curve::new(trace.event_count());
    let outcome = pass(policy, replay.on_reserved(|event, bytes| reserved.note(event, bytes)))?;
    Ok(Run { policy, reserved, outcome })
}

/// One pass on a fresh pool. Running out of memory is a finding; any other failure is an error.
fn pass(policy: Policy, replay: Replay<'_>) -> Result<Result<u64, ReplayError>> {
    let device = NullDevice::builder().page_size(PAGE).manual_fences().build()?;
    let pool = Pool::builder(Meter::new(device)).policy(policy).build()?;
    let progress = Progress::new(format!("replaying {policy}"));
    match replay.once().on_progress(move |done, all| progress.set(done, all)).run(&*pool) {
        Err(error) if !error.does_not_fit() => {
            Err(anyhow::Error::new(error).context(format!("pool {policy}")))
        }
        result => Ok(result.map(|report| report.whole.device_calls)),
    }
}

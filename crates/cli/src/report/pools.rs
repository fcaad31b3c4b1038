//! The replays behind a report: each pool left to itself, and best fit under tight limits.

use anyhow::Result;
use millpond::trace::{Meter, Replay, ReplayError, Trace};
use millpond::{NullDevice, Policy, Pool};

use super::curve::Curve;
use super::history::History;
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
    /// The smallest limit under which best fit finishes.
    pub(super) smallest_limit: Option<u64>,
}

impl Replays {
    pub(super) fn new(trace: &Trace, history: &History<'_>, policies: &[Policy]) -> Result<Self> {
        let (mut unlimited, mut places) = (Vec::new(), Vec::new());
        for &policy in policies {
            let (mut replay, mut reserved) =
                (Replay::new(trace).limit(NO_LIMIT), history.live.another());
            if policy == Policy::BestFit {
                replay = replay.on_placement(|placement| places.push(placement.at));
            }
            let note = |event, bytes| reserved.note(history.moment(event), bytes);
            let outcome = pass(policy, replay.on_reserved(note))?;
            unlimited.push(Run { policy, reserved, outcome });
        }
        let mut replays = Self { unlimited, places, smallest_limit: None };
        if let Some(reserved) = replays.default_reserved() {
            replays.smallest_limit = tightest(trace, history.peak.need(), reserved)?;
        }
        Ok(replays)
    }

    /// What the default pool reserves with no limit, if it finishes.
    pub(super) fn default_reserved(&self) -> Option<u64> {
        let run = self.unlimited.iter().find(|run| run.policy == Policy::BestFit)?;
        run.outcome.is_ok().then(|| run.reserved.peak())
    }
}

/// Whether best fit finishes under `limit`, or else under the trace's own limits.
pub(super) fn under(trace: &Trace, limit: Option<u64>) -> Result<Result<(), ReplayError>> {
    let replay = Replay::new(trace);
    let replay = if let Some(limit) = limit { replay.limit(limit) } else { replay };
    Ok(pass(Policy::BestFit, replay)?.map(drop))
}

/// No limit under `need` can be enough.
fn tightest(trace: &Trace, need: u64, unlimited: u64) -> Result<Option<u64>> {
    // The answer is mostly a few pages over the need, so the search strides up from there.
    let (mut low, mut high) = (need.div_ceil(PAGE), unlimited.div_ceil(PAGE));
    let (mut stride, mut has_fitted) = (1, false);
    let fits = |pages| under(trace, Some(pages * PAGE)).map(|outcome| outcome.is_ok());
    while low < high {
        let pages = (low + stride - 1).min(low.midpoint(high));
        if fits(pages)? {
            (high, has_fitted) = (pages, true);
        } else {
            low = pages + 1;
            stride = (stride * 4).min(high);
        }
    }
    Ok((has_fitted || fits(high)?).then_some(high * PAGE))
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

//! Runs a trace through an allocator, and measures memory and time.

mod check;
mod freed;
mod player;
mod report;
mod watch;
mod work;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use millpond_alloc_core::{Allocator, Error};

use crate::trace::Op;
use crate::{Meter, Trace};
use check::Checker;
use player::Player;
pub use report::{Figures, Placement, ReplayError, Report};
use watch::{Inspector, Unwatched, Watch};

/// Rows between two looks at the clock, and two reports of progress.
const STRIDE: usize = 1 << 14;

/// Passes on a null device, where a pass is cheap and only the allocator is timed.
const NULL_PASSES: usize = 5;

/// The settings of one replay.
///
/// Bytes and calls are those of the first pass, which is also the one that is checked and that
/// reports placements. On a null device four more passes follow, and the best time counts.
///
/// There a stream is busy from each request, use or free of a block on it, until the next
/// [`Sync`](crate::Event::Sync) of it, step or trim.
#[must_use]
pub struct Replay<'a> {
    trace: &'a Trace,
    check: bool,
    limit: Option<u64>,
    once: bool,
    on_reserved: Option<Box<dyn FnMut(u64, u64) + 'a>>,
    on_placement: Option<Box<dyn FnMut(Placement) + 'a>>,
    on_progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
}

impl<'a> Replay<'a> {
    /// A replay with no check, which follows the trace's own limits.
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            check: false,
            limit: None,
            once: false,
            on_reserved: None,
            on_placement: None,
            on_progress: None,
        }
    }

    /// Tags both ends of each block, and reads the tags back before the free. On a null device,
    /// which has no bytes, checks that each block has pages behind it, and shares none of their
    /// bytes, at any address, with a live block or with a freed one that another stream may still
    /// be at work on.
    pub fn check(mut self, check: bool) -> Self {
        self.check = check;
        self
    }

    /// Sets the allocator's limit, in place of the limits in the trace.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Makes one pass even on a null device: for when bytes matter and time does not.
    pub fn once(mut self) -> Self {
        self.once = true;
        self
    }

    /// Calls `report` after each entry of the first pass, with the number of events so far and the
    /// most bytes that the entry took the pool to. It slows that pass.
    pub fn on_reserved(mut self, report: impl FnMut(u64, u64) + 'a) -> Self {
        self.on_reserved = Some(Box::new(report));
        self
    }

    /// Calls `report` for each allocation, in order.
    pub fn on_placement(mut self, report: impl FnMut(Placement) + 'a) -> Self {
        self.on_placement = Some(Box::new(report));
        self
    }

    /// Calls `report` now and then, off the clock, with the work done and the work in all.
    pub fn on_progress(mut self, report: impl FnMut(u64, u64) + 'a) -> Self {
        self.on_progress = Some(Box::new(report));
        self
    }

    /// Replays the trace. Whatever happens, its blocks are freed and the allocator's limit is put
    /// back.
    ///
    /// # Errors
    ///
    /// If the allocator's back end is not a [`Meter`], a request fails or the check finds damage.
    pub fn run(mut self, allocator: &dyn Allocator) -> Result<Report, ReplayError> {
        let meter: &Meter =
            (&**allocator.backend() as &dyn Any).downcast_ref().ok_or_else(|| {
                Error::Invalid("to replay a trace, build the allocator on a `Meter`".into())
            })?;
        let mut player = Player::new(self.trace, allocator, meter.null_device(), self.limit)?;
        let passes = if meter.null_device().is_some() && !self.once { NULL_PASSES } else { 1 };
        let mut runner = Runner::new(self.trace, meter, passes, self.on_progress.take());
        runner.gauge = self.on_reserved.take().map(|report| Gauge::new(meter, report));

        let mut report = if self.check || self.on_placement.is_some() {
            let checker = self.check.then(|| Checker::new(allocator, meter.null_device()));
            let mut inspector = Inspector::new(self.trace, checker, self.on_placement.take());
            let report = runner.pass(&mut player, &mut inspector)?;
            if self.check {
                allocator.verify()?;
            }
            report
        } else {
            runner.pass(&mut player, &mut Unwatched)?
        };
        runner.gauge = None;
        for _ in 1..passes {
            match runner.pass(&mut player, &mut Unwatched) {
                Ok(again) => {
                    report.whole.time = report.whole.time.min(again.whole.time);
                    report.steady.time = report.steady.time.min(again.steady.time);
                }
                // The trace did fit. This pass began with a used pool, and only sharpens the time.
                Err(error) if error.does_not_fit() => break,
                Err(error) => return Err(error),
            }
        }
        Ok(report)
    }
}

impl fmt::Debug for Replay<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay")
            .field("trace", &self.trace)
            .field("check", &self.check)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

/// Plays one row at a time, and reads the meter after each.
struct Gauge<'a, 'm> {
    meter: &'m Meter,
    report: Box<dyn FnMut(u64, u64) + 'a>,
    events: u64,
}

impl<'a, 'm> Gauge<'a, 'm> {
    fn new(meter: &'m Meter, report: Box<dyn FnMut(u64, u64) + 'a>) -> Self {
        // Forgets what earlier replays took.
        meter.recent_peak();
        Self { meter, report, events: 0 }
    }

    fn play(
        &mut self,
        player: &mut Player<'_>,
        trace: &Trace,
        rows: Range<usize>,
        watch: &mut impl Watch,
    ) -> Result<(), (usize, Error)> {
        for row in rows {
            player.play(row..row + 1, watch)?;
            self.events += u64::from(trace.rows[row].op.is_event());
            (self.report)(self.events, self.meter.recent_peak());
        }
        Ok(())
    }
}

/// Takes a player through the trace, with the clock and the meter.
struct Runner<'a, 'm> {
    trace: &'a Trace,
    meter: &'m Meter,
    /// The first row of the last quarter of the steps.
    steady_from: usize,
    on_progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
    gauge: Option<Gauge<'a, 'm>>,
    done: u64,
    total: u64,
}

impl<'a, 'm> Runner<'a, 'm> {
    fn new(
        trace: &'a Trace,
        meter: &'m Meter,
        passes: usize,
        on_progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
    ) -> Self {
        let early_steps = trace.step_count() - trace.step_count().div_ceil(4);
        let step_ends = (1..).zip(&trace.rows).filter(|(_, row)| row.op == Op::Step);
        let steady_from = step_ends.take(early_steps as usize).last().map_or(0, |(end, _)| end);
        let total = (passes * trace.rows.len()) as u64;
        Self { trace, meter, steady_from, on_progress, gauge: None, done: 0, total }
    }

    fn pass(
        &mut self,
        player: &mut Player<'_>,
        watch: &mut impl Watch,
    ) -> Result<Report, ReplayError> {
        player.start()?;
        let before = player.stats();
        self.meter.lap();
        let early = self.stretch(player, watch, 0, self.steady_from)?;
        let steady = self.stretch(player, watch, self.steady_from, self.trace.rows.len())?;
        player.free_leftovers(watch)?;
        let after = player.stats();
        Ok(Report {
            whole: early.then(steady),
            steady,
            planned: after.planned.saturating_sub(before.planned),
            allocations: after.allocations.saturating_sub(before.allocations),
        })
    }

    fn stretch(
        &mut self,
        player: &mut Player<'_>,
        watch: &mut impl Watch,
        from: usize,
        to: usize,
    ) -> Result<Figures, ReplayError> {
        let mut time = Duration::ZERO;
        for start in (from..to).step_by(STRIDE) {
            let rows = start..to.min(start + STRIDE);
            let began = Instant::now();
            let played = match &mut self.gauge {
                Some(gauge) => gauge.play(player, self.trace, rows.clone(), watch),
                None => player.play(rows.clone(), watch),
            };
            time += began.elapsed();
            played.map_err(|(row, cause)| ReplayError::at(self.trace, row, cause))?;
            self.done += rows.len() as u64;
            if let Some(report) = &mut self.on_progress {
                report(self.done, self.total);
            }
        }
        let (rows, reading) = (&self.trace.rows[from..to], self.meter.lap());
        Ok(Figures {
            events: rows.iter().filter(|row| row.op.is_event()).count() as u64,
            steps: rows.iter().filter(|row| row.op == Op::Step).count() as u64,
            peak_reserved: reading.peak_reserved,
            device_calls: reading.calls.for_memory(),
            calls: reading.calls,
            time,
        })
    }
}

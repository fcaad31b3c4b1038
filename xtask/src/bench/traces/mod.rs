//! The recorded traces, through our pools and through each peer, on devices that hold no memory.

mod calls;
mod chart;
mod files;
mod report;
mod targets;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

use self::calls::Calls;
use self::files::{Trace, file};
use super::cpu::OFFSET_ALLOCATOR;
use super::program::Program::{Measure, Millpond, Peer, PyTorch};
use super::program::{Entrant, Subject};
use super::results::Results;
use super::{Bench, Findings};
use crate::process::describe;

const PAGED: Subject =
    Subject::new("millpond best-fit", Millpond, &["replay", "--json", "--pool", "best-fit"]);
const FIXED: Subject = Subject::new(
    "millpond best-fit, fixed",
    Millpond,
    &["replay", "--json", "--pool", "best-fit", "--device", "null-fixed"],
);
const MOVING: Subject = Subject::new(
    "millpond best-fit, move",
    Millpond,
    &["replay", "--json", "--pool", "best-fit", "--paging", "move"],
);
const PLANNED: Subject =
    Subject::new("millpond planned", Millpond, &["replay", "--json", "--pool", "planned"]);
const PYTORCH: Subject = Subject::new("PyTorch", PyTorch, &[]);
const EXPANDABLE: Subject = Subject::new("PyTorch, expandable", PyTorch, &["--expandable"]);

/// The planned pool comes last: with one stream it has a table of its own.
pub(super) const SUBJECTS: [Subject; 9] = [
    PAGED,
    FIXED,
    PYTORCH,
    EXPANDABLE,
    Subject::new("CubeCL", Peer("cubecl"), &["adaptive"]),
    Subject::new("CubeCL, exclusive", Peer("cubecl"), &["exclusive"]),
    Subject::new("VMA", Peer("vma"), &[]),
    OFFSET_ALLOCATOR,
    PLANNED,
];

/// Those that are set side by side on traces with one stream.
const COMPARED: &[Subject] = SUBJECTS.split_at(SUBJECTS.len() - 1).0;

/// Those that know of streams, and so can run a trace that has several.
const STREAMED: [Subject; 5] = [PAGED, PLANNED, FIXED, PYTORCH, EXPANDABLE];

/// Those whose driver calls are set side by side.
const COUNTED: [Subject; 4] = [PAGED, PLANNED, PYTORCH, EXPANDABLE];

/// Those that run under a limit. Moving pages has to wait there, which shows that waits are seen.
const LIMITED: [Subject; 5] = [PAGED, PLANNED, MOVING, PYTORCH, EXPANDABLE];

/// The job that fills 80 GiB with blocks of 64 MiB.
const FILL: &str = "80 GiB in 64 MiB blocks";

/// The job of the README's first command, and its arguments.
const FIRST_COMMAND: &str = "replay --device cpu --check";

/// The exit status of our replay and of PyTorch's when the trace does not fit.
const OUT_OF_MEMORY: i32 = 3;

/// All that was measured. A trace's name is the job that runs it with no limit.
#[derive(Debug)]
struct Replays {
    traces: Vec<Trace>,
    results: Results,
}

impl Replays {
    /// The traces with one stream, and those with several.
    fn by_streams(&self) -> (&[Trace], &[Trace]) {
        self.traces.split_at(self.traces.partition_point(|trace| trace.streams <= 1))
    }

    fn get(&self, subject: Subject, trace: &Trace, figure: &str) -> Option<f64> {
        self.results.get(subject, &trace.name, figure)
    }

    fn ns(&self, subject: Subject, trace: &Trace) -> Option<f64> {
        self.get(subject, trace, "ns_per_event")
    }

    fn waste(&self, subject: Subject, trace: &Trace) -> Option<f64> {
        self.results.waste(subject, &trace.name)
    }

    fn fits(&self, subject: Subject, trace: &Trace) -> Option<bool> {
        self.succeeded(subject, &trace.limited())
    }

    fn succeeded(&self, subject: Subject, job: &str) -> Option<bool> {
        self.results.get(subject, job, "success").map(|success| success > 0.0)
    }

    fn calls(&self, subject: Subject, job: &str) -> Option<Calls> {
        Calls::read(|kind| self.results.get(subject, job, &format!("calls.{kind}")))
    }

    /// The mean of the driver calls in a steady step.
    fn steady_calls(&self, subject: Subject, trace: &Trace) -> Option<f64> {
        let get = |figure| self.get(subject, trace, figure);
        Some(get("steady_device_calls")? / get("steady_steps")?.max(1.0))
    }

    /// How many times faster than PyTorch's faster mode best fit is.
    fn speed_up(&self, trace: &Trace) -> Option<f64> {
        Some(self.pytorch_ns(trace)? / self.ns(PAGED, trace)?)
    }

    /// The same for a steady planned step. PyTorch's program times only whole passes, but warm ones.
    fn planned_speed_up(&self, trace: &Trace) -> Option<f64> {
        Some(self.pytorch_ns(trace)? / self.get(PLANNED, trace, "steady_ns_per_event")?)
    }

    fn pytorch_ns(&self, trace: &Trace) -> Option<f64> {
        Some(self.ns(PYTORCH, trace)?.min(self.ns(EXPANDABLE, trace)?))
    }

    fn mean_waste(&self, subject: Subject, traces: &[Trace]) -> Option<f64> {
        mean(traces, |trace| self.waste(subject, trace))
    }

    fn mean_ns(&self, subject: Subject, traces: &[Trace]) -> Option<f64> {
        geometric_mean(traces, |trace| self.ns(subject, trace))
    }
}

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let traces = files::traces(&bench.programs.prepare(Measure)?.map_err(anyhow::Error::msg)?)?;
    let mut results = Results::default();
    for (subjects, several) in [(&SUBJECTS[..], false), (&STREAMED, true)] {
        let entrants = bench.enter(subjects)?;
        let group = traces.iter().filter(|trace| (trace.streams > 1) == several);
        let names: Vec<&str> = group.clone().map(|trace| &*trace.name).collect();
        let command = |entrant: &Entrant, name: &str| replay(entrant, &file(name));
        results.measure(bench.rounds, &entrants, &names, command)?;
        for trace in group {
            check_peak(&results, &entrants, trace)?;
        }
    }

    // The rest is counted, not timed, so one round does.
    for entrant in bench.enter(&LIMITED)? {
        traces.iter().try_for_each(|trace| run_limited(&mut results, &entrant, trace))?;
    }
    for trace in traces.iter().filter(|trace| trace.streams > 1) {
        let (job, file) = (trace.unmarked(), files::unmarked(trace)?);
        results.measure(1, &bench.enter(&[PAGED])?, &[job], |entrant, _| replay(entrant, &file))?;
    }
    let fill = files::fill()?;
    results.measure(1, &bench.enter(&COUNTED)?, &[FILL], |entrant, _| replay(entrant, &fill))?;
    for Entrant { subject, file } in bench.enter(&[PAGED])? {
        let success = Command::new(file).args(FIRST_COMMAND.split(' ')).output()?.status.success();
        results.add(subject, FIRST_COMMAND, "success", success.into());
    }

    let replays = Replays { traces, results };
    if let Some(svg) = chart::draw(&replays) {
        let file = bench.image_folder().join("waste-and-time.svg");
        fs::create_dir_all(bench.image_folder())?;
        fs::write(&file, svg).with_context(|| format!("cannot write {}", file.display()))?;
        eprintln!("the chart is in {}", file.display());
    }
    let tables = report::tables(&replays, bench.rounds);
    Ok(Findings { tables, targets: targets::judge(&replays) })
}

fn replay(entrant: &Entrant, trace: &Path) -> Command {
    let mut command = entrant.command();
    command.args(matches!(entrant.subject.program, Peer(_)).then_some("replay"));
    command.arg(trace);
    command
}

/// The programs agree on peak live bytes if they played the same events.
fn check_peak(results: &Results, entrants: &[Entrant], trace: &Trace) -> Result<()> {
    let Trace { name, peak_live, .. } = trace;
    for Entrant { subject, .. } in entrants {
        let seen = results.get(*subject, name, "peak_live");
        let agrees = seen == Some(*peak_live as f64);
        ensure!(
            agrees,
            "{name} has {peak_live} bytes live at most, but {} saw {seen:?}",
            subject.name
        );
    }
    Ok(())
}

fn run_limited(results: &mut Results, entrant: &Entrant, trace: &Trace) -> Result<()> {
    let limit = trace.peak_live + trace.peak_live / 100;
    let mut command = replay(entrant, &file(&trace.name));
    command.args(entrant.subject.is_ours().then_some("--limit")).arg(limit.to_string());
    let Output { status, stdout, .. } = command.output()?;
    let ended = status.success() || status.code() == Some(OUT_OF_MEMORY);
    ensure!(ended, "`{}` failed ({status})", describe(&command));
    results.add(entrant.subject, &trace.limited(), "success", status.success().into());
    results.read(entrant.subject, &trace.limited(), &stdout)
}

/// The mean of one figure, if there are traces and each has it.
fn mean(traces: &[Trace], figure: impl Fn(&Trace) -> Option<f64>) -> Option<f64> {
    let sum = traces.iter().map(figure).sum::<Option<f64>>()?;
    (!traces.is_empty()).then(|| sum / traces.len() as f64)
}

fn geometric_mean(traces: &[Trace], figure: impl Fn(&Trace) -> Option<f64>) -> Option<f64> {
    mean(traces, |trace| figure(trace).map(f64::ln)).map(f64::exp)
}

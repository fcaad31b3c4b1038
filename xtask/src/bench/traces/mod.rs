//! The recorded traces, through our pools and through each peer, on devices that hold no memory.

mod calls;
mod chart;
mod report;
mod steps;
mod targets;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempPath};

use self::calls::Calls;
use super::cpu::OFFSET_ALLOCATOR;
use super::program::Program::{self, Millpond, Peer, PyTorch};
use super::program::{Entrant, Subject};
use super::results::Results;
use super::{Bench, Findings};
use crate::process::{describe, root};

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

/// The planned pool comes last: it has a table of its own.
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

#[derive(Clone, Debug)]
struct Trace {
    name: String,
    steps_repeat: bool,
}

impl Trace {
    /// The job that runs it under a limit of 1.01 x its peak live bytes.
    fn limited(&self) -> String {
        format!("{} under a limit", self.name)
    }
}

/// All that was measured. A trace's name is the job that runs it with no limit.
#[derive(Debug)]
struct Replays {
    traces: Vec<Trace>,
    results: Results,
}

impl Replays {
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

    fn mean_waste(&self, subject: Subject) -> Option<f64> {
        mean(&self.traces, |trace| self.waste(subject, trace))
    }

    fn mean_ns(&self, subject: Subject) -> Option<f64> {
        geometric_mean(&self.traces, |trace| self.ns(subject, trace))
    }
}

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let mut replays = Replays { traces: traces()?, results: Results::default() };
    let Replays { traces, results } = &mut replays;
    let entrants = bench.enter(&SUBJECTS)?;
    let names: Vec<&str> = traces.iter().map(|trace| &*trace.name).collect();
    results
        .measure(bench.rounds, &entrants, &names, |entrant, name| replay(entrant, &file(name)))?;

    // The rest is counted, not timed, so one round does.
    let limited = bench.enter(&LIMITED)?;
    for trace in traces {
        let Some(peak_live) = agreed_peak(results, &entrants, &trace.name)? else { continue };
        for entrant in &limited {
            run_limited(results, entrant, trace, peak_live + peak_live / 100)?;
        }
    }
    let fill = fill()?;
    results.measure(1, &bench.enter(&COUNTED)?, &[FILL], |entrant, _| replay(entrant, &fill))?;
    for Entrant { subject, file } in bench.enter(&[PAGED])? {
        let success = Command::new(file).args(FIRST_COMMAND.split(' ')).output()?.status.success();
        results.add(subject, FIRST_COMMAND, "success", success.into());
    }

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
    command.args(matches!(entrant.subject.program, Program::Peer(_)).then_some("replay"));
    command.arg(trace);
    command
}

/// Peak live bytes, on which the programs must agree if they played the same events.
fn agreed_peak(results: &Results, entrants: &[Entrant], trace: &str) -> Result<Option<u64>> {
    let peak = |entrant: &Entrant| results.get(entrant.subject, trace, "peak_live");
    let peaks: Vec<_> =
        entrants.iter().map(|entrant| (entrant.subject.name, peak(entrant))).collect();
    let agree = peaks.windows(2).all(|pair| pair[0].1 == pair[1].1);
    ensure!(agree, "the programs disagree on the peak live bytes of {trace}: {peaks:?}");
    Ok(entrants.iter().find_map(peak).map(|peak| peak as u64))
}

fn run_limited(results: &mut Results, entrant: &Entrant, trace: &Trace, limit: u64) -> Result<()> {
    let mut command = replay(entrant, &file(&trace.name));
    command.args(entrant.subject.is_ours().then_some("--limit")).arg(limit.to_string());
    let Output { status, stdout, .. } = command.output()?;
    let ended = status.success() || status.code() == Some(OUT_OF_MEMORY);
    ensure!(ended, "`{}` failed ({status})", describe(&command));
    results.add(entrant.subject, &trace.limited(), "success", status.success().into());
    results.read(entrant.subject, &trace.limited(), &stdout)
}

/// The trace of [`FILL`].
fn fill() -> Result<TempPath> {
    let rows: String = (0..80 * 16).map(|id| format!("alloc,{id},{}\n", 64 << 20)).collect();
    let file = NamedTempFile::new()?.into_temp_path();
    fs::write(&file, format!("op,id,size\n{rows}"))?;
    Ok(file)
}

fn folder() -> PathBuf {
    root().join("benches").join("traces")
}

fn file(trace: &str) -> PathBuf {
    folder().join(format!("{trace}.csv.gz"))
}

fn traces() -> Result<Vec<Trace>> {
    let (folder, mut traces) = (folder(), Vec::new());
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".csv.gz") {
            traces.push(Trace { name: name.to_owned(), steps_repeat: steps::repeat(&file(name))? });
        }
    }
    ensure!(!traces.is_empty(), "{} holds no .csv.gz trace", folder.display());
    traces.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(traces)
}

/// The mean of one figure, if there are traces and each has it.
fn mean(traces: &[Trace], figure: impl Fn(&Trace) -> Option<f64>) -> Option<f64> {
    let sum = traces.iter().map(figure).sum::<Option<f64>>()?;
    (!traces.is_empty()).then(|| sum / traces.len() as f64)
}

fn geometric_mean(traces: &[Trace], figure: impl Fn(&Trace) -> Option<f64>) -> Option<f64> {
    mean(traces, |trace| figure(trace).map(f64::ln)).map(f64::exp)
}

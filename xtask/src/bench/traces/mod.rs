//! The recorded traces, through our pools and through each peer, on devices that hold no memory.

mod chart;
mod report;
mod steps;
mod targets;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cpu::OFFSET_ALLOCATOR;
use super::program::Program::{self, Millpond, Peer, PyTorch};
use super::program::{Entrant, Subject};
use super::results::Results;
use super::{Bench, table};
use crate::process::{describe, root};

const PAGED: Subject =
    Subject::new("millpond best-fit", Millpond, &["replay", "--json", "--pool", "best-fit"]);
const FIXED: Subject = Subject::new(
    "millpond best-fit, fixed",
    Millpond,
    &["replay", "--json", "--pool", "best-fit", "--device", "null-fixed"],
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

/// Those that also run under a limit.
const LIMITED: [Subject; 4] = [PAGED, PLANNED, PYTORCH, EXPANDABLE];

/// The exit status of our replay and of PyTorch's when the trace does not fit.
const OUT_OF_MEMORY: i32 = 3;

#[derive(Clone, Debug)]
struct Trace {
    name: String,
    steps_repeat: bool,
}

/// All that was measured. A job is a trace's name.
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
        self.get(subject, trace, "fits").map(|fits| fits > 0.0)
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

    fn repeating(&self) -> Vec<Trace> {
        self.traces.iter().filter(|trace| trace.steps_repeat).cloned().collect()
    }

    fn mean_waste(&self, subject: Subject) -> Option<f64> {
        mean(&self.traces, |trace| self.waste(subject, trace))
    }

    fn mean_ns(&self, subject: Subject) -> Option<f64> {
        geometric_mean(&self.traces, |trace| self.ns(subject, trace))
    }
}

pub(super) fn run(bench: &mut Bench) -> Result<String> {
    let mut replays = Replays { traces: traces()?, results: Results::default() };
    let entrants = bench.enter(&SUBJECTS)?;
    let names: Vec<&str> = replays.traces.iter().map(|trace| &*trace.name).collect();
    replays.results.measure(bench.rounds, &entrants, &names, replay)?;
    for name in names {
        let peak_live = agreed_peak(&replays.results, &entrants, name)?;
        for entrant in &entrants {
            if LIMITED.iter().any(|limited| limited.name == entrant.subject.name) {
                let fits = fits(entrant, name, peak_live + peak_live / 100)?;
                replays.results.add(entrant.subject, name, "fits", f64::from(u8::from(fits)));
            }
        }
    }

    if let Some(svg) = chart::draw(&replays) {
        let file = bench.image_folder().join("waste-and-time.svg");
        fs::create_dir_all(bench.image_folder())?;
        fs::write(&file, svg).with_context(|| format!("cannot write {}", file.display()))?;
        eprintln!("the chart is in {}", file.display());
    }
    let targets = table::targets("Targets on the traces", targets::judge(&replays));
    Ok(report::tables(&replays, bench.rounds) + &targets)
}

fn replay(entrant: &Entrant, trace: &str) -> Command {
    let mut command = entrant.command();
    command.args(matches!(entrant.subject.program, Program::Peer(_)).then_some("replay"));
    command.arg(file(trace));
    command
}

/// Peak live bytes, on which the programs must agree if they played the same events.
fn agreed_peak(results: &Results, entrants: &[Entrant], trace: &str) -> Result<u64> {
    let peak = |entrant: &Entrant| results.get(entrant.subject, trace, "peak_live");
    let peaks: Vec<_> =
        entrants.iter().map(|entrant| (entrant.subject.name, peak(entrant))).collect();
    let agree = peaks.windows(2).all(|pair| pair[0].1 == pair[1].1);
    ensure!(agree, "the programs disagree on the peak live bytes of {trace}: {peaks:?}");
    Ok(entrants.iter().find_map(peak).unwrap_or_default() as u64)
}

fn fits(entrant: &Entrant, trace: &str, limit: u64) -> Result<bool> {
    let mut command = replay(entrant, trace);
    command.args(entrant.subject.is_ours().then_some("--limit")).arg(limit.to_string());
    let status = command.output()?.status;
    let ended = status.success() || status.code() == Some(OUT_OF_MEMORY);
    ensure!(ended, "`{}` failed ({status})", describe(&command));
    Ok(status.success())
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

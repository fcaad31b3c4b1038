//! `cargo xtask bench`: the best-fit pool beside PyTorch's real caching allocator, on every trace.

mod replay;
mod report;
mod steps;
mod targets;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::replay::{Millpond, PyTorch, Run};
use crate::process::root;

/// All that was measured on one trace.
#[derive(Debug)]
struct Row {
    trace: String,
    steps_repeat: bool,
    /// On the null device that pages.
    ours: Side,
    /// On the null device that has only whole regions.
    ours_fixed: Run,
    peer: Option<Peer>,
}

#[derive(Debug)]
struct Peer {
    default: Side,
    expandable: Side,
}

/// One allocator on one trace.
#[derive(Debug)]
struct Side {
    /// The fastest round with no limit.
    run: Run,
    /// Whether it finishes in 1.01 x peak live.
    fits: bool,
}

impl Row {
    /// How many times faster we are than PyTorch's faster mode.
    fn speed_up(&self) -> Option<f64> {
        let peer = self.peer.as_ref()?;
        let faster = peer.default.run.ns_per_event.min(peer.expandable.run.ns_per_event);
        Some(faster / self.ours.run.ns_per_event)
    }
}

impl Side {
    /// Takes the first round. `replay` is given a limit, and returns `None` if it does not fit.
    fn measure(replay: impl Fn(Option<u64>) -> Result<Option<Run>>) -> Result<Self> {
        let run = finished(replay(None)?)?;
        let fits = replay(Some(run.peak_live + run.peak_live / 100))?.is_some();
        Ok(Self { run, fits })
    }
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let (mut rounds, mut with_peer) = (3, true);
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--rounds" => {
                let number = arguments.next().and_then(|number| number.parse::<u32>().ok());
                rounds = number.filter(|&n| n > 0).context("--rounds takes a number above 0")?;
            }
            "--no-peer" => with_peer = false,
            _ => bail!("`bench` takes --rounds N and --no-peer, not `{argument}`"),
        }
    }

    let traces = traces()?;
    let millpond = Millpond::build()?;
    let pytorch = if with_peer { PyTorch::prepare(&traces[0]) } else { Err("--no-peer".into()) };

    let mut rows = Vec::new();
    for path in &traces {
        eprintln!("round 1 of {rounds}: {}", name(path));
        rows.push(measure(path, &millpond, pytorch.as_ref().ok()).with_context(|| name(path))?);
    }
    // Whole rounds follow each other, so a noisy spell cannot spoil all of one side's timings.
    for round in 2..=rounds {
        eprintln!("round {round} of {rounds}");
        for (path, row) in traces.iter().zip(&mut rows) {
            time_again(row, path, &millpond, pytorch.as_ref().ok()).with_context(|| name(path))?;
        }
    }

    if let Err(why) = &pytorch {
        println!("PyTorch was not measured: {why}.\n");
    }
    print!("{}{}", report::tables(&rows, rounds), targets::table(&rows));
    Ok(())
}

fn measure(path: &Path, millpond: &Millpond, pytorch: Option<&PyTorch>) -> Result<Row> {
    let ours = Side::measure(|limit| millpond.replay(path, "null", limit))?;
    let ours_fixed = finished(millpond.replay(path, "null-fixed", None)?)?;
    let mut peer = None;
    if let Some(pytorch) = pytorch {
        let default = Side::measure(|limit| pytorch.replay(path, false, limit))?;
        let expandable = Side::measure(|limit| pytorch.replay(path, true, limit))?;
        let (we_saw, they_saw) = (ours.run.peak_live, default.run.peak_live);
        ensure!(we_saw == they_saw, "peak live is {we_saw} B for us but {they_saw} B for PyTorch");
        peer = Some(Peer { default, expandable });
    }
    Ok(Row { trace: name(path), steps_repeat: steps::repeat(path)?, ours, ours_fixed, peer })
}

fn time_again(
    row: &mut Row,
    path: &Path,
    millpond: &Millpond,
    pytorch: Option<&PyTorch>,
) -> Result<()> {
    row.ours.run.keep_faster(finished(millpond.replay(path, "null", None)?)?);
    if let Some((peer, pytorch)) = row.peer.as_mut().zip(pytorch) {
        peer.default.run.keep_faster(finished(pytorch.replay(path, false, None)?)?);
        peer.expandable.run.keep_faster(finished(pytorch.replay(path, true, None)?)?);
    }
    row.ours_fixed.keep_faster(finished(millpond.replay(path, "null-fixed", None)?)?);
    Ok(())
}

fn finished(run: Option<Run>) -> Result<Run> {
    run.context("out of memory with no limit")
}

fn traces() -> Result<Vec<PathBuf>> {
    let folder = root().join("benches").join("traces");
    let mut paths = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        paths.push(entry?.path());
    }
    paths.retain(|path| path.to_string_lossy().ends_with(".csv.gz"));
    paths.sort();
    ensure!(!paths.is_empty(), "{} holds no .csv.gz trace", folder.display());
    Ok(paths)
}

fn name(trace: &Path) -> String {
    trace.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".csv.gz").to_owned()
}

/// The mean of one figure over all rows, if every row has it.
fn mean(rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    Some(rows.iter().map(figure).sum::<Option<f64>>()? / rows.len() as f64)
}

fn geometric_mean(rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    mean(rows, |row| figure(row).map(f64::ln)).map(f64::exp)
}

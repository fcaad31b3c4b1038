//! `millpond convert`: any trace that we read, as our CSV or as a PyTorch snapshot.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use millpond::trace::{Event, Trace};

use crate::destination::Destination;
use crate::table::count;
use crate::{Status, input, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A trace, PyTorch snapshot or profile, or RMM log; `-` for standard input
    trace: PathBuf,

    #[command(flatten)]
    input: input::Args,

    /// The file to write: .csv, .csv.gz, or .pickle for PyTorch's viewer
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let snapshot = is_snapshot(&args.output)?;
    let target = Destination::new(&args.output, [&*args.trace])?;
    let (_, trace) = args.input.read_trace(Some(&args.trace))?;

    if snapshot {
        target.write(|output| trace.write_snapshot(output))?;
    } else {
        target.save(|path| trace.save(path))?;
    }
    let dropped = dropped(&trace, snapshot);
    if !dropped.is_empty() {
        let dropped = dropped.join(", ");
        output::warn(format_args!("{target} lacks what its format has no place for: {dropped}"));
    }
    output::print(format_args!("wrote {} events to {target}", count(trace.event_count())))?;
    Ok(Status::Done)
}

/// What the trace holds and the new file cannot.
fn dropped(trace: &Trace, snapshot: bool) -> Vec<String> {
    if !snapshot {
        let reserved = trace.recorded_reserved().map(|_| "the bytes that the run reserved");
        let is_cpu = trace.recorded().device.as_deref() == Some("cpu");
        let lacks = reserved.into_iter().chain(is_cpu.then_some("that it is a CPU profile"));
        return lacks.map(String::from).collect();
    }
    let (mut uses, mut limits, mut syncs, mut aligned, mut long_lived) = (0, 0, 0, 0, 0);
    for event in trace.events() {
        match event {
            Event::Use { .. } => uses += 1,
            Event::Limit(_) => limits += 1,
            Event::Sync(_) => syncs += 1,
            Event::Alloc { demand, .. } | Event::Fail(demand) => {
                aligned += u64::from(demand.align.is_some());
                long_lived += u64::from(demand.long_lived);
            }
            _ => {}
        }
    }
    [
        ("`use` rows", uses),
        ("`limit` rows", limits),
        ("`sync` rows", syncs),
        ("`align`", aligned),
        ("`long_lived`", long_lived),
    ]
    .into_iter()
    .filter(|&(_, rows)| rows > 0)
    .map(|(what, rows)| format!("{what} ({})", count(rows)))
    .collect()
}

fn is_snapshot(path: &Path) -> Result<bool> {
    let name = path.to_string_lossy().to_ascii_lowercase();
    match [".csv", ".csv.gz", ".pickle", ".pkl"].into_iter().find(|end| name.ends_with(end)) {
        Some(end) => Ok(!end.starts_with(".csv")),
        None => bail!("-o {}: the name must end in .csv, .csv.gz or .pickle", path.display()),
    }
}

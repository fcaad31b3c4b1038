//! `millpond plan`: works out offsets ahead of time, for a trace or a packing problem.

use std::cell::Cell;
use std::io::Read;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millpond::plan::{Buffer, Solver};
use millpond::trace::{PackingProblem, Trace};
use millpond::{Bytes, Device};

use crate::destination::Destination;
use crate::progress::Progress;
use crate::table::count;
use crate::{Status, memory, output};

/// Buffers placed, over all tries, when no time limit is given.
const DEFAULT_WORK: u64 = 3_000_000;
/// How much of a file is enough to find its header in.
const HEAD_BYTES: u64 = 1 << 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A trace, or a packing problem (CSV: id,lower,upper,size); `-` for standard input
    input: PathBuf,

    #[command(flatten)]
    trace: crate::input::Args,

    /// Where to write the plan, or the problem with an offset column
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,

    /// Search for at most this long [default: a fixed, repeatable amount of work]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,

    /// Stop once it fits in this much, and exit with 3 if it does not: bytes, 24GiB, "1.5 GB"
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Bytes>,

    /// The device whose alignment and largest region a trace's plan must suit
    #[arg(long, default_value = "null")]
    device: String,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    seconds.ok_or("give a number of seconds, such as 10 or 0.5")
}

enum Input {
    Trace(Box<Trace>),
    Problem(PackingProblem),
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let began = Instant::now();
    let target = Destination::new(&args.output, [&*args.input])?;
    let device = Device::open(&args.device)?;
    let (name, input) = read(args)?;
    memory::blame(&name);

    let (progress, lower_bound) = (Progress::new(format!("planning {name}")), Cell::new(0));
    let solver = solver(args, began.elapsed()).on_progress(|now| {
        lower_bound.set(now.lower_bound);
        progress.set((now.spent * 1000.0) as u64, 1000);
    });
    let (what, size) = match &input {
        Input::Trace(trace) => plan(trace, &device, solver, &target),
        Input::Problem(problem) => pack(problem, solver, &target),
    }
    .with_context(|| format!("cannot plan {name}"))?;
    drop(progress);

    let lower_bound = lower_bound.get();
    let waste = size.saturating_sub(lower_bound) as f64 / lower_bound.max(1) as f64 * 100.0;
    output::print(format_args!(
        "{name}: {what} in {} ({size} bytes), {waste:.2}% above the peak load of {}\nWrote {target}",
        Bytes(size),
        Bytes(lower_bound),
    ))?;
    let Some(Bytes(capacity)) = args.capacity.filter(|capacity| size > capacity.0) else {
        return Ok(Status::Done);
    };
    let why = if lower_bound > capacity {
        format!("{lower_bound} bytes are live at once, so nothing can")
    } else {
        format!("the best found takes {size}; a longer --time-limit may help")
    };
    output::complain(format_args!("{name} does not fit a capacity of {capacity} bytes: {why}"));
    Ok(Status::DoesNotFit)
}

fn read(Args { input: path, trace, .. }: &Args) -> Result<(String, Input)> {
    let (name, mut source) = crate::input::open(Some(path))?;
    let mut head = Vec::new();
    let peeked = source.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
    peeked.with_context(|| format!("cannot read {name}"))?;
    let whole = head.as_slice().chain(source);
    let input = if PackingProblem::recognises(&head) {
        Input::Problem(PackingProblem::read(whole, &name)?)
    } else {
        Input::Trace(trace.parse(whole, &name)?.into())
    };
    Ok((name, input))
}

fn solver<'a>(args: &Args, reading: Duration) -> Solver<'a> {
    let solver = Solver::new().goal(args.capacity.map_or(0, |capacity| capacity.0));
    match args.time_limit {
        // Checking and writing the answer take about as long as reading did.
        Some(limit) => solver.time_limit((limit - limit / 50).saturating_sub(reading * 3)),
        None => solver.work(DEFAULT_WORK),
    }
}

/// Like `pack`, returns what was placed and how many bytes it takes.
fn plan(
    trace: &Trace,
    device: &Device,
    solver: Solver<'_>,
    target: &Destination<'_>,
) -> Result<(String, u64)> {
    let plan = millpond::plan::from_trace(trace, device, solver)?;
    target.write(|output| output.write_all(&plan.to_bytes()))?;
    let repeating = match plan.step(usize::MAX).len() as u64 {
        0 => "no repeating step".to_owned(),
        requests => format!("a repeating step of {}", count(requests)),
    };
    Ok((format!("{} requests ({repeating})", count(plan.entries().len() as u64)), plan.size()))
}

fn pack(
    problem: &PackingProblem,
    solver: Solver<'_>,
    target: &Destination<'_>,
) -> Result<(String, u64)> {
    let rows = problem.lifetimes().iter();
    let buffers: Vec<_> =
        rows.map(|row| Buffer::new(row.live.clone(), row.size).align(row.align)).collect();
    let packing = solver.solve(&buffers)?;
    packing.check(&buffers)?;
    let offsets: Vec<u64> = packing.places.iter().map(|place| place.offset).collect();
    target.write(|output| problem.write(&offsets, output))?;
    Ok((format!("{} buffers", count(buffers.len() as u64)), packing.size()))
}

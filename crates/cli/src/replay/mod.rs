//! `millpond replay`: runs a trace through one pool, or compares them all.

mod placements;
mod results;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use millpond::kit::MemoryKind;
use millpond::plan::Plan;
use millpond::trace::{Meter, Replay, Trace};
use millpond::{Bytes, Device, Error, NullDevice, PagingMode, Policy, Pool};

use crate::destination::Destination;
use crate::progress::Progress;
use crate::{Status, input, output};
use results::Outcome;

const DEFAULT_POOL: &str = "default";

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("one_pool").multiple(true))]
pub(crate) struct Args {
    /// A trace, PyTorch snapshot or profile, or RMM log; `-` for standard input [default: a built-in trace]
    trace: Option<PathBuf>,

    #[command(flatten)]
    input: input::Args,

    /// The pool to use [default: compare them all]
    #[arg(long, value_parser = pool_names(), ignore_case = true, group = "one_pool")]
    pool: Option<String>,

    /// null or null-fixed, which hold no memory, or a real one: see `millpond devices`
    #[arg(long, default_value = "null")]
    device: String,

    /// Bound reserved bytes, in place of the trace's limits: bytes, 24GiB, "1.5 GB"
    #[arg(long, value_name = "SIZE")]
    limit: Option<Bytes>,

    /// How best fit and the planned pool use pages: stitch, move or off [default: the first that the device allows]
    #[arg(long, value_name = "MODE")]
    paging: Option<PagingMode>,

    /// Start the planned pool from a file made by `millpond plan`; implies `--pool planned`
    #[arg(long, value_name = "PLAN", group = "one_pool")]
    plan: Option<PathBuf>,

    /// Tag both ends of each block and read them back; on a null device, look for shared bytes and early reuse
    #[arg(long)]
    check: bool,

    /// Print one JSON object a line, for each pool
    #[arg(long)]
    json: bool,

    /// Write id,region,offset for every allocation, if the replay succeeds
    #[arg(long, value_name = "FILE", requires = "one_pool")]
    placements: Option<PathBuf>,
}

fn pool_names() -> PossibleValuesParser {
    Policy::all().into_iter().map(|policy| policy.name()).chain([DEFAULT_POOL]).into()
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let device = open_device(&args.device)?;
    let policies = match args.pool.as_deref().map(str::to_ascii_lowercase).as_deref() {
        None if args.plan.is_some() => vec![Policy::Planned],
        None => Policy::all(),
        Some(DEFAULT_POOL) => vec![Policy::default_for(device.facts())],
        Some(name) => vec![name.parse()?],
    };
    ensure!(args.plan.is_none() || policies == [Policy::Planned], "--plan needs --pool planned");
    ensure!(
        args.paging.is_none() || policies.iter().any(|policy| policy.has_paging()),
        "--paging needs --pool best-fit or --pool planned"
    );
    let inputs = args.trace.as_deref().into_iter().chain(args.plan.as_deref());
    let target =
        args.placements.as_deref().map(|path| Destination::new(path, inputs)).transpose()?;
    let (name, trace) = args.input.read_trace(args.trace.as_deref())?;
    let plan = args.plan.as_ref().map(Plan::load).transpose()?;

    let mut outcomes = Vec::new();
    for policy in policies {
        let outcome = replay(args, &trace, &device, policy, plan.clone(), target.as_ref())?;
        if args.json {
            output::print(results::json(&trace, &outcome)?)?;
        }
        outcomes.push(outcome);
    }
    if !args.json {
        output::print(results::summary(args, &name, &trace, &device, &outcomes))?;
    }
    for Outcome { policy, result, .. } in &outcomes {
        if let Err(error) = result {
            output::complain(format_args!("{name}: pool {policy}: {error}"));
        }
    }
    Ok(status(&outcomes))
}

/// A null device's streams stay busy until the next step, as a GPU's would.
fn open_device(name: &str) -> Result<Device> {
    let device = Device::open(name)?;
    if device.facts().kind != MemoryKind::Null {
        return Ok(device);
    }
    let busy = NullDevice::builder().manual_fences();
    Ok(Device::new(if device.paging().is_some() { busy } else { busy.fixed() }.build()?))
}

fn replay(
    args: &Args,
    trace: &Trace,
    device: &Device,
    policy: Policy,
    plan: Option<Plan>,
    target: Option<&Destination<'_>>,
) -> Result<Outcome> {
    let mut builder = Pool::builder(Meter::new(device)).policy(policy);
    if let Some(plan) = plan {
        builder = builder.plan(plan);
    }
    if let Some(mode) = args.paging.filter(|_| policy.has_paging()) {
        builder = builder.paging(mode);
    }
    let pool = builder.build()?;
    let mut placed = Vec::new();
    let progress = Progress::new(format!("replaying {policy}"));

    let mut replay =
        Replay::new(trace).check(args.check).on_progress(|done, all| progress.set(done, all));
    if let Some(Bytes(limit)) = args.limit {
        replay = replay.limit(limit);
    }
    if target.is_some() {
        replay = replay.on_placement(|placement| placed.push(placement));
    }
    let result = replay.run(&*pool);
    if let (Some(target), Ok(_)) = (target, &result) {
        target.write(|output| placements::write(&placed, output))?;
    }
    Ok(Outcome { policy, paging: pool.stats().paging, result })
}

/// A fault in any pool counts; short of that, one pool that fits is enough.
fn status(outcomes: &[Outcome]) -> Status {
    let mut errors = outcomes.iter().filter_map(|outcome| outcome.result.as_ref().err());
    match errors.find(|error| !error.does_not_fit()).map(|error| &error.cause) {
        Some(Error::Invalid(_) | Error::Unsupported(_)) => Status::BadInput,
        Some(_) => Status::Fault,
        None if outcomes.iter().any(|outcome| outcome.result.is_ok()) => Status::Done,
        None => Status::DoesNotFit,
    }
}

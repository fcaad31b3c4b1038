//! The `millpond` program: picks the command, and turns its outcome into an exit status.

mod convert;
mod destination;
mod devices;
mod input;
mod memory;
mod output;
mod plan;
mod progress;
mod replay;
mod report;
mod table;

use std::process::ExitCode;

use clap::Parser;

/// The memory layer of a tensor library: replay allocation traces and compare pools.
#[derive(Debug, Parser)]
#[command(name = "millpond", version)]
enum Command {
    /// Run a trace through one pool or all, and show memory and time
    Replay(replay::Args),
    /// Say what filled the memory and what would make it fit, and draw it in one HTML file
    Report(report::Args),
    /// Show what is live at the end of one trace and not of another, by call stack
    Diff(report::diff::Args),
    /// Work out offsets ahead of time, for a trace or a packing problem
    Plan(plan::Args),
    /// Rewrite a trace as CSV, or as a snapshot for PyTorch's viewer
    Convert(convert::Args),
    /// List the devices that can be opened here
    Devices(devices::Args),
}

/// How a run ended; the number is the exit status.
#[derive(Clone, Copy, Debug)]
enum Status {
    Done = 0,
    /// A check found damage, or the device broke down.
    Fault = 1,
    BadInput = 2,
    DoesNotFit = 3,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Replay(args) => replay::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Diff(args) => report::diff::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Devices(args) => devices::run(&args),
    };
    let status = outcome.unwrap_or_else(|error| {
        output::complain(format_args!("{error:#}"));
        Status::BadInput
    });
    ExitCode::from(status as u8)
}

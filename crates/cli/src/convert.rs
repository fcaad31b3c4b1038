//! `millpond convert`: any trace that we read, as our CSV or as a PyTorch snapshot.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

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
    let target = args.output.display();
    let snapshot = is_snapshot(&args.output)?;
    input::refuse_overwrite(&args.trace, &args.output)?;
    let (_, trace) = args.input.read_trace(Some(&args.trace))?;

    // Half a CSV file would pass for a shorter trace, so the file gets its name once it is whole.
    let mut name = std::ffi::OsString::from(format!(".{}.", std::process::id()));
    name.extend(args.output.file_name());
    let draft = args.output.with_file_name(name);
    let written = if snapshot {
        File::create(&draft).and_then(|file| trace.write_snapshot(file))
    } else {
        trace.save(&draft)
    };
    written
        .and_then(|()| fs::rename(&draft, &args.output))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("cannot write {target}"))?;
    output::print(format_args!("wrote {} events to {target}", count(trace.event_count())))?;
    Ok(Status::Done)
}

fn is_snapshot(path: &Path) -> Result<bool> {
    let name = path.to_string_lossy().to_ascii_lowercase();
    match [".csv", ".csv.gz", ".pickle", ".pkl"].into_iter().find(|end| name.ends_with(end)) {
        Some(end) => Ok(!end.starts_with(".csv")),
        None => bail!("-o {}: the name must end in .csv, .csv.gz or .pickle", path.display()),
    }
}

//! `millpond report`: what filled the memory and what would make it fit, as a page and a verdict.

mod curve;
mod growth;
mod history;
mod map;
mod page;
mod pools;
mod verdict;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use millpond::{Bytes, Policy};

use crate::destination::Destination;
use crate::{Status, input, output};
use history::History;
use pools::Replays;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A trace in any format, plain or gzipped; `-` for standard input
    trace: PathBuf,

    /// The HTML file to write [default: only print the verdict]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Judge the trace against this much memory, in place of its own limits: 24GiB, "1.5 GB"
    #[arg(long, value_name = "SIZE")]
    limit: Option<Bytes>,

    #[command(flatten)]
    input: input::Args,
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let target =
        args.output.as_deref().map(|path| Destination::new(path, [&*args.trace])).transpose()?;
    let (name, trace) = args.input.read_trace(Some(&args.trace))?;
    let limit = args.limit.map(|Bytes(limit)| limit);

    let history = History::new(&trace);
    // Only the page compares pools.
    let policies = if target.is_some() { &Policy::all()[..] } else { &[Policy::BestFit] };
    let replays =
        Replays::new(&trace, history.peak.need(), policies).with_context(|| name.clone())?;
    let verdict = verdict::sentences(&trace, &history, &replays, limit)?;
    output::print(verdict.join("\n"))?;

    if let Some(target) = target {
        // Pages get passed around, and the folders are nobody else's business.
        let name = Path::new(&name).file_name().unwrap_or_default().to_string_lossy();
        let page = page::render(&name, &trace, &history, &replays, limit, &verdict)?;
        target.write(|output| output.write_all(page.as_bytes()))?;
        output::print(format_args!("Wrote {target}."))?;
    }
    Ok(Status::Done)
}

/// Cuts text from a trace to a length that can be shown.
fn clip(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

//! `millpond report`: what filled the memory and what would make it fit, as a page and a verdict.

mod caveats;
mod curve;
pub(crate) mod diff;
mod findings;
mod growth;
mod history;
mod html;
mod kinds;
mod map;
mod page;
mod pools;
mod sites;
mod verdict;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Context, Result};
use millpond::Bytes;

use crate::destination::Destination;
use crate::{Status, input, output};
use findings::Findings;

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

    /// Print one JSON object a line, for each device
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    input: input::Args,
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let target =
        args.output.as_deref().map(|path| Destination::new(path, [&*args.trace])).transpose()?;
    let (name, mut traces) = args.input.read_all(&args.trace)?;
    let limit = args.limit.map(|Bytes(limit)| limit);

    let count = traces.len();
    let find = |trace| Findings::new(trace, limit, target.is_some(), count);
    let mut all = traces.iter_mut().map(find).collect::<Result<Vec<_>>>().context(name.clone())?;
    all.sort_by_key(|Findings { history, .. }| {
        Reverse((!history.failures.is_empty(), history.peak.need()))
    });
    for (index, findings) in all.iter().enumerate() {
        if args.json {
            output::print(findings.json()?)?;
        } else {
            let caveats = caveats::of(findings).into_iter().map(|line| format!("Note: {line}"));
            let lines: Vec<_> = verdict::sentences(findings).into_iter().chain(caveats).collect();
            output::print(format_args!(
                "{}{}",
                if index > 0 { "\n" } else { "" },
                lines.join("\n")
            ))?;
        }
    }
    if let Some(target) = target {
        html::save(&target, &page::render(&name, &all)?, args.json)?;
    }
    Ok(Status::Done)
}

/// Cuts text from a trace to a length that can be shown. A path's end tells most.
fn clip(text: &str) -> String {
    const HALF: usize = 100;
    let head = text.char_indices().nth(HALF).map_or(text.len(), |(at, _)| at);
    match text[head..].char_indices().nth_back(HALF) {
        Some((at, _)) => format!("{}…{}", &text[..head], &text[head + at..]),
        None => text.to_owned(),
    }
}

/// In quotes and escaped, so that text from a file cannot steer a terminal.
fn quoted(label: &str) -> String {
    if label.is_empty() { "memory with no label".to_owned() } else { format!("{:?}", clip(label)) }
}

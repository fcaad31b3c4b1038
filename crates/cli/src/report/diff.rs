//! `millpond diff`: what is live at the end of one trace and not of another, by stack.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use millpond::Bytes;
use millpond::trace::{Event, Trace};
use serde_json::json;

use super::findings::StackLine;
use super::history::Site;
use super::sites::Sites;
use super::{clip, html, quoted};
use crate::destination::Destination;
use crate::table::count;
use crate::{Status, input, output};

const PRINTED_STACKS: usize = 10;
const PRINTED_FRAMES: usize = 8;
const MAX_ROWS: usize = 20_000;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The earlier trace, in any format; `-` for standard input
    before: PathBuf,

    /// The later one
    after: PathBuf,

    /// The HTML file to write [default: only print the largest changes]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Print one JSON object a line, for each stack that changed
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    input: input::Args,
}

#[derive(Debug)]
struct Change<'a> {
    site: Site<'a>,
    bytes: i128,
    blocks: i128,
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let inputs = [&*args.before, &*args.after];
    ensure!(inputs != [Path::new("-"); 2], "only one of the traces can be standard input");
    let target = args.output.as_deref().map(|path| Destination::new(path, inputs)).transpose()?;
    let (before_name, before) = args.input.read_all(&args.before)?;
    let (after_name, after) = args.input.read_all(&args.after)?;
    let changes = changes(&before, &after);

    let headline = headline(&changes);
    if args.json {
        for &Change { site, bytes, blocks } in &changes {
            let line = StackLine { bytes, blocks, stack: site.stack.lines().collect() };
            output::print(serde_json::to_string(&line)?)?;
        }
    } else {
        output::print(&headline)?;
        print_largest(&changes)?;
    }
    if let Some(target) = target {
        let name = [before_name, after_name].map(|name| html::file_name(&name)).join(" → ");
        html::save(&target, &page(&name, &headline, &changes)?, args.json)?;
    }
    Ok(Status::Done)
}

/// The largest gain comes first, and the largest fall last.
fn changes<'a>(before: &'a [Trace], after: &'a [Trace]) -> Vec<Change<'a>> {
    let mut changes = HashMap::new();
    for (trace, sign) in after.iter().map(|one| (one, 1)).chain(before.iter().map(|one| (one, -1)))
    {
        let mut live = HashMap::new();
        for event in trace.events() {
            match event {
                Event::Alloc { id, demand, .. } => _ = live.insert(id, demand),
                Event::Free { id, .. } => _ = live.remove(&id),
                _ => {}
            }
        }
        // A trace has one copy of each stack, which is slow to hash.
        let mut sums = HashMap::new();
        for demand in live.into_values() {
            let site = Site::of(demand);
            let sum =
                sums.entry((site.label.as_ptr(), site.stack.as_ptr())).or_insert((site, 0, 0));
            (sum.1, sum.2) = (sum.1 + i128::from(demand.size), sum.2 + 1);
        }
        for (mut site, bytes, blocks) in sums.into_values() {
            // A snapshot knows a block's tag only while its history has the allocation.
            let untagged = site
                .stack
                .rsplit_once("\n[")
                .filter(|(_, tag)| tag.ends_with(']') && !tag.contains('\n'));
            site.stack = untagged.map_or(site.stack, |(stack, _)| stack);
            let change = changes.entry(site.stack).or_insert(Change { site, bytes: 0, blocks: 0 });
            change.site.label = change.site.label.min(site.label);
            (change.bytes, change.blocks) =
                (change.bytes + sign * bytes, change.blocks + sign * blocks);
        }
    }
    let mut changes: Vec<_> =
        changes.into_values().filter(|one| (one.bytes, one.blocks) != (0, 0)).collect();
    changes.sort_unstable_by_key(|change| (Reverse(change.bytes), change.site.stack));
    changes
}

fn amount(bytes: i128) -> String {
    let size = Bytes(bytes.unsigned_abs().try_into().unwrap_or(u64::MAX));
    format!("{size} {}", if bytes < 0 { "less" } else { "more" })
}

fn headline(changes: &[Change<'_>]) -> String {
    if changes.is_empty() {
        return "The same is live at the end of both.".to_owned();
    }
    let total: i128 = changes.iter().map(|change| change.bytes).sum();
    let total = if total == 0 { "As much".to_owned() } else { amount(total) };
    format!("{total} is live at the end. Stacks that changed: {}.", count(changes.len() as u64))
}

/// Those that changed the most either way, in their order.
fn largest<'c, 'a>(changes: &'c [Change<'a>], most: usize) -> Vec<&'c Change<'a>> {
    let mut largest: Vec<_> = changes.iter().collect();
    largest.sort_by_key(|change| Reverse(change.bytes.abs()));
    largest.truncate(most);
    largest
}

fn print_largest(changes: &[Change<'_>]) -> Result<()> {
    for Change { site, bytes, blocks } in largest(changes, PRINTED_STACKS) {
        output::print(format_args!(
            "\n{} ({blocks:+} blocks) from {}",
            amount(*bytes),
            quoted(site.label)
        ))?;
        // PyTorch's own frames would crowd out the callers that tell two stacks apart.
        let callers = site.stack.lines().skip_while(|frame| *frame != site.label).skip(1);
        for frame in callers.filter(|frame| !frame.starts_with("torch/")).take(PRINTED_FRAMES) {
            output::print(format_args!("  called by {}", clip(frame).escape_debug()))?;
        }
    }
    match changes.len().saturating_sub(PRINTED_STACKS) {
        0 => Ok(()),
        rest => output::print(format_args!("\n{} more are in --json and -o.", count(rest as u64))),
    }
}

fn page(name: &str, headline: &str, changes: &[Change<'_>]) -> Result<String> {
    let mut sites = Sites::new(html::MAX_DATA_BYTES / 2);
    let rows = largest(changes, MAX_ROWS).into_iter().map(|change| {
        json!({"site": sites.index(change.site), "bytes": change.bytes as f64, "blocks": change.blocks as f64})
    });
    let rows: Vec<_> = rows.collect();
    let left_out = changes.len() - rows.len();
    let data = json!({"name": name, "headline": headline, "rows": rows, "left_out": left_out, "sites": sites});
    Ok(html::page(
        include_str!("assets/diff.html"),
        include_str!("assets/diff.js"),
        &html::json(&data)?,
    ))
}

//! Puts the findings, the style and the scripts into one HTML file of bounded size.

use anyhow::Result;
use millpond::Bytes;
use millpond::trace::Trace;
use serde::Serialize;

use super::clip;
use super::curve::Curve;
use super::growth::MIN_STEPS;
use super::history::{Group, History, NO_LABEL};
use super::map::Map;
use super::pools::{Replays, Run};
use crate::table::count;

const MAX_BYTES: usize = 9_500_000;
const MAX_BLOCKS: usize = 250_000;
const MAX_MARKS: usize = 2000;
const MAX_ROWS: usize = 100;

const SCRIPT: &str = concat!(
    include_str!("assets/text.js"),
    include_str!("assets/plot.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/map.js"),
    include_str!("assets/main.js"),
);

/// What the scripts know as `report`.
#[derive(Debug, Serialize)]
struct Data<'a> {
    name: String,
    summary: String,
    verdict: &'a [String],
    warnings: Vec<String>,
    events: u64,
    steps: Vec<u64>,
    peak_event: u64,
    need: u64,
    failure_event: Option<u64>,
    /// Each limit, from after so many events.
    limits: Vec<(u64, Option<u64>)>,
    recorded_reserved: Option<u64>,
    live: &'a Curve,
    pools: Vec<PoolRow<'a>>,
    peak_by_label: Vec<PeakRow>,
    peak_by_size: Vec<PeakRow>,
    growth: Vec<GrowthRow>,
    growth_note: String,
    map: Map,
}

#[derive(Debug, Serialize)]
struct PoolRow<'a> {
    name: String,
    reserved: &'a Curve,
    peak: u64,
    /// `None` if the trace does not fit.
    device_calls: Option<u64>,
}

#[derive(Debug, Serialize)]
struct PeakRow {
    label: String,
    size: Option<u64>,
    blocks: u64,
    bytes: u64,
}

#[derive(Debug, Serialize)]
struct GrowthRow {
    label: String,
    bytes: u64,
    steps: u64,
    rises: u64,
    left_behind: Option<(u64, u64)>,
}

pub(super) fn render(
    name: &str,
    trace: &Trace,
    history: &History<'_>,
    replays: &Replays,
    limit: Option<u64>,
    verdict: &[String],
) -> Result<String> {
    let peak = history.peak.event;
    let by_label = history.groups_at(peak, |life| (life.label, None));
    let by_size = history.groups_at(peak, |life| (life.label, Some(life.size)));
    let mut most = history.lives.len().min(MAX_BLOCKS);
    let mut data = Data {
        name: clip(name),
        summary: format!("events: {}, steps: {}", count(history.events), count(trace.step_count())),
        verdict,
        warnings: trace.warnings().iter().take(MAX_ROWS).map(|text| clip(text)).collect(),
        events: history.events,
        steps: thin(&history.steps),
        peak_event: peak,
        need: history.peak.need(),
        failure_event: history.first_failure.map(|failure| failure.event),
        limits: if limit.is_some() { vec![(0, limit)] } else { thin(&history.limits) },
        recorded_reserved: trace.recorded_reserved(),
        live: &history.live,
        pools: pool_rows(replays),
        peak_by_label: peak_rows(history, &by_label),
        peak_by_size: peak_rows(history, &by_size),
        growth: growth_rows(history),
        growth_note: growth_note(history),
        map: Map::new(history, &replays.places, most),
    };
    // The data goes in last, so that nothing in it is taken for a placeholder.
    let frame = include_str!("assets/page.html")
        .replace("/* style */", include_str!("assets/style.css"))
        .replace("/* script */", SCRIPT);
    loop {
        // With no `<` in it, no label can close the script element or open a comment.
        let json = serde_json::to_string(&data)?.replace('<', "\\u003c");
        if frame.len() + json.len() <= MAX_BYTES || most == 0 {
            return Ok(frame.replacen("/* data */", &json, 1));
        }
        most = most * 3 / 4;
        data.map = Map::new(history, &replays.places, most);
    }
}

fn thin<T: Copy>(marks: &[T]) -> Vec<T> {
    marks.iter().copied().step_by(marks.len().div_ceil(MAX_MARKS).max(1)).collect()
}

fn pool_rows<'a>(replays: &'a Replays) -> Vec<PoolRow<'a>> {
    let row = |name, run: &'a Run| PoolRow {
        name,
        reserved: &run.reserved,
        peak: run.reserved.peak(),
        device_calls: run.outcome.as_ref().ok().copied(),
    };
    let unlimited = replays.unlimited.iter().map(|run| row(run.policy.to_string(), run));
    let tightest = replays
        .tightest
        .iter()
        .map(|(limit, run)| row(format!("{} under {}", run.policy, Bytes(*limit)), run));
    unlimited.chain(tightest).collect()
}

/// The largest groups, and one row for the rest.
fn peak_rows(history: &History<'_>, groups: &[Group<(usize, Option<u64>)>]) -> Vec<PeakRow> {
    let (shown, rest) = groups.split_at(groups.len().min(MAX_ROWS));
    let rows = shown.iter().map(|&Group { key: (label, size), blocks, bytes }| PeakRow {
        label: label_text(history, label),
        size,
        blocks,
        bytes,
    });
    let rest = (!rest.is_empty()).then(|| PeakRow {
        label: format!("({} more)", count(rest.len() as u64)),
        size: None,
        blocks: rest.iter().map(|group| group.blocks).sum(),
        bytes: rest.iter().map(|group| group.bytes).sum(),
    });
    rows.chain(rest).collect()
}

fn growth_rows(history: &History<'_>) -> Vec<GrowthRow> {
    let fastest = history.growth.iter().flatten().take(MAX_ROWS);
    fastest
        .map(|growth| GrowthRow {
            label: label_text(history, growth.label),
            bytes: growth.bytes,
            steps: growth.steps,
            rises: growth.rises,
            left_behind: growth.left_behind,
        })
        .collect()
}

fn growth_note(history: &History<'_>) -> String {
    match history.growth.as_ref().map(Vec::len) {
        None => format!(
            "It takes {MIN_STEPS} steps to tell, and the trace has {}.",
            history.steps.len()
        ),
        Some(0) => "Nothing keeps growing, once set-up and warm-up are over.".to_owned(),
        Some(1..=MAX_ROWS) => {
            "Live bytes at the ends of steps, after set-up and warm-up.".to_owned()
        }
        Some(all) => format!("The fastest {MAX_ROWS} of {} labels that grow.", count(all as u64)),
    }
}

fn label_text(history: &History<'_>, label: usize) -> String {
    if label == NO_LABEL { "(no label)".to_owned() } else { clip(history.labels[label]) }
}

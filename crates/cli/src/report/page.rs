//! The findings as the data of a page, cut down to a bounded size.

use anyhow::Result;
use millpond::Policy;
use serde::Serialize;

use super::curve::Curve;
use super::findings::Findings;
use super::history::Group;
use super::kinds::Kind;
use super::map::Map;
use super::sites::Sites;
use super::{caveats, clip, html, verdict};

/// Further devices get only their headline.
pub(super) const MAX_DEVICES: usize = 16;
const MAX_BLOCKS: usize = 250_000;
const MAX_MARKS: usize = 2000;
const MAX_ROWS: usize = 5000;

const SCRIPT: &str = concat!(
    include_str!("assets/plot.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/map.js"),
    include_str!("assets/tree.js"),
    include_str!("assets/report.js"),
);

/// What the scripts know as `report`.
#[derive(Debug, Serialize)]
struct Device<'a> {
    verdict: Vec<String>,
    caveats: Vec<String>,
    is_one_moment: bool,
    events: u64,
    steps: Vec<u64>,
    peak_event: u64,
    need: u64,
    /// The event, the live bytes and the request of each.
    failures: Vec<[u64; 3]>,
    /// Each limit, from after so many events.
    limits: Vec<(u64, Option<u64>)>,
    live: &'a Curve,
    recorded: Option<&'a Curve>,
    pools: Vec<PoolRow<'a>>,
    at_peak: Vec<PeakRow>,
    growth: Vec<GrowthRow>,
    sites: Sites<'a>,
    /// Of each of the page's sites.
    kinds: Vec<&'static str>,
    map: Map,
}

#[derive(Debug, Serialize)]
struct PoolRow<'a> {
    name: String,
    is_default: bool,
    reserved: &'a Curve,
    /// `None` if the trace does not fit.
    device_calls: Option<u64>,
}

#[derive(Debug, Serialize)]
struct PeakRow {
    site: usize,
    size: Option<u64>,
    blocks: u64,
    bytes: u64,
}

#[derive(Debug, Serialize)]
struct GrowthRow {
    site: usize,
    bytes: u64,
    steps: u64,
    rises: u64,
    left_behind: Option<(u64, u64)>,
}

pub(super) fn render(name: &str, all: &[Findings<'_>]) -> Result<String> {
    let (shown, others) = all.split_at(all.len().min(MAX_DEVICES));
    let others: Vec<_> = others.iter().map(|one| verdict::sentences(one).swap_remove(0)).collect();
    let (name, others) = (html::json(&html::file_name(name))?, html::json(&others)?);
    let room = (html::MAX_DATA_BYTES - others.len()) / shown.len();
    let devices =
        shown.iter().map(|one| device(one, room, shown.len())).collect::<Result<Vec<_>>>()?;
    let json = format!(r#"{{"name":{name},"others":{others},"devices":[{}]}}"#, devices.join(","));
    Ok(html::page(include_str!("assets/report.html"), SCRIPT, &json))
}

/// JSON of at most `room` bytes.
fn device(findings: &Findings<'_>, room: usize, devices: usize) -> Result<String> {
    let mut most = findings.history.lives.len().min(MAX_BLOCKS / devices);
    loop {
        let json = html::json(&Device::new(findings, Sites::new(room / 3), most, devices))?;
        if json.len() <= room || most == 0 {
            return Ok(json);
        }
        most = most * 3 / 4;
    }
}

impl<'a> Device<'a> {
    fn new(
        findings: &'a Findings<'_>,
        mut sites: Sites<'a>,
        blocks: usize,
        devices: usize,
    ) -> Self {
        let Findings { trace, history, replays, limit, .. } = findings;
        let (rows, marks) = (MAX_ROWS / devices, MAX_MARKS / devices);
        let (mut kinds, mut known) = (vec![Kind::Other.name()], vec![None; history.sites.len()]);
        let mut index = |site: usize| {
            *known[site].get_or_insert_with(|| {
                let mut named = history.sites[site];
                if named.label.is_empty() && findings.kinds[site] == Kind::Gradients {
                    named.label = "(the backward pass, which has no Python stack)";
                }
                let index = sites.index(named);
                kinds.resize(sites.len(), findings.kinds[site].name());
                index
            })
        };
        let growth = history.growth.iter().flatten().take(rows / 10).map(|growth| GrowthRow {
            site: index(growth.site),
            bytes: growth.bytes,
            steps: growth.steps,
            rises: growth.rises,
            left_behind: growth.left_behind,
        });
        let growth = growth.collect();

        let groups = history.groups_at(history.peak.event, |life| (life.site, life.size));
        let (largest, rest) = groups.split_at(groups.len().min(rows));
        let row = |&Group { key: (site, size), blocks, bytes }| PeakRow {
            site: index(site),
            size: Some(size),
            blocks,
            bytes,
        };
        let mut at_peak: Vec<_> = largest.iter().map(row).collect();
        at_peak.extend((!rest.is_empty()).then(|| PeakRow {
            site: 0,
            size: None,
            blocks: rest.iter().map(|group| group.blocks).sum(),
            bytes: rest.iter().map(|group| group.bytes).sum(),
        }));
        let map = Map::new(history, &replays.places, blocks, index);

        let warnings = trace.warnings().iter().take(10).map(|text| clip(text));
        let pools = replays.unlimited.iter().map(|run| PoolRow {
            name: run.policy.to_string(),
            is_default: run.policy == Policy::BestFit,
            reserved: &run.reserved,
            device_calls: run.outcome.as_ref().ok().copied(),
        });
        Self {
            verdict: verdict::sentences(findings),
            caveats: warnings.chain(caveats::of(findings)).collect(),
            is_one_moment: history.is_one_moment,
            events: history.events,
            steps: thin(&history.steps, marks),
            peak_event: history.peak.event,
            need: history.peak.need(),
            failures: thin(&history.failures, marks)
                .iter()
                .map(|at| [at.event, at.live, at.size])
                .collect(),
            limits: if limit.is_some() { vec![(0, *limit)] } else { thin(&history.limits, marks) },
            live: &history.live,
            recorded: Some(&history.reserved).filter(|curve| curve.peak() > 0),
            pools: pools.collect(),
            at_peak,
            growth,
            sites,
            kinds,
            map,
        }
    }
}

fn thin<T: Copy>(marks: &[T], most: usize) -> Vec<T> {
    marks.iter().copied().step_by(marks.len().div_ceil(most).max(1)).collect()
}

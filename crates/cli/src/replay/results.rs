//! A replay's figures, as JSON for programs and as a table for people.

use millpond::kit::MemoryKind;
use millpond::trace::{Calls, Figures, ReplayError, Report, Trace};
use millpond::{Bytes, Device, PagingMode, Policy};
use serde::Serialize;

use super::Args;
use crate::table::{Table, count};

/// How one pool did.
#[derive(Debug)]
pub(super) struct Outcome {
    pub(super) policy: Policy,
    /// The mode that it ran in, which the device may have changed from the one asked for.
    pub(super) paging: PagingMode,
    pub(super) result: Result<Report, ReplayError>,
}

#[derive(Serialize)]
struct Line {
    pool: String,
    paging: String,
    events: u64,
    peak_live: u64,
    floor: u64,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Ending {
    Finished {
        peak_reserved: u64,
        device_calls: u64,
        ns_per_event: f64,
        steady_reserved: u64,
        steady_device_calls: u64,
        steady_ns_per_event: f64,
        planned_share: f64,
        steady_steps: u64,
        calls: Calls,
        steady_calls: Calls,
    },
    Failed {
        out_of_memory: bool,
        failed_event: Option<u64>,
        error: String,
    },
}

pub(super) fn json(trace: &Trace, outcome: &Outcome) -> serde_json::Result<String> {
    let rounded_ns = |figures: &Figures| (figures.ns_per_event() * 100.0).round() / 100.0;
    let ending = match &outcome.result {
        Ok(report @ Report { whole, steady, .. }) => Ending::Finished {
            peak_reserved: whole.peak_reserved,
            device_calls: whole.device_calls,
            ns_per_event: rounded_ns(whole),
            steady_reserved: steady.peak_reserved,
            steady_device_calls: steady.device_calls,
            steady_ns_per_event: rounded_ns(steady),
            planned_share: planned_share(report),
            steady_steps: steady.steps,
            calls: whole.calls,
            steady_calls: steady.calls,
        },
        Err(error) => Ending::Failed {
            out_of_memory: error.does_not_fit(),
            failed_event: error.event,
            error: error.to_string(),
        },
    };
    let pool = outcome.policy.to_string();
    serde_json::to_string(&Line {
        pool,
        paging: outcome.paging.to_string(),
        events: trace.event_count(),
        peak_live: trace.peak_live(),
        floor: trace.floor(),
        ending,
    })
}

pub(super) fn summary(
    args: &Args,
    name: &str,
    trace: &Trace,
    device: &Device,
    outcomes: &[Outcome],
) -> String {
    let header = [
        "pool",
        "peak reserved",
        "waste",
        "device calls",
        "waits",
        "ns/event",
        "steady calls",
        "steady ns",
        "planned",
    ];
    let mut table = Table::new(&header, 1);
    outcomes.iter().for_each(|outcome| table.push(row(trace, outcome)));

    let pages: String = outcomes.iter().filter_map(pages).collect();
    let floor = Some(trace.floor()).filter(|&floor| floor > trace.peak_live());
    let floor = floor.map_or(String::new(), |floor| {
        format!("Unless its streams wait for each other, the trace needs {}.\n", Bytes(floor))
    });
    let limit = args.limit.map_or(String::new(), |limit| format!(", limit {limit}"));
    let checked = match device.facts().kind {
        _ if !args.check || outcomes.iter().any(|outcome| outcome.result.is_err()) => "",
        MemoryKind::Null => {
            "\nCheck passed: no two live blocks shared a byte, and none was reused too early."
        }
        _ => "\nCheck passed: every block kept the tags at both of its ends.",
    };
    format!(
        "{name} on {device}{limit}: {} events, {} steps, peak live {}\n\n{table}\n\n{pages}{floor}\
         Waste is peak reserved beyond peak live. Steady is the last quarter of the steps.{checked}",
        count(trace.event_count()),
        count(trace.step_count()),
        Bytes(trace.peak_live()),
    )
}

fn row(trace: &Trace, Outcome { policy, result, .. }: &Outcome) -> Vec<String> {
    let (whole, steady, share) = match result {
        Ok(report) => (report.whole, report.steady, planned_share(report)),
        Err(error) if error.does_not_fit() => {
            return vec![policy.to_string(), "does not fit".into()];
        }
        Err(_) => return vec![policy.to_string(), "failed".into()],
    };
    let waste = match trace.peak_live() {
        0 => "-".to_owned(),
        live => format!("{:.1}%", (whole.peak_reserved as f64 / live as f64 - 1.0) * 100.0),
    };
    vec![
        policy.to_string(),
        Bytes(whole.peak_reserved).to_string(),
        waste,
        count(whole.device_calls),
        count(whole.calls.waits),
        format!("{:.1}", whole.ns_per_event()),
        count(steady.device_calls),
        format!("{:.1}", steady.ns_per_event()),
        if *policy == Policy::Planned { format!("{:.1}%", share * 100.0) } else { "-".to_owned() },
    ]
}

/// A line on what a pool did with pages, if it has them.
fn pages(Outcome { policy, paging, result }: &Outcome) -> Option<String> {
    let calls = result.as_ref().ok().filter(|_| *paging != PagingMode::Off)?.whole.calls;
    let [handles, maps, unmaps] = [calls.handles, calls.maps, calls.unmaps].map(count);
    let remaps = match calls.remaps {
        0 => String::new(),
        remaps => format!(", remaps {}", count(remaps)),
    };
    Some(format!(
        "{policy}, paging {paging}: handles {handles}, maps {maps}, unmaps {unmaps}{remaps}.\n"
    ))
}

fn planned_share(report: &Report) -> f64 {
    report.planned as f64 / report.allocations.max(1) as f64
}

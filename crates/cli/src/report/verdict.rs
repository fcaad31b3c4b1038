//! The findings in plain sentences, the same on the page and in the terminal.

use anyhow::Result;
use millpond::Bytes;
use millpond::trace::Trace;

use super::clip;
use super::history::{History, Moment, NO_LABEL};
use super::pools::{self, Replays};
use crate::table::count;

/// The first sentence is the headline. `limit` stands in for the limits in the trace.
pub(super) fn sentences(
    trace: &Trace,
    history: &History<'_>,
    replays: &Replays,
    limit: Option<u64>,
) -> Result<Vec<String>> {
    if history.peak.need() == 0 {
        return Ok(vec!["The trace allocates no memory.".to_owned()]);
    }
    let smallest = replays.tightest.as_ref().map(|&(limit, _)| limit);
    let mut sentences = vec![headline(trace, history, smallest), peak(history)];
    sentences.extend(history.first_failure.map(|moment| failure(trace, history, moment)));
    if limit.is_some() || history.limits.iter().any(|(_, limit)| limit.is_some()) {
        sentences.push(under_limit(trace, history, limit, smallest)?);
    }
    sentences.extend(smallest.map(|smallest| {
        let so_far = if history.failures > 0 { ", failed requests included" } else { "" };
        format!(
            "The smallest limit under which best-fit finishes the trace is {} MiB{so_far}.",
            smallest >> 20
        )
    }));
    sentences.extend(growth(history));
    Ok(sentences)
}

fn headline(trace: &Trace, history: &History<'_>, smallest: Option<u64>) -> String {
    let recorded = trace
        .recorded_reserved()
        .map(|bytes| format!("; the recorded allocator reserved {}", Bytes(bytes)));
    let fit = smallest.map_or("best-fit cannot finish under any limit".to_owned(), |smallest| {
        format!("best-fit fits in {}", Bytes(smallest))
    });
    format!("Needs {}{}; {fit}.", Bytes(history.peak.need()), recorded.unwrap_or_default())
}

fn peak(history: &History<'_>) -> String {
    let Moment { event, size, failed, .. } = history.peak;
    let mut sentence =
        format!("The peak is at event {} of {}", count(event), count(history.events));
    let step = history.steps.partition_point(|&end| end < event);
    if step < history.steps.len() {
        sentence += &format!(", in step {}", step + 1);
    }
    if failed {
        sentence += &format!(", and counts a failed request for {}", Bytes(size));
    }
    let by_label = history.groups_at(event, |life| life.label);
    if let Some(most) = by_label.first().filter(|most| most.key != NO_LABEL) {
        sentence += &format!("; {} holds the most, {}", name(history, most.key), Bytes(most.bytes));
    } else if let Some(most) = history.groups_at(event, |life| life.size).first() {
        let (bytes, blocks, size) = (Bytes(most.bytes), count(most.blocks), Bytes(most.key));
        sentence += &format!("; the size that holds the most is {blocks} × {size}, {bytes} in all");
    }
    sentence + "."
}

fn failure(trace: &Trace, history: &History<'_>, moment: Moment) -> String {
    let Moment { event, size, label, live, limit, .. } = moment;
    let mut sentence = format!("In the recording, a request for {}", Bytes(size));
    if label != NO_LABEL {
        sentence += &format!(" ({})", name(history, label));
    }
    sentence += &format!(" failed at event {} with {} live", count(event), Bytes(live));
    if history.failures > 1 {
        sentence += &format!(", the first of {} failures", count(history.failures));
    }
    let need = moment.need();
    let cause = match (limit, trace.recorded_reserved()) {
        (Some(limit), _) if need > limit => {
            format!("Together they pass the limit of {} by {}", Bytes(limit), Bytes(need - limit))
        }
        (Some(limit), _) => format!(
            "Together they are {} under the limit of {}, so the room was lost to fragmentation, \
             caching or the device's other users",
            Bytes(limit - need),
            Bytes(limit)
        ),
        (None, Some(reserved)) if need > reserved => format!(
            "Together they are {} more than the recorded allocator reserved",
            Bytes(need - reserved)
        ),
        (None, Some(_)) => "Together they are within what the recorded allocator reserved, which \
                            points to fragmentation"
            .to_owned(),
        (None, None) => format!("Together they need {}; the trace gives no limit", Bytes(need)),
    };
    format!("{sentence}. {cause}.")
}

fn under_limit(
    trace: &Trace,
    history: &History<'_>,
    given: Option<u64>,
    smallest: Option<u64>,
) -> Result<String> {
    let Some(stop) = pools::shortfall(trace, given)? else {
        let limit = given.map_or("the recorded limit".to_owned(), |limit| Bytes(limit).to_string());
        return Ok(format!("Under {limit}, best-fit finishes."));
    };
    let event = stop.event.unwrap_or(history.events);
    let Some(limit) = given.or_else(|| history.limit_at(event)) else {
        return Ok(format!("Best-fit does not fit at event {}, with no limit set.", count(event)));
    };
    let need = history.peak.need();
    let cause = if need > limit {
        format!("The peak alone is {} over, which no pool can help", Bytes(need - limit))
    } else {
        "The live bytes would fit, but not the whole pages under them and the memory that streams \
         still use"
            .to_owned()
    };
    let cure = smallest.filter(|&smallest| smallest > limit).map(|smallest| {
        format!(": raise the limit by {}, or keep that much less live", Bytes(smallest - limit))
    });
    Ok(format!(
        "Under {}, best-fit does not fit: it stops at event {}. {cause}{}.",
        Bytes(limit),
        count(event),
        cure.unwrap_or_default()
    ))
}

fn growth(history: &History<'_>) -> Option<String> {
    let growth = history.growth.as_ref()?;
    let Some(fastest) = growth.first() else {
        return Some("Nothing keeps growing from step to step.".to_owned());
    };
    let others = match growth.len() as u64 {
        1 => String::new(),
        labels => format!(", the fastest of {} that do", count(labels)),
    };
    let rate = Bytes(fastest.bytes.div_ceil(fastest.steps));
    Some(format!(
        "From step to step, {} grows by {rate} a step{others}.",
        name(history, fastest.label)
    ))
}

/// Quoted and escaped, so that a label cannot steer a terminal.
fn name(history: &History<'_>, label: usize) -> String {
    match label {
        NO_LABEL => "memory with no label".to_owned(),
        _ => format!("{:?}", clip(history.labels[label])),
    }
}

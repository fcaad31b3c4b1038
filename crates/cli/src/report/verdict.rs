//! The findings in plain sentences, the same on the page and in the terminal.

use std::collections::BTreeMap;

use millpond::Bytes;

use super::findings::Findings;
use super::growth::{Leak, MIN_STEPS};
use super::history::{Busy, History, Moment};
use super::kinds::Kind;
use super::quoted;
use crate::table::count;

/// A CUDA context with its libraries' kernels commonly takes up to about this.
const DRIVER: u64 = 1 << 30;

/// In steps.
const LONG_RUN: u64 = 100_000;

const SWITCH: &str = "MILLPOND_ENABLE=1 under PyTorch";

/// The first sentence is the headline.
pub(super) fn sentences(findings: &Findings<'_>) -> Vec<String> {
    let history = &findings.history;
    if history.peak.need() == 0 {
        let device = findings.device().map(|device| format!(" on {device}")).unwrap_or_default();
        let reserved = findings.trace.recorded_reserved().map(Bytes);
        let reserved = reserved.map(|bytes| format!(", though its allocator reserved {bytes}"));
        return vec![format!(
            "The trace allocates no memory{device}{}.",
            reserved.unwrap_or_default()
        )];
    }
    [
        Some(headline(findings)),
        Some(format!("Next: {}.", next_step(findings))),
        history.failures.first().map(|&moment| failure(findings, moment)),
        loss(findings),
        Some(peak(history)),
        kinds(findings),
        growth(history),
        under_limit(findings),
        room(findings),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// As [`Bytes`] spells it, but rounded up, so that it can be given back as a limit.
fn enough(bytes: u64) -> String {
    let unit = 1u128 << (bytes.checked_ilog2().unwrap_or(0) / 10 * 10);
    let parts = if u128::from(bytes) < 10 * unit { 100 } else { 10 };
    let up = (u128::from(bytes) * parts).div_ceil(unit) * unit / parts;
    Bytes(up.try_into().unwrap_or(u64::MAX)).to_string()
}

fn headline(findings: &Findings<'_>) -> String {
    let history = &findings.history;
    let mut line = String::new();
    if !history.failures.is_empty() {
        line += "Out of memory. ";
    }
    if let Some(leak) = leak(history) {
        line += &format!("Likely a leak: memory grows by {} a step. ", Bytes(leak.per_step));
    }
    let at_least = if history.is_one_moment { "at least " } else { "" };
    line += &format!("The job needs {at_least}{}", Bytes(history.peak.need()));
    line.extend(findings.device().map(|device| format!(" on {device}")));
    if findings.held > 0 {
        line += &format!(", and {} more for graphs and streams", Bytes(findings.held));
    }
    let reserved = findings.trace.recorded_reserved();
    line.extend(reserved.map(|bytes| format!("; its allocator reserved {}", Bytes(bytes))));
    match findings.ours() {
        _ if history.is_one_moment => line + ".",
        Some(ours) => {
            format!("{line}; millpond would reserve {} with default settings.", enough(ours))
        }
        None => line + "; no device could hold it.",
    }
}

/// Growth that would take a very long run to matter is no headline.
fn leak<'a>(history: &'a History<'_>) -> Option<&'a Leak> {
    history.leak.as_ref().filter(|leak| leak.per_step >= history.peak.need() / LONG_RUN)
}

fn next_step(findings: &Findings<'_>) -> String {
    let (history, failure, need) =
        (&findings.history, findings.history.failures.first(), findings.need());
    let start =
        history.largest_line().map(|(line, _)| format!(", starting with {}", quoted(line.key)));
    let less = format!("keep less live at once{}", start.unwrap_or_default());
    let room = findings.limit.or(failure.and_then(|failure| failure.limit));
    let fits = room.filter(|&room| findings.smallest_limit().is_some_and(|least| least <= room));
    let (ours, reserved) =
        (findings.ours().unwrap_or(u64::MAX), findings.trace.recorded_reserved());
    // What its own allocator would have taken, had nothing been refused.
    let theirs = reserved.or(failure.and_then(|failure| failure.limit));
    let theirs =
        theirs.map(|bytes| bytes.saturating_add(failure.map_or(0, |failure| failure.size)));
    let can_switch = findings.device().is_none_or(|device| device.starts_with("cuda"));
    let is_cured = can_switch
        && fits.is_some_and(|room| {
            theirs > Some(room) || failure.is_some() && findings.limit.is_none()
        });
    let saving = reserved.filter(|&bytes| can_switch && bytes.saturating_sub(ours) > bytes / 20);
    match room {
        Some(room)
            if is_cured
                && !history.is_one_moment
                && (failure.is_some() || leak(history).is_none()) =>
        {
            format!(
                "run it on millpond ({SWITCH}), which fits all that was recorded in {}",
                Bytes(room)
            )
        }
        _ if let Some(leak) = leak(history) => format!(
            "unless it is meant to grow, find what keeps the blocks from {}; another allocator will not help with that{}",
            quoted(history.sites[leak.site].label),
            saving
                .map(|bytes| format!(
                    ", though millpond ({SWITCH}) would save up to {}",
                    Bytes(bytes - ours)
                ))
                .unwrap_or_default()
        ),
        Some(room) if need > room => format!(
            "another allocator will not help, as the job needs {} more than the {} that it can have; {less}",
            enough(need - room),
            Bytes(room)
        ),
        _ if history.is_one_moment => "record a history, to see the peak".to_owned(),
        Some(room) if fits.is_none() => {
            format!("the live bytes fit in {}, but not with millpond either; {less}", Bytes(room))
        }
        Some(room) if failure.is_some() => {
            format!("give it {}, in which all that was recorded fits", Bytes(room))
        }
        None if failure.is_some() => format!(
            "if it can have less than {}, another allocator will not help, so {less}{}",
            enough(need),
            saving
                .map(|_| format!("; with more, run it on millpond ({SWITCH})"))
                .unwrap_or_default()
        ),
        _ if let Some(reserved) = saving => format!(
            "to save {}{}, run it on millpond ({SWITCH}); to save more, {less}",
            if findings.trace.recorded().earlier > 0 { "up to " } else { "about " },
            Bytes(reserved - ours)
        ),
        _ if reserved.is_some() && can_switch => {
            format!("another allocator will not help much; to use less, {less}")
        }
        _ => format!("to use less, {less}"),
    }
}

fn loss(findings: &Findings<'_>) -> Option<String> {
    let Busy { waiting, in_graphs, .. } = findings.history.busiest;
    let lost = Bytes(findings.lost()?);
    let mut sentence = if findings.history.is_one_moment {
        format!("At that moment {lost} lay idle in its allocator, perhaps left from a higher peak.")
    } else {
        format!("Its allocator lost {lost}: memory that it reserved beyond the most ever in use.")
    };
    for (bytes, what) in [
        (waiting, "were freed and still waited for another stream"),
        (in_graphs, "were kept for CUDA graphs or private pools"),
    ] {
        if bytes > 0 {
            sentence += &format!(
                " {} {what}, which is no loss; millpond's figure allows for it.",
                Bytes(bytes)
            );
        }
    }
    Some(sentence)
}

fn peak(history: &History<'_>) -> String {
    let Moment { event, size, failed, .. } = history.peak;
    let mut sentence = "At the peak".to_owned();
    let step = history.steps.partition_point(|&end| end < event);
    if history.is_one_moment {
        sentence = "At that moment".to_owned();
    } else if step < history.steps.len() {
        sentence += &format!(", in step {}", step + 1);
    }
    if failed {
        sentence += &format!(", which counts the failed request for {}", Bytes(size));
    }
    if let Some((most, is_second)) = history.largest_line() {
        let of_named = if is_second { " of what has a name" } else { "" };
        sentence +=
            &format!(", {} holds the most{of_named}: {}", quoted(most.key), Bytes(most.bytes));
        sentence.extend(caller(history, most.key));
    } else if let Some(most) = history.groups_at(event, |life| life.size).first() {
        let (bytes, blocks, size) = (Bytes(most.bytes), count(most.blocks), Bytes(most.key));
        sentence += &format!(", the size that holds the most is {blocks} × {size}, {bytes} in all");
    }
    sentence + "."
}

/// If several stacks lead to a line, where the largest part of its bytes parts from the others.
fn caller(history: &History<'_>, label: &str) -> Option<String> {
    let mut groups = history.groups_at(history.peak.event, |life| life.site);
    groups.retain(|group| history.sites[group.key].label == label);
    let callers =
        |site: usize| history.sites[site].stack.lines().skip_while(|&frame| frame != label);
    let mut stacks: Vec<_> = groups.iter().map(|group| (callers(group.key), group.bytes)).collect();
    loop {
        let mut sums = BTreeMap::new();
        for (frames, bytes) in &mut stacks {
            let sum = sums.entry(frames.find(|frame| !frame.starts_with("torch/"))).or_insert(0u64);
            *sum = sum.saturating_add(*bytes);
        }
        let (frame, &bytes) = sums.iter().max_by_key(|(_, bytes)| **bytes)?;
        let frame = (*frame)?;
        if sums.len() > 1 {
            return Some(format!(", of which {} through {}", Bytes(bytes), quoted(frame)));
        }
    }
}

fn kinds(Findings { history, kinds, .. }: &Findings<'_>) -> Option<String> {
    let mut groups = history.groups_at(history.peak.event, |life| kinds[life.site]);
    groups.sort_by_key(|group| group.key);
    let parts = groups.iter().map(|group| format!("{} {}", group.key.name(), Bytes(group.bytes)));
    let list = parts.collect::<Vec<_>>().join(", ");
    (groups.first()?.key != Kind::Other).then(|| format!("Going by the stacks: {list}."))
}

fn failure(Findings { history, .. }: &Findings<'_>, moment: Moment) -> String {
    let Moment { size, site, live, limit, .. } = moment;
    let mut sentence = format!("A request for {}", Bytes(size));
    if !history.sites[site].label.is_empty() {
        sentence += &format!(" ({})", quoted(history.sites[site].label));
    }
    sentence += &format!(" failed with {} live", Bytes(live));
    if history.failures.len() > 1 {
        sentence += &format!(", the first of {} failures", count(history.failures.len() as u64));
    }
    let need = moment.need();
    sentence.extend(limit.map(|room| match need.checked_sub(room) {
        Some(over @ 1..) => format!(
            ". Together they pass the {} that it could have by {}",
            Bytes(room),
            enough(over)
        ),
        _ => format!(
            ". Together they are {} under the {} that it could have",
            Bytes(room - need),
            Bytes(room)
        ),
    }));
    sentence + ". The job may have gone on to ask for more."
}

fn under_limit(findings: &Findings<'_>) -> Option<String> {
    let name = findings.limit.map_or("the recorded limit".to_owned(), |at| Bytes(at).to_string());
    let Err(stop) = findings.under_limit.as_ref()? else {
        return Some(format!("Under {name}, millpond finishes the trace."));
    };
    let history = &findings.history;
    let event = stop.event.map_or(history.events, |event| history.moment(event));
    let limit = findings.limit.or_else(|| history.limit_at(event))?;
    let cause = match findings.need().checked_sub(limit) {
        Some(over @ 1..) => format!("The peak alone is {} over", enough(over)),
        _ => "The live bytes would fit, but not the whole pages under them and the memory that \
              streams still use"
            .to_owned(),
    };
    let missing = findings.smallest_limit().and_then(|smallest| smallest.checked_sub(limit));
    let cure = missing
        .filter(|&bytes| bytes > 0)
        .map(|bytes| format!(": raise the limit by {}", enough(bytes)));
    Some(format!(
        "Under {}, the trace does not fit. {cause}{}.",
        Bytes(limit),
        cure.unwrap_or_default()
    ))
}

fn room(findings: &Findings<'_>) -> Option<String> {
    let smallest = findings.smallest_limit().filter(|_| !findings.history.is_one_moment)?;
    let mut sentence = format!(
        "The smallest limit under which millpond finishes the trace is {} MiB.",
        smallest.div_ceil(1 << 20)
    );
    if findings.device() != Some("cpu") {
        sentence += &format!(
            " A GPU's driver and libraries take up to about {} that no trace shows, so allow {} in all.",
            Bytes(DRIVER),
            enough(findings.ours()?.saturating_add(DRIVER))
        );
    }
    Some(sentence)
}

fn growth(history: &History<'_>) -> Option<String> {
    let Some(leak) = &history.leak else {
        return (!history.is_one_moment).then(|| match history.growth {
            Some(_) => "Nothing keeps growing from step to step.".to_owned(),
            None => format!(
                "It takes {MIN_STEPS} steps to tell a leak, and the file has {}. An optimizer marks them, or \
                 record_function(\"ProfilerStep#N\"), or a pool's end_step.",
                history.working_steps
            ),
        });
    };
    let (label, rate) = (quoted(history.sites[leak.site].label), Bytes(leak.site_per_step));
    Some(if leak.site_per_step >= leak.per_step / 4 {
        format!("From step to step, {label} grows by {rate} a step.")
    } else {
        format!(
            "The growth is spread over {} stacks or labels, such as {label}.",
            count(leak.sites)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_is_rounded_up_is_enough_when_it_is_read_back() {
        for bytes in (1..5000u64).map(|n| n * n * n * 977) {
            let Bytes(read) = enough(bytes).parse().unwrap();
            assert!((bytes..=bytes + bytes / 99).contains(&read), "{bytes}: {}", enough(bytes));
        }
        assert_eq!([enough(2_879_389_696), enough(10 << 20)], ["2.69 GiB", "10 MiB"]);
    }
}

//! The targets on the traces, and whether a run meets them.

use super::{EXPANDABLE, FIXED, PAGED, Replays, Trace, geometric_mean};
use crate::bench::table::{Target, percent, times};

type Verdict = Option<(bool, String)>;

pub(super) fn judge(replays: &Replays) -> Vec<Target> {
    let (all, repeating) = (&replays.traces, &replays.repeating());
    let best_fit = geometric_mean(all, |trace| replays.speed_up(trace));
    let planned = |traces| geometric_mean(traces, |trace| replays.planned_speed_up(trace));
    let no_calls = |trace: &Trace| Some(replays.get(PAGED, trace, "steady_device_calls")? == 0.0);
    [
        ("Best fit 10x as fast as PyTorch's faster mode", speed(best_fit, 10.0, 15.0)),
        (
            "A steady planned step 15x as fast, where steps repeat",
            speed(planned(repeating), 15.0, 30.0),
        ),
        ("A steady planned step 15x as fast, over all traces", speed(planned(all), 15.0, 30.0)),
        ("Waste at most 1 point above PyTorch's expandable mode, on each", waste_on_each(replays)),
        ("Mean waste at most 5.6%", waste(replays.mean_waste(PAGED), 5.6)),
        ("Mean waste at most 12.8% on fixed regions", waste(replays.mean_waste(FIXED), 12.8)),
        ("No steady device calls where steps repeat", every(repeating, no_calls)),
        (
            "Every trace finishes in 1.01 x peak live",
            every(all, |trace| replays.fits(PAGED, trace)),
        ),
    ]
    .map(|(target, verdict)| (target.to_owned(), verdict))
    .into()
}

fn speed(speed_up: Option<f64>, target: f64, goal: f64) -> Verdict {
    let speed_up = speed_up?;
    let reached = if speed_up >= goal { "past" } else { "short of" };
    Some((
        speed_up >= target,
        format!("{}, {reached} the further goal of {goal}x", times(speed_up)),
    ))
}

/// Judged to the one decimal that it is stated in.
fn waste(mean: Option<f64>, most: f64) -> Verdict {
    mean.map(|mean| (mean < most + 0.05, percent(mean)))
}

fn waste_on_each(replays: &Replays) -> Verdict {
    let gap =
        |trace| Some((replays.waste(PAGED, trace)? - replays.waste(EXPANDABLE, trace)?, trace));
    let (gap, trace) = replays.traces.iter().filter_map(gap).max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((gap <= 1.0, format!("{gap:+.2} points at worst, on {}", trace.name)))
}

fn every(traces: &[Trace], holds: impl Fn(&Trace) -> Option<bool>) -> Verdict {
    let mut exceptions = Vec::new();
    for trace in traces {
        exceptions.extend((!holds(trace)?).then(|| format!("; not {}", trace.name)));
    }
    let count = format!("{} of {}", traces.len() - exceptions.len(), traces.len());
    (!traces.is_empty()).then(|| (exceptions.is_empty(), count + &exceptions.concat()))
}

#[cfg(test)]
mod tests {
    use super::super::{PLANNED, PYTORCH};
    use super::*;
    use crate::bench::program::Subject;
    use crate::bench::results::Results;
    use crate::bench::table::unmet;

    /// Two traces that meet every target. Only the steps of `a` repeat.
    fn replays(subjects: &[Subject]) -> Replays {
        let mut results = Results::default();
        let traces = ["a", "b"].map(|name| Trace { name: name.into(), steps_repeat: name == "a" });
        for trace in &traces {
            for &subject in subjects {
                let line = format!(
                    r#"{{"peak_live": 1000, "peak_reserved": 1050, "ns_per_event": {},
                        "steady_ns_per_event": 10, "steady_device_calls": 0, "fits": 1}}"#,
                    if subject.is_ours() { 20 } else { 240 }
                );
                results.read(subject, &trace.name, line.as_bytes()).unwrap();
            }
        }
        Replays { traces: traces.into(), results }
    }

    fn missed(subject: Subject, trace: &str, name: &str, figure: f64) -> Vec<usize> {
        let mut replays = replays(&[PAGED, FIXED, PLANNED, PYTORCH, EXPANDABLE]);
        replays.results = replays.results.with(subject, trace, name, figure);
        unmet(&judge(&replays))
    }

    #[test]
    fn each_target_is_missed_for_its_own_reason() {
        assert!(missed(PAGED, "b", "steady_device_calls", 1.0).is_empty());
        assert_eq!(missed(EXPANDABLE, "b", "ns_per_event", 160.0), [0]);
        assert_eq!(missed(PLANNED, "a", "steady_ns_per_event", 17.0), [1]);
        assert_eq!(missed(PLANNED, "b", "steady_ns_per_event", 26.0), [2]);
        assert_eq!(missed(PAGED, "a", "peak_reserved", 1061.0), [3]);
        assert_eq!(missed(PAGED, "a", "peak_reserved", 1064.0), [3, 4]);
        assert_eq!(missed(FIXED, "a", "peak_reserved", 1208.0), [5]);
        assert_eq!(missed(PAGED, "a", "steady_device_calls", 1.0), [6]);
        assert_eq!(missed(PAGED, "b", "fits", 0.0), [7]);
    }

    #[test]
    fn a_target_that_lacks_its_peer_is_not_judged() {
        let targets = judge(&replays(&[PAGED, FIXED, PLANNED]));
        let judged: Vec<bool> = targets.iter().map(|(_, verdict)| verdict.is_some()).collect();
        assert_eq!(judged, [false, false, false, false, true, true, true, true]);
    }
}

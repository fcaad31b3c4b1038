//! The targets on the traces, and whether a run meets them.

use super::{EXPANDABLE, FILL, FIRST_COMMAND, FIXED, PAGED, Replays, Trace, geometric_mean};
use crate::bench::table::{Target, number, percent, thousands, times};

type Verdict = Option<(bool, String)>;

pub(super) fn judge(replays: &Replays) -> Vec<Target> {
    let all = &replays.traces;
    let (repeating, others): (Vec<_>, Vec<_>) = all.iter().cloned().partition(|t| t.steps_repeat);
    let waste = |trace: &Trace| replays.waste(PAGED, trace);
    let calls = |trace: &Trace| replays.calls(PAGED, &trace.name);
    let steady = |trace: &Trace| replays.steady_calls(PAGED, trace);
    let best_fit = geometric_mean(all, |trace| replays.speed_up(trace));
    let planned = |traces| geometric_mean(traces, |trace| replays.planned_speed_up(trace));
    let fits_at_once = |trace: &Trace| {
        Some(replays.fits(PAGED, trace)? && replays.calls(PAGED, &trace.limited())?.waits == 0.0)
    };
    [
        ("Each trace wastes at most 1%", worst(all, waste, 1.0, exact_percent)),
        ("Mean waste at most 0.6%", at_most(replays.mean_waste(PAGED), 0.6, exact_percent)),
        ("No trace waits for a stream", every(all, |trace| Some(calls(trace)?.waits == 0.0))),
        (
            "No driver call in a steady step, where steps repeat",
            every(&repeating, |trace| Some(steady(trace)? == 0.0)),
        ),
        ("At most 50 a steady step, where they do not", worst(&others, steady, 50.0, number)),
        ("At most 3,000 handles", worst(all, |t| Some(calls(t)?.handles), 3000.0, thousands)),
        ("At most 6,000 maps", worst(all, |t| Some(calls(t)?.maps), 6000.0, thousands)),
        ("80 GiB of 64 MiB blocks in at most 4,096 handles", fill(replays)),
        ("Best fit 14x as fast as PyTorch's faster mode", speed(best_fit, 14.0)),
        ("A steady planned step 22x as fast, where steps repeat", speed(planned(&repeating), 22.0)),
        ("A steady planned step 15x as fast, over all traces", speed(planned(all), 15.0)),
        ("Every trace finishes in 1.01 x peak live, with no wait", every(all, fits_at_once)),
        (
            "The README's first command runs",
            replays.succeeded(PAGED, FIRST_COMMAND).map(|ran| (ran, FIRST_COMMAND.to_owned())),
        ),
        (
            "Mean waste at most 12.8% on fixed regions",
            // Judged to the one decimal that it is stated in.
            at_most(replays.mean_waste(FIXED), 12.85, percent),
        ),
    ]
    .map(|(target, verdict)| (target.to_owned(), verdict))
    .into()
}

fn exact_percent(figure: f64) -> String {
    format!("{figure:.2}%")
}

fn speed(speed_up: Option<f64>, least: f64) -> Verdict {
    speed_up.map(|speed_up| (speed_up >= least, times(speed_up)))
}

fn at_most(figure: Option<f64>, most: f64, show: fn(f64) -> String) -> Verdict {
    figure.map(|figure| (figure <= most, show(figure)))
}

fn fill(replays: &Replays) -> Verdict {
    let handles = |subject| Some(replays.calls(subject, FILL)?.handles);
    let (met, ours) = at_most(handles(PAGED), 4096.0, thousands)?;
    let theirs = handles(EXPANDABLE).map(|n| format!("; {}: {}", EXPANDABLE.name, thousands(n)));
    Some((met, ours + &theirs.unwrap_or_default()))
}

/// Judges the trace whose figure is highest.
fn worst(
    traces: &[Trace],
    figure: impl Fn(&Trace) -> Option<f64>,
    most: f64,
    show: fn(f64) -> String,
) -> Verdict {
    let figures = traces.iter().map(|trace| Some((figure(trace)?, trace)));
    let figures = figures.collect::<Option<Vec<_>>>()?;
    let (figure, trace) = figures.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((figure <= most, format!("{} at worst, on {}", show(figure), trace.name)))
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
        let jobs = traces.iter().flat_map(|trace| [trace.name.clone(), trace.limited()]);
        for job in jobs.chain([FILL, FIRST_COMMAND].map(String::from)) {
            for &subject in subjects {
                let line = format!(
                    r#"{{"peak_live": 10000, "peak_reserved": 10010, "ns_per_event": {},
                        "steady_ns_per_event": 10, "steady_device_calls": 0, "steady_steps": 2,
                        "calls": {{"mallocs": 0, "frees": 0, "handles": 3000, "maps": 6000,
                            "set_accesses": 9, "unmaps": 0, "releases": 0, "waits": 0}},
                        "success": 1}}"#,
                    if subject.is_ours() { 16 } else { 240 }
                );
                results.read(subject, &job, line.as_bytes()).unwrap();
            }
        }
        Replays { traces: traces.into(), results }
    }

    fn missed(subject: Subject, job: &str, name: &str, figure: f64) -> Vec<usize> {
        let mut replays = replays(&[PAGED, FIXED, PLANNED, PYTORCH, EXPANDABLE]);
        replays.results = replays.results.with(subject, job, name, figure);
        unmet(&judge(&replays))
    }

    #[test]
    fn each_target_is_missed_for_its_own_reason() {
        assert!(missed(PAGED, "b", "steady_device_calls", 100.0).is_empty());
        assert_eq!(missed(PAGED, "a", "peak_reserved", 10101.0), [0]);
        assert_eq!(missed(PAGED, "a", "peak_reserved", 10111.0), [0, 1]);
        assert_eq!(missed(PAGED, "b", "calls.waits", 1.0), [2]);
        assert_eq!(missed(PAGED, "a", "steady_device_calls", 1.0), [3]);
        assert_eq!(missed(PAGED, "b", "steady_device_calls", 101.0), [4]);
        assert_eq!(missed(PAGED, "a", "calls.handles", 3001.0), [5]);
        assert_eq!(missed(PAGED, "b", "calls.maps", 6001.0), [6]);
        assert_eq!(missed(PAGED, FILL, "calls.handles", 4097.0), [7]);
        assert_eq!(missed(EXPANDABLE, "b", "ns_per_event", 200.0), [8]);
        assert_eq!(missed(PLANNED, "a", "steady_ns_per_event", 11.0), [9]);
        assert_eq!(missed(PLANNED, "b", "steady_ns_per_event", 26.0), [10]);
        assert_eq!(missed(PAGED, "b under a limit", "success", 0.0), [11]);
        assert_eq!(missed(PAGED, "b under a limit", "calls.waits", 1.0), [11]);
        assert_eq!(missed(PAGED, FIRST_COMMAND, "success", 0.0), [12]);
        assert_eq!(missed(FIXED, "a", "peak_reserved", 12570.0), [13]);
    }

    #[test]
    fn a_target_that_lacks_its_peer_is_not_judged() {
        let targets = judge(&replays(&[PAGED, FIXED, PLANNED]));
        assert_eq!(unmet(&targets), [8, 9, 10]);
        assert!(targets[8..=10].iter().all(|(_, verdict)| verdict.is_none()));
    }

    #[test]
    fn the_readme_opens_with_the_command_that_is_tried() {
        let readme = std::fs::read_to_string(crate::process::root().join("README.md")).unwrap();
        let first = readme.lines().find(|line| line.starts_with("cargo ")).unwrap();
        assert!(first.starts_with(&format!("cargo run --release -- {FIRST_COMMAND} ")), "{first}");
    }
}

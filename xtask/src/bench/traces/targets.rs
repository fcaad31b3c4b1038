//! The targets on the traces, and whether a run meets them.

use super::{
    EXPANDABLE, FILL, FIRST_COMMAND, FIXED, PAGED, PLANNED, PYTORCH, Replays, Trace, geometric_mean,
};
use crate::bench::table::{Target, number, percent, thousands, times};

type Verdict = Option<(bool, String)>;

pub(super) fn judge(replays: &Replays) -> Vec<Target> {
    let (one, several) = replays.by_streams();
    let named = |group: &str, (target, verdict)| (format!("{group}: {target}"), verdict);
    let one = one_stream(replays, one).map(|target| named("One stream", target));
    let several = several_streams(replays, several).map(|target| named("Several streams", target));
    let behind =
        |trace: &Trace| Some(replays.waste(PLANNED, trace)? - replays.waste(PAGED, trace)?);
    let planned = worst(&replays.traces, behind, 1.0, points);
    let planned = named("All traces", ("planned at most 1 point over best fit", planned));
    one.into_iter().chain(several).chain([planned]).collect()
}

fn several_streams(replays: &Replays, all: &[Trace]) -> [(&'static str, Verdict); 4] {
    let waste = |trace: &Trace| replays.waste(PAGED, trace);
    let over_floor = |trace: &Trace| Some(waste(trace)? - trace.waste_at(trace.floor));
    let over_pytorch = |trace: &Trace| {
        Some(waste(trace)? - replays.waste(PYTORCH, trace)?.min(replays.waste(EXPANDABLE, trace)?))
    };
    let fsdp2 = all.iter().find(|trace| trace.name == "fsdp2-train").and_then(waste);
    [
        ("waste within 2.5 points of the floor", worst(all, over_floor, 2.5, points)),
        ("no more than PyTorch's better mode", worst(all, over_pytorch, 0.0, points)),
        ("at most 5.4% on fsdp2-train", at_most(fsdp2, 5.4, exact_percent)),
        ("no wait by the host or by a stream", never_waits(replays, all)),
    ]
}

fn one_stream(replays: &Replays, all: &[Trace]) -> [(&'static str, Verdict); 14] {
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
        ("each trace wastes at most 1%", worst(all, waste, 1.0, exact_percent)),
        ("mean waste at most 0.6%", at_most(replays.mean_waste(PAGED, all), 0.6, exact_percent)),
        ("no trace waits for a stream", never_waits(replays, all)),
        (
            "no driver call in a steady step, where steps repeat",
            every(&repeating, |trace| Some(steady(trace)? == 0.0)),
        ),
        ("at most 50 a steady step, where they do not", worst(&others, steady, 50.0, number)),
        ("at most 3,000 handles", worst(all, |t| Some(calls(t)?.handles), 3000.0, thousands)),
        ("at most 6,000 maps", worst(all, |t| Some(calls(t)?.maps), 6000.0, thousands)),
        ("80 GiB of 64 MiB blocks in at most 4,096 handles", fill(replays)),
        ("best fit 14x as fast as PyTorch's faster mode", speed(best_fit, 14.0)),
        ("a steady planned step 22x as fast, where steps repeat", speed(planned(&repeating), 22.0)),
        ("a steady planned step 15x as fast, over all traces", speed(planned(all), 15.0)),
        ("every trace finishes in 1.01 x peak live, with no wait", every(all, fits_at_once)),
        (
            "the README's first command runs",
            replays.succeeded(PAGED, FIRST_COMMAND).map(|ran| (ran, FIRST_COMMAND.to_owned())),
        ),
        (
            "mean waste at most 12.8% on fixed regions",
            // Judged to the one decimal that it is stated in.
            at_most(replays.mean_waste(FIXED, all), 12.85, percent),
        ),
    ]
}

fn never_waits(replays: &Replays, traces: &[Trace]) -> Verdict {
    every(traces, |trace| Some(replays.calls(PAGED, &trace.name)?.waits == 0.0))
}

fn points(figure: f64) -> String {
    format!("{figure:+.2} points")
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
    use super::*;
    use crate::bench::program::Subject;
    use crate::bench::results::Results;
    use crate::bench::table::unmet;

    /// Traces that meet every target. Only the steps of `a` repeat, and it and `b` have one stream.
    fn replays(subjects: &[Subject]) -> Replays {
        let mut results = Results::default();
        let traces = [("a", 1, 10000), ("b", 1, 10000), ("c", 2, 10010), ("fsdp2-train", 3, 10400)]
            .map(|(name, streams, floor)| Trace {
                name: name.into(),
                peak_live: 10000,
                floor,
                strict_floor: 10000,
                streams,
                steps_repeat: name == "a",
            });
        let jobs = traces.iter().flat_map(|trace| [trace.name.clone(), trace.limited()]);
        for job in jobs.chain([FILL, FIRST_COMMAND].map(String::from)) {
            for &subject in subjects {
                let (reserved, ns) = if subject.is_ours() { (10010, 16) } else { (11000, 240) };
                let line = format!(
                    r#"{{"peak_live": 10000, "peak_reserved": {reserved}, "ns_per_event": {ns},
                        "steady_ns_per_event": 10, "steady_device_calls": 0, "steady_steps": 2,
                        "calls": {{"mallocs": 0, "frees": 0, "handles": 3000, "maps": 6000,
                            "set_accesses": 9, "unmaps": 0, "releases": 0, "waits": 0}},
                        "success": 1}}"#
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
        assert_eq!(missed(PAGED, "c", "peak_reserved", 10261.0), [14]);
        assert_eq!(missed(PYTORCH, "c", "peak_reserved", 10009.0), [15]);
        assert_eq!(missed(EXPANDABLE, "c", "peak_reserved", 10009.0), [15]);
        assert_eq!(missed(PAGED, "fsdp2-train", "peak_reserved", 10541.0), [16]);
        assert_eq!(missed(PAGED, "c", "calls.waits", 1.0), [17]);
        assert_eq!(missed(PLANNED, "b", "peak_reserved", 10111.0), [18]);
        assert_eq!(missed(PLANNED, "c", "peak_reserved", 10111.0), [18]);
    }

    #[test]
    fn a_target_that_lacks_its_peer_is_not_judged() {
        let targets = judge(&replays(&[PAGED, FIXED, PLANNED]));
        assert_eq!(unmet(&targets), [8, 9, 10, 15]);
        assert!(unmet(&targets).iter().all(|&index| targets[index].1.is_none()));
    }

    #[test]
    fn the_readme_opens_with_the_command_that_is_tried() {
        let readme = std::fs::read_to_string(crate::process::root().join("README.md")).unwrap();
        let first = readme.lines().find(|line| line.starts_with("cargo ")).unwrap();
        assert!(first.starts_with(&format!("cargo run --release -- {FIRST_COMMAND} ")), "{first}");
    }
}

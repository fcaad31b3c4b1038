//! The best-fit pool's targets, and whether a run meets them.

use super::{Row, geometric_mean, mean};

struct Verdict {
    met: bool,
    measured: String,
}

/// Gives `None` where the figures that it needs were not measured.
type Judge = fn(&[Row]) -> Option<Verdict>;

const TARGETS: [(&str, Judge); 6] = [
    ("1a. Waste at most 1 point above PyTorch's expandable mode on each trace", waste_on_each),
    ("1b. Mean waste below that mode's", mean_waste),
    ("1c. No steady device calls where steps repeat", steady_calls),
    ("2. Every trace finishes in 1.01 x peak live", fits),
    ("3. Mean waste at most 15% on fixed regions", fixed_waste),
    ("4. At least 6 times as fast as PyTorch's faster mode", speed),
];

pub(super) fn table(rows: &[Row]) -> String {
    let mut text = String::from("### Targets\n\n| target | result | measured |\n|---|---|---|\n");
    for (target, judge) in TARGETS {
        let (result, measured) = match judge(rows) {
            Some(Verdict { met, measured }) => (if met { "met" } else { "MISSED" }, measured),
            None => ("not measured", String::new()),
        };
        text += &format!("| {target} | {result} | {measured} |\n");
    }
    text
}

fn expandable_waste(row: &Row) -> Option<f64> {
    Some(row.peer.as_ref()?.expandable.run.waste())
}

fn waste_on_each(rows: &[Row]) -> Option<Verdict> {
    let (gap, trace) = rows
        .iter()
        .filter_map(|row| Some((row.ours.run.waste() - expandable_waste(row)?, &row.trace)))
        .max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(Verdict { met: gap <= 1.0, measured: format!("{gap:+.2} points at worst, on {trace}") })
}

fn mean_waste(rows: &[Row]) -> Option<Verdict> {
    let ours = mean(rows, |row| Some(row.ours.run.waste()))?;
    let theirs = mean(rows, expandable_waste)?;
    Some(Verdict { met: ours < theirs, measured: format!("{ours:.2}% against {theirs:.2}%") })
}

fn steady_calls(rows: &[Row]) -> Option<Verdict> {
    let repeating = rows.iter().filter(|row| row.steps_repeat);
    every(repeating, |row| row.ours.run.steady_device_calls == Some(0))
}

fn fits(rows: &[Row]) -> Option<Verdict> {
    every(rows.iter(), |row| row.ours.fits)
}

fn fixed_waste(rows: &[Row]) -> Option<Verdict> {
    let waste = mean(rows, |row| Some(row.ours_fixed.waste()))?;
    Some(Verdict { met: waste <= 15.0, measured: format!("{waste:.2}%") })
}

fn speed(rows: &[Row]) -> Option<Verdict> {
    let times = geometric_mean(rows, Row::speed_up)?;
    Some(Verdict { met: times >= 6.0, measured: format!("{times:.2}x, as a geometric mean") })
}

fn every<'a>(rows: impl Iterator<Item = &'a Row>, holds: fn(&Row) -> bool) -> Option<Verdict> {
    let (good, bad): (Vec<&Row>, Vec<&Row>) = rows.partition(|row| holds(row));
    let total = good.len() + bad.len();
    let mut measured = format!("{} of {total}", good.len());
    for row in &bad {
        measured += &format!("; not {}", row.trace);
    }
    (total > 0).then_some(Verdict { met: bad.is_empty(), measured })
}

#[cfg(test)]
mod tests {
    use super::super::replay::Run;
    use super::super::{Peer, Side};
    use super::*;

    fn side(peak_reserved: u64, ns_per_event: f64) -> Side {
        let steady_device_calls = Some(0);
        let run = Run {
            peak_live: 1000,
            peak_reserved,
            device_calls: 1,
            steady_device_calls,
            ns_per_event,
        };
        Side { run, fits: true }
    }

    /// The results on two traces that meet every target, once `change` has been made to the first.
    fn results(change: fn(&mut Row)) -> [Option<bool>; 6] {
        let mut rows = ["a", "b"].map(|trace| Row {
            trace: trace.into(),
            steps_repeat: true,
            ours: side(1030, 20.0),
            ours_fixed: side(1100, 20.0).run,
            peer: Some(Peer { default: side(1300, 140.0), expandable: side(1050, 900.0) }),
        });
        change(&mut rows[0]);
        TARGETS.map(|(_, judge)| judge(&rows).map(|verdict| verdict.met))
    }

    fn missed(change: fn(&mut Row)) -> Vec<usize> {
        let results = results(change);
        (0..results.len()).filter(|&target| results[target] != Some(true)).collect()
    }

    #[test]
    fn each_target_is_missed_for_its_own_reason() {
        assert!(missed(|_| {}).is_empty());
        assert_eq!(missed(|row| row.ours.run.peak_reserved = 1061), [0]);
        assert_eq!(missed(|row| row.ours.run.peak_reserved = 1071), [0, 1]);
        assert_eq!(missed(|row| row.ours.run.steady_device_calls = Some(1)), [2]);
        assert_eq!(missed(|row| row.ours.fits = false), [3]);
        assert_eq!(missed(|row| row.ours_fixed.peak_reserved = 1201), [4]);
        assert_eq!(missed(|row| row.ours.run.ns_per_event = 28.0), [5]);
    }

    #[test]
    fn a_mean_that_lacks_the_peer_is_not_judged() {
        let results = results(|row| row.peer = None);
        assert_eq!((results[1], results[4], results[5]), (None, Some(true), None));
    }
}

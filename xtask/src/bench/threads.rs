//! What a second thread costs: on the same pool, and freeing what the first one took.

use anyhow::Result;

use super::cpu::{BEST_FIT, BUCKET, LOOP_ALONE, MIMALLOC, POW2, SYSTEM};
use super::program::Subject;
use super::results::{Results, by_words};
use super::table::{Table, Target, number, times};
use super::{Bench, Findings};

pub(super) const SUBJECTS: [Subject; 6] = [BUCKET, POW2, BEST_FIT, SYSTEM, MIMALLOC, LOOP_ALONE];

const ALONE: &str = "pairs 65536 1";
const TOGETHER: &str = "pairs 65536 2";
const HANDED_OVER: &str = "hand-over 65536";

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let mut results = Results::default();
    let entrants = bench.enter(&SUBJECTS)?;
    results.measure(bench.rounds, &entrants, &[ALONE, TOGETHER, HANDED_OVER], by_words)?;

    let mut table = Table::new("", &entrants, |entrant| entrant.subject.name);
    let ns = |subject, job| results.get(subject, job, "ns").map(number);
    table.column("alone", |entrant| ns(entrant.subject, ALONE));
    table.column("two threads", |entrant| ns(entrant.subject, TOGETHER));
    table.column("over alone", |entrant| slowdown(&results, entrant.subject).map(times));
    table.column("freed by the other thread", |entrant| ns(entrant.subject, HANDED_OVER));
    let title = format!("Nanoseconds for a pair at 64 KiB, best of {}", bench.rounds);
    Ok(Findings { tables: table.render(&title), targets: targets(&results) })
}

fn slowdown(results: &Results, subject: Subject) -> Option<f64> {
    Some(results.get(subject, TOGETHER, "ns")? / results.get(subject, ALONE, "ns")?)
}

fn targets(results: &Results) -> Vec<Target> {
    let target = |pool: Subject| {
        let verdict = slowdown(results, pool).map(|ratio| (ratio <= 1.5, times(ratio)));
        (format!("{}: two threads cost at most 1.5x a pair alone", pool.name), verdict)
    };
    [BUCKET, POW2].map(target).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::table;

    #[test]
    fn only_the_pool_that_slows_by_more_than_half_misses() {
        let mut results = Results::default();
        for (pool, together) in [(BUCKET, 15.0), (POW2, 16.0)] {
            results.add(pool, ALONE, "ns", 10.0);
            results.add(pool, TOGETHER, "ns", together);
        }
        assert_eq!(table::unmet(&targets(&results)), [1]);
    }
}

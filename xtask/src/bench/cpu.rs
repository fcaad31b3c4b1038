//! An allocation and its free on the CPU: our pools beside the `malloc`s and offset-allocator.

use anyhow::Result;

use super::program::Program::{Measure, Peer};
use super::program::Subject;
use super::results::{Results, by_words};
use super::table::{Table, Target, number, percent, times};
use super::{Bench, Findings};

pub(super) const BUCKET: Subject = Subject::new("millpond bucket", Measure, &["bucket"]);
pub(super) const POW2: Subject = Subject::new("millpond pow2", Measure, &["pow2"]);
pub(super) const BEST_FIT: Subject = Subject::new("millpond best-fit", Measure, &["best-fit"]);
pub(super) const MIMALLOC: Subject = Subject::new("mimalloc", Peer("mimalloc"), &[]);
pub(super) const OFFSET_ALLOCATOR: Subject =
    Subject::new("offset-allocator", Peer("offset-allocator"), &[]);
/// What the loop costs by itself. On two threads it also shows whether both had a core.
pub(super) const LOOP_ALONE: Subject = Subject::new("no allocator", Measure, &["nothing"]);
const JEMALLOC: Subject = Subject::new("jemalloc", Peer("jemalloc"), &[]);

const SYSTEM_NAMES: [&str; 3] = if cfg!(all(target_os = "linux", target_env = "gnu")) {
    ["glibc", "glibc, tuned", "glibc, its own alignment"]
} else {
    ["system", "system, which ignores the tuning", "system, its own alignment"]
};
pub(super) const SYSTEM: Subject = Subject::new(SYSTEM_NAMES[0], Measure, &["system"]);

// The tuned ones keep their memory and use huge pages, as in `benches/peers/host`.
const TUNED_SYSTEM: Subject = SYSTEM.tuned(
    SYSTEM_NAMES[1],
    &[(
        "GLIBC_TUNABLES",
        "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1",
    )],
);
const TUNED_MIMALLOC: Subject = MIMALLOC.tuned(
    "mimalloc, tuned",
    &[("MIMALLOC_PURGE_DELAY", "-1"), ("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1")],
);
const TUNED_JEMALLOC: Subject = JEMALLOC.tuned(
    "jemalloc, tuned",
    &[("_RJEM_MALLOC_CONF", "thp:always,dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0")],
);

const MALLOCS: [Subject; 6] =
    [SYSTEM, TUNED_SYSTEM, MIMALLOC, TUNED_MIMALLOC, JEMALLOC, TUNED_JEMALLOC];

pub(super) const SUBJECTS: [Subject; 12] = [
    BUCKET,
    POW2,
    BEST_FIT,
    SYSTEM,
    TUNED_SYSTEM,
    Subject::new(SYSTEM_NAMES[2], Measure, &["system-unaligned"]),
    MIMALLOC,
    TUNED_MIMALLOC,
    JEMALLOC,
    TUNED_JEMALLOC,
    OFFSET_ALLOCATOR,
    LOOP_ALONE,
];

const SMALL: &str = "pairs 256 1";
const MEDIUM: &str = "pairs 65536 1";
const LARGE: &str = "pairs 4194304 1";
const MIXED: &str = "pairs mixed 1";
const WASTE: &str = "waste";

/// Each job, and its heading.
const COLUMNS: [(&str, &str); 5] = [
    (SMALL, "256 B"),
    (MEDIUM, "64 KiB"),
    (LARGE, "4 MiB"),
    (MIXED, "mixed"),
    ("pairs mixed 2", "mixed, two threads"),
];

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let mut results = Results::default();
    let entrants = bench.enter(&SUBJECTS)?;
    results.measure(bench.rounds, &entrants, &COLUMNS.map(|(job, _)| job), by_words)?;
    // Waste is exact, so one round does. A `malloc` does not say what it reserves.
    let counted = entrants.iter().filter(|entrant| {
        entrant.subject.is_ours() || entrant.subject.program == OFFSET_ALLOCATOR.program
    });
    results.measure(1, &counted.cloned().collect::<Vec<_>>(), &[WASTE], by_words)?;

    let mut table = Table::new("", &entrants, |entrant| entrant.subject.name);
    for (job, heading) in COLUMNS {
        table.column(heading, |entrant| results.get(entrant.subject, job, "ns").map(number));
    }
    table.column("waste on mixed", |entrant| results.waste(entrant.subject, WASTE).map(percent));
    let title = format!("Nanoseconds for an allocation and its free, best of {}", bench.rounds);
    Ok(Findings { tables: table.render(&title), targets: targets(&results) })
}

fn targets(results: &Results) -> Vec<Target> {
    // The slowest of ours, against the fastest of theirs.
    let within = |most: f64, job, ours: &[Subject], theirs: &[Subject]| {
        let ranked = |subjects: &[Subject]| {
            let timed = |&subject: &Subject| Some((results.get(subject, job, "ns")?, subject.name));
            let mut ranked = subjects.iter().map(timed).collect::<Option<Vec<_>>>()?;
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            Some(ranked)
        };
        let ((our_ns, us), (their_ns, them)) = (*ranked(ours)?.last()?, *ranked(theirs)?.first()?);
        let ratio = our_ns / their_ns;
        Some((ratio <= most, format!("{us} takes {} the time of {them}", times(ratio))))
    };
    let waste = results.waste(BEST_FIT, WASTE).zip(results.waste(OFFSET_ALLOCATOR, WASTE));
    let less_waste = waste.map(|(ours, theirs)| {
        (ours < theirs, format!("{} against {}", percent(ours), percent(theirs)))
    });
    let classes = &[BUCKET, POW2];
    [
        (
            "256 B: size classes within 3x mimalloc",
            within(3.0, SMALL, classes, &[MIMALLOC, TUNED_MIMALLOC]),
        ),
        ("64 KiB: size classes beat every malloc", within(1.0, MEDIUM, classes, &MALLOCS)),
        ("4 MiB: size classes beat every malloc", within(1.0, LARGE, classes, &MALLOCS)),
        ("Mixed: best fit beats every malloc", within(1.0, MIXED, &[BEST_FIT], &MALLOCS)),
        (
            "Mixed: best fit within 1.25x offset-allocator",
            within(1.25, MIXED, &[BEST_FIT], &[OFFSET_ALLOCATOR]),
        ),
        ("Mixed: best fit wastes less than offset-allocator", less_waste),
    ]
    .map(|(target, verdict)| (target.to_owned(), verdict))
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::table;

    #[test]
    fn each_target_is_missed_for_its_own_reason() {
        let mut met = Results::default();
        for subject in SUBJECTS {
            let cost = if subject.is_ours() { 20.0 } else { 30.0 };
            COLUMNS.iter().for_each(|(job, _)| met.add(subject, job, "ns", cost));
            met.add(subject, WASTE, "peak_live", 10.0);
            met.add(subject, WASTE, "peak_reserved", cost);
        }
        let missed = |subject, job, ns| table::unmet(&targets(&met.with(subject, job, "ns", ns)));
        assert!(missed(MIMALLOC, SMALL, 7.0).is_empty());
        assert_eq!(missed(TUNED_MIMALLOC, SMALL, 6.0), [0]);
        assert_eq!(missed(POW2, MEDIUM, 31.0), [1]);
        assert_eq!(missed(TUNED_JEMALLOC, LARGE, 19.0), [2]);
        assert_eq!(missed(BEST_FIT, MIXED, 31.0), [3]);
        assert_eq!(missed(OFFSET_ALLOCATOR, MIXED, 15.0), [4]);
        assert_eq!(table::unmet(&targets(&met.with(BEST_FIT, WASTE, "peak_reserved", 30.0))), [5]);
        assert_eq!(table::unmet(&targets(&Results::default())).len(), 6);
    }
}

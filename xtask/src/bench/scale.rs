//! How an event's cost, and a pool's bookkeeping, grow from a thousand live blocks to a million.

use std::process::Command;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cpu::{BEST_FIT, BUCKET, POW2};
use super::program::{Entrant, Program, Subject, require};
use super::results::{Results, by_words, finish};
use super::table::{self, Table, Target, number, thousands, times};
use super::{Bench, Findings};

pub(super) const SUBJECTS: [Subject; 5] = [
    BUCKET,
    POW2,
    BEST_FIT,
    Subject::new("millpond planned", Program::Measure, &["planned"]),
    Subject::new("millpond direct", Program::Measure, &["direct"]),
];

const LIVE_BLOCKS: [u32; 4] = [1000, 10_000, 100_000, 1_000_000];

const INSTRUCTIONS: &str = "instructions_per_event";

fn job(blocks: u32) -> String {
    format!("scale {blocks}")
}

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let mut results = Results::default();
    let entrants = bench.enter(&SUBJECTS)?;
    results.measure(bench.rounds, &entrants, &LIVE_BLOCKS.map(job), by_words)?;
    match require("valgrind", "valgrind", &["--version"]) {
        Ok(()) => count_all(&mut results, &entrants)?,
        Err(why) => _ = bench.skipped.insert(format!("the count of instructions: {why}")),
    }

    let table_of = |figure, show: fn(f64) -> String| {
        let mut table = Table::new("live blocks", &entrants, |entrant| entrant.subject.name);
        for blocks in LIVE_BLOCKS {
            let cell = |entrant: &Entrant| results.get(entrant.subject, &job(blocks), figure);
            table.column(&thousands(blocks.into()), |entrant| cell(entrant).map(show));
        }
        table
    };
    let first =
        |entrant: &Entrant| results.get(entrant.subject, &job(LIVE_BLOCKS[0]), "handle_bytes");
    let handle = entrants.iter().find_map(first).unwrap_or_default();
    let tables = [
        table_of(INSTRUCTIONS, thousands).render("Instructions per event"),
        table_of("ns_per_event", number)
            .render(&format!("Nanoseconds per event as the pool grows, best of {}", bench.rounds)),
        table_of("hit_rate", |rate| table::percent(rate * 100.0)).render("Hits"),
        table_of("bytes_per_block", thousands).render(&format!(
            "Bytes of bookkeeping per live block, beside the {handle} of its `Block`"
        )),
    ];
    Ok(Findings { tables: tables.concat(), targets: targets(&results) })
}

/// A count does not depend on what else is running, so the pools are counted side by side.
fn count_all(results: &mut Results, entrants: &[Entrant]) -> Result<()> {
    thread::scope(|scope| {
        let start = |entrant| scope.spawn(move || LIVE_BLOCKS.map(|blocks| count(entrant, blocks)));
        let counters: Vec<_> = entrants.iter().map(start).collect();
        for (entrant, counter) in entrants.iter().zip(counters) {
            let counts = counter.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            for (blocks, count) in LIVE_BLOCKS.into_iter().zip(counts) {
                results.add(entrant.subject, &job(blocks), INSTRUCTIONS, count?);
            }
        }
        Ok(())
    })
}

/// Instructions per event, as callgrind counts them over one sample.
fn count(entrant: &Entrant, blocks: u32) -> Result<f64> {
    let inner = by_words(entrant, &format!("count {blocks}"));
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    command.arg("--toggle-collect=*counted_sample*");
    let output = finish(command.arg(inner.get_program()).args(inner.get_args()))?;

    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| line.split_once("Collected :"));
    let total: f64 = total.context("callgrind gave no total")?.1.trim().parse()?;
    ensure!(total > 0.0, "callgrind found no function named `counted_sample`");
    let figures: Value = serde_json::from_slice(&output.stdout)?;
    Ok(total / figures["events"].as_f64().context("no `events`")?)
}

fn targets(results: &Results) -> Vec<Target> {
    let growth = |pool| {
        let counts =
            LIVE_BLOCKS.iter().map(|&blocks| results.get(pool, &job(blocks), INSTRUCTIONS));
        let counts = counts.collect::<Option<Vec<f64>>>()?;
        let ratio = counts[1..].iter().copied().reduce(f64::max)? / counts[0];
        Some((ratio <= 2.0, times(ratio)))
    };
    let target = |pool: Subject| {
        (format!("{}: at most 2x the instructions of 1,000 blocks", pool.name), growth(pool))
    };
    SUBJECTS.map(target).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_misses_if_any_size_takes_over_twice_the_instructions() {
        let mut flat = Results::default();
        for pool in SUBJECTS {
            LIVE_BLOCKS.iter().for_each(|&blocks| flat.add(pool, &job(blocks), INSTRUCTIONS, 50.0));
        }
        let missed =
            |count| table::unmet(&targets(&flat.with(POW2, &job(100_000), INSTRUCTIONS, count)));
        assert_eq!((missed(100.0), missed(101.0)), (vec![], vec![1]));
    }
}

//! Compares global allocators on a candle model and an ndarray loop, on Linux with glibc.
//!
//! Each run is a process of its own. Every round runs all contenders, in a new order.

mod footprints;
mod heap;
mod measure;
mod workloads;

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::measure::Costs;

const USAGE: &str =
    "usage: millpond-host-peers [--rounds N] [--thresholds] [model] [loop] [footprints]";

struct Contender {
    heap: &'static str,
    tuning: &'static [(&'static str, &'static str)],
}

/// Tuned peers keep their memory and use huge pages, as millpond does by default.
const PEERS: &[Contender] = &[
    untuned("glibc"),
    Contender {
        heap: "glibc",
        tuning: &[(
            "GLIBC_TUNABLES",
            "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1",
        )],
    },
    untuned("mimalloc"),
    Contender {
        heap: "mimalloc",
        tuning: &[("MIMALLOC_PURGE_DELAY", "-1"), ("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1")],
    },
    untuned("jemalloc"),
    Contender {
        heap: "jemalloc",
        tuning: &[(
            "_RJEM_MALLOC_CONF",
            "thp:always,dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0",
        )],
    },
    untuned("millpond"),
];

const THRESHOLDS: &[Contender] = &[
    untuned("from 16 KiB"),
    untuned("from 64 KiB"),
    untuned("from 128 KiB"),
    untuned("from 512 KiB"),
    untuned("from 2 MiB"),
    untuned("from 8 MiB"),
];

const fn untuned(heap: &'static str) -> Contender {
    Contender { heap, tuning: &[] }
}

impl Contender {
    fn name(&self) -> String {
        format!("{}{}", self.heap, if self.tuning.is_empty() { "" } else { ", tuned" })
    }

    fn run(&self, workload: &str) -> Result<(Costs, u64)> {
        let mut child = Command::new(env::current_exe()?);
        for (variable, _) in PEERS.iter().flat_map(|peer| peer.tuning) {
            child.env_remove(variable);
        }
        child.env(heap::VARIABLE.to_str()?, self.heap).envs(self.tuning.iter().copied());
        let output = child.args(["--run", workload]).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{workload} under {}: {}", self.name(), output.status);
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

fn main() -> Result<()> {
    let (mut rounds, mut contenders, mut chosen) = (5, PEERS, Vec::new());
    let mut arguments = env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--run" => return run_here(&arguments.next().context(USAGE)?),
            "--rounds" => rounds = arguments.next().context(USAGE)?.parse().context(USAGE)?,
            "--thresholds" => contenders = THRESHOLDS,
            "model" | "loop" | "footprints" => chosen.push(argument),
            _ => bail!(USAGE),
        }
    }
    ensure!(rounds > 0, "--rounds must be at least 1");
    if chosen.is_empty() {
        chosen = vec!["footprints".into(), "model".into(), "loop".into()];
    }
    chosen.iter().try_for_each(|workload| match workload.as_str() {
        "footprints" => compare_footprints(rounds),
        _ => compare(workload, contenders, rounds),
    })
}

fn compare_footprints(rounds: usize) -> Result<()> {
    println!("\nfootprints: medians of {rounds} rounds, and the range of the times\n");
    println!("| Program | glibc: peak resident, MiB | millpond | glibc: time, s | millpond |");
    println!("|---|--:|--:|--:|--:|");
    for (name, _) in footprints::ALL {
        let both = take_turns(name, &[untuned("glibc"), untuned("millpond")], rounds)?;
        let [theirs, ours] = [0, 1].map(|one| both[one].median[3]);
        let [their_time, time] =
            [0, 1].map(|one| format!("{:.2} ({})", both[one].median[0], both[one].range));
        let miss = if ours > theirs * 1.25 + 64.0 { ", a MISS" } else { "" };
        println!("| {name} | {theirs:.0} | {ours:.0}{miss} | {their_time} | {time} |");
    }
    Ok(())
}

fn run_here(workload: &str) -> Result<()> {
    let measured = match workload {
        "model" => workloads::model()?,
        "loop" => workloads::array_loop()?,
        _ => measure::measure(
            footprints::ALL.iter().find(|one| one.0 == workload).context(USAGE)?.1,
        )?,
    };
    println!("{}", serde_json::to_string(&measured)?);
    Ok(())
}

struct Summary {
    median: Costs,
    /// Of the time.
    range: String,
}

fn take_turns(workload: &str, contenders: &[Contender], rounds: usize) -> Result<Vec<Summary>> {
    let mut runs = vec![Vec::new(); contenders.len()];
    let mut order: Vec<usize> = (0..contenders.len()).collect();
    let (mut random, mut first_output) = (fastrand::Rng::with_seed(1), None);
    for _ in 0..rounds {
        random.shuffle(&mut order);
        for &index in &order {
            let (costs, output) = contenders[index].run(workload)?;
            let same = *first_output.get_or_insert(output) == output;
            ensure!(same, "{workload} gave another output under {}", contenders[index].name());
            runs[index].push(costs);
        }
    }

    let summarize = |runs: &Vec<Costs>| {
        let sorted: [Vec<f64>; 4] = std::array::from_fn(|cost| {
            let mut values: Vec<f64> = runs.iter().map(|costs| costs[cost]).collect();
            values.sort_by(f64::total_cmp);
            values
        });
        let median = sorted.each_ref().map(|all| all[(rounds - 1) / 2].midpoint(all[rounds / 2]));
        Summary { median, range: format!("{:.2} to {:.2}", sorted[0][0], sorted[0][rounds - 1]) }
    };
    Ok(runs.iter().map(summarize).collect())
}

fn compare(workload: &str, contenders: &[Contender], rounds: usize) -> Result<()> {
    let summaries = take_turns(workload, contenders, rounds)?;
    println!("\n{workload}: medians of {rounds} rounds; all outputs are identical\n");
    println!("| Allocator | Time, s | Range, s | CPU, s | Page faults | Peak resident, MiB |");
    println!("|---|--:|--:|--:|--:|--:|");
    let mut medians = Vec::new();
    for (contender, Summary { median, range }) in contenders.iter().zip(summaries) {
        let ([time, cpu, faults, peak], name) = (median, contender.name());
        println!("| {name} | {time:.3} | {range} | {cpu:.3} | {faults:.0} | {peak:.0} |");
        medians.push((contender, median));
    }
    print_ratios(&medians);
    Ok(())
}

/// Sets millpond against glibc's default, and against the fastest tuned peer.
fn print_ratios(medians: &[(&Contender, Costs)]) {
    let named = |name| medians.iter().find(|(contender, _)| contender.name() == name);
    let Some((_, ours)) = named("millpond") else { return };
    let tuned = medians.iter().filter(|(contender, _)| !contender.tuning.is_empty());
    let fastest = tuned.min_by(|(_, a), (_, b)| a[0].total_cmp(&b[0]));
    println!();
    for (peer, theirs) in [named("glibc"), fastest].into_iter().flatten() {
        println!(
            "Against {}: {:.2} times as fast ({:.2} by CPU time), in {:.2} times the memory.",
            peer.name(),
            theirs[0] / ours[0],
            theirs[1] / ours[1],
            ours[3] / theirs[3]
        );
    }
}

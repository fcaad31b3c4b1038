//! One measurement of one allocator, as `cargo xtask bench` asks for it on a command line.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use millpond_alloc_trace::Trace;
use serde_json::json;

use crate::gauge::Gauge;
use crate::{Script, Subject, Workload};

const USAGE: &str =
    "a job is `pairs BYTES|mixed THREADS`, `hand-over BYTES`, `waste` or `replay TRACE`";

/// Replacements over which the waste of mixed sizes is taken.
const WASTE_PAIRS: u64 = 200_000;
/// Timed passes of a trace. They follow one that takes the bytes, as in `Replay`.
const WARM_PASSES: usize = 4;

/// What to measure.
#[derive(Debug)]
pub enum Job {
    /// The time of a workload, on this many threads.
    Pairs(Workload, usize),
    /// The waste on mixed sizes.
    Waste,
    /// The waste and the time of a trace.
    Replay(PathBuf),
}

impl Job {
    /// Reads the program's arguments, after the first `skipped` of them.
    pub fn from_arguments(skipped: usize) -> Result<Self> {
        let words: Vec<String> = std::env::args().skip(1 + skipped).collect();
        let workload = |word| match word {
            "mixed" => Ok(Workload::Mixed),
            bytes => str::parse(bytes).map(Workload::Fixed).context(USAGE),
        };
        Ok(match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["pairs", sizes, threads] => {
                Self::Pairs(workload(sizes)?, threads.parse().context(USAGE)?)
            }
            ["hand-over", bytes] => {
                Self::Pairs(Workload::HandOver(bytes.parse().context(USAGE)?), 2)
            }
            ["waste"] => Self::Waste,
            ["replay", trace] => Self::Replay(trace.into()),
            _ => bail!(USAGE),
        })
    }

    /// The alignment that our pools give in this job, and that a peer must give too: the null
    /// device's for a trace, and otherwise the CPU's.
    pub fn alignment(&self) -> u64 {
        if matches!(self, Self::Replay(_)) { 256 } else { 64 }
    }

    /// Measures a subject that has not been used, and prints one line of JSON.
    pub fn run<S: Subject + ?Sized>(&self, subject: &S) -> Result<()> {
        let gauge = Gauge::new(subject);
        let figures = match self {
            Self::Pairs(workload, threads) => json!({ "ns": workload.best(subject, *threads)? }),
            Self::Waste => {
                Workload::Mixed.time(&gauge, 1, WASTE_PAIRS)?;
                let (live, reserved) = gauge.peaks();
                json!({ "peak_live": live, "peak_reserved": reserved })
            }
            Self::Replay(path) => {
                let script = Script::of(&Trace::open(path)?);
                script.play(&gauge)?;
                let (live, reserved) = gauge.peaks();
                let mut best = f64::INFINITY;
                for _ in 0..WARM_PASSES {
                    best = best.min(script.play(subject)?);
                }
                json!({ "peak_live": live, "peak_reserved": reserved, "ns_per_event": best })
            }
        };
        println!("{figures}");
        Ok(())
    }
}

//! Takes one measurement of a pool or of the system allocator, for `cargo xtask bench` or under a
//! profiler.

mod heap;
mod scale;

use std::alloc::System;

use anyhow::{Context, Result, bail};
use millpond::{Device, Pool};
use millpond_alloc_trace::Trace;
use millpond_benches::{Job, Malloc, Subject, step_floor, steps_repeat};
use serde_json::json;

const USAGE: &str = "usage: measure POOL|system|system-unaligned|nothing JOB
       measure POOL scale|count BLOCKS
       measure describe TRACE";

/// Allocates nothing, which shows what a workload's own loop costs.
struct Nothing;

impl Subject for Nothing {
    type Block = u64;

    fn take(&self, size: u64) -> Result<u64> {
        Ok(std::hint::black_box(size))
    }

    fn give_back(&self, block: u64) -> Result<()> {
        std::hint::black_box(block);
        Ok(())
    }
}

/// Prints what holds of a trace whichever allocator runs it.
fn describe(trace: &Trace) -> Result<()> {
    let facts = json!({
        "peak_live": trace.peak_live(),
        "floor": step_floor(trace)?,
        "strict_floor": trace.floor(),
        "streams": trace.stream_count(),
        "steps_repeat": steps_repeat(trace),
    });
    println!("{facts}");
    Ok(())
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let pool = |device, policy: &str| -> Result<Pool> {
        Ok(Pool::builder(Device::open(device)?).policy(policy.parse()?).build()?)
    };
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => bail!(USAGE),
        ["describe", trace] => describe(&Trace::open(trace)?),
        [name, "scale", blocks] => {
            scale::time(&pool("null", name)?, blocks.parse().context(USAGE)?)
        }
        [name, "count", blocks] => {
            scale::count(&pool("null", name)?, blocks.parse().context(USAGE)?)
        }
        [name, ..] => {
            let job = Job::from_arguments(1)?;
            match name {
                "system" => job.run(&Malloc::new(System, job.alignment())),
                "system-unaligned" => job.run(&Malloc::new(System, 1)),
                "nothing" => job.run(&Nothing),
                policy => job.run(&*pool("cpu", policy)?),
            }
        }
    }
}

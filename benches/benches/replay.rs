//! Each trace through each pool on the null device, where only the pool's own work takes time.

use std::path::Path;

use anyhow::{Result, ensure};
use criterion::{Criterion, SamplingMode, Throughput};
use millpond::trace::{Meter, Replay, Trace};
use millpond::{Device, Policy, Pool};

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();

    for (name, trace) in traces()? {
        let mut group = criterion.benchmark_group(format!("replay/{name}"));
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        group.throughput(Throughput::Elements(trace.event_count()));
        for policy in Policy::all() {
            let pool = Pool::builder(Meter::new(Device::open("null")?)).policy(policy).build()?;
            // The replay's own clock, which leaves out setting up, and keeps its fastest pass.
            let pass = || Replay::new(&trace).run(&*pool).expect("the replay").whole.time;
            group.bench_function(policy.to_string(), |bencher| {
                bencher.iter_custom(|count| (0..count).map(|_| pass()).sum());
            });
        }
        group.finish();
    }

    criterion.final_summary();
    Ok(())
}

fn traces() -> Result<Vec<(String, Trace)>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("traces");
    let mut traces = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".csv.gz") {
            traces.push((name.to_owned(), Trace::open(entry.path())?));
        }
    }
    ensure!(!traces.is_empty(), "{} holds no .csv.gz trace", folder.display());
    traces.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(traces)
}

//! Each pool on the CPU, beside the system allocator.

use std::hint::black_box;
use std::ptr::NonNull;

use anyhow::Result;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use millpond::{Allocator, Device, Policy, Pool};
use millpond_benches::{Subject, SystemAllocator, SystemBlock, Workload};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

const TOUCHED_BYTES: u64 = 64 << 20;
const SMALLEST_PAGE: usize = 4096;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();

    for (threads, name) in [(1, "one thread"), (2, "two threads")] {
        for workload in Workload::ALL {
            let mut group = criterion.benchmark_group(format!("cpu/{workload}/{name}"));
            untouched(&mut group, "system", &SystemAllocator, workload, threads);
            for_each_pool(|name, pool| untouched(&mut group, name, pool, workload, threads))?;
            group.finish();
        }
    }

    let mut group = criterion.benchmark_group("cpu/touched 64 MiB");
    group.sample_size(20).throughput(Throughput::Bytes(TOUCHED_BYTES));
    touched(&mut group, "system", &SystemAllocator, SystemBlock::host);
    for_each_pool(|name, pool| {
        touched(&mut group, name, pool, |block| block.host().expect("the host reaches the CPU"));
    })?;
    group.finish();

    criterion.final_summary();
    Ok(())
}

/// Each pool is new, so that no benchmark inherits another's cache.
fn for_each_pool(mut measure: impl FnMut(&str, &dyn Allocator)) -> Result<()> {
    for policy in Policy::all() {
        let pool = Pool::builder(Device::open("cpu")?).policy(policy).build()?;
        measure(&policy.to_string(), &*pool);
    }
    Ok(())
}

fn untouched<S>(group: &mut Group<'_>, name: &str, subject: &S, workload: Workload, threads: usize)
where
    S: Subject + ?Sized,
{
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|count| workload.time(subject, threads, count).expect("the workload"));
    });
}

/// Writes to every page, so memory that went back to the system is paid for again.
fn touched<S>(group: &mut Group<'_>, name: &str, subject: &S, host: fn(&S::Block) -> NonNull<u8>)
where
    S: Subject + ?Sized,
{
    group.bench_function(name, |bencher| {
        bencher.iter(|| {
            let block = subject.take(TOUCHED_BYTES).expect("an allocation");
            let start = black_box(host(&block));
            for offset in (0..TOUCHED_BYTES as usize).step_by(SMALLEST_PAGE) {
                // SAFETY: the offset lies inside a live block that is ours alone.
                unsafe { start.add(offset).write_volatile(1) };
            }
            subject.give_back(block).expect("a free");
        });
    });
}

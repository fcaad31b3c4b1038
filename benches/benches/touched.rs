//! A large block whose pages are all written: each pool on the CPU, beside the system allocator.

use std::alloc::System;
use std::hint::black_box;
use std::ptr::NonNull;

use anyhow::Result;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use millpond::{Device, Policy, Pool};
use millpond_benches::{Malloc, MallocBlock, Subject};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

const TOUCHED_BYTES: u64 = 64 << 20;
const SMALLEST_PAGE: usize = 4096;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();

    let mut group = criterion.benchmark_group("cpu/touched 64 MiB");
    group.sample_size(20).throughput(Throughput::Bytes(TOUCHED_BYTES));
    touched(&mut group, "system", &Malloc::new(System, 1), MallocBlock::host);
    for policy in Policy::all() {
        let pool = Pool::builder(Device::open("cpu")?).policy(policy).build()?;
        touched(&mut group, policy.name(), &*pool, |block| block.host().expect("host memory"));
    }
    group.finish();

    criterion.final_summary();
    Ok(())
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

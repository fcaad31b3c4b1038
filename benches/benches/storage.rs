//! Making and dropping `Storage`, beside the bare cache hit under it and the system allocator.

use std::alloc::System;
use std::hint::black_box;

use anyhow::Result;
use criterion::Criterion;
use millpond::{Bytes, DType, Device, Policy, Pool, Storage};
use millpond_benches::{Malloc, Subject};

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let system = Malloc::new(System, 1);
    for size in [64 << 10, 4 << 20] {
        let mut group = criterion.benchmark_group(format!("storage/{}", Bytes(size)));
        group.bench_function("system", |bencher| bencher.iter(|| cycle(&system, size)));
        for policy in Policy::all() {
            let pool = Pool::builder(Device::open("cpu")?).policy(policy).build()?;
            group.bench_function(format!("{policy}/block"), |bencher| {
                bencher.iter(|| cycle(&*pool, size));
            });
            group.bench_function(format!("{policy}/storage"), |bencher| {
                let shape = [size as usize / 4];
                bencher.iter(|| {
                    // SAFETY: it is dropped unread.
                    unsafe { Storage::uninit(&pool, black_box(&shape), DType::F32) }
                        .expect("an allocation")
                });
            });
        }
        group.finish();
    }
    criterion.final_summary();
    Ok(())
}

fn cycle(subject: &(impl Subject + ?Sized), size: u64) {
    let block = subject.take(black_box(size)).expect("an allocation");
    subject.give_back(black_box(block)).expect("a free");
}

//! A hit in wgpu's default pool, beside creating and destroying a buffer.

use std::hint::black_box;

use anyhow::Result;
use criterion::{BenchmarkId, Criterion};
use millpond::wgpu::{Wgpu, wgpu};
use millpond::{Bytes, Device, Error, Request};
use wgpu::BufferUsages;

fn main() -> Result<()> {
    let device = match Device::open("wgpu") {
        Err(Error::Unavailable(why)) => {
            eprintln!("SKIPPED wgpu: {why}");
            return Ok(());
        }
        opened => opened?,
    };
    eprintln!("on {}", device.facts().description);
    let (pool, native) = (device.default_pool()?, Wgpu::of(&*device)?.device());
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("wgpu");
    for size in [4 << 10, 1 << 20, 64 << 20] {
        let request = Request::new(size);
        group.bench_function(BenchmarkId::new("hit", Bytes(size)), |bencher| {
            bencher.iter(|| {
                let block = pool.allocate(black_box(&request)).expect("room for one block");
                pool.deallocate(black_box(block)).expect("the pool's own block");
            });
        });
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        group.bench_function(BenchmarkId::new("create and destroy", Bytes(size)), |bencher| {
            bencher.iter(|| native.create_buffer(black_box(&buffer)).destroy());
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}

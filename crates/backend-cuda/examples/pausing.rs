//! Times a pause and a resume of 16 GiB, beside bare copies between the device and pinned memory.

use std::error::Error;
use std::time::Instant;

use cudarc::driver::result;
use millpond::cuda::Cuda;
use millpond::{Backend, Bytes, DType, Keep, Pool, Storage};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const AIM: f64 = 0.9;
const TENSORS: usize = 256;

fn main() -> Outcome {
    let device = Cuda::open(0)?;
    let description = &device.facts().description;
    if device.paging().is_none() {
        println!("SKIPPED pausing: {description}");
        return Ok(());
    }
    let on_gpu = !description.contains("test driver");
    let (wished, rounds) = if on_gpu { (16 << 30, 5) } else { (256 << 20, 1) };
    let size = (device.free_bytes()?.unwrap_or(0) as usize / 10 * 9).min(wished) >> 28 << 28;
    let [download, upload] = bare_copies(&device, size, rounds)?;

    let pool = Pool::builder(&device).build()?;
    let mut tensors = Vec::new();
    for byte in 0..TENSORS {
        tensors.push(Storage::zeros(&pool, &[size / TENSORS], DType::U8)?);
        tensors[byte].fill(byte as u8)?;
    }
    let round = |keep: Keep| -> Outcome<[f64; 2]> {
        // SAFETY: there is no other thread, slice or pointer.
        Ok([seconds(|| Ok(unsafe { pool.pause(keep) }?))?, seconds(|| Ok(pool.resume()?))?])
    };
    let [first, _] = round(Keep::Contents)?;
    let [pause, resume] = medians(rounds, || round(Keep::Contents))?;
    for (byte, tensor) in tensors.iter().enumerate() {
        assert!(tensor.to_bytes()? == vec![byte as u8; tensor.len()], "tensor {byte} has changed");
    }
    let [drop, zero] = medians(rounds, || round(Keep::Nothing))?;

    println!(
        "{description}\n\n| {}, median of {rounds} | ms | Bare copy, ms | Of its speed |",
        Bytes(size as u64)
    );
    println!("|---|--:|--:|--:|");
    for (name, time, bare) in [("pause", pause, download), ("resume", resume, upload)] {
        let (share, verdict) =
            (100.0 * bare / time, if bare / time >= AIM { "" } else { " MISSED" });
        println!("| {name} | {:.0} | {:.0} | {share:.0}%{verdict} |", time * 1e3, bare * 1e3);
    }
    let others = [
        ("the first pause, which pins", first),
        ("pause with no copy", drop),
        ("resume to zeros", zero),
    ];
    others.iter().for_each(|(name, time)| println!("| {name} | {:.0} | | |", time * 1e3));
    Ok(())
}

fn seconds(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn medians(rounds: usize, mut round: impl FnMut() -> Outcome<[f64; 2]>) -> Outcome<[f64; 2]> {
    let mut times = (0..rounds).map(|_| round()).collect::<Outcome<Vec<_>>>()?;
    Ok([0, 1].map(|which| {
        times.sort_by(|a, b| a[which].total_cmp(&b[which]));
        times[rounds / 2][which]
    }))
}

/// One copy each way, between the driver's own allocations.
fn bare_copies(device: &Cuda, size: usize, rounds: usize) -> Outcome<[f64; 2]> {
    let stream = device.context().new_stream()?;
    let mut memory = stream.alloc_zeros::<u8>(size)?;
    // SAFETY: the bytes are ours until the free, are zeroed first, and each copy is waited for.
    unsafe {
        let start = result::malloc_host(size, 0)?.cast::<u8>();
        start.write_bytes(0, size);
        let host = std::slice::from_raw_parts_mut(start, size);
        let times = medians(rounds, || {
            let down =
                seconds(|| Ok(stream.memcpy_dtoh(&memory, host).and(stream.synchronize())?))?;
            Ok([
                down,
                seconds(|| Ok(stream.memcpy_htod(host, &mut memory).and(stream.synchronize())?))?,
            ])
        });
        result::free_host(start.cast())?;
        times
    }
}
#[test]
fn both_calls_are_timed_and_keep_the_bytes() -> Outcome {
    let _session = millpond_cuda_test_driver::harness::start();
    main()
}

//! Times the driver's calls that stitching makes, and a copy and a matmul on stitched memory.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cudarc::cublas::sys::{cublasOperation_t, is_culib_present};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use millpond::cuda::{Cuda, CudaStorage};
use millpond::kit::Paging;
use millpond::{Backend, Bytes, DType, PagingMode, Pool, Storage, Stream};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const CALLS: [&str; 5] = ["create", "map", "set access", "unmap", "release"];
const HANDLES: u64 = 16;

fn main() -> Outcome {
    let device = Cuda::open(0)?;
    let Some(paging) = device.paging() else {
        println!("SKIPPED stitching: {}", device.facts().description);
        return Ok(());
    };
    println!("{}\n", device.facts().description);
    println!(
        "| Median µs for a handle of | {} | set access, {HANDLES} at once |",
        CALLS.join(" | ")
    );
    println!("|---|{}", "--:|".repeat(CALLS.len() + 1));
    for size in [1, 10, 32].map(|pages| pages * paging.page_size()) {
        let times = time_calls(&device, paging, size)?.map(|time| format!("{:.1}", time * 1e6));
        println!("| {} | {} |", Bytes(size), times.join(" | "));
    }

    let on_gpu = !device.facts().description.contains("test driver");
    let (side, repeats) = if on_gpu { (8192, 9) } else { (1024, 1) };
    let stream = device.context().default_stream();
    // SAFETY: this only loads NVIDIA's library.
    let has_blas = on_gpu && unsafe { is_culib_present() };
    let blas = has_blas.then(|| CudaBlas::new(stream)).transpose()?;
    println!("\n| Median ms for {side} x {side} f32 in | copy | matmul |\n|---|--:|--:|");
    for (name, mode) in [
        ("plain memory", PagingMode::Off),
        ("pages at home", PagingMode::Move),
        ("a stitch of single pages", PagingMode::Stitch),
    ] {
        let ([mut a, mut b, mut c], _walls) = matrices(&device, mode, side, paging.page_size())?;
        a.fill(1.0f32)?;
        let copy = time_work(&device, repeats, || Ok(b.copy_from(&a)?))?;
        assert!(b.to_vec::<f32>()?.iter().all(|&value| value == 1.0), "a wrong copy in {name}");
        let mut product = "-".to_owned();
        if let Some(blas) = &blas {
            product = time_work(&device, repeats, || matmul(blas, side, &a, &b, &mut c))?;
            let right = c.to_vec::<f32>()?.iter().all(|&value| value == side as f32);
            assert!(right, "a wrong product in {name}");
        }
        println!("| {name} | {copy} | {product} |");
    }
    if blas.is_none() {
        let why = if on_gpu { "cuBLAS is not installed" } else { "it needs a GPU and cuBLAS" };
        println!("\nSKIPPED the matmul on stitched memory: {why}");
    }
    Ok(())
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn timed<T>(times: &mut Vec<f64>, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    times.push(start.elapsed().as_secs_f64());
    result
}

/// The seconds of each of [`CALLS`], and of opening a second mapping of all the handles.
fn time_calls(device: &Cuda, paging: &dyn Paging, size: u64) -> Outcome<[f64; 6]> {
    let mut times: [Vec<f64>; 6] = Default::default();
    let [create, map, access, unmap, release, access_all] = &mut times;
    let (range, run) = (paging.reserve(2 * HANDLES * size)?, HANDLES * size);
    for _ in 0..5 {
        let handles = (0..HANDLES).map(|_| timed(create, || paging.create(size)));
        let handles = handles.collect::<Result<Vec<_>, _>>()?;
        let places = || (0..).map(|index| index * size).zip(handles.iter().copied());
        // SAFETY: each handle has a place of its own in either half, and no work touches them.
        unsafe {
            for (at, handle) in places() {
                timed(map, || paging.map(range.at(at), handle))?;
                timed(access, || paging.set_access(range.at(at), size))?;
                paging.map(range.at(run + at), handle)?;
            }
            timed(access_all, || paging.set_access(range.at(run), run))?;
            for (at, handle) in places() {
                paging.unmap(range.at(run + at), size)?;
                timed(unmap, || paging.unmap(range.at(at), size))?;
                timed(release, || paging.destroy(handle));
            }
        }
    }
    // SAFETY: nothing is mapped in it any more.
    unsafe { device.release(range) };
    Ok(times.map(median))
}

/// Three matrices, made once every other page of the pool is idle, and the blocks in between.
fn matrices(
    device: &Arc<Cuda>,
    mode: PagingMode,
    side: usize,
    page: u64,
) -> Outcome<([Storage; 3], Vec<Storage>)> {
    let pool = Pool::builder(device).paging(mode).build()?;
    let pages = if mode == PagingMode::Stitch { (3 * 4 * side * side) as u64 / page } else { 0 };
    let blocks = (0..2 * pages).map(|_| Storage::zeros(&pool, &[page as usize], DType::U8));
    let walls = blocks.collect::<Result<Vec<_>, _>>()?.into_iter().step_by(2).collect();
    let matrix = || Storage::zeros(&pool, &[side, side], DType::F32);
    let (made, stats) = ([matrix()?, matrix()?, matrix()?], pool.stats());
    if stats.paging != mode || pages > 0 && stats.reserved > stats.live + stats.live / 100 {
        return Err(format!("the pool did not use paging={mode}: {stats}").into());
    }
    Ok((made, walls))
}

/// The median milliseconds of `work` on the default stream, after a first run.
fn time_work(device: &Cuda, repeats: u32, mut work: impl FnMut() -> Outcome) -> Outcome<String> {
    let mut times = Vec::new();
    for _ in 0..=repeats {
        timed(&mut times, || work().and_then(|()| Ok(device.synchronize(Stream::DEFAULT)?)))?;
    }
    Ok(format!("{:.3}", median(times.split_off(1)) * 1e3))
}

fn matmul(blas: &CudaBlas, side: usize, a: &Storage, b: &Storage, c: &mut Storage) -> Outcome {
    let (plain, n) = (cublasOperation_t::CUBLAS_OP_N, i32::try_from(side)?);
    let config = GemmConfig {
        transa: plain,
        transb: plain,
        m: n,
        n,
        k: n,
        alpha: 1.0f32,
        lda: n,
        ldb: n,
        beta: 0.0,
        ldc: n,
    };
    let (a, b, mut c) = (a.cuda::<f32>()?, b.cuda::<f32>()?, c.cuda_mut::<f32>()?);
    // SAFETY: all three matrices have this side, and the stream is not capturing.
    Ok(unsafe { blas.gemm(config, a.raw(), b.raw(), c.raw_mut()) }?)
}

#[cfg(target_os = "linux")]
#[test]
fn the_calls_and_the_work_are_timed() -> Outcome {
    let _session = millpond_cuda_test_driver::harness::start();
    main()
}

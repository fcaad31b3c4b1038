//! Upload and download bandwidth, ours beside the driver's bare calls. Every copy is waited for.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use millpond::{Bytes, DType, Pool, Storage};
use millpond_backend_cuda::cudarc::driver::{DevicePtr, result, sys};
use millpond_backend_cuda::{Cuda, copy_async};

use crate::seconds_each;

const SIZES: [usize; 2] = [4 << 20, 128 << 20];

#[derive(Clone, Copy, Debug)]
enum Direction {
    Upload,
    Download,
}

/// Gigabytes a second, from pinned and from pageable memory.
struct Rates {
    pinned: f64,
    pageable: f64,
}

/// Prints the table, and returns the smallest share of raw pinned bandwidth that we reach.
pub(crate) fn bandwidth(device: &Arc<Cuda>) -> Result<f64> {
    println!("\n| GB/s | Pinned | Raw pinned | Share | Pageable | Raw pageable | Share |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let cells = |ours: f64, raw: f64| format!("{ours:.1} | {raw:.1} | {:.0}%", ours / raw * 100.0);
    let mut worst = f64::INFINITY;
    for size in SIZES {
        for direction in [Direction::Upload, Direction::Download] {
            let (ours, raw) = (ours(device, size, direction)?, raw(device, size, direction)?);
            println!(
                "| {direction:?} {} | {} | {} |",
                Bytes(size as u64),
                cells(ours.pinned, raw.pinned),
                cells(ours.pageable, raw.pageable)
            );
            worst = worst.min(ours.pinned / raw.pinned);
        }
    }
    Ok(worst)
}

fn rate(size: usize, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
    let seconds = seconds_each(|count| {
        let began = Instant::now();
        (0..count).try_for_each(|_| copy())?;
        Ok(began.elapsed())
    });
    Ok(size as f64 / seconds? / 1e9)
}

fn ours(device: &Arc<Cuda>, size: usize, direction: Direction) -> Result<Rates> {
    let stream = device.context().new_stream()?;
    let mut pageable = vec![1_u8; size];
    let mut there = Storage::from_slice(Pool::builder(device.clone()).build()?, &pageable)?;
    let mut here =
        Storage::zeros(Pool::builder(device.pinned().clone()).build()?, &[size], DType::U8)?;

    let (from, to) = match direction {
        Direction::Upload => (&here, &mut there),
        Direction::Download => (&there, &mut here),
    };
    let pinned = rate(size, || {
        // SAFETY: the host holds no pointer to the pinned bytes.
        unsafe { copy_async(&from.span()?, &mut to.span_mut()?, &stream) }?;
        Ok(stream.synchronize()?)
    })?;
    let mut copied = vec![2; size];
    to.span()?.read(&mut copied)?;
    from.span()?.read(&mut pageable)?;
    ensure!(copied == pageable, "the copy that was timed did not arrive");

    let pageable = rate(size, || match direction {
        Direction::Upload => Ok(there.span_mut()?.write(&pageable)?),
        Direction::Download => Ok(there.span()?.read(&mut pageable)?),
    })?;
    Ok(Rates { pinned, pageable })
}

fn raw(device: &Cuda, size: usize, direction: Direction) -> Result<Rates> {
    let stream = device.context().new_stream()?;
    let mut pageable = vec![1_u8; size];
    let there = stream.clone_htod(&pageable)?;
    let ((address, _in_use), native) = (there.device_ptr(&stream), stream.cu_stream());
    let copy = |host: *mut c_void| {
        // SAFETY: both ends hold `size` bytes that nothing else uses, and the copy is waited for.
        unsafe {
            match direction {
                Direction::Upload => sys::cuMemcpyHtoDAsync_v2(address, host, size, native),
                Direction::Download => sys::cuMemcpyDtoHAsync_v2(host, address, size, native),
            }
            .result()?;
            Ok(result::stream::synchronize(native)?)
        }
    };
    // SAFETY: the allocation is filled before it is read, and freed after its last copy has ended.
    let pinned = unsafe {
        let host = result::malloc_host(size, 0)?;
        host.cast::<u8>().write_bytes(1, size);
        let pinned = rate(size, || copy(host))?;
        result::free_host(host)?;
        pinned
    };
    Ok(Rates { pinned, pageable: rate(size, || copy(pageable.as_mut_ptr().cast()))? })
}

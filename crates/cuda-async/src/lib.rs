//! Takes the place of the CUDA driver's stream-ordered allocator, in a program that links to the driver.
//!
//! Each function has the signature and the rules that `cuda.h` gives it. Whatever a pool cannot
//! serve goes on to the driver: captures, other contexts, and pointers that it did not make.
#![cfg(target_os = "linux")]

mod driver;
mod gpu;

use driver::{INVALID_VALUE, OUT_OF_MEMORY, driver, is_capturing, per_thread};
use gpu::Gpu;
use millpond::cuda::cudarc::driver::sys::CUstream;

/// The attributes of a memory pool: reserved bytes now and at their peak, and then used bytes.
const FIGURES: std::ops::RangeInclusive<u32> = 5..=8;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(out: *mut u64, size: usize, stream: CUstream) -> u32 {
    // SAFETY: the caller vouches for the stream, and lends `out` for writing.
    unsafe {
        // In a capture the driver adds a node, whose memory is the graph's own.
        let gpu = Gpu::current().filter(|_| size > 0 && !out.is_null() && !is_capturing(stream));
        match gpu.and_then(|gpu| gpu.allocate(size, stream).transpose()) {
            Some(served) => driver::code(served.map(|address| out.write(address))),
            None => driver!(cuMemAllocAsync(out, size, stream)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeAsync(address: u64, stream: CUstream) -> u32 {
    // SAFETY: the caller vouches for the stream.
    unsafe {
        match Gpu::holding(address) {
            None => driver!(cuMemFreeAsync(address, stream)),
            // The driver, too, lets a graph free only what a graph has allocated.
            Some(_) if is_capturing(stream) => INVALID_VALUE,
            Some(gpu) => driver::code(gpu.free(address, Some(stream))),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync_ptsz(out: *mut u64, size: usize, stream: CUstream) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { cuMemAllocAsync(out, size, per_thread(stream)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeAsync_ptsz(address: u64, stream: CUstream) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { cuMemFreeAsync(address, per_thread(stream)) }
}

/// The driver's own pool would give way to such a request.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAlloc_v2(out: *mut u64, size: usize) -> u32 {
    // SAFETY: the caller lends `out` for writing.
    let ask = || unsafe { driver!(cuMemAlloc_v2(out, size)) };
    let made_room = |gpu: &Gpu| gpu.pool.trim().is_ok_and(|bytes| bytes > 0);
    match ask() {
        OUT_OF_MEMORY if Gpu::current().is_some_and(made_room) => ask(),
        code => code,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    // SAFETY: the caller says that all work on it has finished.
    unsafe {
        match Gpu::holding(address) {
            Some(gpu) => driver::code(gpu.free(address, None)),
            None => driver!(cuMemFree_v2(address)),
        }
    }
}

/// Servers size their caches by this, and the driver's pool would have given its idle memory back.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> u32 {
    // SAFETY: the caller lends both for writing.
    unsafe {
        let code = driver!(cuMemGetInfo_v2(free, total));
        if let (0, Some(free), Some(gpu)) = (code, free.as_mut(), Gpu::current()) {
            *free += gpu.pool.stats().cached as usize;
        }
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolTrimTo(pool: usize, keep: usize) -> u32 {
    let ours = Gpu::in_place_of(pool).filter(|gpu| gpu.pool.stats().reserved > keep as u64);
    match ours.map_or(0, |gpu| driver::code(gpu.pool.trim().map(drop))) {
        // SAFETY: the caller vouches for the pool.
        0 => unsafe { driver!(cuMemPoolTrimTo(pool, keep)) },
        failed => failed,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolGetAttribute(pool: usize, attribute: u32, out: *mut u64) -> u32 {
    let ours = Gpu::in_place_of(pool).filter(|_| FIGURES.contains(&attribute) && !out.is_null());
    // SAFETY: the caller vouches for the pool, and lends `out` for writing.
    unsafe {
        let Some(stats) = ours.map(|gpu| gpu.pool.stats()) else {
            return driver!(cuMemPoolGetAttribute(pool, attribute, out));
        };
        let figures = [stats.reserved, stats.peak_reserved, stats.live, stats.peak_live];
        out.write(figures[(attribute - FIGURES.start()) as usize]);
    }
    0
}

/// A pool that is short of room may wait for the whole context, unless it knows of a capture.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32) -> u32 {
    // SAFETY: the caller vouches for the stream, which cannot be destroyed while it captures.
    unsafe {
        let announced = Gpu::current().filter(|gpu| gpu.begin_capture(stream));
        let code = driver!(cuStreamBeginCapture_v2(stream, mode));
        announced.filter(|_| code != 0).inspect(|gpu| gpu.end_capture(stream));
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamEndCapture(stream: CUstream, graph: usize) -> u32 {
    // SAFETY: the caller vouches for both.
    unsafe {
        let code = driver!(cuStreamEndCapture(stream, graph));
        Gpu::current().filter(|_| !is_capturing(stream)).inspect(|gpu| gpu.end_capture(stream));
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCapture_v2_ptsz(stream: CUstream, mode: u32) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { cuStreamBeginCapture_v2(per_thread(stream), mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamEndCapture_ptsz(stream: CUstream, graph: usize) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { cuStreamEndCapture(per_thread(stream), graph) }
}

//! CUDA 13's runtime, as far as PyTorch uses it. Each call is the driver's, under the same rules.
//!
//! A compiled kernel takes its turn in its stream and does nothing. Copies and fills are real.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};

use super::copy::*;
use super::device::*;
use super::graph::*;
use super::memory::*;
use super::stream::*;
use super::{Out, ordinal, present};
use crate::driver::{self, DEVICE, Driver, Handle};
use crate::memory::{Kind, write_host};
use crate::queue::Work;
use crate::status::{self, Result};

/// A grid, a block, shared bytes and a stream.
type Configuration = ([u32; 3], [u32; 3], u64, Handle);

thread_local! {
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    static CONFIGURATION: Cell<Configuration> = const { Cell::new(([0; 3], [0; 3], 0, 0)) };
}

/// `dim3`.
#[repr(C)]
struct Sides([u32; 3]);

/// Makes a device's primary context current.
fn select(driver: &mut Driver, device: usize) {
    let context = driver.retain_for_runtime(device);
    let stack = &mut driver.thread().contexts;
    stack.pop();
    stack.push(context);
}

fn start(driver: &mut Driver) -> Result {
    if driver.thread().contexts.is_empty() {
        select(driver, 0);
    }
    Ok(())
}

/// Runs a call of the driver in the thread's context, which is made if need be, and keeps its error.
fn in_context(symbol: &'static str, call: impl FnOnce() -> u32) -> u32 {
    let code = match driver::enter(symbol, start) {
        0 => call(),
        failed => failed,
    };
    if code != 0 {
        LAST_ERROR.set(code);
    }
    code
}

/// Exports each function as a call of the driver's.
macro_rules! forward {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            // SAFETY: the driver's function asks of its caller what the runtime's does.
            in_context(stringify!($name), || unsafe { $call })
        }
    )*};
}

forward! {
    fn cudaDeviceSynchronize() = cuCtxSynchronize();
    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) = cuCtxEnablePeerAccess(primary(peer), flags);

    fn cudaMemGetInfo(free: Out<u64>, total: Out<u64>) = cuMemGetInfo_v2(free, total);
    fn cudaMalloc(out: Out<u64>, size: u64) = cuMemAlloc_v2(out, size);
    fn cudaFree(address: u64) = free_when_idle(address, false);
    fn cudaHostAlloc(out: Out<u64>, size: u64, flags: u32) = cuMemHostAlloc(out, size, flags);
    fn cudaMallocHost(out: Out<u64>, size: u64) = cuMemAllocHost_v2(out, size);
    fn cudaFreeHost(address: u64) = free_when_idle(address, true);
    fn cudaHostRegister(at: u64, size: u64, flags: u32) = cuMemHostRegister_v2(at, size, flags);
    fn cudaHostUnregister(address: u64) = cuMemHostUnregister(address);

    fn cudaMemcpy(to: u64, from: u64, size: u64) = cuMemcpy(to, from, size);
    fn cudaMemcpyAsync(to: u64, from: u64, size: u64, _kind: u32, on: Handle) =
        cuMemcpyAsync(to, from, size, on);
    fn cudaMemcpyPeerAsync(to: u64, target: i32, from: u64, source: i32, size: u64, on: Handle) =
        cuMemcpyPeerAsync(to, primary(target), from, primary(source), size, on);
    fn cudaMemset(to: u64, value: i32, size: u64) = cuMemsetD8_v2(to, value as u8, size);
    fn cudaMemsetAsync(to: u64, value: i32, size: u64, on: Handle) =
        cuMemsetD8Async(to, value as u8, size, on);

    fn cudaStreamCreate(out: Out<Handle>) = cuStreamCreate(out, 0);
    fn cudaStreamCreateWithFlags(out: Out<Handle>, flags: u32) = cuStreamCreate(out, flags);
    fn cudaStreamCreateWithPriority(out: Out<Handle>, flags: u32) = cuStreamCreate(out, flags);
    fn cudaStreamDestroy(stream: Handle) = cuStreamDestroy_v2(stream);
    fn cudaStreamQuery(stream: Handle) = cuStreamQuery(stream);
    fn cudaStreamSynchronize(stream: Handle) = cuStreamSynchronize(stream);
    fn cudaStreamWaitEvent(stream: Handle, event: Handle, flags: u32) =
        cuStreamWaitEvent(stream, event, flags);
    fn cudaEventCreate(out: Out<Handle>) = cuEventCreate(out, 0);
    fn cudaEventCreateWithFlags(out: Out<Handle>, flags: u32) = cuEventCreate(out, flags);
    fn cudaEventDestroy(event: Handle) = cuEventDestroy_v2(event);
    fn cudaEventRecord(event: Handle, stream: Handle) = cuEventRecord(event, stream);
    fn cudaEventRecordWithFlags(event: Handle, stream: Handle) = cuEventRecord(event, stream);
    fn cudaEventQuery(event: Handle) = cuEventQuery(event);
    fn cudaEventSynchronize(event: Handle) = cuEventSynchronize(event);
    fn cudaEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) =
        cuEventElapsedTime_v2(out, start, end);

    fn cudaStreamIsCapturing(stream: Handle, out: Out<u32>) = cuStreamIsCapturing(stream, out);
    fn cudaStreamGetCaptureInfo(stream: Handle, state: Out<u32>, id: Out<u64>) =
        cuStreamGetCaptureInfo_v3(stream, state, id);
    fn cudaStreamBeginCapture(stream: Handle, mode: u32) = cuStreamBeginCapture_v2(stream, mode);
    fn cudaStreamEndCapture(on: Handle, out: Option<&mut Handle>) = cuStreamEndCapture(on, out);
    fn cudaGraphInstantiate(out: Out<Handle>, graph: Handle) =
        cuGraphInstantiateWithFlags(out, graph, 0);
    fn cudaGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) =
        cuGraphInstantiateWithFlags(out, graph, flags);
    fn cudaGraphLaunch(graph: Handle, stream: Handle) = cuGraphLaunch(graph, stream);
    fn cudaGraphDestroy(graph: Handle) = cuGraphDestroy(graph);
    fn cudaGraphExecDestroy(graph: Handle) = cuGraphExecDestroy(graph);

    fn cudaLaunchKernel(
        _kernel: u64, _grid: Sides, _block: Sides, _arguments: u64, _shared: u64, on: Handle,
    ) = cuLaunchNothing(on);
    fn __cudaLaunchKernel(
        _kernel: u64, _grid: Sides, _block: Sides, _arguments: u64, _shared: u64, on: Handle,
    ) = cuLaunchNothing(on);
    fn cudaLaunchCooperativeKernel(
        _kernel: u64, _grid: Sides, _block: Sides, _arguments: u64, _shared: u64, on: Handle,
    ) = cuLaunchNothing(on);
    fn cudaLaunchKernelExC(configuration: &[Handle; 5]) = cuLaunchNothing(configuration[4]);
}

/// Zero, which the driver refuses, for a device that has no context.
fn primary(device: i32) -> Handle {
    ordinal(device).map_or(0, |device| driver::lock().retain_for_runtime(device))
}

impl Driver {
    /// The runtime retains each primary context once, for good.
    fn retain_for_runtime(&mut self, device: usize) -> Handle {
        if !std::mem::replace(&mut self.devices[device].runtime_started, true) {
            self.retain_primary(device);
        }
        self.devices[device].primary
    }
}

/// The runtime's frees wait for the device, which PyTorch relies on.
///
/// # Safety
/// As for `cudaFree`.
unsafe fn free_when_idle(address: u64, pinned: bool) -> u32 {
    let drain = |driver: &mut Driver| {
        driver.forbid_unsafe_call()?;
        driver.drain_all();
        Ok(())
    };
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match driver::enter("cudaFree", drain) {
            0 if pinned => cuMemFreeHost(address),
            0 => cuMemFree_v2(address),
            failed => failed,
        }
    }
}

export! {
    // No driver has this. It stands for the launch of a compiled kernel.
    fn cuLaunchNothing(driver, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.submit(stream, Work::Nothing, None)
    }

    fn cudaSetDevice(driver, device: i32) {
        ordinal(device).map(|device| select(driver, device))
    }

    fn cudaGetDeviceCount(_, out: Out<i32>) {
        out.set(driver::DEVICES as i32)
    }

    fn cudaDriverGetVersion(_, out: Out<i32>) {
        out.set(13000)
    }

    fn cudaRuntimeGetVersion(_, out: Out<i32>) {
        out.set(13000)
    }

    fn cudaDeviceGetAttribute(_, out: Out<i32>, attribute: u32) {
        out.set(super::properties::attribute(attribute))
    }

    fn cudaDeviceCanAccessPeer(_, out: Out<i32>, device: i32, peer: i32) {
        out.set((ordinal(device)? != ordinal(peer)?).into())
    }

    fn cudaDeviceGetPCIBusId(_, out: u64, _length: i32, device: i32) {
        // SAFETY: CUDA asks the caller for room for 13 bytes.
        unsafe { write_host(out, format!("0000:{:02x}:00.0\0", ordinal(device)? + 1).as_bytes()) };
        Ok(())
    }

    fn cudaDeviceGetStreamPriorityRange(_, least: Out<i32>, greatest: Out<i32>) {
        least.set(0).and(greatest.set(-5))
    }

    fn cudaStreamGetPriority(_, _stream: Handle, out: Out<i32>) {
        out.set(0)
    }

    fn cudaThreadExchangeStreamCaptureMode(driver, mode: Option<&mut u32>) {
        driver.exchange_mode(present(mode)?)
    }

    // The type, the device, and the pointer as each side sees it.
    fn cudaPointerGetAttributes(driver, out: Out<[u64; 3]>, address: u64) {
        let Some((_, span)) = driver.memory.span_at(address) else { return out.set([0; 3]) };
        let device = driver.memory.backings.get(&span.backing).map_or(0, |backing| backing.device);
        out.set(match span.kind {
            Kind::Pinned | Kind::Registered => [1, address, address],
            _ => [2 | (device as u64) << 32, address, 0],
        })
    }

    // Compiled kernels leave no node here, and PyTorch warns of an empty graph.
    fn cudaGraphGetNodes(driver, graph: Handle, _nodes: u64, count: Out<u64>) {
        let work = driver.graphs.get(&graph).ok_or_else(|| driver::unknown("graph", graph))?;
        count.set(work.len().max(1) as u64)
    }

    // Three sizes in bytes, then the most threads, the registers and two versions.
    fn cudaFuncGetAttributes(_, out: Out<[i32; 36]>) {
        let mut all = [0; 36];
        all[6..10].copy_from_slice(&[1024, 32, 80, 80]);
        out.set(all)
    }

    fn cudaFuncSetAttribute(_) {
        Ok(())
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(_, out: Out<i32>) {
        out.set(2)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(_, out: Out<i32>) {
        out.set(2)
    }
}

// These take no lock, as the real ones take none. Some run before `main`, or in a forked child.

#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(out: &mut i32) -> u32 {
    *out = DEVICE.get() as i32;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> u32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> u32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: u32) -> *const c_char {
    status::describe(code).map_or(c"unknown", |[name, _]| name).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const c_char {
    status::describe(code).map_or(c"unknown error", |[_, text]| text).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(out: &mut u64, function: u64) -> u32 {
    *out = function;
    0
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(
    grid: Sides,
    block: Sides,
    shared: u64,
    on: Handle,
) -> u32 {
    CONFIGURATION.set((grid.0, block.0, shared, on));
    0
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration(
    grid: &mut Sides,
    block: &mut Sides,
    shared: &mut u64,
    on: &mut Handle,
) -> u32 {
    (grid.0, block.0, *shared, *on) = CONFIGURATION.get();
    0
}

/// Finds the newest form of a driver's function, in this library or among the stubs around it.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPointByVersion(
    name: *const c_char,
    out: &mut *mut c_void,
    _version: u32,
    _flags: u64,
    missing: Option<&mut u32>,
) -> u32 {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let find = |name: String| {
        let name = CString::new(name).ok()?;
        // SAFETY: it is a C string.
        Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|at| !at.is_null())
    };
    let found = find(format!("{name}_v2")).or_else(|| find(name.into_owned()));
    *out = found.unwrap_or_default();
    missing.into_iter().for_each(|missing| *missing = found.is_none().into());
    0
}

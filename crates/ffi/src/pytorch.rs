//! The hooks of PyTorch's `CUDAPluggableAllocator`, none of which can return an error.

use std::ffi::{c_int, c_void};
use std::io::{Write, stderr};
use std::process;

use millpond::Result;

use crate::api::millpond_free;
use crate::gpu::Gpu;
use crate::status::{contain, report};
use crate::streams::Handle;

/// Ends the process with the cause, where going on would corrupt tensors or fault far from it.
fn or_abort<T>(call: impl FnOnce() -> Result<T>) -> T {
    contain(call).unwrap_or_else(|(_, why)| {
        let _ = writeln!(stderr(), "millpond: {why}\nPyTorch cannot be told of this; aborting");
        process::abort()
    })
}

/// PyTorch would take null for memory, and run kernels on it.
#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_torch_alloc(size: usize, device: c_int, on: Handle) -> *mut c_void {
    or_abort(|| Gpu::open(device)?.allocate(size, on))
}

/// The block knows its size, device and stream. A failure here only leaks.
#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_torch_free(pointer: *mut c_void, _: usize, _: c_int, _: Handle) {
    // SAFETY: PyTorch is done with the block.
    unsafe { millpond_free(pointer) };
}

/// PyTorch also calls this for tensors over others' memory, which are not ours to guard.
#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_torch_record_stream(pointer: *mut c_void, stream: Handle) {
    or_abort(|| Gpu::holding(pointer).map_or(Ok(()), |gpu| gpu.record_stream(pointer, stream)));
}

#[unsafe(no_mangle)]
extern "C" fn millpond_torch_empty_cache() {
    for gpu in Gpu::opened() {
        report(|| gpu.pool.trim().map(drop));
    }
}

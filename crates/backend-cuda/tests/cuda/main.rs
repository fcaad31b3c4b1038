//! The CUDA back end, on a GPU if there is one and on the test driver if not.
#![cfg(target_os = "linux")]

mod codes;
mod compute;
mod device;
mod dlpack;
mod graphs;
mod pinned;
mod slices;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};
use millpond::cuda::CudaSpanMut;
use millpond::{DType, Pool, Storage, Stream};
use millpond_cuda_test_driver::harness::start;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MIB: u64 = 1 << 20;

/// `size` bytes on `stream`, with the work that sets them to `byte` still queued.
fn filled(pool: &Pool, stream: Stream, size: u64, byte: u8) -> millpond::Result<Storage> {
    // SAFETY: it is filled at once.
    let mut made =
        unsafe { Storage::builder(pool).stream(stream).uninit(&[size as usize], DType::U8) }?;
    made.fill(byte)?;
    Ok(made)
}

fn holds(storage: &Storage, byte: u8) -> millpond::Result<bool> {
    Ok(storage.to_bytes()? == vec![byte; storage.len()])
}

/// Has cudarc queue a write of the span on `stream`.
fn zero<T: DeviceRepr + ValidAsZeroBits>(
    stream: &Arc<CudaStream>,
    span: &mut CudaSpanMut<'_, T>,
) -> Outcome {
    // SAFETY: it sets the span's own elements, on this stream, which is not capturing.
    Ok(stream.memset_zeros(unsafe { span.raw_mut() })?)
}

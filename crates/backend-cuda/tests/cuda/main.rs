//! The CUDA back end, on a GPU if there is one and on the test driver if not.
#![cfg(target_os = "linux")]

mod codes;
mod compute;
mod device;
mod dlpack;
mod graphs;
mod groups;
mod kinds;
mod pausing;
mod peers;
mod pinned;
mod random;
mod sharing;
mod slices;
mod stitching;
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

/// Leaves four holes of 8 MiB, with work queued on them, between the blocks that it returns.
/// Those hold 1, 2, 3 and 4.
fn fragment(pool: &Pool, stream: Stream) -> millpond::Result<Vec<Storage>> {
    let (mut holes, mut walls) = (Vec::new(), Vec::new());
    for byte in 1..=4 {
        holes.push(filled(pool, stream, 8 * MIB, 0xDD)?);
        walls.push(filled(pool, stream, 2 * MIB, byte)?);
    }
    Ok(walls)
}

/// Whether it lies in another range of addresses than the `walls` of [`fragment`].
fn is_stitched(storage: &Storage, walls: &[Storage]) -> millpond::Result<bool> {
    let range = |of: &Storage| of.span().map(|span| span.location().map(|at| at.region.id()));
    Ok(range(storage)? != range(&walls[0])?)
}

/// Has cudarc queue a write of the span on `stream`.
fn zero<T: DeviceRepr + ValidAsZeroBits>(
    stream: &Arc<CudaStream>,
    span: &mut CudaSpanMut<'_, T>,
) -> Outcome {
    // SAFETY: it sets the span's own elements, on this stream, which is not capturing.
    Ok(stream.memset_zeros(unsafe { span.raw_mut() })?)
}

//! The CUDA back end, on a GPU if there is one and on the test driver if not.
#![cfg(target_os = "linux")]

mod codes;
mod compute;
mod device;
mod dlpack;
mod graphs;
mod pinned;
mod streams;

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

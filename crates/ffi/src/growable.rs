//! The functions for blocks that grow, shrink and fork where they are.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use millpond::kit::{Span, SpanMut};
use millpond::{AllocGuard, Block, Error, Request, Result};

use crate::api::answer;
use crate::gpu::Gpu;
use crate::status::{Status, report};
use crate::streams::Handle;

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_alloc_growable(
    device: c_int,
    max_size: usize,
    stream: Handle,
    pointer: *mut *mut c_void,
) -> Status {
    let allocate = || {
        let gpu = Gpu::open(device)?;
        if max_size == 0 {
            return Ok(ptr::null_mut());
        }
        gpu.keep(
            gpu.on_stream(0, stream, |empty| gpu.pool.allocate_growable(empty, max_size as u64))?,
        )
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(pointer, "pointer", allocate) }
}

#[unsafe(no_mangle)]
extern "C" fn millpond_resize(pointer: *mut c_void, size: usize) -> Status {
    report(|| {
        let (gpu, size) = (Gpu::holding(pointer)?, size as u64);
        gpu.with_live(pointer, |live| live.check_unexported())?;
        gpu.with_block(pointer, |live| match size < live.block.size() {
            true => live.before_shrinking().and_then(|()| gpu.pool.shrink(&mut live.block, size)),
            false => gpu.pool.grow(&mut live.block, size),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_fork(
    pointer: *mut c_void,
    size: usize,
    max_size: usize,
    fork: *mut *mut c_void,
    shared: *mut usize,
) -> Status {
    let make = || {
        let gpu = Gpu::holding(pointer)?;
        gpu.with_live(pointer, |live| live.check_unexported())?;
        let (block, bytes) = gpu
            .with_block(pointer, |from| fork_of(gpu, &from.block, size as u64, max_size as u64))?;
        // SAFETY: the caller lends it for writing.
        NonNull::new(shared).inspect(|shared| unsafe { shared.write(bytes as usize) });
        gpu.keep(block)
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(fork, "fork", make) }
}

/// A block with the first `size` bytes of `from`, and how many of them it shares.
fn fork_of(gpu: &Gpu, from: &Block, size: u64, max_size: u64) -> Result<(Block, u64)> {
    let (pool, request) = (&*gpu.pool, Request::new(size).stream(from.stream()));
    gpu.check_no_other_capture(from.stream())?;
    // SAFETY: the pool made both blocks. The header asks that shared bytes are not written, and that
    // the others are written only by work that is queued. The fork's rest is new, and is only written.
    unsafe {
        let source = Span::new(pool, from).slice(0, size)?;
        let forked = match pool.fork(from, &request, max_size) {
            Err(Error::Unsupported(_)) => {
                pool.allocate_growable(&Request::new(0).stream(from.stream()), max_size)
            }
            forked => forked,
        };
        let mut block = AllocGuard::from_block(&gpu.pool, forked?);
        let (shared, rest) = (block.size(), size - block.size());
        block.grow(size)?;
        SpanMut::new(pool, &block).slice(shared, rest)?.copy_from(&source.slice(shared, rest)?)?;
        Ok((block.release(), shared))
    }
}

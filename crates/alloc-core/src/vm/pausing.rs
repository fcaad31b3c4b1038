//! What a pause needs of a back end, and what it keeps.

use std::sync::Arc;

use crate::{Allocator, Backend, Location, Result, Stream, ToAllocator};

/// What a [pause](Allocator::pause) does with the bytes of live blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Keep {
    /// Drops them. They read as zeros after the resume.
    Nothing,
    /// Copies them to host memory. Pinning that is slow, so a GPU's pool keeps it for its next
    /// pause, until a `trim` after the resume.
    Contents,
    /// Copies them to blocks of this allocator, which go back to it at the resume. It hands out
    /// the device's [host memory](Pausing::host_memory), or memory of the same kind.
    ContentsIn(Arc<dyn Allocator>),
}

impl Keep {
    /// [`Keep::ContentsIn`], for any kind of allocator.
    pub fn contents_in(host: impl ToAllocator) -> Self {
        Self::ContentsIn(host.to_allocator())
    }
}

/// The calls that let a device's pages go back to the driver, and their bytes come back later.
///
/// A pool makes them, and waits for their fences, while it holds up its own requests. So those
/// calls run no callback that uses the pool.
///
/// # Safety
/// Copies touch only the bytes that they name, and take effect in stream order.
pub unsafe trait Pausing: Send + Sync {
    /// Blocks until all work queued on the device has finished, on any stream, known or not.
    fn synchronize_all(&self) -> Result<()>;

    /// The host memory that the device copies to fastest.
    fn host_memory(&self) -> Result<Arc<dyn Backend>>;

    /// Queues a copy of `len` bytes from the device to host memory. Host memory of a kind that it
    /// cannot reach is an error.
    ///
    /// # Safety
    /// Both places have that many bytes behind them, and nothing else touches either until the
    /// stream has passed the copy.
    unsafe fn save(&self, from: Location<'_>, to: Location<'_>, len: u64, on: Stream)
    -> Result<()>;

    /// Queues a copy the other way.
    ///
    /// # Safety
    /// As for [`save`](Self::save).
    unsafe fn load(&self, from: Location<'_>, to: Location<'_>, len: u64, on: Stream)
    -> Result<()>;
}

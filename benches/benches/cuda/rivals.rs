//! The driver's two allocators, called as directly as they can be.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::Result;
use millpond_backend_cuda::cudarc::driver::{CudaContext, CudaStream, result, sys};
use millpond_benches::Subject;

/// Binds once for each thread, so that a rival does not pay for it at every call.
#[inline]
fn bind(context: &CudaContext) -> Result<()> {
    thread_local!(static BOUND: Cell<bool> = const { Cell::new(false) });
    if !BOUND.replace(true) {
        context.bind_to_thread()?;
    }
    Ok(())
}

/// A device pointer that only `take` makes.
pub(crate) struct Pointer(sys::CUdeviceptr);

/// `cuMemAlloc` and `cuMemFree`.
pub(crate) struct MemAlloc(pub(crate) Arc<CudaContext>);

impl Subject for MemAlloc {
    type Block = Pointer;

    fn take(&self, size: u64) -> Result<Pointer> {
        bind(&self.0)?;
        // SAFETY: the memory is never read.
        Ok(Pointer(unsafe { result::malloc_sync(size.max(1) as usize) }?))
    }

    fn give_back(&self, block: Pointer) -> Result<()> {
        // SAFETY: it came from `take`, and no work uses it.
        Ok(unsafe { result::free_sync(block.0) }?)
    }
}

/// `cuMemAllocAsync` and `cuMemFreeAsync`, on a pool that never gives memory back by itself.
pub(crate) struct MemAllocAsync(Arc<CudaStream>);

impl MemAllocAsync {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let mut most = u64::MAX;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool is the device's own, and this attribute is a `u64`.
        unsafe {
            let pool = result::device::get_mem_pool(context.cu_device())?;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut most).cast()).result()?;
        }
        Ok(Self(context.new_stream()?))
    }

    /// Gives the pool's memory back, so that the next allocator has the whole device.
    pub(crate) fn trim(self) -> Result<()> {
        self.0.synchronize()?;
        // SAFETY: the pool is the device's own.
        unsafe {
            let pool = result::device::get_mem_pool(self.0.context().cu_device())?;
            Ok(sys::cuMemPoolTrimTo(pool, 0).result()?)
        }
    }
}

impl Subject for MemAllocAsync {
    type Block = Pointer;

    #[inline]
    fn take(&self, size: u64) -> Result<Pointer> {
        bind(self.0.context())?;
        // SAFETY: the stream is alive, and the memory is never read.
        Ok(Pointer(unsafe { result::malloc_async(self.0.cu_stream(), size.max(1) as usize) }?))
    }

    #[inline]
    fn give_back(&self, block: Pointer) -> Result<()> {
        // SAFETY: it came from `take`, on the same stream.
        Ok(unsafe { result::free_async(block.0, self.0.cu_stream()) }?)
    }
}

//! The device of host memory that came from no pool, and of copies made from it.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use millpond_alloc_core::{Backend, Error, Facts, MemoryKind, Region, Result, SIMD_ALIGN};

#[derive(Debug)]
struct Heap(Facts);

pub(crate) fn heap() -> Arc<dyn Backend> {
    static HEAP: LazyLock<Arc<Heap>> = LazyLock::new(|| {
        let mut facts = Facts::new("cpu", MemoryKind::Host, 1);
        facts.description = "host memory outside any pool".into();
        Arc::new(Heap(facts))
    });
    HEAP.clone()
}

// SAFETY: each region is its own allocation, of the size and alignment asked. No work is queued.
unsafe impl Backend for Heap {
    fn facts(&self) -> &Facts {
        &self.0
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let parts = usize::try_from(size.max(1)).ok().zip(align.max(SIMD_ALIGN).try_into().ok());
        let layout = parts.and_then(|(size, align)| Layout::from_size_align(size, align).ok());
        let layout = layout.ok_or_else(|| self.0.too_large(size))?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(Error::DeviceFull(size))?;
        Ok(Region::new(size, layout).with_host(start))
    }

    unsafe fn release(&self, region: Region) {
        if let (Some(start), Some(layout)) = (region.host(), region.into_native::<Layout>()) {
            // SAFETY: `acquire` made it with this layout, and the caller is done with it.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}

//! The portable back end: each region is one allocation of the system's heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::NonNull;

use millpond_alloc_core::{Backend, Facts, Region, Result};

use crate::budget::Budget;
use crate::{CACHE_LINE, checked, host_facts};

/// Host memory from the system's heap, on any system. It has no paging.
#[derive(Debug)]
pub struct Heap {
    facts: Facts,
    budget: Budget,
}

impl Heap {
    /// At `malloc`'s own alignment, two machine words, which pads least.
    pub fn natural() -> Self {
        let alignment = 2 * size_of::<usize>() as u64;
        Self { facts: host_facts("host memory from the heap", alignment), budget: Budget::new() }
    }

    /// At 64 bytes, which suits every vector load and keeps blocks off each other's cache lines.
    pub fn aligned() -> Self {
        let facts = host_facts("host memory from the heap, aligned to cache lines", CACHE_LINE);
        Self { facts, budget: Budget::new() }
    }

    /// Replaces the capacity that was detected.
    #[must_use]
    pub fn with_capacity(mut self, bytes: u64) -> Self {
        self.facts.total = bytes;
        self
    }
}

// SAFETY: each region is its own allocation, of the size and alignment asked. No work is queued.
unsafe impl Backend for Heap {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(self.budget.left(self.facts.total))
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let (len, align) = checked(&self.facts, size, align)?;
        let layout = Layout::from_size_align(len, align).map_err(|_| self.facts.too_large(size))?;
        // SAFETY: the size is not zero.
        let allocate = || NonNull::new(unsafe { System.alloc(layout) });
        let start = self.budget.spend(size, self.facts.total, allocate)?;
        Ok(Region::new(size, layout).with_host(start))
    }

    unsafe fn release(&self, region: Region) {
        let (size, start) = (region.size(), region.host());
        if let (Some(start), Some(layout)) = (start, region.into_native::<Layout>()) {
            // SAFETY: `acquire` made it with this layout, and the caller is done with it.
            unsafe { System.dealloc(start.as_ptr(), layout) };
            self.budget.give_back(size);
        }
    }
}

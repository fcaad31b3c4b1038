//! Host memory as a millpond [`Backend`].
//!
//! [`open`] gives the best back end for this system: `Mapped` on 64-bit Linux, with paging and
//! huge pages, and the portable [`Heap`] elsewhere. None of them takes its regions from Rust's
//! global allocator, so a pool on top of one can *be* that allocator.
//!
//! ```
//! use millpond_alloc_core::{Allocator, Direct, Request};
//!
//! let allocator = Direct::new(millpond_backend_cpu::open()?);
//! let block = allocator.allocate_zeroed(&Request::new(1000))?;
//! assert!(block.host().is_some());
//! allocator.deallocate(block)?;
//! # Ok::<(), millpond_alloc_core::Error>(())
//! ```

mod budget;
mod capacity;
mod heap;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod mapped;

use std::sync::Arc;

pub use heap::Heap;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub use mapped::Mapped;
use millpond_alloc_core::{Backend, Error, Facts, MemoryKind, Result};

/// A cache line, and the widest vector load.
const CACHE_LINE: u64 = 64;

/// Opens the best host back end of this system. It is named `cpu` and aligns to 64 bytes.
///
/// Each call makes a new back end, which counts its own bytes against the machine's capacity.
pub fn open() -> Result<Arc<dyn Backend>> {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    let backend = Mapped::new();
    #[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
    let backend = Heap::aligned();
    Ok(Arc::new(backend))
}

fn host_facts(description: &str, alignment: u64) -> Facts {
    let mut facts = Facts::new("cpu", MemoryKind::Host, alignment);
    facts.description = description.into();
    // Half of the smallest common address space.
    facts.max_region = if cfg!(target_pointer_width = "64") { 1 << 46 } else { 1 << 30 };
    facts.total = capacity::detect();
    facts
}

/// Checks a request for a region, and gives its size and alignment as the host counts them.
fn checked(facts: &Facts, size: u64, align: u64) -> Result<(usize, usize)> {
    if size > facts.max_region {
        return Err(facts.too_large(size));
    }
    if size == 0 || !align.is_power_of_two() || align > facts.max_region {
        return Err(Error::Invalid(format!(
            "no region has {size} bytes at alignment {align}: it needs at least one byte, and a \
             power of two up to {}",
            facts.max_region
        )));
    }
    Ok((size as usize, align.max(facts.alignment) as usize))
}

//! The two seams of millpond, and the small things that cross them.
//!
//! - A [`Backend`] is what a device can do: [`Region`]s, copies, fences and, optionally,
//!   [`Paging`]. It knows no pool.
//! - An [`Allocator`] decides who gets which bytes. It hands out [`Block`]s and keeps
//!   [`Stats`]. It knows no device.
//! - A [`Span`] or [`SpanMut`] borrows bytes of a block, and is the safe way to touch them.
//!
//! Both traits are `unsafe` to implement, because safe code trusts them. Errors are values:
//! nothing that a caller or a device does makes this crate panic.
//!
//! ```
//! use millpond_alloc_core::{Allocator, Direct, NullDevice, Request};
//!
//! let allocator = Direct::new(NullDevice::builder().build()?);
//! let block = allocator.allocate(&Request::new(1000))?;
//! assert_eq!(allocator.stats().live, 1000);
//! allocator.deallocate(block)?;
//! # Ok::<(), millpond_alloc_core::Error>(())
//! ```

mod adaptors;
mod address_table;
mod allocator;
mod backend;
mod block;
mod budget;
mod bytes;
mod capture;
#[cfg(feature = "conformance")]
pub mod conformance;
mod counters;
mod deferred;
mod direct;
mod dtype;
mod element;
mod error;
mod events;
mod facts;
mod forward;
mod from_fns;
mod guard;
pub mod null;
#[cfg(doctest)]
mod refused;
mod region;
mod request;
mod sharing;
mod snapshot;
mod span;
mod stats;
mod stream;
mod sync;
mod unwind;
mod usage;
mod uses;
mod vm;

pub use adaptors::{Debugging, Leak, LeakReport, Tracking, TrackingBuilder, Violation};
pub use address_table::AddressTable;
pub use allocator::{Allocator, ToAllocator};
pub use backend::{Backend, ToBackend};
pub use block::{Block, Owner};
pub use budget::{Budget, Handler};
pub use bytes::Bytes;
pub use capture::{Capture, CaptureId, GraphGroup};
pub use counters::Counters;
pub use direct::Direct;
pub use dtype::{DType, Quantized, SIMD_ALIGN, shape_len};
pub use element::Element;
pub use error::{Error, ForeignBlock, OutOfMemory, Result};
pub use facts::{Facts, MemoryKind, Reuse};
pub use guard::AllocGuard;
pub use null::NullDevice;
pub use region::{Loan, Location, Region};
pub use request::{Label, Request};
pub use sharing::{Parts, Sharing};
pub use snapshot::{Extent, ExtentState, RegionMap, Snapshot};
pub use span::{Span, SpanMut};
pub use stats::{PlanExit, Stats};
pub use stream::{Fence, Stream};
pub use vm::{Handle, Keep, Paging, PagingMode, Pausing};

/// What millpond's own crates share. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::budget::{Account, Member, Patience};
    pub use crate::deferred::{Deferred, Destination, Free};
    pub use crate::sharing::sharing;
    pub use crate::sync::{Bookkeeping, Locked, lock, this_thread, unpoisoned};
    pub use crate::unwind::{contain, finally};
    pub use crate::usage::Usage;
    pub use crate::vm::{PageTable, Run, Sleep, Sleeper, pausing};

    /// The `tracing` events of allocators.
    pub mod events {
        pub use crate::events::{allocated, evicted, freed};
    }
}

use sync::{Locked, lock};

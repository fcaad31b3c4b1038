//! The memory layer of a tensor library: it takes memory from a device, and hands it out fast
//! with almost no waste.
//!
//! Open a [`Device`] by name, build a [`Pool`] on it, and keep each tensor in a [`Storage`]:
//!
//! ```
//! use millpond::{DType, Device, Pool, Storage};
//!
//! let pool = Pool::builder(Device::open("cpu")?).limit(1 << 30).build()?;
//! let weights = Storage::from_slice(&pool, &[1.0f32, 2.0, 3.0, 4.0])?;
//! let out = Storage::zeros(&pool, &[8, 512], DType::F16)?;
//! assert_eq!(weights.view(2..)?.to_vec::<f32>()?, [3.0, 4.0]);
//! assert_eq!(pool.stats().live, 16 + out.size_bytes());
//! # Ok::<(), millpond::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Hold elements | [`Storage`], [`View`], [`ViewMut`], [`DType`], [`GrowableBuffer`] |
//! | Choose and bound a pool | [`PoolBuilder`], [`Policy`], [`Settings`] |
//! | Call a pool | [`Allocator`], which a [`Pool`] derefs to; [`Stats`], [`Request`] |
//! | Share a limit, pause and resume | [`Device::tag`], [`Budget`], [`Allocator::pause`] |
//! | Find leaks and stray writes | [`Tracking`], [`Debugging`], [`debug`] |
//! | Test with no memory | [`NullDevice`], [`null`] |
//! | Write a back end or an allocator | [`Backend`], [`Allocator`], [`kit`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda`, `vulkan`, `wgpu`, `wgpu30` | That kind of device, and the module of the same name |
//! | `trace` (default) | Recording, reading and replaying traces, and planning from one |
//! | `share` (default) | Sharing storage with other processes, under Linux |
//! | `dlpack` | Export and import of DLPack tensors |
//! | `host` | A pool as the global allocator, or under a collection |
//! | `serde` | `Serialize` and `Deserialize` for [`Stats`] |
//! | `tracing` | An event for each allocation, free, miss and failure |
//! | `conformance` | The suites that a back end or an allocator must pass |

mod aliases;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
#[cfg(feature = "host")]
pub mod host;
mod kinds;
pub mod plan;
#[cfg(feature = "trace")]
mod recording;
mod settings;
#[cfg(feature = "vulkan")]
pub mod vulkan;
#[cfg(feature = "wgpu")]
pub mod wgpu;
#[cfg(feature = "wgpu30")]
pub mod wgpu30;

pub use device::Device;
/// The crate whose `f16` and `bf16` are [elements](Element).
pub use half;
pub use millpond_alloc_core::{
    AllocGuard, Allocator, Backend, Block, Budget, Bytes, Capture, DType, Debugging, Direct,
    Element, Error, Fence, GraphGroup, Handler, Keep, Label, NullDevice, OutOfMemory, PagingMode,
    Quantized, Request, Result, SIMD_ALIGN, Stats, Stream, ToAllocator, ToBackend, Tracking, null,
    shape_len,
};
pub use millpond_alloc_pool::{Policy, Pool, PoolBuilder};
#[cfg(feature = "trace")]
#[doc(inline)]
pub use millpond_alloc_trace as trace;
#[doc(inline)]
pub use millpond_backend_cpu as cpu;
#[cfg(feature = "share")]
#[doc(inline)]
pub use millpond_share as share;
#[cfg(feature = "dlpack")]
pub use millpond_storage::dlpack;
pub use millpond_storage::{
    AnyBuffer, Buffer, Descriptor, ForeignMemory, GrowableBuffer, Growth, HostBuffer, Storage,
    StorageBuilder, View, ViewMut, hold,
};
pub use settings::{Amount, Settings};

/// What [`Tracking`], [`Debugging`], [`Stats`] and [snapshots](Allocator::snapshot) report.
pub mod debug {
    pub use millpond_alloc_core::{
        Extent, ExtentState, Leak, LeakReport, PlanExit, RegionMap, Snapshot, TrackingBuilder,
        Violation,
    };
}

/// The parts that a [`Backend`], an [`Allocator`] or a wrapper for kernels is written with.
pub mod kit {
    pub use millpond_alloc_core::{
        AddressTable, CaptureId, Counters, Facts, ForeignBlock, Handle, Loan, Location, MemoryKind,
        Owner, Paging, Parts, Pausing, Region, Reuse, Sharing, Span, SpanMut,
    };
    pub use millpond_alloc_pool::SizeClass;
}

/// The suites that every back end and allocator must pass.
#[cfg(feature = "conformance")]
pub mod conformance {
    pub use millpond_alloc_core::conformance::{Report, check_allocator, check_backend};
    pub use millpond_storage::check_storage;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

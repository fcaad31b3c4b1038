//! CUDA memory for millpond, on [`cudarc`].
//!
//! - [`Cuda`] is a device's own memory, with paging where the device has virtual memory.
//! - [`Pinned`] is page-locked host memory, and [`copy_async`] moves bytes between the two.
//! - [`CudaSpan`] and [`CudaSpanMut`] go to cudarc's launches, and as [`Raw`] to cuBLAS.
//! - [`Graph`] records work once, and keeps its memory in place for every launch.
//!
//! The driver is loaded at run time, so this builds with no toolkit. Every call runs in its
//! owner's context, from any thread, and leaves the thread's own context as it was.
//!
//! ```
//! use millpond_alloc_core::{Backend, Error};
//! use millpond_backend_cuda::Cuda;
//!
//! match Cuda::open(0) {
//!     Ok(device) => println!("{}", device.facts().description),
//!     Err(Error::Unavailable(why)) => println!("{why}"),
//!     Err(error) => return Err(error),
//! }
//! # Ok(())
//! ```

mod captures;
mod context;
mod device;
mod driver;
mod events;
mod fences;
mod graph;
#[doc(hidden)]
pub mod handles;
mod mappings;
mod mirror;
mod native;
mod paging;
mod pausing;
mod peers;
mod per_thread;
mod pinned;
mod raw;
#[cfg(target_os = "linux")]
mod sharing;
mod slices;
mod span;
mod staging;
mod streams;
mod threads;
mod timeline;

pub use cudarc;
pub use device::Cuda;
pub use graph::Graph;
pub use pinned::{Pinned, copy_async};
pub use raw::Raw;
pub use span::{CudaSpan, CudaSpanMut};

//! The memory layer of a tensor library: it takes memory from a device, and hands it out fast
//! with almost no waste.
//!
//! Open a [`Device`] by name, and build a [`Pool`] on it:
//!
//! ```
//! use millpond::{Device, Pool, Request};
//!
//! let pool = Pool::builder(Device::open("cpu")?).limit(1 << 30).build()?;
//! let block = pool.allocate(&Request::new(1 << 20).label("weights"))?;
//! assert_eq!(pool.stats().live, 1 << 20);
//! pool.deallocate(block)?;
//! # Ok::<(), millpond::Error>(())
//! ```
//!
//! [`trace`] reads, writes and replays allocation traces. To bring a device of your own,
//! implement [`Backend`].

mod ahead;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
#[cfg(feature = "host")]
pub mod host;
mod kinds;
mod recording;
mod settings;
#[cfg(feature = "vulkan")]
pub mod vulkan;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use ahead::plan_trace;
pub use device::Device;
pub use millpond_alloc_core::*;
#[doc(inline)]
pub use millpond_alloc_plan as plan;
pub use millpond_alloc_pool::*;
#[doc(inline)]
pub use millpond_alloc_trace as trace;
#[doc(inline)]
pub use millpond_backend_cpu as cpu;
pub use millpond_storage::*;
pub use settings::{Amount, Settings};

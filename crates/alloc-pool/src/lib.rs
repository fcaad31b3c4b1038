//! Pools that reuse a device's memory. They work over any
//! [`Backend`](millpond_alloc_core::Backend), and know no device.
//!
//! ```
//! use millpond_alloc_core::{NullDevice, Request};
//! use millpond_alloc_pool::Pool;
//!
//! let pool = Pool::builder(NullDevice::builder().build()?).limit(1 << 30).build()?;
//! let first = pool.allocate(&Request::new(512 << 20))?;
//! pool.deallocate(first)?;
//! let second = pool.allocate(&Request::new(768 << 20))?;
//! assert_eq!(pool.stats().reserved, 768 << 20);
//! # pool.deallocate(second)?;
//! # Ok::<(), millpond_alloc_core::Error>(())
//! ```
//!
//! Every pool is one *engine* (limits, the out-of-memory ladder, stream safety, captures and the
//! books) around one *placement*, which only decides where blocks go and has no `unsafe`.

mod best_fit;
mod biased;
mod builder;
mod departures;
mod engine;
mod events;
mod lock;
mod placement;
#[cfg(feature = "plan")]
mod planned;
mod policy;
mod pool;
mod size_class;

pub use builder::PoolBuilder;
pub use policy::Policy;
pub use pool::Pool;
pub use size_class::SizeClass;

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
//! A pool is an *engine* over parts that each keep their own state. Imports run down this list:
//!
//! | Module | Owns |
//! |---|---|
//! | `engine` | The order of steps in allocate, free, grow, trim, pause and the out-of-memory retry; the locks |
//! | `report` | Nothing: it draws snapshots from the parts below |
//! | `planner`, `thread_cache` | A learned schedule; each thread's bins. Both answer the hooks of `front` |
//! | `free_lists` | Which free list serves which stream or capture |
//! | `growables` | The ranges and pages of growable blocks |
//! | `memory` | Regions, pages and the limit |
//! | `placement` | Which bytes are free: best fit, or size classes |
//! | `blocks` | Block headers, labels and counts |

mod attempt;
mod blocks;
mod builder;
mod engine;
mod fork;
mod free_lists;
mod front;
mod growables;
mod lock;
mod memory;
mod piece;
mod placement;
#[cfg(feature = "plan")]
mod planner;
mod policy;
mod pool;
mod report;
mod settings;
mod thread_cache;

pub use builder::PoolBuilder;
pub use placement::SizeClass;
pub use policy::Policy;
pub use pool::Pool;

//! A pool of host memory for code that knows nothing of pools.
//!
//! - [`GlobalPool`] is a `#[global_allocator]`. It reaches tensors that are plain `Vec`s, as those
//!   of candle and ndarray are.
//! - `InPool`, with the `allocator-api2` feature, puts one collection in a pool of your choice.
//!
//! ```
//! use millpond_alloc_host::GlobalPool;
//!
//! #[global_allocator]
//! static HEAP: GlobalPool = GlobalPool::new();
//!
//! fn main() -> millpond_alloc_core::Result<()> {
//!     let tensor = vec![0f32; 1 << 20];
//!     assert!(HEAP.stats()?.live >= 4 * tensor.len() as u64);
//!     Ok(())
//! }
//! ```

mod by_pointer;
mod gate;
mod global;
#[cfg(feature = "allocator-api2")]
mod in_pool;
mod pages;

pub use global::GlobalPool;
#[cfg(feature = "allocator-api2")]
pub use in_pool::InPool;

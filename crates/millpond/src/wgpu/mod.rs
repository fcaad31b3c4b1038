//! The wgpu back end, and shorthands that take storage to it.
//!
//! ```no_run
//! use millpond::wgpu::WgpuStorage;
//! use millpond::{Device, Storage};
//!
//! async fn bytes() -> millpond::Result<Vec<u8>> {
//!     let storage = Storage::from_slice(Device::open("wgpu")?.default_pool()?, &[1u8, 2, 3])?;
//!     storage.read_back()?.await
//! }
//! ```

mod storage;

pub use millpond_backend_wgpu::*;
pub use storage::WgpuStorage;

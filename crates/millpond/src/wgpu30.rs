//! The same as the module `wgpu`, on wgpu 30. Its devices open as `wgpu30:N`.

// Each version's types are its own, so the one source is compiled for each.
#[allow(clippy::duplicate_mod)]
#[path = "wgpu/storage.rs"]
mod storage;

pub use millpond_backend_wgpu30::*;
pub use storage::WgpuStorage;

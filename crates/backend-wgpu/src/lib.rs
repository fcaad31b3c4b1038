//! wgpu buffers for millpond's pools, on Vulkan, Metal and Direct3D 12.
//!
//! [`Wgpu`] opens a device or adopts yours. Its queue is the default stream, on which all transfers
//! run. Kernels get their [`Binding`]s from an [`Encoder`], which is a short-lived stream of its
//! own: until it is submitted or dropped, nothing can overwrite or reuse the blocks that it bound.
//!
//! No handler of the device is replaced and no thread is started.

mod binding;
mod device;
mod encoder;
mod gpu;
mod merge;
mod readback;
mod timeline;
mod transfer;

pub use binding::Binding;
pub use device::Wgpu;
pub use encoder::Encoder;
pub use readback::Readback;
/// The version of wgpu whose types this crate takes and gives.
pub use wgpu;

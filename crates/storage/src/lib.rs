//! Typed buffers and views, on any allocator.
//!
//! - [`Storage`] is reference-counted, with a run-time dtype. Its views are `Storage` too.
//! - [`View`] and [`ViewMut`] borrow elements, and have the same methods.
//! - [`Buffer`] and [`HostBuffer`] have one owner and a static type.
//! - [`GrowableBuffer`] grows at its end, in place where the device has paging.
//! - [`AnyBuffer`] is any of them, as a trait object.
//!
//! Every byte is reached through a span, which orders streams and waits for queued work.
//!
//! ```
//! use millpond_alloc_core::{DType, Direct};
//! use millpond_storage::Storage;
//!
//! let pool = Direct::new(millpond_backend_cpu::open()?);
//! let mut storage = Storage::zeros(&pool, &[2, 2], DType::F32)?;
//! storage.view_mut(2..)?.write(&[3.0f32, 4.0])?;
//! assert_eq!(storage.view(1..)?.to_vec::<f32>()?, [0.0, 3.0, 4.0]);
//! # Ok::<(), millpond_alloc_core::Error>(())
//! ```

mod access;
mod any;
mod buffer;
mod builder;
#[cfg(feature = "conformance")]
mod conformance;
mod convert;
mod deleting;
mod descriptor;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod foreign;
mod growable;
pub mod hold;
mod memory;
mod outputs;
#[cfg(doctest)]
mod refused;
#[cfg(feature = "share")]
mod sharing;
mod storage;
mod view;

pub use any::AnyBuffer;
pub use buffer::{Buffer, HostBuffer};
pub use builder::StorageBuilder;
#[cfg(feature = "conformance")]
pub use conformance::check_storage;
pub use descriptor::Descriptor;
pub use foreign::ForeignMemory;
pub use growable::{GrowableBuffer, Growth};
pub use storage::Storage;
pub use view::{View, ViewMut};

//! Vulkan memory for millpond, on [`ash`].
//!
//! - [`Vulkan`] is one [`Usage`] of a device's memory. Each region is one buffer on one allocation.
//! - [`Builder`] opens a device with settings, or adopts yours.
//! - [`Submission`] gives a [`Binding`] for each block that your commands use, and keeps those
//!   blocks from reuse until the commands have run.
//!
//! The loader is found at run time, so this builds with no SDK. It needs Vulkan 1.2. All work goes
//! to one queue, between barriers, and signals one timeline semaphore.
//!
//! ```
//! use millpond_alloc_core::{Backend, Error};
//! use millpond_backend_vulkan::Vulkan;
//!
//! match Vulkan::open(0) {
//!     Ok(device) => println!("{}", device.facts().description),
//!     Err(Error::Unavailable(why)) => println!("{why}"),
//!     Err(error) => return Err(error),
//! }
//! # Ok(())
//! ```

// Imports run one way. Each module uses only those after it here: builder, submission, device,
// streams, staging, queue, buffer, memory_type, gpu, instance, status.
mod buffer;
mod builder;
mod device;
mod gpu;
mod instance;
mod memory_type;
mod queue;
mod staging;
mod status;
mod streams;
mod submission;

pub use ash;
pub use builder::Builder;
pub use device::Vulkan;
pub use gpu::Adopted;
pub use memory_type::Usage;
pub use submission::{Binding, Submission};

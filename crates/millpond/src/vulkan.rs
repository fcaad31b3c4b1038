//! The Vulkan back end, and shorthands that bind storage to a [`Submission`].

use millpond_alloc_core::Result;
pub use millpond_backend_vulkan::*;
use millpond_storage::AnyBuffer;

/// Binds any buffer on a Vulkan device for a submission's commands.
pub trait VulkanStorage: AnyBuffer {
    /// Where it lies, for commands that only read it.
    fn vulkan(&self, submission: &mut Submission) -> Result<Binding> {
        submission.read(&self.span()?)
    }

    /// Where it lies, for commands that write it.
    fn vulkan_mut(&mut self, submission: &mut Submission) -> Result<Binding> {
        submission.write(&mut self.span_mut()?)
    }
}

impl<B: AnyBuffer + ?Sized> VulkanStorage for B {}

//! The Vulkan back end, and shorthands that bind storage to a [`Submission`].

use millpond_alloc_core::Result;
pub use millpond_backend_vulkan::*;
use millpond_storage::Storage;
use millpond_storage::hold::{Hold, HoldMut};

/// Binds storage, or a view of it, for a submission's commands.
pub trait VulkanStorage<H: Hold> {
    /// Where it lies, for commands that only read it.
    fn vulkan(&self, submission: &mut Submission) -> Result<Binding>;

    /// Where it lies, for commands that write it.
    fn vulkan_mut(&mut self, submission: &mut Submission) -> Result<Binding>
    where
        H: HoldMut;
}

impl<H: Hold> VulkanStorage<H> for Storage<H> {
    fn vulkan(&self, submission: &mut Submission) -> Result<Binding> {
        submission.read(&self.span()?)
    }

    fn vulkan_mut(&mut self, submission: &mut Submission) -> Result<Binding>
    where
        H: HoldMut,
    {
        submission.write(&mut self.span_mut()?)
    }
}

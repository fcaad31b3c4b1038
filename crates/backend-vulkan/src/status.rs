//! Vulkan's statuses as errors.

use ash::vk;
use millpond_alloc_core::Error;

/// Turns the status of a failed `call` into an error.
pub(crate) fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |status| match status {
        vk::Result::ERROR_DEVICE_LOST => Error::DeviceLost(format!("{call} gave {status:?}")),
        _ => Error::Device(format!("{call} gave {status:?}")),
    }
}

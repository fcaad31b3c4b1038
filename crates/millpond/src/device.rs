//! Devices, chosen by name at run time.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, NullDevice, Result, ToBackend};

const NAMES: [&str; 3] = ["null", "null-fixed", "cpu"];

/// An open device. Clones share it, and it derefs to its [`Backend`].
#[derive(Clone, Debug)]
pub struct Device(Arc<dyn Backend>);

impl Device {
    /// Opens `cpu`, or `null` or `null-fixed`, which hold no memory and only keep books.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the device is not on this machine or in this build, and
    /// [`Error::Invalid`] if the name is not a device's. No other device is opened in its place.
    pub fn open(name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let choices = || NAMES.join(", ");
        match (lower.as_str(), lower.split(':').next()) {
            ("null", _) => NullDevice::builder().build().map(Self::new),
            ("null-fixed", _) => NullDevice::builder().fixed().build().map(Self::new),
            ("cpu", _) => millpond_backend_cpu::open().map(Self),
            (_, Some(kind @ ("cuda" | "vulkan" | "wgpu"))) => Err(Error::Unavailable(format!(
                "cannot open {name:?}: this build has no {kind} back end; it has {}",
                choices()
            ))),
            _ => Err(Error::Invalid(format!("unknown device {name:?}: choose from {}", choices()))),
        }
    }

    /// Opens every device that this machine and this build have.
    pub fn all() -> Vec<Self> {
        NAMES.into_iter().filter_map(|name| Self::open(name).ok()).collect()
    }

    /// Wraps a back end that is already open.
    pub fn new(backend: impl ToBackend) -> Self {
        Self(backend.to_backend())
    }

    /// The name that opens it.
    pub fn name(&self) -> &str {
        &self.0.facts().name
    }
}

impl ToBackend for Device {
    fn to_backend(&self) -> Arc<dyn Backend> {
        Arc::clone(&self.0)
    }
}

impl Deref for Device {
    type Target = dyn Backend;

    fn deref(&self) -> &dyn Backend {
        &*self.0
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_has_the_name_that_opens_it() {
        assert_eq!(Device::all().iter().map(Device::name).collect::<Vec<_>>(), NAMES);
    }

    #[test]
    fn only_the_fixed_null_device_lacks_paging() {
        assert!(Device::open("null").unwrap().paging().is_some());
        assert!(Device::open(" Null-Fixed").unwrap().paging().is_none());
    }

    #[test]
    fn a_missing_back_end_is_told_from_a_wrong_name() {
        assert!(matches!(Device::open("cuda:1"), Err(Error::Unavailable(_))));
        assert!(matches!(Device::open("abacus"), Err(Error::Invalid(_))));
    }
}

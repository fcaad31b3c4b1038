//! The settings of a null device.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Call, MOST_BYTES, NullDevice};
use crate::{Error, Facts, MemoryKind, Result, Reuse};

pub(super) struct Hook(pub(super) Box<dyn Fn(Call) -> Result<()> + Send + Sync>);

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}

/// Sets up a [`NullDevice`].
#[derive(Debug)]
#[must_use]
pub struct NullBuilder {
    facts: Facts,
    page_size: Option<u64>,
    anonymous: bool,
    manual_fences: bool,
    hook: Option<Hook>,
}

impl NullBuilder {
    pub(super) fn new() -> Self {
        let mut facts = Facts::new("null", MemoryKind::Null, 256);
        facts.description = "no memory; pages like a CUDA GPU".into();
        facts.max_region = 1 << 48;
        facts.total = 1 << 56;
        facts.reuse = Reuse::SameStream;
        Self { facts, page_size: Some(2 << 20), anonymous: false, manual_fences: false, hook: None }
    }

    /// Makes it `null-fixed`, which has no paging.
    pub fn fixed(mut self) -> Self {
        self.facts.name = "null-fixed".into();
        self.facts.description = "no memory; fixed regions like a Vulkan GPU".into();
        self.page_size = None;
        self
    }

    /// Sets the page size, a power of two.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = Some(bytes);
        self
    }

    /// Chooses between [anonymous](crate::Paging::is_anonymous) pages, as on a CPU, and handles.
    pub fn anonymous(mut self, anonymous: bool) -> Self {
        self.anonymous = anonymous;
        self
    }

    /// Sets the alignment, a power of two.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.facts.alignment = bytes;
        self
    }

    /// Sets how much memory the device pretends to have. It never hands out more than 2^62 bytes.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.facts.total = bytes;
        self
    }

    /// Sets the largest region, up to 2^62 bytes.
    pub fn max_region(mut self, bytes: u64) -> Self {
        self.facts.max_region = bytes.min(MOST_BYTES);
        self
    }

    /// Sets how many regions may exist at once.
    pub fn max_regions(mut self, count: u64) -> Self {
        self.facts.max_regions = count;
        self
    }

    /// Sets when the device lets a freed block be reused.
    pub fn reuse(mut self, reuse: Reuse) -> Self {
        self.facts.reuse = reuse;
        self
    }

    /// Keeps every stream busy, so that a fence passes only when it is waited for, or its stream
    /// is [finished](NullDevice::finish).
    pub fn manual_fences(mut self) -> Self {
        self.manual_fences = true;
        self
    }

    /// Runs `hook` before each call that can fail. It may watch, sleep, or return the error with
    /// which the call then fails.
    pub fn on_call(mut self, hook: impl Fn(Call) -> Result<()> + Send + Sync + 'static) -> Self {
        self.hook = Some(Hook(Box::new(hook)));
        self
    }

    /// Makes the device.
    pub fn build(self) -> Result<Arc<NullDevice>> {
        let Self { facts, page_size, anonymous, manual_fences, hook } = self;
        let (alignment, page) = (facts.alignment, page_size.unwrap_or(facts.alignment));
        if !alignment.is_power_of_two() || !page.is_power_of_two() || page < alignment {
            return Err(Error::Invalid(format!(
                "alignment {alignment} and page size {page} must be powers of two, in that order"
            )));
        }
        Ok(Arc::new(NullDevice {
            facts,
            page_size,
            anonymous,
            manual_fences,
            hook,
            state: Mutex::default(),
        }))
    }
}

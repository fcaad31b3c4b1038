//! The choice of pool.

use std::fmt;
use std::str::FromStr;

use millpond_alloc_core::{Error, Facts};

/// How a [`Pool`](crate::Pool) reuses memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// No pooling: each block is a region, and goes back to the device when it is freed.
    Direct,
    /// Whole regions, cached by size rounded up to a granularity. It suits a few fixed shapes.
    Bucket,
    /// Whole regions, cached by power of two. It suits devices where tensors should not share a
    /// buffer.
    Pow2,
    /// The smallest free range that fits, with splitting and merging.
    BestFit,
    /// Best fit that learns a step which repeats, and then serves each request by position. The
    /// program only has to call [`end_step`](millpond_alloc_core::Allocator::end_step).
    #[cfg(feature = "plan")]
    Planned,
}

impl Policy {
    /// Every policy of this build.
    pub fn all() -> Vec<Self> {
        vec![
            Self::Direct,
            Self::Bucket,
            Self::Pow2,
            Self::BestFit,
            #[cfg(feature = "plan")]
            Self::Planned,
        ]
    }

    /// The policy that suits a device.
    pub fn default_for(facts: &Facts) -> Self {
        if facts.shares_regions { Self::BestFit } else { Self::Pow2 }
    }

    /// Whether it has a [`paging`](crate::PoolBuilder::paging) setting.
    pub fn has_paging(self) -> bool {
        !matches!(self, Self::Direct | Self::Bucket | Self::Pow2)
    }

    /// The name that [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Bucket => "bucket",
            Self::Pow2 => "pow2",
            Self::BestFit => "best-fit",
            #[cfg(feature = "plan")]
            Self::Planned => "planned",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::all().into_iter().find(|policy| policy.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::all().into_iter().map(Self::name).collect();
            Error::Invalid(format!("no pool is named {name:?}; choose from {}", names.join(", ")))
        })
    }
}

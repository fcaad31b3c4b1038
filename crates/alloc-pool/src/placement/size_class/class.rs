//! The two ways to round a request to a size class.

use std::fmt;

use millpond_alloc_core::{Bytes, Error, Facts, Result};

/// A size that requests are rounded up to. Blocks of one class can stand in for each other.
///
/// ```
/// # use millpond_alloc_pool::SizeClass;
/// assert_eq!(SizeClass::pow2(1025)?.bytes(), 2048);
/// assert_eq!(SizeClass::pow2_steps(1025, 4)?.bytes(), 1280);
/// assert_eq!(SizeClass::bucket(1025, 64)?.bytes(), 1088);
/// assert!(SizeClass::pow2(1000)? < SizeClass::pow2(1025)?);
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SizeClass(u64);

impl SizeClass {
    /// The least multiple of `granularity` that holds `size`.
    pub fn bucket(size: u64, granularity: u64) -> Result<Self> {
        Self::by(Rounding::bucket(granularity)?, size)
    }

    /// The least power of two that holds `size`. Zero stays zero.
    pub fn pow2(size: u64) -> Result<Self> {
        Self::pow2_steps(size, 1)
    }

    /// Like [`pow2`](Self::pow2), with `steps` even steps from each power to the next, so that
    /// less than `1 / steps` of a request is added. `steps` is a power of two.
    pub fn pow2_steps(size: u64, steps: u32) -> Result<Self> {
        Self::by(Rounding::pow2(steps)?, size)
    }

    /// The size of each block of this class.
    pub const fn bytes(self) -> u64 {
        self.0
    }

    fn by(rounding: Rounding, size: u64) -> Result<Self> {
        size.checked_next_multiple_of(rounding.step(size)).map(Self).ok_or_else(|| {
            Error::Invalid(format!("the size class of {size} bytes does not fit in 64 bits"))
        })
    }
}

impl fmt::Display for SizeClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Bytes(self.0).fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rounding {
    Bucket { granularity: u64 },
    Pow2 { step_bits: u32 },
}

impl Rounding {
    pub(crate) fn bucket(granularity: u64) -> Result<Self> {
        match granularity {
            0 => Err(Error::Invalid("a granularity of 0 rounds nothing; use 1 or more".into())),
            _ => Ok(Self::Bucket { granularity }),
        }
    }

    pub(crate) fn pow2(steps: u32) -> Result<Self> {
        if steps.is_power_of_two() {
            Ok(Self::Pow2 { step_bits: steps.ilog2() })
        } else {
            Err(Error::Invalid(format!("{steps} steps between powers is not a power of two")))
        }
    }

    /// What `size` is rounded up to a multiple of.
    fn step(self, size: u64) -> u64 {
        match self {
            Self::Bucket { granularity } => granularity,
            Self::Pow2 { step_bits } => 1 << (size | 1).ilog2().saturating_sub(step_bits),
        }
    }
}

/// A rounding, fitted to a device and tabulated so that a hit takes no branch on its kind.
#[derive(Clone, Debug)]
pub(crate) struct Classifier {
    /// One less than the step between classes, by the position of a size's top bit.
    masks: [u64; 64],
    /// A granularity that is not a power of two, or 0.
    odd_granularity: u64,
    largest: u64,
}

impl Classifier {
    pub(crate) fn new(facts: &Facts, rounding: Rounding) -> Self {
        let (alignment, largest) = (facts.alignment, facts.max_region);
        let step = |power: usize| Some(rounding.step(1 << power)).filter(|s| s.is_power_of_two());
        let masks = std::array::from_fn(|power| step(power).unwrap_or(1).max(alignment) - 1);
        let odd_granularity = if step(0).is_some() { 0 } else { rounding.step(1).min(largest) };
        Self { masks, odd_granularity, largest }
    }

    /// `size` is from 1 to the largest region.
    #[inline(always)]
    pub(crate) fn round(&self, mut size: u64) -> u64 {
        if self.odd_granularity != 0 {
            std::hint::cold_path();
            size = size.next_multiple_of(self.odd_granularity);
        }
        let mask = self.masks[(size | 1).ilog2() as usize];
        // A request that the device can hold must not fail because its class is too large.
        ((size + mask) & !mask).min(self.largest)
    }
}

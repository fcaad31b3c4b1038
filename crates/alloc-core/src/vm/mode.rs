//! The ways in which a pool may use virtual memory.

use std::fmt;
use std::str::FromStr;

use crate::{Backend, Error};

/// What best fit does when a request finds enough idle pages, but not side by side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum PagingMode {
    /// Maps them a second time, side by side, which needs no wait.
    Stitch,
    /// Grows and, at its limit, moves them, after a wait for their stream.
    Move,
    /// Uses no pages, but whole regions.
    #[default]
    Off,
}

impl PagingMode {
    const ALL: [Self; 3] = [Self::Stitch, Self::Move, Self::Off];

    /// This mode if `backend` allows it, or else the first after it that it does.
    pub fn on(self, backend: &dyn Backend) -> Self {
        match backend.paging() {
            None => Self::Off,
            Some(paging) if self == Self::Stitch && paging.is_anonymous() => Self::Move,
            Some(_) => self,
        }
    }
}

impl fmt::Display for PagingMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stitch => "stitch",
            Self::Move => "move",
            Self::Off => "off",
        })
    }
}

impl FromStr for PagingMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|mode| mode.to_string() == name).ok_or_else(|| {
            Error::Invalid(format!("no paging is named {name:?}; choose from stitch, move, off"))
        })
    }
}

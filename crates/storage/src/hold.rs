//! The three ways in which a [`Storage`](crate::Storage) holds its memory.
//!
//! Name these only in code that is generic over storage and borrowed views.

use std::sync::Arc;

use millpond_alloc_core::{Error, Result};

use crate::memory::Memory;

/// By reference count, as plain `Storage` does.
#[derive(Clone, Debug)]
pub struct Counted(pub(crate) Arc<Memory>);

/// Borrowed for reading, as a [`View`](crate::View) does.
#[derive(Clone, Debug)]
pub struct Borrowed<'a>(pub(crate) &'a Memory);

/// Borrowed for writing, as a [`ViewMut`](crate::ViewMut) does.
#[derive(Debug)]
pub struct Exclusive<'a>(pub(crate) &'a Memory);

mod sealed {
    pub trait Sealed {
        fn memory(&self) -> &super::Memory;
    }

    pub trait Claim {
        /// Proves that nothing else can reach the holder's elements, which begin at byte `start`.
        fn claim(&mut self, start: u64) -> super::Result<()>;
    }
}
pub(crate) use sealed::{Claim, Sealed};

/// Any of the three.
pub trait Hold: Sealed + Send + Sync {
    /// How its read-only views hold the memory.
    type Shared<'a>: Hold
    where
        Self: 'a;

    #[doc(hidden)]
    fn share(&self) -> Self::Shared<'_>;
}

/// A hold that can write: [`Exclusive`] always, and [`Counted`] while it is unique.
pub trait HoldMut: Hold + Claim {}

impl Sealed for Counted {
    #[inline]
    fn memory(&self) -> &Memory {
        &self.0
    }
}

impl Sealed for Borrowed<'_> {
    fn memory(&self) -> &Memory {
        self.0
    }
}

impl Sealed for Exclusive<'_> {
    fn memory(&self) -> &Memory {
        self.0
    }
}

impl Hold for Counted {
    type Shared<'a> = Self;

    fn share(&self) -> Self {
        self.clone()
    }
}

impl<'m> Hold for Borrowed<'m> {
    type Shared<'a>
        = Borrowed<'m>
    where
        Self: 'a;

    fn share(&self) -> Self {
        self.clone()
    }
}

impl Hold for Exclusive<'_> {
    type Shared<'a>
        = Borrowed<'a>
    where
        Self: 'a;

    fn share(&self) -> Borrowed<'_> {
        Borrowed(self.0)
    }
}

impl Claim for Counted {
    #[inline]
    fn claim(&mut self, start: u64) -> Result<()> {
        if self.0.is_read_only(start) {
            return Err(Error::ReadOnly);
        }
        Arc::get_mut(&mut self.0).map(drop).ok_or(Error::Shared)
    }
}

impl Claim for Exclusive<'_> {
    fn claim(&mut self, _: u64) -> Result<()> {
        Ok(())
    }
}

impl HoldMut for Counted {}
impl HoldMut for Exclusive<'_> {}

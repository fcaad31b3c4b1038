//! One object-safe trait over every kind of buffer.

use std::fmt::Debug;
use std::sync::Arc;

use millpond_alloc_core::{Backend, DType, Error, Result, Span, SpanMut, Stream};

use crate::hold::HoldMut;
use crate::{Storage, View, ViewMut};

/// A buffer of any kind and dtype, on any device. Its views do whatever is not listed here.
pub trait AnyBuffer: Debug + Send + Sync {
    /// All its elements, for reading.
    fn as_view(&self) -> View<'_>;

    /// All its elements, for writing.
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>>;

    /// Its bytes, for a back end's wrappers to read.
    fn span(&self) -> Result<Span<'_>>;

    /// Its bytes, for a back end's wrappers to write.
    fn span_mut(&mut self) -> Result<SpanMut<'_>>;

    /// The device that holds it.
    fn device(&self) -> &Arc<dyn Backend> {
        self.as_view().hold.0.block.allocator().backend()
    }

    /// The type of its elements.
    fn dtype(&self) -> DType {
        self.as_view().dtype()
    }

    /// Its length in elements.
    fn len(&self) -> usize {
        self.as_view().len()
    }

    /// Whether it has no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its length in bytes.
    fn size_bytes(&self) -> u64 {
        self.as_view().size_bytes()
    }

    /// As [`Storage::mark_used`].
    fn mark_used(&self, stream: Stream) -> Result<()> {
        self.as_view().mark_used(stream)
    }
}

/// Writes the required methods for a type whose storage lies at the given path of fields.
macro_rules! forward_to {
    ($($field:ident).*) => {
        fn as_view(&self) -> $crate::View<'_> {
            self$(.$field)*.borrowed()
        }

        fn as_view_mut(&mut self) -> Result<$crate::ViewMut<'_>> {
            self$(.$field)*.view_mut(..)
        }

        fn span(&self) -> Result<millpond_alloc_core::Span<'_>> {
            Storage::span(&(*self)$(.$field)*)
        }

        fn span_mut(&mut self) -> Result<millpond_alloc_core::SpanMut<'_>> {
            Storage::span_mut(&mut (*self)$(.$field)*)
        }
    };
}
pub(crate) use forward_to;

impl<H: HoldMut> AnyBuffer for Storage<H> {
    forward_to!();
}

/// So that back ends' shorthands can read it. Writing fails with [`Error::ReadOnly`].
impl AnyBuffer for View<'_> {
    fn as_view(&self) -> View<'_> {
        self.borrowed()
    }

    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        Err(Error::ReadOnly)
    }

    fn span(&self) -> Result<Span<'_>> {
        Storage::span(self)
    }

    fn span_mut(&mut self) -> Result<SpanMut<'_>> {
        Err(Error::ReadOnly)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrowed_view_lends_its_bytes_for_reading_only() {
        let storage = Storage::from_vec(vec![1u16, 2, 3]).unwrap();
        let whole = storage.as_view();
        let view: &mut dyn AnyBuffer = &mut whole.view(1..).unwrap();
        assert_eq!(view.as_view().to_vec::<u16>().unwrap(), [2, 3]);
        assert_eq!(view.span().unwrap().len(), 4);
        assert!(matches!(view.span_mut(), Err(Error::ReadOnly)));
        assert!(matches!(view.as_view_mut(), Err(Error::ReadOnly)));
    }
}

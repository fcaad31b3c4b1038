//! What the out-of-memory retry learns from each try.

use millpond_alloc_core::Stream;

/// How one try at getting memory ended.
pub(crate) enum Attempt<T> {
    Done(T),
    /// Another try may succeed, once the stream, if any, has let go of what was withdrawn.
    Again(Option<Stream>),
    /// Likewise, once streams other than this have been asked how far they are, for so many bytes.
    Ask(Option<Stream>, u64),
    /// This many bytes are lacking, and no idle memory is left to give them.
    Short(u64),
    /// All the memory that is not live or held would not be enough.
    Hopeless,
}

impl<T> Attempt<T> {
    pub(crate) fn map<U>(self, finish: impl FnOnce(T) -> U) -> Attempt<U> {
        match self {
            Self::Done(value) => Attempt::Done(finish(value)),
            Self::Again(stream) => Attempt::Again(stream),
            Self::Ask(stream, bytes) => Attempt::Ask(stream, bytes),
            Self::Short(bytes) => Attempt::Short(bytes),
            Self::Hopeless => Attempt::Hopeless,
        }
    }
}

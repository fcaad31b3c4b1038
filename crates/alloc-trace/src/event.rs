//! One entry of a trace, in the form that every reader makes and every writer takes.

/// One thing that a program did with its allocator.
///
/// Ids and streams are the recording's own numbers. An id may come back once its block is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A block was allocated.
    #[non_exhaustive]
    Alloc {
        /// Names the block until it is freed.
        id: u64,
        /// What was asked for.
        demand: Demand<'a>,
    },
    /// A block was freed.
    #[non_exhaustive]
    Free {
        /// The block.
        id: u64,
    },
    /// A block is also used on another stream.
    #[non_exhaustive]
    Use {
        /// The block.
        id: u64,
        /// The other stream.
        stream: u64,
    },
    /// An iteration ended.
    Step,
    /// The limit on reserved bytes changed; `None` lifts it.
    Limit(Option<u64>),
    /// A request failed when it was recorded.
    Fail(Demand<'a>),
    /// The program emptied its cache.
    Trim,
    /// This stream, or with `None` every stream, has finished its work.
    Sync(Option<u64>),
}

impl<'a> Event<'a> {
    /// Makes an [`Event::Alloc`].
    pub const fn alloc(id: u64, demand: Demand<'a>) -> Self {
        Self::Alloc { id, demand }
    }

    /// Makes an [`Event::Free`].
    pub const fn free(id: u64) -> Self {
        Self::Free { id }
    }

    /// Makes an [`Event::Use`].
    pub const fn use_on(id: u64, stream: u64) -> Self {
        Self::Use { id, stream }
    }
}

/// A request for memory as it was recorded, tied to no device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand<'a> {
    /// Bytes asked for.
    pub size: u64,
    /// The stream that uses the block; 0 is the default stream.
    pub stream: u64,
    /// A power of two, or `None` for the device's own alignment.
    pub align: Option<u64>,
    /// What the block is for.
    pub label: Option<&'a str>,
    /// The calls that led to it: a frame on each line, innermost first.
    pub stack: Option<&'a str>,
    /// Whether the block was expected to outlive many steps.
    pub long_lived: bool,
}

impl Demand<'_> {
    /// A plain request for `size` bytes on the default stream.
    pub const fn new(size: u64) -> Self {
        Self { size, stream: 0, align: None, label: None, stack: None, long_lived: false }
    }
}

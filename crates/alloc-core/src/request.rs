//! What a caller asks an allocator for.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Error, Result, Stream};

/// A request for a block.
///
/// ```
/// # use millpond_alloc_core::Request;
/// let request = Request::new(1 << 20).align(4096).label("weights").long_lived();
/// assert_eq!(request.size, 1 << 20);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Bytes wanted. Zero is valid.
    pub size: u64,
    /// A power of two. The device's own alignment applies if it is larger.
    pub align: u64,
    /// The stream that will use the block.
    pub stream: Stream,
    /// A name for reports.
    pub label: Option<Label>,
    /// A hint that the block will outlive those around it.
    pub long_lived: bool,
    /// Where the block must start. See [`at`](Self::at).
    pub address: Option<NonZeroU64>,
}

impl Request {
    /// `size` bytes on the default stream, at the device's alignment.
    #[inline]
    pub const fn new(size: u64) -> Self {
        let stream = Stream::DEFAULT;
        Self { size, align: 1, stream, label: None, long_lived: false, address: None }
    }

    /// Sets the alignment.
    #[inline]
    #[must_use]
    pub const fn align(mut self, align: u64) -> Self {
        self.align = align;
        self
    }

    /// Sets the stream.
    #[inline]
    #[must_use]
    pub const fn stream(mut self, stream: Stream) -> Self {
        self.stream = stream;
        self
    }

    /// Sets the label.
    #[must_use]
    pub fn label(mut self, label: impl Into<Label>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Hints that the block will live long, so that it does not pin a large region.
    #[inline]
    #[must_use]
    pub const fn long_lived(mut self) -> Self {
        self.long_lived = true;
        self
    }

    /// Asks for a freed block of a [`GraphGroup`](crate::GraphGroup) again, inside one of the group's
    /// captures. It is for an output that a replay has filled, which the new graph must leave alone.
    ///
    /// A pool refuses unless all the bytes are the group's scratch. An allocator that does not know
    /// this field ignores it, so check the block's address.
    #[must_use]
    pub const fn at(mut self, address: NonZeroU64) -> Self {
        self.address = Some(address);
        self
    }

    /// The alignment to serve on a device whose own is `least`, or why there is none.
    pub fn checked_align(&self, least: u64) -> Result<u64> {
        // Aligning costs up to this much padding, and an empty block's pointer must hold it.
        const MOST: u64 = 1 << 30;
        if self.align.is_power_of_two() && self.align <= MOST {
            Ok(self.align.max(least))
        } else {
            Err(Error::Invalid(format!(
                "alignment {} is not a power of two from 1 to {MOST}",
                self.align
            )))
        }
    }
}

/// A block's name in reports. Cloning one never allocates.
#[derive(Clone)]
pub struct Label(Text);

#[derive(Clone)]
enum Text {
    Static(&'static str),
    Shared(Arc<str>),
}

impl From<&'static str> for Label {
    fn from(text: &'static str) -> Self {
        Self(Text::Static(text))
    }
}

impl From<String> for Label {
    fn from(text: String) -> Self {
        Self(Text::Shared(text.into()))
    }
}

impl From<Arc<str>> for Label {
    fn from(text: Arc<str>) -> Self {
        Self(Text::Shared(text))
    }
}

impl Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        match &self.0 {
            Text::Static(text) => text,
            Text::Shared(text) => text,
        }
    }
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Label {}

impl Hash for Label {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

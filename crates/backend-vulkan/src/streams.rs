//! Which submissions are still being recorded or run.

use std::collections::BTreeMap;
use std::sync::Mutex;

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Fence, Stream};

use crate::queue::Queue;

/// The streams of a device's submissions. One that is not listed has finished.
#[derive(Default)]
pub(crate) struct Streams(Mutex<Table>);

#[derive(Default)]
struct Table {
    last_id: u64,
    /// Each one's timeline value, or `None` while it is being recorded.
    values: BTreeMap<Stream, Option<u64>>,
}

impl Streams {
    /// A submission's only fence, which follows all its commands.
    pub(crate) fn fence(stream: Stream) -> Fence {
        Fence::new(stream, 1)
    }

    /// The timeline value that ends `stream`, or `None` while it is being recorded.
    pub(crate) fn value(&self, stream: Stream) -> Option<u64> {
        lock(&self.0).values.get(&stream).copied().unwrap_or(Some(0))
    }

    pub(crate) fn open(&self, queue: &Queue) -> Stream {
        let mut table = lock(&self.0);
        table.values.retain(|_, value| value.is_none_or(|value| !queue.has_passed(value)));
        table.last_id += 1;
        let stream = Stream::new(table.last_id);
        table.values.insert(stream, None);
        stream
    }

    /// Ends the recording of `stream`, which finishes at the timeline's `value`.
    pub(crate) fn close(&self, stream: Stream, value: u64) {
        lock(&self.0).values.insert(stream, Some(value));
    }
}

//! Who besides its own stream has a claim on a block.

use crate::{Backend, CaptureId, Stream};

#[derive(Debug)]
pub(crate) struct Uses {
    /// Streams other than the block's own whose work may touch it.
    pub(crate) streams: Vec<Stream>,
    pub(crate) captures: Vec<CaptureId>,
    /// The stream of the last write.
    pub(crate) writer: Stream,
    /// Other streams that are already ordered after that write.
    pub(crate) readers: Vec<Stream>,
    /// Whether parts were lent separately since the block was last written whole. Each may have
    /// had a writer of its own, so `writer` cannot be trusted.
    pub(crate) split: bool,
    device: Device,
}

/// The back end that all its streams were noted with. Anyone may note a stream with any back end,
/// and the wrong one's word that a stream has finished would erase a mark that is still needed.
#[derive(Debug, PartialEq)]
enum Device {
    Unknown,
    /// Its address. The block's own back end outlives every mark, so no other can have that one.
    One(usize),
    Several,
}

impl Uses {
    pub(crate) fn new(own: Stream) -> Self {
        let (streams, captures, readers) = Default::default();
        Self { streams, captures, writer: own, readers, split: false, device: Device::Unknown }
    }

    pub(crate) fn add_stream(&mut self, stream: Stream, backend: &dyn Backend) {
        let device = Device::One(std::ptr::from_ref(backend).addr());
        let agrees = self.device == device || self.device == Device::Unknown;
        self.device = if agrees { device } else { Device::Several };
        if self.streams.contains(&stream) {
            return;
        }
        // A weight may meet a new short-lived stream at every step. Sweeping only when the list
        // is about to grow keeps it short at a constant cost per call.
        if agrees && self.streams.len() == self.streams.capacity() {
            self.streams.retain(|&old| !backend.is_finished(old));
            self.readers.retain(|&old| !backend.is_finished(old));
        }
        self.streams.push(stream);
    }

    pub(crate) fn add_capture(&mut self, capture: CaptureId) {
        if !self.captures.contains(&capture) {
            self.captures.push(capture);
        }
    }
}

//! A ring of pinned memory, through which small uploads go without a wait for their stream.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Fence, Result, Stream};

use crate::driver::call;
use crate::streams::{Streams, Work};

const RING: usize = 8 << 20;

/// Beyond this, the second copy costs the host more than the wait would.
const LARGEST: usize = RING / 4;

/// Polling stops at the oldest upload, so more than this many would only hold events.
const MOST_UPLOADS: usize = 4096;

#[derive(Debug)]
pub(crate) struct Staging {
    streams: Arc<Streams>,
    ring: Mutex<Ring>,
}

#[derive(Debug, Default)]
struct Ring {
    /// Zero until the first upload.
    start: usize,
    has_asked: bool,
    /// Oldest first.
    uploads: VecDeque<(Range<usize>, Fence)>,
}

impl Ring {
    fn room_for(&self, len: usize) -> Option<usize> {
        let (Some((oldest, _)), Some((newest, _))) = (self.uploads.front(), self.uploads.back())
        else {
            return Some(0);
        };
        let next = newest.end.next_multiple_of(256);
        let gaps = if newest.start >= oldest.start {
            [next..RING, 0..oldest.start]
        } else {
            [next..oldest.start, 0..0]
        };
        gaps.into_iter()
            .find(|gap| gap.len() >= len && self.uploads.len() < MOST_UPLOADS)
            .map(|gap| gap.start)
    }
}

impl Staging {
    pub(crate) fn new(streams: Arc<Streams>) -> Self {
        Self { streams, ring: Mutex::default() }
    }

    /// Queues a copy of `bytes` to `to`, unless there is no room just now. Returns whether it did.
    ///
    /// # Safety
    /// As for `Backend::write`.
    pub(crate) unsafe fn upload(&self, to: u64, bytes: &[u8], stream: Stream) -> Result<bool> {
        let (len, streams) = (bytes.len(), &self.streams);
        let Some(mut ring) = self.ring.try_lock().ok().filter(|_| len <= LARGEST) else {
            return Ok(false);
        };
        let entered = streams.context.enter()?;
        let mut start = ptr::null_mut();
        let is_first = !mem::replace(&mut ring.has_asked, true);
        // SAFETY: the pointer is to a local.
        if is_first && unsafe { call!(cuMemHostAlloc(&mut start, RING, 0)) }.is_ok() {
            ring.start = start.expose_provenance();
        }
        while ring.room_for(len).is_none()
            && ring
                .uploads
                .front()
                .is_some_and(|&(_, fence)| matches!(streams.poll(fence), Ok(true)))
        {
            ring.uploads.pop_front();
        }
        let Some(offset) = ring.room_for(len).filter(|_| ring.start != 0) else { return Ok(false) };
        let staged = ptr::with_exposed_provenance_mut::<u8>(ring.start + offset);
        // SAFETY: no queued copy reads these bytes of the ring, and the caller vouches for the target.
        streams.run(stream, Work::Queued, |native| unsafe {
            staged.copy_from_nonoverlapping(bytes.as_ptr(), len);
            call!(cuMemcpyHtoDAsync_v2(to, staged.cast(), len, native))
        })?;
        // With no fence to tell when those bytes are free, they must be so now.
        let fence = streams.record(stream).inspect_err(|_| entered.drain())?;
        ring.uploads.extend(fence.map(|fence| (offset..offset + len, fence)));
        Ok(true)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let Ring { start, uploads, .. } = mem::take(&mut *lock(&self.ring));
        let has_ended = |&(_, fence): &_| {
            matches!(self.streams.wait(fence), Ok(()) | Err(Error::DeviceLost(_)))
        };
        if start != 0
            && let Ok(_entered) = self.streams.context.enter()
            && uploads.iter().all(has_ended)
        {
            // SAFETY: the driver gave this pointer, and no copy reads it any more.
            let _ = unsafe { call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(start))) };
        }
    }
}

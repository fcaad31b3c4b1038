//! What the C library needs beyond the Rust API: above all, bare stream handles.
//!
//! Their owner may destroy them unannounced, and CUDA then gives the same handle to a new stream.
//! So one is touched only inside a call that names it, and each such call checks which it is.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Result, Stream};

pub use crate::captures::Announced;
use crate::driver::call;
pub use crate::mappings::{Change, Changes};
use crate::native::{Key, LEGACY, Native, Need, PER_THREAD};
use crate::streams::Streams;
use crate::timeline::{NAMED, Timeline, is_capturing};
use crate::{Cuda, Pinned, driver, pinned};

/// A stream that this thread may touch for as long as this lasts.
#[derive(Debug)]
pub struct Named<'a> {
    streams: &'a Arc<Streams>,
    timeline: Arc<Timeline>,
    is_capturing: bool,
    outer: *const Timeline,
}

/// Whether `raw` is an open stream of `device`, or was before it was destroyed.
pub fn is_known(device: &Cuda, raw: CUstream) -> bool {
    device.streams.by_key(Key::of_handle(raw)).is_some()
}

/// What `device` takes of its own memory from the driver, and gives back.
pub fn changes(device: &Cuda) -> Arc<Changes> {
    Arc::clone(&device.changes)
}

/// Pinned memory with one address and no host pointer, which tells `changes` what it takes.
pub fn plain_pinned(device: &Cuda, changes: Arc<Changes>) -> Arc<Pinned> {
    device.pinned().plain(changes)
}

/// Lets work on `peer` reach the pages of `device`. Whole regions follow the context's own setting.
pub fn open_pages(device: &Cuda, peer: i32) -> Result<()> {
    device.pages.as_ref().map_or(Ok(()), |pages| pages.open_to(peer))
}

/// Those of these peers that have a primary context.
pub fn active_peers(device: &Cuda) -> Result<Vec<i32>> {
    let peers = device.pages.as_ref().map(|pages| lock(&pages.mappings).peers.clone());
    let mut active = Vec::new();
    for peer in peers.unwrap_or_default() {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuDevicePrimaryCtxGetState(peer, &mut flags, &mut is_active)) }?;
        active.extend((is_active != 0).then_some(peer));
    }
    Ok(active)
}

/// The number that `device` has for a stream of `peer`, whether or not that may reach its pages.
pub fn guest_stream(device: &Cuda, peer: &Cuda, stream: Stream) -> Stream {
    device.guest_stream(peer, stream)
}

impl<'a> Named<'a> {
    /// The stream with this handle, or `None` if it is another device's.
    ///
    /// # Safety
    /// The stream is alive until the result drops. Results drop in reverse order.
    pub unsafe fn new(device: &'a Cuda, raw: CUstream) -> Result<Option<Self>> {
        let streams = &device.streams;
        let known = match raw.addr() <= LEGACY.addr() {
            true => streams.timeline(Stream::DEFAULT)?,
            false => streams.by_key(Key::of_handle(raw)),
        };
        let (timeline, is_capturing) = match known {
            Some(known) if is_trusted(&known) => (known, false),
            known if raw == PER_THREAD => {
                let timeline = known.map_or_else(|| streams.open_per_thread(), Ok)?;
                (timeline, is_capturing(&streams.context.enter()?, raw)?)
            }
            // SAFETY: the caller's promise is passed on.
            known => match unsafe { identify(streams, raw, known) }? {
                Some(found) => found,
                None => return Ok(None),
            },
        };
        let outer = NAMED.replace(Arc::as_ptr(&timeline));
        streams.visit(&timeline);
        Ok(Some(Self { streams, timeline, is_capturing, outer }))
    }

    /// Its number.
    pub fn id(&self) -> Stream {
        self.timeline.id
    }

    /// Its number to pinned memory, whose default stream is the host.
    pub fn pinned_id(&self) -> Stream {
        pinned::host_number(self.id())
    }

    /// Whether it is in a capture that was not [announced](Self::announce).
    pub fn is_in_unknown_capture(&self) -> Result<bool> {
        if !self.is_capturing {
            return Ok(false);
        }
        for origin in self.streams.captures.origins() {
            if origin == self.id() || self.streams.is_forked(self.id(), origin)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails unless a capture could begin on it.
    pub fn check_capturable(&self) -> Result<()> {
        if self.id() == Stream::DEFAULT {
            return Err(crate::graph::default_stream_refused());
        }
        self.check_not_capturing()
    }

    /// Fails if it is in a capture.
    pub fn check_not_capturing(&self) -> Result<()> {
        let entered = self.streams.context.enter()?;
        match self.timeline.touch(Need::Ask, |raw| is_capturing(&entered, raw)).transpose()? {
            Some(true) => Err(Error::Recording(self.id())),
            _ => Ok(()),
        }
    }

    /// Says that a capture is about to begin on it.
    ///
    /// # Safety
    /// The stream is alive until the result drops.
    pub unsafe fn announce(&self) -> Result<Announced> {
        Announced::new(self.streams, &self.timeline)
    }

    /// Lets it be touched at any time, and spares later calls their checks.
    ///
    /// # Safety
    /// It is [closed](Self::close) before it is destroyed, and all its captures are announced.
    pub unsafe fn vouch(&self) {
        self.timeline.is_vouched_for.store(true, Ordering::Relaxed);
    }

    /// Records its last fence. It may then be destroyed.
    pub fn close(self) -> Result<()> {
        if self.id() == Stream::DEFAULT {
            return Ok(());
        }
        self.streams.try_wind_up(&self.streams.context.enter()?, &self.timeline)
    }
}

impl Drop for Named<'_> {
    fn drop(&mut self) {
        NAMED.set(self.outer);
    }
}

fn is_trusted(timeline: &Timeline) -> bool {
    timeline.id == Stream::DEFAULT || timeline.is_vouched_for.load(Ordering::Relaxed)
}

/// The timeline of the stream that has this handle now, and whether it is capturing.
///
/// # Safety
/// The stream is alive, and is not a default one.
unsafe fn identify(
    streams: &Streams,
    raw: CUstream,
    mut known: Option<Arc<Timeline>>,
) -> Result<Option<(Arc<Timeline>, bool)>> {
    streams.context.check_process()?;
    // SAFETY: the caller vouches for the stream.
    let is_capturing = unsafe { driver::is_capturing(raw) }?;
    // SAFETY: as above, and it is not capturing.
    let serial = if is_capturing { None } else { unsafe { driver::serial_of(raw) }? };
    let is_another = |old: &Timeline| serial.zip(old.serial.get()).is_some_and(|(a, &b)| a != b);
    if let Some(destroyed) = known.take_if(|old| is_another(old)) {
        streams.orphan(&destroyed);
    }
    let timeline = match known {
        Some(known) => known,
        // SAFETY: the caller vouches for the stream.
        None => match unsafe { streams.admit(raw, || Native::borrow(raw)) }? {
            Some(new) => new,
            None => return Ok(None),
        },
    };
    serial.inspect(|&serial| _ = timeline.serial.set(serial));
    Ok(Some((timeline, is_capturing)))
}

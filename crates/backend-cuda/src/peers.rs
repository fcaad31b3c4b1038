//! Other devices whose work touches this one's memory.
//!
//! A peer's stream has a number here too, with the peer in its top bits. Whatever is asked of that
//! number goes to the peer, so pools wait for such a stream as they do for any other.

use std::sync::{Arc, Mutex, RwLock, Weak};

use millpond_alloc_core::internal::{lock, unpoisoned};
use millpond_alloc_core::{Error, Result, Stream};

use crate::Cuda;
use crate::driver::{call, check, code};
use crate::streams::Streams;

const OWN_BITS: u32 = 48;
const ALREADY_ENABLED: u32 = 704;

/// Weak, since two devices may be each other's peers.
#[derive(Debug, Default)]
pub(crate) struct Peers(RwLock<Vec<Weak<Streams>>>);

/// What keeps them alive. A device's back ends have it, and its streams do not.
pub(crate) type Held = Arc<Mutex<Vec<Arc<Streams>>>>;

impl Peers {
    /// Each, with the way from its own numbers to ours.
    pub(crate) fn all(&self) -> Vec<(Arc<Streams>, impl Fn(Stream) -> Stream + use<>)> {
        let all = unpoisoned(self.0.read());
        let numbered =
            |(at, peer): (usize, &Weak<_>)| Some((peer.upgrade()?, move |its| guest(at, its)));
        all.iter().enumerate().filter_map(numbered).collect()
    }

    /// The peer that has `stream`, and its own number for it.
    #[inline]
    pub(crate) fn of(&self, stream: Stream) -> Option<(Arc<Streams>, Stream)> {
        let at = (stream.id() >> OWN_BITS).checked_sub(1)?;
        let peer = unpoisoned(self.0.read()).get(at as usize)?.upgrade()?;
        Some((peer, Stream::new(stream.id() & ((1 << OWN_BITS) - 1))))
    }
}

fn guest(peer: usize, its: Stream) -> Stream {
    Stream::new((peer as u64 + 1) << OWN_BITS | its.id())
}

/// A lost peer's work has ended. Passing its error on would say that of this device's work too.
pub(crate) fn unless_lost<T>(answer: Result<T>, ended: T) -> Result<T> {
    if let Err(Error::DeviceLost(_)) = answer { Ok(ended) } else { answer }
}

impl Cuda {
    /// Lets kernels on `peer` read and write this device's memory, present and future.
    ///
    /// The peer's streams then serve wherever this device's do, as in
    /// [`adopt_stream`](Self::adopt_stream) and in spans. It is one way, and a second call does nothing.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.context().cu_device(), peer.context().cu_device());
        let (entered, mut can) = (peer.streams.context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceCanAccessPeer(&mut can, theirs, ours)) }?;
        if can == 0 {
            let [from, to] = [peer, self].map(|device| device.context().ordinal());
            return Err(Error::Unsupported(format!("cuda:{from} cannot be a peer of cuda:{to}")));
        }
        // SAFETY: both contexts are alive. This opens whole regions, and not pages.
        match unsafe { code!(cuCtxEnablePeerAccess(self.context().cu_ctx(), 0)) } {
            ALREADY_ENABLED => {}
            code => check("cuCtxEnablePeerAccess", code)?,
        }
        drop(entered);
        crate::handles::open_pages(self, theirs)?;
        self.guest_stream(peer, Stream::DEFAULT);
        Ok(())
    }

    /// Our number for one of `peer`'s own streams.
    pub(crate) fn guest_stream(&self, peer: &Self, its: Stream) -> Stream {
        let mut held = lock(&self.pinned().peers);
        let at = held.iter().position(|known| Arc::ptr_eq(known, &peer.streams));
        let at = at.unwrap_or_else(|| {
            unpoisoned(self.streams.peers.0.write()).push(Arc::downgrade(&peer.streams));
            held.push(peer.streams.clone());
            held.len() - 1
        });
        guest(at, its)
    }
}

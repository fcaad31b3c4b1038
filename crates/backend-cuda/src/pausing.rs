//! The wait and the copies of a pause.

use std::ffi::c_void;
use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, Location, Pausing, Result, Stream};

use crate::device::address;
use crate::driver::call;
use crate::native::Need;
use crate::paging::Pages;
use crate::peers::unless_lost;
use crate::pinned::reachable;
use crate::streams::{Streams, Work};

fn host_pointer(at: Location<'_>) -> Result<*mut c_void> {
    let why = || Error::Invalid("a paused pool's copy needs host memory, pinned or not".into());
    reachable(at).map(<*mut u8>::cast).ok_or_else(why)
}

fn synchronize(device: &Streams) -> Result<()> {
    let _entered = device.context.enter()?;
    // SAFETY: the call has no arguments, and a context is current.
    let wait = || unsafe { call!(cuCtxSynchronize()) };
    let why = || Error::Invalid("the device cannot be waited for while it records a graph".into());
    device.captures.if_none(Need::Order, wait).ok_or_else(why)?
}

// SAFETY: the copies are the driver's stream-ordered calls.
unsafe impl Pausing for Pages {
    fn synchronize_all(&self) -> Result<()> {
        for (peer, _) in self.streams.peers.all() {
            unless_lost(synchronize(&peer), ())?;
        }
        synchronize(&self.streams)
    }

    fn host_memory(&self) -> Result<Arc<dyn Backend>> {
        Ok(self.pinned.plain(Arc::default()))
    }

    unsafe fn save(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        let (from, to) = (address(from)?, host_pointer(to)?);
        // SAFETY: the caller vouches for both ranges.
        let copy = |native| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, len as usize, native)) };
        self.streams.run(on, Work::Queued, copy)
    }

    unsafe fn load(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        let (from, to) = (host_pointer(from)?, address(to)?);
        // SAFETY: the caller vouches for both ranges.
        let copy = |native| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, len as usize, native)) };
        self.streams.run(on, Work::Queued, copy)
    }
}

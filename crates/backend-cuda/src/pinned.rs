//! Page-locked host memory, and copies between it and the device that the host does not wait for.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Location, MemoryKind, Region, Result, Reuse, Span, SpanMut,
    Stream,
};

use crate::device::{MAX_REGION, streams_of, with_slack};
use crate::driver::call;
use crate::mappings::{Change, Changes};
use crate::mirror::Mirror;
use crate::peers::Held;
use crate::streams::{DEVICE_DEFAULT, Streams, Work};

/// A cache line.
const ALIGNMENT: u64 = 64;

/// Locked for every context, and open to kernels.
const PORTABLE_AND_MAPPED: u32 = 1 | 2;

/// Host memory that a device copies to and from directly. It comes from
/// [`Cuda::pinned`](crate::Cuda::pinned).
///
/// Here [`Stream::DEFAULT`] is the host, which is always idle, so a block that no copy used is
/// reused with no driver call. Every other stream has the number that it has on the device.
///
/// Each byte has two addresses. The driver knows the block's *address* as page-locked. Its *host
/// pointer*, and so every slice, looks like ordinary memory: cudarc's safe copies would go on using
/// a page-locked slice after they return.
#[derive(Debug)]
pub struct Pinned {
    facts: Facts,
    streams: Arc<Streams>,
    /// Set if it is for the C library or a pause. Those give out no slices, and so need no second address.
    changes: Option<Arc<Changes>>,
    pub(crate) peers: Held,
}

/// What such a region carries: the address that `cuMemHostAlloc` gave.
struct Plain(usize);

impl Pinned {
    pub(crate) fn new(streams: Arc<Streams>, device: &str) -> Arc<Self> {
        let name = device.replace("cuda", "cuda-pinned");
        let mut facts = Facts::new(name, MemoryKind::Pinned, ALIGNMENT);
        facts.description = format!("pinned host memory for {device}");
        facts.max_region = MAX_REGION;
        facts.reuse = Reuse::AfterFence;
        facts.host_access = true;
        Arc::new(Self { facts, streams, changes: None, peers: Held::default() })
    }

    /// The same kind of memory as the driver makes it, which the host reaches by its address.
    pub(crate) fn plain(&self, changes: Arc<Changes>) -> Arc<Self> {
        let mut facts = self.facts.clone();
        (facts.host_access, facts.alignment) = (false, crate::device::ALIGNMENT);
        let (streams, peers) = (self.streams.clone(), self.peers.clone());
        Arc::new(Self { facts, streams, changes: Some(changes), peers })
    }

    fn acquire_plain(&self, size: u64, align: u64, changes: &Changes) -> Result<Region> {
        let (len, mut start) = (with_slack(&self.facts, size, align)?, ptr::null_mut());
        let _entered = self.streams.context.enter()?;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemHostAlloc(&mut start, len, PORTABLE_AND_MAPPED), room: size) }?;
        let start = start.expose_provenance();
        let address = (start as u64).next_multiple_of(align.max(1));
        changes.note(Change { address, size, is_taken: true });
        Ok(Region::new(size, Plain(start)).with_address(address))
    }

    /// # Safety
    /// As for [`Backend::release`].
    unsafe fn release_plain(&self, region: Region, changes: &Changes) {
        let (address, size) = (region.address().unwrap_or_default(), region.size());
        if let Ok(_entered) = self.streams.context.enter()
            && let Some(Plain(start)) = region.into_native()
        {
            // SAFETY: the driver gave this pointer, and the caller says that it is idle.
            let _ = unsafe { call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(start))) };
            changes.note(Change { address, size, is_taken: false });
        }
    }
}

// SAFETY: regions are mappings of our own of ordinary cached host memory, and fences are the
// device's. Nothing is ever queued on the default stream.
unsafe impl Backend for Pinned {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        if let Some(changes) = &self.changes {
            return self.acquire_plain(size, align, changes);
        }
        let len = with_slack(&self.facts, size, ALIGNMENT)?;
        let _entered = self.streams.context.enter()?;
        let mirror = usize::try_from(align).ok().and_then(|align| Mirror::new(len, align));
        let mirror = mirror.ok_or(Error::DeviceFull(size))?;
        let (host, locked) = (mirror.first, mirror.second.as_ptr());
        // SAFETY: the pages are mapped until they are unregistered, and are known to no one yet.
        unsafe {
            let flags = PORTABLE_AND_MAPPED;
            if let Err(error) = call!(cuMemHostRegister_v2(locked.cast(), len, flags), room: size) {
                mirror.unmap();
                return Err(error);
            }
        }
        Ok(Region::new(size, mirror)
            .with_address(locked.expose_provenance() as u64)
            .with_host(host))
    }

    unsafe fn release(&self, region: Region) {
        if let Some(changes) = &self.changes {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.release_plain(region, changes) };
        } else if let Ok(_entered) = self.streams.context.enter()
            && let Some(mirror) = region.into_native::<Mirror>()
        {
            // SAFETY: this is the pointer that was registered, and the caller says that it is idle.
            unsafe {
                // Otherwise the driver would take the next thing at this address for our pages.
                if call!(cuMemHostUnregister(mirror.second.as_ptr().cast())).is_ok() {
                    mirror.unmap();
                }
            }
        }
    }

    unsafe fn copy_from_peer(
        &self,
        from: &Span<'_>,
        to: Location<'_>,
        stream: Stream,
    ) -> Result<bool> {
        let (Ok(_), Some(to)) = (streams_of(from), locked(to)) else { return Ok(false) };
        self.synchronize(stream)?;
        // SAFETY: the caller has the target to itself, and no work on it is left.
        from.read(unsafe { slice::from_raw_parts_mut(to, from.len() as usize) })?;
        Ok(true)
    }

    fn create_stream(&self) -> Result<Stream> {
        self.streams.create()
    }

    fn close_stream(&self, stream: Stream) {
        self.streams.close(stream);
    }

    fn is_finished(&self, stream: Stream) -> bool {
        self.streams.is_finished(stream)
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        Ok(stream == Stream::DEFAULT || self.streams.is_idle(stream)?)
    }

    fn is_forked(&self, stream: Stream, origin: Stream) -> bool {
        self.streams.is_forked(stream, origin).unwrap_or(false)
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        if stream == Stream::DEFAULT { Ok(None) } else { self.streams.record(stream) }
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.streams.poll(fence)
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.streams.wait(fence)
    }

    fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        if stream == Stream::DEFAULT { self.wait(fence) } else { self.streams.order(stream, fence) }
    }
}

/// Queues a copy on `stream` from pinned memory to its device, or the other way, and returns a
/// fence of the device that passes when it has ended, unless it is known to have.
///
/// Both blocks are marked as used on the stream, so they may be freed at once. A capture refuses
/// the copy with [`Error::Recording`], since its graph would not hold the pinned block.
///
/// # Safety
/// Until the copy ends, the host touches the pinned bytes only through spans, which wait for it,
/// and not through a pointer or slice that it took earlier.
pub unsafe fn copy_async(
    from: &Span<'_>,
    to: &mut SpanMut<'_>,
    stream: &Arc<CudaStream>,
) -> Result<Option<Fence>> {
    let (streams, upload) = match (pinned(from), pinned(to)) {
        (Some(host), None) if Arc::ptr_eq(host, streams_of(to)?) => (host, true),
        (None, Some(host)) if Arc::ptr_eq(host, streams_of(from)?) => (host, false),
        _ => {
            let [from, to] = [from, &**to].map(|span| &span.backend().facts().name);
            return Err(Error::Invalid(format!(
                "cannot copy from {from} to {to} asynchronously: it takes a device and its own \
                 pinned memory"
            )));
        }
    };
    if from.len() != to.len() {
        let why = format!("lengths differ: {} bytes to copy into {}", from.len(), to.len());
        return Err(Error::Length(why));
    }
    let on_device = streams.adopt(stream)?;
    let on_host = host_number(on_device);
    let (host, device) = if upload { (from, &**to) } else { (&**to, from) };
    let host = host.location().and_then(reachable);
    let (Some(host), Some(device), len @ 1..) = (host, device.address(), from.len()) else {
        return Ok(None);
    };
    from.read_on(if upload { on_host } else { on_device })?;
    to.write_on(if upload { on_device } else { on_host })?;
    let (host, len) = (host.cast(), len as usize);
    // SAFETY: the stream follows the other users of both spans. It is marked on both blocks, so
    // their bytes are not reused before the copy ends, and the caller vouches for the host.
    streams.run(on_device, Work::Queued, |native| unsafe {
        if upload {
            call!(cuMemcpyHtoDAsync_v2(device, host, len, native))
        } else {
            call!(cuMemcpyDtoHAsync_v2(host, device, len, native))
        }
    })?;
    let end = streams.record(on_device)?;
    // The program has just used the stream, so the fence need not stay a promise.
    streams.adopt(stream).map(|_| end)
}

/// The number that pinned memory has for a stream of the device.
pub(crate) fn host_number(stream: Stream) -> Stream {
    if stream == Stream::DEFAULT { DEVICE_DEFAULT } else { stream }
}

/// The pointer that the device copies through directly, if `at` is in pinned memory.
pub(crate) fn locked(at: Location<'_>) -> Option<*mut u8> {
    // SAFETY: no byte is touched through the value, and nothing is destroyed.
    let mirror = unsafe { at.region.native::<Mirror>() }?;
    Some(mirror.second.as_ptr().wrapping_add(at.offset as usize))
}

/// The best pointer to `at` for the driver's copies, if it is in host memory of any kind.
pub(crate) fn reachable(at: Location<'_>) -> Option<*mut u8> {
    // SAFETY: no byte is touched through the value, and nothing is destroyed.
    let plain = unsafe { at.region.native::<Plain>() }.and(at.address());
    let plain = plain.map(|address| ptr::with_exposed_provenance_mut(address as usize));
    // A region that others pinned has only the one pointer.
    plain.or(locked(at)).or(at.host().map(NonNull::as_ptr))
}

fn pinned<'a>(span: &Span<'a>) -> Option<&'a Arc<Streams>> {
    (&**span.backend() as &dyn Any).downcast_ref::<Pinned>().map(|pinned| &pinned.streams)
}

//! Page-locked host memory, and copies between it and the device that the host does not wait for.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Location, MemoryKind, Region, Result, Reuse, Span, SpanMut,
    Stream,
};

use crate::device::{MAX_REGION, streams_of, with_slack};
use crate::driver::call;
use crate::streams::{DEVICE_DEFAULT, Streams, Work};

/// A cache line. The driver's allocations are aligned to at least this.
const ALIGNMENT: u64 = 64;

/// Host memory that a device copies to and from directly. It comes from
/// [`Cuda::pinned`](crate::Cuda::pinned).
///
/// Here [`Stream::DEFAULT`] is the host, which is always idle, so a block that no copy used is
/// reused with no driver call. Every other stream has the number that it has on the device.
#[derive(Debug)]
pub struct Pinned {
    facts: Facts,
    streams: Arc<Streams>,
}

/// How far into the driver's allocation a region starts.
struct Slack(usize);

impl Pinned {
    pub(crate) fn new(streams: Arc<Streams>, device: &str) -> Arc<Self> {
        let name = device.replace("cuda", "cuda-pinned");
        let mut facts = Facts::new(name, MemoryKind::Pinned, ALIGNMENT);
        facts.description = format!("pinned host memory for {device}");
        facts.max_region = MAX_REGION;
        facts.reuse = Reuse::AfterFence;
        facts.host_access = true;
        Arc::new(Self { facts, streams })
    }
}

// SAFETY: regions are the driver's allocations of ordinary cached host memory, and fences are the
// device's. Nothing is ever queued on the default stream.
unsafe impl Backend for Pinned {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let padded = with_slack(&self.facts, size, align)?;
        let _entered = self.streams.context.enter()?;
        // Not write-combined, as cudarc's is: the host reads that very slowly.
        let (mut start, flags) = (ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemHostAlloc(&mut start, padded, flags), room: size) }?;
        let slack = start.addr().next_multiple_of(align.max(ALIGNMENT) as usize) - start.addr();
        match NonNull::new(start.cast::<u8>().wrapping_add(slack)) {
            Some(host) if slack <= padded - size as usize => {
                Ok(Region::new(size, Slack(slack)).with_host(host))
            }
            _ => {
                // SAFETY: it was allocated above, and is known to no one.
                let _ = unsafe { call!(cuMemFreeHost(start)) };
                Err(Error::Device(format!("cuMemHostAlloc gave the misaligned {start:p}")))
            }
        }
    }

    unsafe fn release(&self, region: Region) {
        if let Ok(_entered) = self.streams.context.enter()
            && let Some(host) = region.host()
            && let Some(Slack(slack)) = region.into_native()
        {
            // SAFETY: this is the pointer that the driver gave, and the caller says it is idle.
            let _ = unsafe { call!(cuMemFreeHost(host.as_ptr().sub(slack).cast())) };
        }
    }

    unsafe fn copy_from_peer(
        &self,
        from: &Span<'_>,
        to: Location<'_>,
        stream: Stream,
    ) -> Result<bool> {
        let (Ok(_), Some(to)) = (streams_of(from), to.host()) else { return Ok(false) };
        self.synchronize(stream)?;
        // SAFETY: the caller has the target to itself, and no work on it is left.
        from.read(unsafe { slice::from_raw_parts_mut(to.as_ptr(), from.len() as usize) })?;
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
        (Some(host), None) if ptr::eq(host, streams_of(to)?) => (host, true),
        (None, Some(host)) if ptr::eq(host, streams_of(from)?) => (host, false),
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
    let on_host = if on_device == Stream::DEFAULT { DEVICE_DEFAULT } else { on_device };
    let (host, device) = if upload { (from, &**to) } else { (&**to, from) };
    let (Some(host), Some(device), len @ 1..) = (host.host(), device.address(), from.len()) else {
        return Ok(None);
    };
    from.read_on(if upload { on_host } else { on_device })?;
    to.write_on(if upload { on_device } else { on_host })?;
    let (host, len) = (host.as_ptr().cast(), len as usize);
    // SAFETY: the stream follows the other users of both spans. It is marked on both blocks, so
    // their bytes are not reused before the copy ends, and the caller vouches for the host.
    streams.run(on_device, Work::Queued, |native| unsafe {
        if upload {
            call!(cuMemcpyHtoDAsync_v2(device, host, len, native))
        } else {
            call!(cuMemcpyDtoHAsync_v2(host, device, len, native))
        }
    })?;
    streams.record(on_device)
}

fn pinned<'a>(span: &Span<'a>) -> Option<&'a Streams> {
    (&**span.backend() as &dyn Any).downcast_ref::<Pinned>().map(|pinned| &*pinned.streams)
}

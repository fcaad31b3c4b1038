//! A device's own memory, as a back end.

use std::any::Any;
use std::ffi::CStr;
use std::slice;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Handle, Location, MemoryKind, Paging, Region, Result, Reuse,
    Span, Stream,
};

use crate::Pinned;
use crate::context::Context;
use crate::driver::{Driver, call, code, describe};
use crate::mappings::{Change, Changes};
use crate::paging::Pages;
use crate::pinned::locked;
use crate::staging::Staging;
use crate::streams::{Streams, Work};

/// What `cuMemAlloc` gives, and so what kernels and cuBLAS expect.
pub(crate) const ALIGNMENT: u64 = 256;

/// More than any device has, and small enough that sizes fit `usize` even when padded.
pub(crate) const MAX_REGION: u64 = if usize::BITS < 64 { 1 << 30 } else { 1 << 46 };

/// The memory of one CUDA device, in one context.
///
/// [`Stream::DEFAULT`] is the context's default stream. Others come from
/// [`create_stream`](Backend::create_stream) or [`adopt_stream`](Self::adopt_stream).
#[derive(Debug)]
pub struct Cuda {
    facts: Facts,
    pub(crate) streams: Arc<Streams>,
    pub(crate) pages: Option<Pages>,
    pub(crate) changes: Arc<Changes>,
    staging: Staging,
    pinned: Arc<Pinned>,
}

/// What a region of device memory carries.
pub(crate) struct Memory {
    pub(crate) streams: Arc<Streams>,
    pub(crate) source: Source,
}

pub(crate) enum Source {
    /// What `cuMemAlloc` returned.
    Allocation(u64),
    /// An address range, and the handles that it owns. A pool's owns none.
    Handles(Vec<Handle>),
}

impl Cuda {
    /// How many devices there are, or [`Error::Unavailable`] with the reason why CUDA cannot start.
    pub fn count() -> Result<usize> {
        Driver::load()?;
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        let code = unsafe {
            match code!(cuInit(0)) {
                0 => code!(cuDeviceGetCount(&mut count)),
                failed => failed,
            }
        };
        if code != 0 {
            let why = format!("the CUDA driver cannot start: {}", describe(code));
            return Err(Error::Unavailable(why));
        }
        Ok(usize::try_from(count).unwrap_or(0))
    }

    /// Opens a device in its primary context, which cudarc's `CudaContext::new` shares.
    ///
    /// Fails with [`Error::Unavailable`] if there is no driver or no such device.
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let count = Self::count()?;
        if index >= count {
            let why = format!("there is no cuda:{index}; the driver counts {count} devices");
            return Err(Error::Unavailable(why));
        }
        Self::new(Context::primary(index)?)
    }

    /// Adopts a context that the program already has.
    pub fn from_context(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        Driver::load()?;
        Self::new(Context::new(Arc::clone(context)))
    }

    fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let (device, index) = (context.native().cu_device(), context.native().ordinal());
        let streams = Streams::new(context);
        let entered = streams.context.enter()?;
        let name = format!("cuda:{index}");
        let (pinned, changes) = (Pinned::new(Arc::clone(&streams), &name), Arc::default());
        let pages = Pages::probe(&streams, &pinned, &changes, &entered)?;
        let (mut model, mut total) = ([0u8; 256], 0);
        // SAFETY: the pointers are to locals, and the name's length is given.
        unsafe {
            call!(cuDeviceGetName(model.as_mut_ptr().cast(), model.len() as i32, device))?;
            call!(cuDeviceTotalMem_v2(&mut total, device))?;
        }
        let model = CStr::from_bytes_until_nul(&model).unwrap_or_default().to_string_lossy();

        let mut facts = Facts::new(name, MemoryKind::Device, ALIGNMENT);
        facts.description = match pages {
            Some(_) => model.into_owned(),
            None => format!("{model}; no virtual memory, so fixed regions"),
        };
        facts.total = total as u64;
        facts.max_region = MAX_REGION;
        facts.reuse = Reuse::SameStream;
        let staging = Staging::new(streams.clone());
        Ok(Arc::new(Self { facts, streams, pages, changes, staging, pinned }))
    }

    /// The CUDA device that `backend` is, or [`Error::Invalid`].
    pub fn of(backend: &dyn Backend) -> Result<&Self> {
        (backend as &dyn Any).downcast_ref().ok_or_else(|| {
            Error::Invalid(format!("{} is not a CUDA device's memory", backend.facts().name))
        })
    }

    /// Its context, for loading kernels and making streams.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.streams.context.native()
    }

    /// The pinned host memory that shares its streams.
    pub fn pinned(&self) -> &Arc<Pinned> {
        &self.pinned
    }

    /// The number of a stream of the same context, of one of its green contexts, or of a
    /// [peer](Self::enable_peer_access). Asking again gives the same number, except that the per-thread stream has another in each thread.
    ///
    /// The back end keeps a handle to the stream, and closes it some time after all others are
    /// dropped. A stream that cudarc only borrows must be [closed](Backend::close_stream) before
    /// its owner destroys it. Closing is put off while the stream is capturing, or a
    /// [`CudaSpan`](crate::CudaSpan) that was used on it lasts.
    pub fn adopt_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.streams.adopt(stream)
    }

    /// The cudarc stream with this number, unless it is closed. For another thread's per-thread
    /// stream it is the default stream, which runs in order with that.
    pub fn native_stream(&self, stream: Stream) -> Result<Arc<CudaStream>> {
        self.streams.native(stream)
    }
}

// SAFETY: regions are the driver's allocations, transfers are its stream-ordered calls, and a
// fence passes only when an event recorded at or after it has.
unsafe impl Backend for Cuda {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        let _entered = self.streams.context.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(Some(free as u64))
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        let padded = with_slack(&self.facts, size, align)?;
        let entered = self.streams.context.enter()?;
        self.streams.sweep(&entered);
        let mut start = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAlloc_v2(&mut start, padded), room: size) }?;
        let memory =
            Memory { streams: Arc::clone(&self.streams), source: Source::Allocation(start) };
        let address = start.next_multiple_of(align.max(1));
        self.changes.note(Change { address, size, is_taken: true });
        Ok(Region::new(size, memory).with_address(address))
    }

    unsafe fn release(&self, region: Region) {
        let Ok(_entered) = self.streams.context.enter() else { return };
        let (address, size) = (region.address().unwrap_or_default(), region.size());
        // SAFETY: the region is ours, and the caller says that it is idle. A pool's range has no mappings.
        unsafe {
            match (region.into_native::<Memory>().map(|memory| memory.source), &self.pages) {
                (Some(Source::Allocation(allocation)), _) => {
                    let _ = call!(cuMemFree_v2(allocation));
                    self.changes.note(Change { address, size, is_taken: false });
                }
                (Some(Source::Handles(own)), Some(pages)) => pages.dismantle(address, size, &own),
                _ => {}
            }
        }
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn millpond_alloc_core::Sharing> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        let (from, to, len) = (address(from)?, into.as_mut_ptr().cast(), into.len());
        // SAFETY: the caller vouches for the source, and the copy ends before `into` is given back.
        let copy = |native| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, len, native)) };
        self.streams.run(stream, Work::Blocking, copy)
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], stream: Stream) -> Result<()> {
        let (from, to, len) = (bytes.as_ptr().cast(), address(to)?, bytes.len());
        // SAFETY: the caller's promise is passed on.
        if unsafe { self.staging.upload(to, bytes, stream) }? {
            return Ok(());
        }
        // SAFETY: the caller vouches for the target. The copy is waited for, because the driver
        // reads `bytes` late if they happen to be pinned.
        let copy = |native| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, len, native)) };
        self.streams.run(stream, Work::Blocking, copy)
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        stream: Stream,
    ) -> Result<()> {
        let (from, to) = (address(from)?, address(to)?);
        // SAFETY: the caller vouches for both ranges.
        let copy = |native| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len as usize, native)) };
        self.streams.run(stream, Work::Capturable, copy)
    }

    unsafe fn copy_from_peer(
        &self,
        from: &Span<'_>,
        to: Location<'_>,
        stream: Stream,
    ) -> Result<bool> {
        if let Some(source) = from.location().and_then(locked) {
            from.synchronize()?;
            // SAFETY: the caller vouches for the target, and these are the span's settled bytes.
            let bytes = unsafe { slice::from_raw_parts(source, from.len() as usize) };
            // SAFETY: as above.
            return unsafe { self.write(to, bytes, stream) }.map(|()| true);
        }
        let (Ok(peer), Some(source)) = (streams_of(from), from.address()) else { return Ok(false) };
        let (theirs, ours) = (peer.context.native().cu_ctx(), self.context().cu_ctx());
        let (to, len) = (address(to)?, from.len() as usize);
        from.synchronize()?;
        // SAFETY: the caller vouches for the target, and the source is settled. The copy is waited
        // for, because the source's pool cannot fence a stream of ours.
        let copy =
            |native| unsafe { call!(cuMemcpyPeerAsync(to, ours, source, theirs, len, native)) };
        self.streams.run(stream, Work::Blocking, copy).map(|()| true)
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        let to = address(to)?;
        // SAFETY: the caller vouches for the target.
        let fill = |native| unsafe { call!(cuMemsetD8Async(to, byte, len as usize, native)) };
        self.streams.run(stream, Work::Capturable, fill)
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
        self.streams.is_idle(stream)
    }

    fn is_forked(&self, stream: Stream, origin: Stream) -> bool {
        self.streams.is_forked(stream, origin).unwrap_or(false)
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        self.streams.record(stream)
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.streams.poll(fence)
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.streams.wait(fence)
    }

    fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        self.streams.order(stream, fence)
    }
}

/// The bytes to ask the driver for, so that `size` fit after an address that is aligned.
pub(crate) fn with_slack(facts: &Facts, size: u64, align: u64) -> Result<usize> {
    let padded = size.checked_add(align.saturating_sub(facts.alignment));
    let padded = padded.filter(|&padded| padded <= facts.max_region);
    padded.map(|padded| padded as usize).ok_or_else(|| facts.too_large(size))
}

pub(crate) fn address(at: Location<'_>) -> Result<u64> {
    at.address().ok_or_else(|| Error::Invalid("the region has no device address".into()))
}

/// The streams of the device that holds `span`, also where another back end wraps ours.
pub(crate) fn streams_of<'a>(span: &Span<'a>) -> Result<&'a Arc<Streams>> {
    // SAFETY: no byte is touched through the value, and nothing is destroyed.
    match span.location().and_then(|at| unsafe { at.region.native::<Memory>() }) {
        Some(memory) => Ok(&memory.streams),
        None => Ok(&Cuda::of(&**span.backend())?.streams),
    }
}

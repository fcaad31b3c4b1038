//! The back end: regions, transfers and fences for one use of a device's memory.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ash::vk;
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Location, MemoryKind, Region, Result, Reuse, Span, Stream,
};

use crate::buffer::Buffer;
use crate::gpu::Gpu;
use crate::memory_type::{MemoryType, Usage};
use crate::queue::Queue;
use crate::staging::{self, OWN_ALLOCATIONS, Staging};
use crate::streams::Streams;

/// Memory of a Vulkan device, for one [`Usage`].
///
/// Its transfers run on the default stream. The only other streams are
/// [`Submission`](crate::Submission)s.
pub struct Vulkan {
    pub(crate) shared: Arc<Shared>,
    facts: Facts,
    ty: MemoryType,
}

/// What all usages of one device share.
pub(crate) struct Shared {
    /// First, so that dropping it waits for the work that uses the staging buffers.
    pub(crate) queue: Queue,
    pub(crate) staging: Staging,
    pub(crate) streams: Streams,
    pub(crate) gpu: Arc<Gpu>,
    /// How many regions exist. Held from the check of the budget until the memory is taken.
    regions: Mutex<u64>,
}

/// A region's buffer. Only `release` may destroy it.
struct Native {
    buffer: ManuallyDrop<Buffer>,
    /// Bytes skipped to reach the alignment that was asked for.
    start: u64,
}

impl Vulkan {
    /// The Vulkan device behind `backend`, or an error if it is of another kind.
    pub fn of(backend: &dyn Backend) -> Result<&Self> {
        (backend as &dyn Any).downcast_ref().ok_or_else(|| {
            Error::Invalid(format!("{} is not a Vulkan device", backend.facts().name))
        })
    }

    /// A back end for other memory of this device, which shares its queue and its submissions.
    pub fn memory(&self, usage: Usage) -> Result<Arc<Self>> {
        Self::with_usage(self.shared.clone(), usage)
    }

    /// The instance.
    pub fn instance(&self) -> &ash::Instance {
        &self.shared.gpu.handles.instance
    }

    /// The physical device.
    pub fn physical_device(&self) -> vk::PhysicalDevice {
        self.shared.gpu.handles.physical
    }

    /// The logical device. Destroy what you make on it before the back end is dropped.
    pub fn device(&self) -> &ash::Device {
        self.shared.gpu.device()
    }

    /// The family of its queue, for your command pools.
    pub fn queue_family(&self) -> u32 {
        self.shared.gpu.handles.family
    }

    /// Lends the queue under its lock, for work that touches no block, such as presenting.
    /// Whatever else needs the queue fails inside `borrower` with [`Error::Recording`].
    pub fn with_queue<R>(&self, borrower: impl FnOnce(vk::Queue) -> R) -> Result<R> {
        self.shared.queue.lend(borrower)
    }

    pub(crate) fn start(gpu: Gpu) -> Result<Arc<Self>> {
        let gpu = Arc::new(gpu);
        let (queue, staging) = (Queue::new(&gpu)?, Staging::new(&gpu));
        let (streams, regions) = Default::default();
        let shared = Shared { queue, staging, streams, gpu, regions };
        Self::with_usage(Arc::new(shared), Usage::Device)
    }

    fn with_usage(shared: Arc<Shared>, usage: Usage) -> Result<Arc<Self>> {
        let gpu = &shared.gpu;
        let ty = MemoryType::of(gpu, usage)?;
        let kind = if usage == Usage::Device { MemoryKind::Device } else { MemoryKind::Pinned };
        let mut facts = Facts::new(&gpu.name, kind, gpu.alignment());
        let model = gpu.properties.device_name_as_c_str().unwrap_or_default();
        facts.description = model.to_string_lossy().into_owned();
        facts.total = gpu.memory.memory_heaps[ty.heap].size;
        facts.max_region = gpu.largest.min(facts.total) / facts.alignment * facts.alignment;
        let count = gpu.properties.limits.max_memory_allocation_count;
        let count = u64::from(count.min(gpu.settings.max_allocations));
        facts.max_regions = count.saturating_sub(OWN_ALLOCATIONS);
        // Through a mapping the host overtakes the queue. Without one, the queue orders all work.
        facts.reuse = if ty.mapped { Reuse::AfterFence } else { Reuse::SameStream };
        facts.host_access = ty.mapped && ty.coherent;
        Ok(Arc::new(Self { shared, facts, ty }))
    }

    /// The host pointer that users may have: none, unless it is coherent.
    fn host(&self, buffer: &Buffer) -> Option<NonNull<u8>> {
        buffer.host.filter(|_| self.facts.host_access)
    }

    /// A buffer with `size` bytes from an aligned start.
    fn aligned_buffer(&self, size: u64, align: u64) -> Result<(Buffer, u64)> {
        let gpu = &self.shared.gpu;
        let skip = |buffer: &Buffer| {
            let host = self.host(buffer).map(|host| host.addr().get() as u64);
            host.or(buffer.address).unwrap_or(0).wrapping_neg() % align
        };
        let exact = Buffer::new(gpu, self.ty, size)?;
        if skip(&exact) == 0 {
            return Ok((exact, 0));
        }
        // Vulkan takes no alignment, so the only way is to ask for more.
        drop(exact);
        let roomy = Buffer::new(gpu, self.ty, size.saturating_add(align))?;
        let start = skip(&roomy);
        if !start.is_multiple_of(gpu.properties.limits.min_storage_buffer_offset_alignment) {
            let why = format!("{} cannot bind memory that is aligned to {align} bytes", gpu.name);
            return Err(Error::Unsupported(why));
        }
        Ok((roomy, start))
    }

    /// The queue, if transfers may run on `stream`.
    fn queue(&self, stream: Stream) -> Result<&Queue> {
        if stream != Stream::DEFAULT {
            let name = &self.facts.name;
            let why = format!("{name} runs transfers on the default stream only, not on {stream}");
            return Err(Error::Invalid(why));
        }
        Ok(&self.shared.queue)
    }

    /// The timeline value of `fence`, or `None` while its submission is being recorded.
    fn value(&self, fence: Fence) -> Option<u64> {
        match fence.stream() {
            Stream::DEFAULT => Some(fence.value()),
            stream => self.shared.streams.value(stream),
        }
    }

    fn submitted_value(&self, fence: Fence) -> Result<u64> {
        self.value(fence).ok_or(Error::Recording(fence.stream()))
    }
}

impl Shared {
    /// The buffer that holds `at`, and the offset in it.
    pub(crate) fn locate<'a>(&self, at: Location<'a>) -> Result<(&'a Buffer, u64)> {
        // SAFETY: the buffer is not destroyed, and callers touch only the bytes they were given.
        let native = unsafe { at.region.native::<Native>() };
        let native = native.filter(|native| Arc::ptr_eq(&native.buffer.gpu, &self.gpu));
        let native = native.ok_or_else(|| self.foreign())?;
        Ok((&native.buffer, native.start + at.offset))
    }

    pub(crate) fn foreign(&self) -> Error {
        Error::Invalid(format!("the memory is not from this opening of {}", self.gpu.name))
    }
}

// SAFETY: each region is a buffer on its own allocation. All device work runs on one queue between
// full barriers, the host touches a mapping only when the stream is idle, and a fence is a value
// that the queue signals after its work.
unsafe impl Backend for Vulkan {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(Some(self.shared.gpu.free_in(self.ty.heap)))
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        if size == 0 || !align.is_power_of_two() {
            return Err(Error::Invalid(format!("no region has {size} bytes aligned to {align}")));
        } else if size > self.facts.max_region {
            return Err(self.facts.too_large(size));
        }
        let mut regions = lock(&self.shared.regions);
        // Many drivers would overcommit, and then page memory in and out behind our back.
        if *regions >= self.facts.max_regions || size > self.shared.gpu.free_in(self.ty.heap) {
            return Err(Error::DeviceFull(size));
        }
        let (buffer, start) = self.aligned_buffer(size, align)?;
        *regions += 1;
        // Past a page, a mapping and its device address need not agree. The mapping then wins.
        let address = buffer.address.map(|at| at + start).filter(|at| at.is_multiple_of(align));
        // SAFETY: the start lies in the mapping.
        let host = self.host(&buffer).map(|host| unsafe { host.add(start as usize) });
        let region = Region::new(size, Native { buffer: ManuallyDrop::new(buffer), start });
        let region = region.with_address(address.unwrap_or(0));
        Ok(host.into_iter().fold(region, Region::with_host))
    }

    unsafe fn release(&self, region: Region) {
        if let Some(native) = region.into_native::<Native>() {
            self.shared.queue.settle_if_broken();
            drop(ManuallyDrop::into_inner(native.buffer));
            *lock(&self.shared.regions) -= 1;
        }
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        let (queue, (buffer, offset)) = (self.queue(stream)?, self.shared.locate(from)?);
        // The device copies uncached memory far faster than the host reads it.
        if buffer.ty.mapped && buffer.ty.cached {
            self.synchronize(stream)?;
            // SAFETY: the caller vouches for the bytes, and the stream has finished with them.
            unsafe { buffer.read(offset, into) }
        } else {
            // SAFETY: the caller vouches for the bytes.
            unsafe { self.shared.staging.read(queue, (buffer.raw, offset), into) }
        }
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], stream: Stream) -> Result<()> {
        let (queue, (buffer, offset)) = (self.queue(stream)?, self.shared.locate(to)?);
        if buffer.can_write(offset, bytes.len() as u64) && queue.is_idle()? {
            // SAFETY: the caller vouches for the target, and the stream has finished with it.
            unsafe { buffer.write(offset, bytes) }
        } else {
            // SAFETY: the caller vouches for the target, which is not released under queued work.
            unsafe { self.shared.staging.write(queue, (buffer.raw, offset), bytes) }
        }
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        stream: Stream,
    ) -> Result<()> {
        let (from, to) = (self.shared.locate(from)?, self.shared.locate(to)?);
        let (from, to) = ((from.0.raw, from.1), (to.0.raw, to.1));
        // SAFETY: the caller vouches for both ranges.
        unsafe { staging::copy(self.queue(stream)?, from, to, len) }.map(drop)
    }

    unsafe fn copy_from_peer(
        &self,
        from: &Span<'_>,
        to: Location<'_>,
        stream: Stream,
    ) -> Result<bool> {
        let Some(source) = from.location().filter(|&at| self.shared.locate(at).is_ok()) else {
            return Ok(false);
        };
        from.synchronize()?;
        // SAFETY: the span lends its bytes until the wait below, and the caller vouches for `to`.
        unsafe { self.copy(source, to, from.len(), stream) }?;
        self.synchronize(stream).map(|()| true)
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        let (queue, (buffer, offset)) = (self.queue(stream)?, self.shared.locate(to)?);
        // The device fills whole words only, so the bytes at either end are written.
        let head = (offset.wrapping_neg() % 4).min(len);
        let words = (len - head) / 4 * 4;
        for (start, count) in [(0, head), (head + words, len - head - words)] {
            if count != 0 {
                let edge = to.region.at(to.offset + start);
                // SAFETY: these bytes are part of the caller's target.
                unsafe { self.write(edge, &[byte; 3][..count as usize], stream) }?;
            }
        }
        if words != 0 {
            let word = u32::from_ne_bytes([byte; 4]);
            // SAFETY: the words are aligned, and are part of the caller's target.
            queue.record(|device, commands| unsafe {
                device.cmd_fill_buffer(commands, buffer.raw, offset + head, words, word);
            })?;
        }
        Ok(())
    }

    fn is_finished(&self, stream: Stream) -> bool {
        stream != Stream::DEFAULT
            && self.shared.streams.value(stream).is_some_and(|v| self.shared.queue.has_passed(v))
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        self.record(stream)?.map_or(Ok(true), |fence| self.poll(fence))
    }

    // Every free of mapped memory comes here, so the default stream costs no driver call.
    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        Ok(match stream {
            Stream::DEFAULT => self.shared.queue.tail().map(|value| Fence::new(stream, value)),
            _ => (!self.is_finished(stream)).then(|| Streams::fence(stream)),
        })
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.value(fence).map_or(Ok(false), |value| self.shared.queue.poll(value))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.shared.queue.wait(self.submitted_value(fence)?)
    }

    fn order(&self, stream: Stream, fence: Fence) -> Result<()> {
        if stream == fence.stream() {
            return Ok(());
        }
        // The queue already orders whatever is submitted later. Only the host has to be told.
        let value = self.submitted_value(fence)?;
        if stream == Stream::DEFAULT {
            self.shared.queue.extend_tail(value);
        }
        Ok(())
    }
}

impl fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vulkan").field("name", &self.facts.name).field("memory", &self.ty).finish()
    }
}

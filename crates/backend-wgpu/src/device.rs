//! Opening or adopting a device, and the back end on it.

use std::any::Any;
use std::sync::Arc;

use millpond_alloc_core::{
    Backend, Error, Facts, Fence, Location, MemoryKind, Region, Result, Reuse, Stream,
};
use wgpu::{BufferUsages, DeviceType};

use crate::Encoder;
use crate::gpu::{Gpu, KIND};
use crate::timeline::Timeline;
use crate::transfer::{At, Transfers};

/// What every region can be used for.
pub(crate) const USAGE: BufferUsages = BufferUsages::STORAGE
    .union(BufferUsages::UNIFORM)
    .union(BufferUsages::COPY_SRC)
    .union(BufferUsages::COPY_DST);

/// A buffer that would take the device past this share of its budget is an error. That leaves room
/// for staging and for the driver, which lose the device if they run out. wgpu never gives it up first.
const THRESHOLDS: wgpu::MemoryBudgetThresholds =
    wgpu::MemoryBudgetThresholds { for_resource_creation: Some(97), for_device_loss: None };

/// The back end of a wgpu device. Each region is one buffer.
#[derive(Debug)]
pub struct Wgpu {
    facts: Facts,
    transfers: Transfers,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) binding_limit: u64,
}

impl Wgpu {
    /// How many adapters this machine has.
    pub fn count() -> Result<usize> {
        Ok(adapters().len())
    }

    /// What each adapter is, in the order of their indexes.
    pub fn adapters() -> Vec<wgpu::AdapterInfo> {
        adapters().iter().map(wgpu::Adapter::get_info).collect()
    }

    /// Opens an adapter with its own limits and all its stable features. Discrete GPUs are numbered
    /// first and software devices last. wgpu's variables, such as `WGPU_BACKEND`, apply.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`], saying what to install, if there is no such adapter.
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let adapters = adapters();
        let adapter = adapters.get(index).ok_or_else(|| missing(index, adapters.len()))?;
        // The second would have buffers placed in slow memory, and wgpu warns of it.
        let unwanted =
            wgpu::Features::all_experimental_mask() | wgpu::Features::MAPPABLE_PRIMARY_BUFFERS;
        let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            label: Some("millpond"),
            required_features: adapter.features() - unwanted,
            required_limits: adapter.limits(),
            // Pools do the caching, so wgpu need not keep large blocks of its own.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|error| Error::Device(format!("cannot open {KIND}:{index}: {error}")))?;
        Self::new(format!("{KIND}:{index}"), device, queue)
    }

    /// Uses your device and its queue, within the limits that you asked for. Your error handler
    /// and device-lost callback stay as they are.
    pub fn adopt(device: wgpu::Device, queue: wgpu::Queue) -> Result<Arc<Self>> {
        Self::new(KIND.into(), device, queue)
    }

    /// `backend` as this type, or [`Error::Invalid`] if it is another kind of device.
    pub fn of(backend: &dyn Backend) -> Result<&Self> {
        (backend as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| Error::Invalid(format!("{} is not a wgpu device", backend.facts().name)))
    }

    /// The device, for making pipelines and bind groups.
    pub fn device(&self) -> &wgpu::Device {
        &self.timeline.gpu.device
    }

    /// The queue, which is the default stream.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.timeline.gpu.queue
    }

    /// A new command encoder, in the guard that gives out bindings.
    pub fn encoder(&self) -> Result<Encoder> {
        let create = || self.device().create_command_encoder(&Default::default());
        Ok(self.guard(self.timeline.gpu.catching(0, create)?))
    }

    /// Wraps an encoder that you made on this device.
    pub fn guard(&self, commands: wgpu::CommandEncoder) -> Encoder {
        Encoder::new(&self.timeline, commands)
    }

    pub(crate) fn alignment(&self) -> u64 {
        self.facts.alignment
    }

    fn new(name: String, device: wgpu::Device, queue: wgpu::Queue) -> Result<Arc<Self>> {
        let (limits, info) = (device.limits(), device.adapter_info());
        let alignment = u64::from(limits.min_storage_buffer_offset_alignment)
            .max(limits.min_uniform_buffer_offset_alignment.into())
            .max(wgpu::MAP_ALIGNMENT);
        let mut facts = Facts::new(name, MemoryKind::Device, alignment);
        facts.description = format!("{} ({:?})", info.name, info.backend);
        facts.max_region = facts.max_region.min(limits.max_buffer_size) / alignment * alignment;
        facts.reuse = Reuse::SameStream;
        facts.shares_regions = false;
        facts.fresh_is_zero = true;

        let binding_limit =
            limits.max_storage_buffer_binding_size.min(facts.max_region) / alignment * alignment;
        if binding_limit < 2 * alignment {
            return Err(Error::Unsupported(format!(
                "the limits of {} allow no storage buffers; ask for the adapter's limits",
                facts.description
            )));
        }
        let timeline = Arc::new(Timeline::new(Gpu::new(device, queue)?));
        let transfers = Transfers::new(Arc::clone(&timeline), alignment, binding_limit);
        Ok(Arc::new(Self { facts, transfers, timeline, binding_limit }))
    }

    /// Transfers go straight to the queue, so an encoder's stream cannot carry them.
    fn transfers(&self, stream: Stream) -> Result<&Transfers> {
        if stream != Stream::DEFAULT {
            return Err(Error::Invalid(format!("wgpu has one queue, and {stream} is not it")));
        }
        Ok(&self.transfers)
    }
}

// SAFETY: each region is a new, valid buffer, which wgpu zeroes. Transfers change only the bytes
// that they name and go to the one queue in call order. A fence passes only when wgpu reports the
// end of a submission that holds or follows its work, or when that work was dropped unsubmitted.
unsafe impl Backend for Wgpu {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, _align: u64) -> Result<Region> {
        if size > self.facts.max_region {
            return Err(self.facts.too_large(size));
        }
        Ok(Region::new(size, self.timeline.gpu.buffer("millpond", size, USAGE)?))
    }

    unsafe fn release(&self, region: Region) {
        // A drop would leave the memory to whichever binding or bind group goes last. No submit is
        // still to come, since an encoder's fence cannot pass before its own.
        if let Some(buffer) = region.into_native::<wgpu::Buffer>() {
            buffer.destroy();
        }
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        self.transfers(stream)?.read(At::new(from)?, into)
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], stream: Stream) -> Result<()> {
        self.transfers(stream)?.write(At::new(to)?, bytes)
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        stream: Stream,
    ) -> Result<()> {
        self.transfers(stream)?.copy(At::new(from)?, At::new(to)?, len)
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        self.transfers(stream)?.fill(At::new(to)?, len, byte)
    }

    fn is_finished(&self, stream: Stream) -> bool {
        self.timeline.is_finished(stream)
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        self.record(stream)?.map_or(Ok(true), |fence| self.poll(fence))
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        Ok(self.timeline.record(stream))
    }

    fn poll(&self, fence: Fence) -> Result<bool> {
        self.timeline.poll(fence)
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.timeline.wait(fence)
    }

    fn order(&self, _stream: Stream, fence: Fence) -> Result<()> {
        // All streams end in one queue, which keeps the order of whatever has reached it.
        self.timeline.submitted(fence.stream())
    }
}

fn adapters() -> Vec<wgpu::Adapter> {
    // An instance panics on a platform that none of wgpu's back ends serves.
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    descriptor.memory_budget_thresholds = THRESHOLDS;
    let backends = descriptor.backends;
    let mut all = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    all.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    all
}

fn missing(index: usize, count: usize) -> Error {
    Error::Unavailable(match count {
        0 => format!(
            "cannot open {KIND}:{index}: no Vulkan, Metal or Direct3D 12 adapter was found; install \
             your GPU's driver and the Vulkan loader (on Debian, libvulkan1 and \
             mesa-vulkan-drivers, which also has a software device)"
        ),
        _ => format!("there is no {KIND}:{index}; the last adapter is {KIND}:{}", count - 1),
    })
}

//! A logical device: its handles, its limits, and what has been taken from its heaps.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::{ext, vk};
use millpond_alloc_core::{Result, SIMD_ALIGN};

use crate::instance::{Instance, lists};
use crate::status::failed;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) staging: u64,
    pub(crate) max_allocations: u32,
    pub(crate) force_staging: bool,
    pub(crate) force_non_coherent: bool,
}

/// A device of yours, for [`Builder::adopt`](crate::Builder::adopt).
#[derive(Clone)]
pub struct Adopted {
    pub(crate) instance: ash::Instance,
    pub(crate) physical: vk::PhysicalDevice,
    pub(crate) device: ash::Device,
    pub(crate) family: u32,
    pub(crate) queue: vk::Queue,
    pub(crate) addresses: bool,
}

impl Adopted {
    /// Names a device, and its `queue` of the queue family `family`.
    pub fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        family: u32,
        queue: vk::Queue,
    ) -> Self {
        let (instance, device) = (instance.clone(), device.clone());
        Self { instance, physical, device, family, queue, addresses: false }
    }
}

impl fmt::Debug for Adopted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adopted").field("device", &self.device.handle()).finish_non_exhaustive()
    }
}

pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(crate) handles: Adopted,
    pub(crate) settings: Settings,
    pub(crate) properties: vk::PhysicalDeviceProperties,
    pub(crate) memory: vk::PhysicalDeviceMemoryProperties,
    /// The most bytes in one buffer on one allocation.
    pub(crate) largest: u64,
    /// The bytes that our buffers hold in each heap.
    pub(crate) taken: [AtomicU64; vk::MAX_MEMORY_HEAPS],
    has_budget: bool,
    /// Present if we made the device.
    owner: Option<Instance>,
}

impl Gpu {
    pub(crate) fn new(
        name: String,
        handles: Adopted,
        owner: Option<Instance>,
        settings: Settings,
    ) -> Self {
        let (instance, physical) = (&handles.instance, handles.physical);
        // SAFETY: queries of a live device.
        let (properties, memory, extensions) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_memory_properties(physical),
                instance.enumerate_device_extension_properties(physical).unwrap_or_default(),
            )
        };
        let mut allocation = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut buffer = vk::PhysicalDeviceMaintenance4Properties::default();
        let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut allocation);
        if lists(&extensions, ash::khr::maintenance4::NAME) {
            query = query.push_next(&mut buffer);
        }
        // SAFETY: the device knows each structure in the chain.
        unsafe { instance.get_physical_device_properties2(physical, &mut query) };
        let largest = match buffer.max_buffer_size {
            0 => allocation.max_memory_allocation_size,
            size => size.min(allocation.max_memory_allocation_size),
        };
        let (has_budget, taken) =
            (lists(&extensions, ext::memory_budget::NAME), Default::default());
        Self { name, handles, settings, properties, memory, largest, taken, has_budget, owner }
    }

    pub(crate) fn device(&self) -> &ash::Device {
        &self.handles.device
    }

    /// What lets any block be bound, and keeps two blocks from sharing a non-coherent atom.
    pub(crate) fn alignment(&self) -> u64 {
        let limits = &self.properties.limits;
        SIMD_ALIGN
            .max(limits.min_storage_buffer_offset_alignment)
            .max(limits.min_uniform_buffer_offset_alignment)
            .max(limits.non_coherent_atom_size)
    }

    /// What a heap can still give: within its size, and within the budget if the driver has one.
    pub(crate) fn free_in(&self, heap: usize) -> u64 {
        let taken = self.taken[heap].load(Ordering::Relaxed);
        let free = self.memory.memory_heaps[heap].size.saturating_sub(taken);
        if !self.has_budget {
            return free;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        let Adopted { instance, physical, .. } = &self.handles;
        // SAFETY: the device lists the extension.
        unsafe { instance.get_physical_device_memory_properties2(*physical, &mut query) };
        free.min(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
    }

    /// All our buffers have the same uses, and so fit the same memory types.
    pub(crate) fn buffer_info(&self, size: u64) -> vk::BufferCreateInfo<'static> {
        use vk::BufferUsageFlags as Use;
        let mut uses = Use::STORAGE_BUFFER | Use::UNIFORM_BUFFER | Use::INDIRECT_BUFFER;
        uses |= Use::TRANSFER_SRC | Use::TRANSFER_DST;
        if self.handles.addresses {
            uses |= Use::SHADER_DEVICE_ADDRESS;
        }
        vk::BufferCreateInfo::default().size(size).usage(uses)
    }

    /// A bit for each memory type that our buffers can lie in.
    pub(crate) fn buffer_types(&self) -> Result<u32> {
        let device = self.device();
        // SAFETY: the probe is valid, never used, and destroyed here.
        unsafe {
            let probe = device.create_buffer(&self.buffer_info(4), None);
            let probe = probe.map_err(failed("vkCreateBuffer"))?;
            let types = device.get_buffer_memory_requirements(probe).memory_type_bits;
            device.destroy_buffer(probe, None);
            Ok(types)
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.owner.is_some() {
            // SAFETY: each of our objects holds the `Gpu`, so all are gone. A lost device fails
            // the wait, and may be destroyed all the same.
            unsafe {
                let _ = self.device().device_wait_idle();
                self.device().destroy_device(None);
            }
        }
    }
}

//! Which memory type serves each use.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use millpond_alloc_core::{Error, Result};

use crate::gpu::Gpu;

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Usage {
    /// Tensors that shaders work on. It is mapped only where the GPU shares the host's memory.
    Device,
    /// Mapped memory that the host writes and the device reads. The host may read it slowly.
    Upload,
    /// Mapped, cached memory that the device writes and the host reads.
    Readback,
}

/// A memory type, and how we treat it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryType {
    pub(crate) index: u32,
    pub(crate) heap: usize,
    pub(crate) mapped: bool,
    pub(crate) coherent: bool,
    pub(crate) cached: bool,
}

impl MemoryType {
    pub(crate) fn of(gpu: &Gpu, usage: Usage) -> Result<Self> {
        use vk::PhysicalDeviceType as Type;
        let unified = matches!(gpu.properties.device_type, Type::INTEGRATED_GPU | Type::CPU);
        let mut chosen =
            choose(&gpu.memory, gpu.buffer_types()?, unified, usage).ok_or_else(|| {
                Error::Unsupported(format!("{} has no memory type for {usage:?} buffers", gpu.name))
            })?;
        chosen.mapped &= !(gpu.settings.force_staging && usage == Usage::Device);
        chosen.coherent &= !gpu.settings.force_non_coherent;
        Ok(chosen)
    }
}

fn choose(
    memory: &vk::PhysicalDeviceMemoryProperties,
    allowed: u32,
    unified: bool,
    usage: Usage,
) -> Option<MemoryType> {
    // Any other flag marks memory that is protected, lazily allocated, or slow for debugging.
    let plain =
        Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let types = (0u32..).zip(memory.memory_types_as_slice());
    let types =
        types.filter(|(at, ty)| allowed >> at & 1 == 1 && plain.contains(ty.property_flags));
    let ranked = types.filter_map(|(index, ty)| {
        let [local, visible, coherent, cached] =
            [Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE, Flags::HOST_COHERENT, Flags::HOST_CACHED]
                .map(|flag| ty.property_flags.contains(flag));
        let heap = ty.heap_index as usize;
        let size = memory.memory_heaps.get(heap)?.size;
        // A discrete GPU's window for the host is often tiny, so the heap's size comes early.
        let rank = match usage {
            Usage::Device => (local, size, [visible == unified, coherent, cached]),
            _ if !visible => return None,
            Usage::Upload => (unified || !local, size, [coherent, cached == unified, !local]),
            Usage::Readback => (cached, size, [coherent, !local, true]),
        };
        let mapped = visible && (unified || usage != Usage::Device);
        Some((rank, MemoryType { index, heap, mapped, coherent, cached }))
    });
    // Drivers list the faster of two like types first.
    ranked.min_by_key(|&(rank, _)| std::cmp::Reverse(rank)).map(|(_, chosen)| chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const LOCAL: u32 = Flags::DEVICE_LOCAL.as_raw();
    const VISIBLE: u32 = Flags::HOST_VISIBLE.as_raw();
    const HOST: u32 = VISIBLE | Flags::HOST_COHERENT.as_raw();
    const CACHED: u32 = Flags::HOST_CACHED.as_raw();

    /// The type for device, upload and read-back use, and whether it is mapped.
    fn chosen(
        heaps: &[u64],
        types: &[(u32, u32)],
        allowed: u32,
        unified: bool,
    ) -> [(u32, bool); 3] {
        let heaps = Vec::from_iter(heaps.iter().map(|&size| vk::MemoryHeap::default().size(size)));
        let types = Vec::from_iter(types.iter().map(|&(heap_index, flags)| vk::MemoryType {
            property_flags: Flags::from_raw(flags),
            heap_index,
        }));
        let memory =
            vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps).memory_types(&types);
        [Usage::Device, Usage::Upload, Usage::Readback]
            .map(|usage| choose(&memory, allowed, unified, usage).unwrap())
            .map(|ty| (ty.index, ty.mapped))
    }

    #[test]
    fn the_small_window_of_a_discrete_gpu_is_never_used() {
        let types = [(1, LOCAL | HOST), (0, LOCAL), (2, HOST | CACHED), (2, HOST)];
        let found = chosen(&[8 * GIB, GIB / 4, 16 * GIB], &types, !0, false);
        assert_eq!(found, [(1, false), (3, true), (2, true)]);
    }

    #[test]
    fn uploads_stay_in_host_memory_when_the_window_is_the_whole_gpu() {
        let types = [(0, LOCAL | HOST), (0, LOCAL), (1, HOST), (1, HOST | CACHED)];
        let found = chosen(&[24 * GIB, 8 * GIB], &types, !0, false);
        assert_eq!(found, [(1, false), (2, true), (3, true)]);
    }

    #[test]
    fn an_integrated_gpu_maps_its_memory_and_reads_back_through_a_cache() {
        let types = [(0, LOCAL), (0, LOCAL | HOST), (0, LOCAL | VISIBLE | CACHED)];
        assert_eq!(chosen(&[8 * GIB], &types, !0, true), [(1, true), (1, true), (2, true)]);
    }

    #[test]
    fn protected_types_and_types_that_buffers_cannot_use_are_passed_over() {
        let types = [(0, LOCAL | Flags::PROTECTED.as_raw()), (0, LOCAL), (0, LOCAL), (1, HOST)];
        assert_eq!(chosen(&[GIB, GIB], &types, !0b10, false), [(2, false), (3, true), (3, true)]);
    }
}

//! One buffer on an allocation of its own, and the host's access to it.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk;
use millpond_alloc_core::{Error, Result};

use crate::gpu::Gpu;
use crate::memory_type::MemoryType;
use crate::status::failed;

/// Whoever drops it has first waited for the work that uses it.
pub(crate) struct Buffer {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) raw: vk::Buffer,
    pub(crate) address: Option<u64>,
    pub(crate) host: Option<NonNull<u8>>,
    pub(crate) ty: MemoryType,
    memory: vk::DeviceMemory,
    /// The size of the allocation, which may pass the buffer's.
    allocated: u64,
}

// SAFETY: a mapping is valid on every thread, and callers answer for the bytes that they touch.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn new(gpu: &Arc<Gpu>, ty: MemoryType, size: u64) -> Result<Self> {
        let refused = |call| {
            move |status| match status {
                vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
                | vk::Result::ERROR_OUT_OF_HOST_MEMORY
                | vk::Result::ERROR_TOO_MANY_OBJECTS
                | vk::Result::ERROR_MEMORY_MAP_FAILED => Error::DeviceFull(size),
                _ => failed(call)(status),
            }
        };
        let largest = gpu.largest.min(gpu.memory.memory_heaps[ty.heap].size);
        if size > largest {
            return Err(Error::DeviceFull(size));
        }
        let device = gpu.device();
        // SAFETY: the size is within the limits, and no caller passes zero.
        let raw = unsafe { device.create_buffer(&gpu.buffer_info(size), None) };
        // From here on, a failure drops this and so frees all that was made.
        let mut buffer = Self {
            raw: raw.map_err(refused("vkCreateBuffer"))?,
            gpu: gpu.clone(),
            address: None,
            host: None,
            ty,
            memory: vk::DeviceMemory::null(),
            allocated: 0,
        };
        // SAFETY: the buffer is live.
        let needed = unsafe { device.get_buffer_memory_requirements(buffer.raw) }.size;
        if needed > largest {
            return Err(Error::DeviceFull(size));
        }
        let mut flags =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let mut info =
            vk::MemoryAllocateInfo::default().allocation_size(needed).memory_type_index(ty.index);
        if gpu.handles.addresses {
            info = info.push_next(&mut flags);
        }
        // SAFETY: the type suits our buffers, is host-visible if it is mapped, and the memory is
        // new, large enough, and made for addresses if one is asked for.
        unsafe {
            buffer.memory =
                device.allocate_memory(&info, None).map_err(refused("vkAllocateMemory"))?;
            buffer.allocated = needed;
            gpu.taken[ty.heap].fetch_add(needed, Ordering::Relaxed);
            let bound = device.bind_buffer_memory(buffer.raw, buffer.memory, 0);
            bound.map_err(refused("vkBindBufferMemory"))?;
            if ty.mapped {
                let host = device.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, Default::default());
                buffer.host = NonNull::new(host.map_err(refused("vkMapMemory"))?.cast());
            }
            let info = vk::BufferDeviceAddressInfo::default().buffer(buffer.raw);
            buffer.address = gpu.handles.addresses.then(|| device.get_buffer_device_address(&info));
        }
        Ok(buffer)
    }

    /// Whether the host can write these bytes and no others. A flush writes whole atoms, and so
    /// could undo what the device or another thread wrote beside them.
    pub(crate) fn can_write(&self, offset: u64, len: u64) -> bool {
        let atom = self.gpu.properties.limits.non_coherent_atom_size;
        self.ty.mapped && (self.ty.coherent || (offset | len).is_multiple_of(atom))
    }

    /// Writes through the mapping.
    ///
    /// # Safety
    /// The bytes lie in the buffer, and nothing else is touching them. Without coherence, the
    /// other bytes of their atoms are unused.
    pub(crate) unsafe fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.pointer(offset)?;
        // SAFETY: the caller vouches for the target.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        if self.ty.coherent {
            return Ok(());
        }
        let range = self.atoms(offset, bytes.len());
        // SAFETY: the range is whole atoms of mapped memory.
        let flushed = unsafe { self.gpu.device().flush_mapped_memory_ranges(&[range]) };
        flushed.map_err(failed("vkFlushMappedMemoryRanges"))
    }

    /// Reads through the mapping.
    ///
    /// # Safety
    /// The bytes lie in the buffer, are initialised, and nothing is writing them.
    pub(crate) unsafe fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.pointer(offset)?;
        if !self.ty.coherent {
            let range = self.atoms(offset, into.len());
            // SAFETY: the range is whole atoms of mapped memory.
            unsafe { self.gpu.device().invalidate_mapped_memory_ranges(&[range]) }
                .map_err(failed("vkInvalidateMappedMemoryRanges"))?;
        }
        // SAFETY: the caller vouches for the source.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn pointer(&self, offset: u64) -> Result<*mut u8> {
        let host = self.host.ok_or_else(|| Error::Device("the memory is not mapped".into()))?;
        Ok(host.as_ptr().wrapping_add(offset as usize))
    }

    fn atoms(&self, offset: u64, len: usize) -> vk::MappedMemoryRange<'static> {
        let atom = self.gpu.properties.limits.non_coherent_atom_size;
        let Range { start, end } = whole_atoms(offset..offset + len as u64, atom, self.allocated);
        vk::MappedMemoryRange::default().memory(self.memory).offset(start).size(end - start)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: no work uses it any more. Freeing unmaps, and accepts a null handle.
        unsafe {
            self.gpu.device().destroy_buffer(self.raw, None);
            self.gpu.device().free_memory(self.memory, None);
        }
        self.gpu.taken[self.ty.heap].fetch_sub(self.allocated, Ordering::Relaxed);
    }
}

fn whole_atoms(bytes: Range<u64>, atom: u64, allocated: u64) -> Range<u64> {
    bytes.start / atom * atom..bytes.end.next_multiple_of(atom).min(allocated)
}

#[test]
fn flushed_ranges_are_rounded_out_and_clamped() {
    assert_eq!(whole_atoms(0..10, 64, 1000), 0..64);
    assert_eq!(whole_atoms(63..65, 64, 1000), 0..128);
    assert_eq!(whole_atoms(64..128, 64, 1000), 64..128);
    assert_eq!(whole_atoms(970..980, 64, 1000), 960..1000);
}

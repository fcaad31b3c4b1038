//! Bounded buffers through which bytes reach memory that the host cannot touch, or not yet.

use std::sync::{Arc, Mutex};

use ash::vk;
use millpond_alloc_core::Result;
use millpond_alloc_core::internal::lock;

use crate::buffer::Buffer;
use crate::gpu::Gpu;
use crate::memory_type::{MemoryType, Usage};
use crate::queue::Queue;

/// Allocations that regions must leave free: one for each of [`Staging`]'s buffers.
pub(crate) const OWN_ALLOCATIONS: u64 = 3;
/// The host fills or drains one part of a buffer while the device works on the others.
const PARTS: usize = 4;

/// A byte of a native buffer.
pub(crate) type Place = (vk::Buffer, u64);

/// Each buffer is made on first use. The queue must be idle before this is dropped.
pub(crate) struct Staging {
    gpu: Arc<Gpu>,
    /// Bytes in a part.
    part: u64,
    upload: Mutex<Ring>,
    readback: Mutex<Option<Buffer>>,
    placeholder: Mutex<Option<Buffer>>,
}

#[derive(Default)]
struct Ring {
    buffer: Option<Buffer>,
    /// The part being filled, and how much of it is.
    current: usize,
    used: u64,
    /// For each part, the timeline value after its last copy.
    last_use: [u64; PARTS],
}

impl Staging {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        let part = gpu.settings.staging.min(gpu.largest) / PARTS as u64;
        let (upload, readback, placeholder) = Default::default();
        let part = part - part % gpu.alignment();
        Self { gpu: gpu.clone(), part, upload, readback, placeholder }
    }

    /// Queues a copy of `bytes` to `to`. Waits only when the whole ring is in use.
    ///
    /// # Safety
    /// The target lies in a buffer that lives until the copy has run.
    pub(crate) unsafe fn write(&self, queue: &Queue, to: Place, bytes: &[u8]) -> Result<()> {
        queue.check_not_lent()?;
        let ring = &mut *lock(&self.upload);
        let buffer = self.made(&mut ring.buffer, Usage::Upload, self.part * PARTS as u64)?;
        for (at, piece) in
            (to.1..).step_by(self.part as usize).zip(bytes.chunks(self.part as usize))
        {
            let len = piece.len() as u64;
            if ring.used + len > self.part {
                let next = (ring.current + 1) % PARTS;
                queue.send(ring.last_use[ring.current])?;
                queue.wait(ring.last_use[next])?;
                (ring.current, ring.used) = (next, 0);
            }
            let offset = ring.current as u64 * self.part + ring.used;
            // SAFETY: these bytes of the ring are unused, and the caller vouches for the target.
            ring.last_use[ring.current] = unsafe {
                buffer.write(offset, piece)?;
                copy(queue, (buffer.raw, offset), (to.0, at), len)?
            };
            ring.used += len.next_multiple_of(self.gpu.alignment());
        }
        Ok(())
    }

    /// Copies bytes to the host after all queued work, and waits for them.
    ///
    /// # Safety
    /// The source lies in a live buffer, and is initialised.
    pub(crate) unsafe fn read(&self, queue: &Queue, from: Place, into: &mut [u8]) -> Result<()> {
        queue.check_not_lent()?;
        let mut slot = lock(&self.readback);
        let buffer = self.made(&mut slot, Usage::Readback, self.part * PARTS as u64)?;
        let drain = |(value, offset, piece): (u64, u64, &mut [u8])| {
            queue.wait(value)?;
            // SAFETY: the copy to this part has run, and the next one goes to another.
            unsafe { buffer.read(offset, piece) }
        };
        let mut previous = None;
        for (index, piece) in (0u64..).zip(into.chunks_mut(self.part as usize)) {
            let offset = index % PARTS as u64 * self.part;
            let from = (from.0, from.1 + index * self.part);
            // SAFETY: the caller vouches for the source, and the piece fits its part.
            let value = unsafe { copy(queue, from, (buffer.raw, offset), piece.len() as u64) }?;
            queue.send(value)?;
            previous.replace((value, offset, piece)).map_or(Ok(()), drain)?;
        }
        previous.map_or(Ok(()), drain)
    }

    /// A small buffer that stands in for empty spans, since a descriptor cannot be empty.
    pub(crate) fn placeholder(&self, queue: &Queue) -> Result<vk::Buffer> {
        queue.check_not_lent()?;
        let mut slot = lock(&self.placeholder);
        if let Some(buffer) = &*slot {
            return Ok(buffer.raw);
        }
        let raw = self.made(&mut slot, Usage::Device, self.gpu.alignment())?.raw;
        // SAFETY: the buffer lives as long as the queue has work.
        let zeroed = queue.record(|device, commands| unsafe {
            device.cmd_fill_buffer(commands, raw, 0, vk::WHOLE_SIZE, 0);
        });
        zeroed.map(|_| raw).inspect_err(|_| *slot = None)
    }

    fn made<'a>(
        &self,
        slot: &'a mut Option<Buffer>,
        usage: Usage,
        size: u64,
    ) -> Result<&'a Buffer> {
        let buffer = match slot.take() {
            Some(buffer) => buffer,
            None => Buffer::new(&self.gpu, MemoryType::of(&self.gpu, usage)?, size)?,
        };
        Ok(slot.insert(buffer))
    }
}

/// Queues a copy, at any offsets, and returns the timeline value that follows it.
///
/// # Safety
/// The ranges are disjoint, and lie in buffers that live until the copy has run.
pub(crate) unsafe fn copy(queue: &Queue, from: Place, to: Place, size: u64) -> Result<u64> {
    let regions = [vk::BufferCopy { src_offset: from.1, dst_offset: to.1, size }];
    // SAFETY: the caller vouches for the ranges, and the queue for the command buffer.
    queue.record(|device, commands| unsafe {
        device.cmd_copy_buffer(commands, from.0, to.0, &regions);
    })
}

//! A user's own commands, and a gate that holds the queue busy.

use millpond::vulkan::{Submission, Vulkan, ash, ash::vk};
use millpond::{Backend, Fence};

use crate::harness::Outcome;

/// Dropping it opens the gate, so that a failed test ends.
pub(crate) struct Work<'a> {
    vulkan: &'a Vulkan,
    pool: vk::CommandPool,
    pub(crate) gate: vk::Semaphore,
}

impl<'a> Work<'a> {
    pub(crate) fn new(vulkan: &'a Vulkan) -> Outcome<Self> {
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(vulkan.queue_family());
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let gate = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has timelines and this family.
        unsafe {
            let pool = vulkan.device().create_command_pool(&pool, None)?;
            Ok(Self { vulkan, pool, gate: vulkan.device().create_semaphore(&gate, None)? })
        }
    }

    pub(crate) fn record(
        &self,
        add: impl FnOnce(&ash::Device, vk::CommandBuffer),
    ) -> Outcome<vk::CommandBuffer> {
        let device = self.vulkan.device();
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.pool)
            .command_buffer_count(1);
        // SAFETY: the command buffer is new, and one thread uses the pool.
        unsafe {
            let commands = device.allocate_command_buffers(&info)?[0];
            device.begin_command_buffer(commands, &Default::default())?;
            add(device, commands);
            device.end_command_buffer(commands)?;
            Ok(commands)
        }
    }

    /// Submits a copy from `from` to `to` that cannot start until [`open`](Self::open).
    pub(crate) fn held_copy(
        &self,
        mut submission: Submission,
        from: millpond::vulkan::Binding,
        to: millpond::vulkan::Binding,
    ) -> Outcome<Fence> {
        let copy =
            vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: to.range };
        submission.wait_for(self.gate, 1);
        // SAFETY: the commands touch only the two bindings.
        unsafe {
            let commands = self.record(|device, commands| {
                device.cmd_copy_buffer(commands, from.buffer, to.buffer, &[copy]);
            })?;
            let fence = submission.submit(&[commands])?;
            assert!(!self.vulkan.poll(fence)?, "the gate did not hold");
            Ok(fence)
        }
    }

    pub(crate) fn value(&self) -> u64 {
        // SAFETY: the gate is a live timeline.
        unsafe { self.vulkan.device().get_semaphore_counter_value(self.gate) }.unwrap()
    }

    pub(crate) fn open(&self) {
        if self.value() == 0 {
            let info = vk::SemaphoreSignalInfo::default().semaphore(self.gate).value(1);
            // SAFETY: the value rises.
            unsafe { self.vulkan.device().signal_semaphore(&info) }.unwrap();
        }
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        self.open();
        let device = self.vulkan.device();
        // SAFETY: the queue is locked for the wait, after which nothing uses the objects.
        unsafe {
            self.vulkan.with_queue(|queue| device.queue_wait_idle(queue)).unwrap().unwrap();
            device.destroy_command_pool(self.pool, None);
            device.destroy_semaphore(self.gate, None);
        }
    }
}

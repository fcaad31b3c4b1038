//! The one queue: batches of our transfers, users' submissions, and the timeline that both signal.
//!
//! Each submit signals the next value of the timeline. Vulkan does not order the memory accesses
//! of two submits, so a full barrier stands on both sides of all work.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use ash::vk;
use millpond_alloc_core::internal::{Locked, lock};
use millpond_alloc_core::{Error, Result, Stream};

use crate::gpu::Gpu;
use crate::status::failed;

/// A batch is submitted at this many commands, so that the device does not sit idle.
const BATCH_COMMANDS: u32 = 256;

/// A semaphore, and its value if it is a timeline.
pub(crate) type Point = (vk::Semaphore, u64);

pub(crate) struct Queue {
    gpu: Arc<Gpu>,
    timeline: vk::Semaphore,
    /// Has a lock of its own, which is never held across a driver call: frees look at it.
    progress: Mutex<Progress>,
    /// Why a batch could not be ended. Its transfers were promised, so nothing can go on.
    broken: OnceLock<Error>,
    /// Also guards the native queue. It is never held during a wait.
    state: Mutex<State>,
    /// The thread that has the native queue on loan, and so holds `state`.
    borrower: Mutex<Option<ThreadId>>,
}

/// Ends a loan of the queue, also if the borrower panics.
struct Loan<'a>(&'a Queue);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        *lock(&self.0.borrower) = None;
    }
}

/// Values of the timeline.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// Ends the default stream's work so far. It may be the open batch's.
    tail: u64,
    /// The last that was submitted. It changes only under the queue's lock too.
    submitted: u64,
    /// The last that is known to have passed.
    passed: u64,
}

#[derive(Default)]
struct State {
    pool: vk::CommandPool,
    /// Holds just a barrier, to go around a user's commands.
    barrier: vk::CommandBuffer,
    open: Option<Batch>,
    /// Submitted batches with their values, the oldest first.
    flying: VecDeque<(u64, vk::CommandBuffer)>,
}

struct Batch {
    commands: vk::CommandBuffer,
    count: u32,
    /// It was ended, but its submit failed and is to be tried again.
    ended: bool,
}

impl Queue {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // A failure drops this, and null handles may be destroyed.
        let mut queue = Self {
            gpu: gpu.clone(),
            timeline: vk::Semaphore::null(),
            progress: Mutex::default(),
            broken: OnceLock::new(),
            state: Mutex::default(),
            borrower: Mutex::default(),
        };
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let timeline = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(gpu.handles.family);
        let device = gpu.device();
        // SAFETY: the device has timelines and this family, and no other thread has the pool.
        unsafe {
            queue.timeline =
                device.create_semaphore(&timeline, None).map_err(failed("vkCreateSemaphore"))?;
            let mut state = lock(&queue.state);
            state.pool =
                device.create_command_pool(&pool, None).map_err(failed("vkCreateCommandPool"))?;
            state.barrier =
                queue.begin(&mut state, vk::CommandBufferUsageFlags::SIMULTANEOUS_USE)?;
            barrier(device, state.barrier);
            device.end_command_buffer(state.barrier).map_err(failed("vkEndCommandBuffer"))?;
        }
        Ok(queue)
    }

    /// The value that ends the default stream's work, unless it is known to have passed.
    #[inline]
    pub(crate) fn tail(&self) -> Option<u64> {
        let Progress { tail, passed, .. } = *lock(&self.progress);
        (tail > passed).then_some(tail)
    }

    /// Counts the work up to `value` as the default stream's, so that the host waits for it too.
    pub(crate) fn extend_tail(&self, value: u64) {
        let mut progress = lock(&self.progress);
        progress.tail = progress.tail.max(value);
    }

    /// Whether `value` is known to have passed, without asking the driver.
    #[inline]
    pub(crate) fn has_passed(&self, value: u64) -> bool {
        value <= lock(&self.progress).passed
    }

    fn submitted(&self) -> u64 {
        lock(&self.progress).submitted
    }

    /// Whether the default stream has no work left. Leaves the open batch open.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        if self.tail().is_some_and(|tail| tail <= self.submitted()) {
            self.refresh()?;
        }
        Ok(self.tail().is_none())
    }

    /// A broken queue is reported as a lost device, which pools take to be idle. But what it
    /// submitted earlier still runs, so this waits for that.
    pub(crate) fn settle_if_broken(&self) {
        if self.broken.get().is_some() {
            let _ = self.wait(self.submitted());
        }
    }

    pub(crate) fn poll(&self, value: u64) -> Result<bool> {
        if !self.has_passed(value) {
            self.send(value)?;
            self.refresh()?;
        }
        Ok(self.has_passed(value))
    }

    pub(crate) fn wait(&self, value: u64) -> Result<()> {
        if self.has_passed(value) {
            return Ok(());
        }
        self.send(value)?;
        let (semaphores, values) = ([self.timeline], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is a live timeline.
        unsafe { self.gpu.device().wait_semaphores(&info, u64::MAX) }
            .map_err(failed("vkWaitSemaphores"))?;
        // A lost device may end the wait too, and only the value tells.
        self.refresh()?;
        if !self.has_passed(value) {
            return Err(failed("vkWaitSemaphores")(vk::Result::ERROR_DEVICE_LOST));
        }
        Ok(())
    }

    /// Makes sure that the work up to `value` is submitted.
    pub(crate) fn send(&self, value: u64) -> Result<()> {
        if value > self.submitted() {
            self.flush(&mut *self.state()?)?;
        }
        if value > self.submitted() {
            let why = format!("no fence at {value} was recorded on {}", self.gpu.name);
            return Err(Error::Invalid(why));
        }
        Ok(())
    }

    /// Adds a command to the default stream, and returns the value that follows it.
    pub(crate) fn record(&self, add: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<u64> {
        let mut state = self.state()?;
        if state.open.as_ref().is_none_or(|open| open.ended || open.count == BATCH_COMMANDS) {
            self.flush(&mut state)?;
        }
        let mut batch = match state.open.take() {
            Some(batch) => batch,
            None => {
                let commands = self.begin(&mut state, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
                Batch { commands: commands?, count: 0, ended: false }
            }
        };
        // SAFETY: the batch is recording, and the lock guards its pool.
        unsafe { barrier(self.gpu.device(), batch.commands) };
        add(self.gpu.device(), batch.commands);
        batch.count += 1;
        state.open = Some(batch);
        let value = self.submitted() + 1;
        self.extend_tail(value);
        Ok(value)
    }

    /// Submits a user's commands after all our transfers so far, and returns their value.
    ///
    /// # Safety
    /// The commands and semaphores are valid for `vkQueueSubmit` on this queue.
    pub(crate) unsafe fn submit(
        &self,
        commands: &[vk::CommandBuffer],
        waits: &[Point],
        signals: &[Point],
    ) -> Result<u64> {
        // Lets the streams of earlier submissions be forgotten, even if nobody ever waits.
        self.refresh()?;
        let mut state = self.state()?;
        self.flush(&mut state)?;
        let commands = [&[state.barrier], commands, &[state.barrier]].concat();
        // SAFETY: the caller vouches for its part, and the lock is held.
        unsafe { self.submit_locked(&commands, waits, signals) }
    }

    /// Lends the native queue, once all our transfers so far are submitted.
    pub(crate) fn lend<R>(&self, borrower: impl FnOnce(vk::Queue) -> R) -> Result<R> {
        let mut state = self.state()?;
        self.flush(&mut state)?;
        *lock(&self.borrower) = Some(thread::current().id());
        let _loan = Loan(self);
        Ok(borrower(self.gpu.handles.queue))
    }

    /// Refuses the borrower, which would wait for itself. Call this before taking any lock whose
    /// holder may be waiting for the queue.
    pub(crate) fn check_not_lent(&self) -> Result<()> {
        let ours = lock(&self.borrower).is_some_and(|id| id == thread::current().id());
        if ours { Err(Error::Recording(Stream::DEFAULT)) } else { Ok(()) }
    }

    fn state(&self) -> Result<Locked<'_, State>> {
        self.check_not_lent().map(|()| lock(&self.state))
    }

    fn refresh(&self) -> Result<()> {
        // SAFETY: the semaphore is a live timeline.
        let value = unsafe { self.gpu.device().get_semaphore_counter_value(self.timeline) };
        let value = value.map_err(failed("vkGetSemaphoreCounterValue"))?;
        // Some drivers report a lost device as a timeline at its very end.
        if value == u64::MAX {
            return Err(failed("vkGetSemaphoreCounterValue")(vk::Result::ERROR_DEVICE_LOST));
        }
        let mut progress = lock(&self.progress);
        progress.passed = progress.passed.max(value);
        Ok(())
    }

    /// Starts a command buffer, reusing the oldest one if it has run.
    fn begin(
        &self,
        state: &mut State,
        flags: vk::CommandBufferUsageFlags,
    ) -> Result<vk::CommandBuffer> {
        let device = self.gpu.device();
        if state.flying.front().is_some_and(|&(value, _)| !self.has_passed(value)) {
            self.refresh()?;
        }
        let commands = match state.flying.pop_front_if(|(value, _)| self.has_passed(*value)) {
            Some((_, commands)) => commands,
            None => {
                let info = vk::CommandBufferAllocateInfo::default()
                    .command_pool(state.pool)
                    .command_buffer_count(1);
                // SAFETY: the lock guards the pool.
                unsafe { device.allocate_command_buffers(&info) }
                    .map_err(failed("vkAllocateCommandBuffers"))?[0]
            }
        };
        let info = vk::CommandBufferBeginInfo::default().flags(flags);
        // SAFETY: it is not pending, and its pool lets beginning reset it.
        if let Err(status) = unsafe { device.begin_command_buffer(commands, &info) } {
            state.flying.push_front((0, commands));
            return Err(failed("vkBeginCommandBuffer")(status));
        }
        Ok(commands)
    }

    fn flush(&self, state: &mut State) -> Result<()> {
        if let Some(batch) = state.open.as_mut().filter(|batch| !batch.ended) {
            batch.ended = true;
            // SAFETY: the batch is recording, and the lock guards its pool.
            let ended = unsafe {
                barrier(self.gpu.device(), batch.commands);
                self.gpu.device().end_command_buffer(batch.commands)
            };
            if let Err(status) = ended {
                let why = format!("transfers were dropped: vkEndCommandBuffer gave {status:?}");
                let _ = self.broken.set(Error::DeviceLost(why));
            }
        }
        if let Some(error) = self.broken.get() {
            return Err(error.clone());
        }
        if let Some(&Batch { commands, .. }) = state.open.as_ref() {
            // SAFETY: the batch is ended, its buffers live until it has run, and the lock is held.
            let value = unsafe { self.submit_locked(&[commands], &[], &[]) }?;
            state.flying.push_back((value, commands));
            state.open = None;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`submit`](Self::submit), and the lock is held.
    unsafe fn submit_locked(
        &self,
        commands: &[vk::CommandBuffer],
        waits: &[Point],
        signals: &[Point],
    ) -> Result<u64> {
        let value = self.submitted() + 1;
        let (waits, wait_values): (Vec<_>, Vec<_>) = waits.iter().copied().unzip();
        let (signals, signal_values): (Vec<_>, Vec<_>) =
            signals.iter().copied().chain([(self.timeline, value)]).unzip();
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&wait_values)
            .signal_semaphore_values(&signal_values);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&stages)
            .command_buffers(commands)
            .signal_semaphores(&signals)
            .push_next(&mut values);
        // SAFETY: the caller vouches for the work, and has the queue to itself.
        unsafe {
            self.gpu.device().queue_submit(self.gpu.handles.queue, &[info], vk::Fence::null())
        }
        .map_err(failed("vkQueueSubmit"))?;
        lock(&self.progress).submitted = value;
        Ok(value)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The open batch is dropped unsent: nobody is left to see its results. The wait fails only
        // on a lost device, which runs nothing more.
        let _ = self.wait(self.submitted());
        // SAFETY: no work is left that uses them.
        unsafe {
            self.gpu.device().destroy_command_pool(lock(&self.state).pool, None);
            self.gpu.device().destroy_semaphore(self.timeline, None);
        }
    }
}

/// Orders all that follows, the host's reads too, after all that came before on the queue.
///
/// # Safety
/// `commands` is recording, and no other thread is using its pool.
unsafe fn barrier(device: &ash::Device, commands: vk::CommandBuffer) {
    use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
    let host = Access::HOST_READ | Access::HOST_WRITE;
    let memory = [vk::MemoryBarrier::default()
        .src_access_mask(Access::MEMORY_WRITE)
        .dst_access_mask(Access::MEMORY_READ | Access::MEMORY_WRITE | host)];
    let (before, after) = (Stage::ALL_COMMANDS, Stage::ALL_COMMANDS | Stage::HOST);
    let flags = vk::DependencyFlags::empty();
    // SAFETY: the caller vouches for the command buffer.
    unsafe { device.cmd_pipeline_barrier(commands, before, after, flags, &memory, &[], &[]) };
}

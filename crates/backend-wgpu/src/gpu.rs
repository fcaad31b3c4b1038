//! Calls to wgpu whose failures come back as values.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use millpond_alloc_core::{Error, Result};
use wgpu::wgc::device::Device as CoreDevice;
use wgpu::wgc::device::queue::Queue as CoreQueue;
use wgpu::{Buffer, BufferUsages, ErrorFilter};

/// wgpu copies, clears and binds in whole words of this many bytes.
pub(crate) const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;

/// A device and its queue.
///
/// `wgpu::Device::poll` panics when the device is lost, and the only other news of a loss is a
/// callback that belongs to the device's owner. So we poll and ask wgpu's core instead.
pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    core_device: Arc<CoreDevice>,
    core_queue: Arc<CoreQueue>,
}

impl Gpu {
    pub(crate) fn new(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let (Some(core_device), Some(core_queue)) = (device.as_core(), queue.as_core()) else {
            return Err(Error::Unsupported("only wgpu's native devices can be adopted".into()));
        };
        if !device.queue().as_core().is_some_and(|own| Arc::ptr_eq(&own, &core_queue)) {
            return Err(Error::Invalid("the wgpu queue belongs to another device".into()));
        }
        Ok(Self { device, queue, core_device, core_queue })
    }

    pub(crate) fn alive(&self) -> Result<()> {
        if self.core_device.is_valid() {
            Ok(())
        } else {
            Err(Error::DeviceLost("the wgpu device was destroyed, or its driver failed".into()))
        }
    }

    /// Runs `calls`, which need about `size` bytes, and catches what wgpu reports on this thread.
    pub(crate) fn catching<T>(&self, size: u64, calls: impl FnOnce() -> T) -> Result<T> {
        let [internal, invalid, memory] =
            [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory]
                .map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        // A shortage comes first, since the invalid object that it leaves causes the others.
        let errors = [memory, invalid, internal].map(|scope| pollster::block_on(scope.pop()));
        self.alive()?;
        match errors.into_iter().flatten().next() {
            None => Ok(value),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::DeviceFull(size)),
            Some(error) => Err(Error::Device(error.to_string())),
        }
    }

    /// A valid buffer, which reads as zero.
    pub(crate) fn buffer(&self, label: &str, size: u64, usage: BufferUsages) -> Result<Buffer> {
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        self.catching(size, || self.device.create_buffer(&descriptor))
    }

    /// Has `done` called once all submitted work has finished, and gives the index to wait for.
    pub(crate) fn when_done(&self, done: impl FnOnce() + Send + 'static) -> Option<u64> {
        self.core_queue.on_submitted_work_done(Box::new(done))
    }

    /// Runs the callbacks of finished work.
    pub(crate) fn poll(&self) -> Result<()> {
        self.maintain(wgpu::wgt::PollType::Poll).map(drop)
    }

    /// As [`poll`](Self::poll), once a submission has finished or the time is up.
    /// Says whether it has finished.
    pub(crate) fn wait(&self, submission: u64, timeout: Option<Duration>) -> Result<bool> {
        self.maintain(wgpu::wgt::PollType::Wait { submission_index: Some(submission), timeout })
    }

    fn maintain(&self, how: wgpu::wgt::PollType<u64>) -> Result<bool> {
        let polled = self.core_device.poll(how);
        self.alive()?;
        match polled {
            Err(error) if !matches!(error.to_poll_error(), Some(wgpu::PollError::Timeout)) => {
                Err(Error::Device(error.to_string()))
            }
            polled => Ok(polled.is_ok()),
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.device.adapter_info().name).finish()
    }
}

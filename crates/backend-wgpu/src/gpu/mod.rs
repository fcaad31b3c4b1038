//! Calls to wgpu whose failures come back as values.

#[cfg_attr(wgpu30, path = "v30.rs")]
#[cfg_attr(not(wgpu30), path = "v31.rs")]
mod version;

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use millpond_alloc_core::{Error, Result};
use version::Core;
pub(crate) use version::{KIND, Submission};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

type Panic = Box<dyn Any + Send>;

/// wgpu copies, clears and binds in whole words of this many bytes.
pub(crate) const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;

/// A device and its queue.
pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    core: Core,
}

fn foreign_queue() -> Error {
    Error::Invalid("the wgpu queue belongs to another device".into())
}

impl Gpu {
    pub(crate) fn new(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Ok(Self { core: Core::new(&device, &queue)?, device, queue })
    }

    pub(crate) fn alive(&self) -> Result<()> {
        if self.core.is_valid() {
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

    /// Gives what to wait for, unless the work has finished already. A user's callback may panic after
    /// the commands have gone, and they must still be counted.
    pub(crate) fn submit(
        &self,
        commands: Option<wgpu::CommandBuffer>,
    ) -> (Option<Submission>, Result<Option<Panic>>) {
        let mut index = None;
        let submit = AssertUnwindSafe(|| index = Some(self.queue.submit(commands)));
        let submitted = self.catching(0, || catch_unwind(submit).err());
        (self.core.after(index), submitted)
    }

    /// Runs the callbacks of finished work.
    pub(crate) fn poll(&self) -> Result<()> {
        self.maintain(None).map(drop)
    }

    /// As [`poll`](Self::poll), once a submission has finished or the time is up.
    /// Says whether it has finished.
    pub(crate) fn wait(&self, submission: &Submission, timeout: Option<Duration>) -> Result<bool> {
        self.maintain(Some((submission, timeout)))
    }

    fn maintain(&self, until: Option<(&Submission, Option<Duration>)>) -> Result<bool> {
        let polled = self.core.poll(until);
        self.alive().and(polled)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.device.adapter_info().name).finish()
    }
}

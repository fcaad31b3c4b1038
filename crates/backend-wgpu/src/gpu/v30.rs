//! Polling in wgpu 30, whose core is out of reach.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use millpond_alloc_core::{Error, Result};
use wgpu::{BufferUsages, ErrorFilter, PollType};

pub(crate) const KIND: &str = "wgpu30";

/// `None` stands for the latest, where a callback's panic has kept the index from us.
pub(crate) type Submission = Option<wgpu::SubmissionIndex>;

pub(super) struct Core(wgpu::Device);

impl Core {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        // Another device's queue tells only the device that it belongs to, or panics.
        let has_run = std::sync::Arc::new(std::sync::OnceLock::new());
        let (core, note) = (Self(device.clone()), has_run.clone());
        queue.on_submitted_work_done(move || _ = note.set(()));
        core.poll(Some((&None, None)))?;
        if has_run.get().is_some() || !core.is_valid() {
            Ok(core)
        } else {
            Err(super::foreign_queue())
        }
    }

    /// A lost device reports no error, not even for a buffer that has no use. The callback that
    /// would tell of the loss belongs to the device's owner.
    pub(super) fn is_valid(&self) -> bool {
        let scope = self.0.push_error_scope(ErrorFilter::Validation);
        let usage = BufferUsages::empty();
        let _ = self.0.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4,
            usage,
            mapped_at_creation: false,
        });
        pollster::block_on(scope.pop()).is_some()
    }

    pub(super) fn after(&self, submitted: Submission) -> Option<Submission> {
        Some(submitted)
    }

    pub(super) fn poll(&self, until: Option<(&Submission, Option<Duration>)>) -> Result<bool> {
        let wait = |(index, timeout): (&Submission, _)| PollType::Wait {
            submission_index: index.clone(),
            timeout,
        };
        match catch_unwind(AssertUnwindSafe(|| self.0.poll(until.map_or(PollType::Poll, wait)))) {
            Ok(Ok(_)) => Ok(true),
            Ok(Err(wgpu::PollError::Timeout)) => Ok(false),
            Ok(Err(error)) => Err(Error::Device(error.to_string())),
            // wgpu panics at a loss. Any other panic is a callback's.
            Err(panic) if self.is_valid() => resume_unwind(panic),
            Err(_) => Ok(false),
        }
    }
}

//! Polling in wgpu 31.
//!
//! `wgpu::Device::poll` panics when the device is lost, and the only other news of a loss is a
//! callback that belongs to the device's owner. So we poll and ask wgpu's core instead.

use std::sync::Arc;
use std::time::Duration;

use millpond_alloc_core::{Error, Result};
use wgpu::wgc::device::Device;
use wgpu::wgc::device::queue::Queue;
use wgpu::wgt::PollType;

pub(crate) const KIND: &str = "wgpu";

#[derive(Clone, Debug)]
pub(crate) struct Submission(u64);

/// What a submit gives.
type Submitted = Option<wgpu::SubmissionIndex>;

pub(super) struct Core(Arc<Device>, Arc<Queue>);

impl Core {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let (Some(core_device), Some(core_queue)) = (device.as_core(), queue.as_core()) else {
            return Err(Error::Unsupported("only wgpu's native devices can be adopted".into()));
        };
        if !device.queue().as_core().is_some_and(|own| Arc::ptr_eq(&own, &core_queue)) {
            return Err(super::foreign_queue());
        }
        Ok(Self(core_device, core_queue))
    }

    pub(super) fn is_valid(&self) -> bool {
        self.0.is_valid()
    }

    /// What to wait for after a submit, unless its work has finished already.
    pub(super) fn after(&self, _: Option<Submitted>) -> Option<Submission> {
        self.1.on_submitted_work_done(Box::new(|| ())).map(Submission)
    }

    pub(super) fn poll(&self, until: Option<(&Submission, Option<Duration>)>) -> Result<bool> {
        let wait = |(&Submission(index), timeout)| PollType::Wait {
            submission_index: Some(index),
            timeout,
        };
        match self.0.poll(until.map_or(PollType::Poll, wait)) {
            Err(error) if !matches!(error.to_poll_error(), Some(wgpu::PollError::Timeout)) => {
                Err(Error::Device(error.to_string()))
            }
            polled => Ok(polled.is_ok()),
        }
    }
}

//! Bytes over time, thinned to a fixed number of points without losing a peak.

use serde::Serialize;

const MAX_POINTS: u64 = 8192;

/// Each point is the most bytes seen in `stride` events.
#[derive(Debug, Default, Serialize)]
pub(super) struct Curve {
    stride: u64,
    points: Vec<u64>,
}

impl Curve {
    /// A page's devices share the points.
    pub(super) fn new(events: u64, devices: usize) -> Self {
        let points = MAX_POINTS / devices.min(super::page::MAX_DEVICES) as u64;
        Self { stride: events.div_ceil(points).max(1), points: Vec::new() }
    }

    /// An empty one of the same stride.
    pub(super) fn another(&self) -> Self {
        Self { stride: self.stride, points: Vec::new() }
    }

    /// Enters the bytes at an event, counted from 1.
    pub(super) fn note(&mut self, event: u64, bytes: u64) {
        let Some(index) = event.checked_sub(1) else { return };
        let index = (index / self.stride) as usize;
        self.points.resize(self.points.len().max(index + 1), 0);
        self.points[index] = self.points[index].max(bytes);
    }

    pub(super) fn peak(&self) -> u64 {
        self.points.iter().copied().max().unwrap_or(0)
    }
}

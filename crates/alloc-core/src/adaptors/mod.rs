//! Allocators that wrap another, add one concern, and forward everything else.

mod debugging;
mod guarded;
mod leaks;
mod tracking;

pub use debugging::Debugging;
pub use guarded::Violation;
pub use leaks::{Leak, LeakReport};
pub use tracking::{Tracking, TrackingBuilder};

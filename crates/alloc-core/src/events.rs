//! `tracing` events, which compile to nothing without the feature.
//!
//! A subscriber is user code, so no event is sent under a lock.

use crate::{OutOfMemory, Request};

macro_rules! event {
    ($level:ident, $name:literal, $($field:ident = $value:expr),*) => {{
        #[cfg(feature = "tracing")]
        tracing::event!(name: $name, target: "millpond", tracing::Level::$level, $($field = $value,)* $name);
        #[cfg(not(feature = "tracing"))]
        if false {
            let _ = ($name, $(&$value),*);
        }
    }};
}

/// A block was handed out, from the cache or from the device.
#[inline(always)]
pub fn allocated(device: &str, request: &Request, hit: bool) {
    let Request { size, stream, ref label, .. } = *request;
    if hit {
        event!(TRACE, "hit", device = device, size = size);
    } else {
        event!(DEBUG, "miss", device = device, size = size);
    }
    let (stream, label) = (stream.id(), label.as_deref());
    event!(TRACE, "allocate", device = device, size = size, stream = stream, label = label);
}

/// A block was given back.
#[inline(always)]
pub fn freed(device: &str, size: u64) {
    event!(TRACE, "free", device = device, size = size);
}

/// A pool gave memory back to the device.
pub fn evicted(device: &str, bytes: u64) {
    event!(DEBUG, "evict", device = device, bytes = bytes);
}

/// A request found no room.
pub(crate) fn out_of_memory(report: &OutOfMemory) {
    let (device, reserved) = (&*report.device, report.stats.reserved);
    event!(WARN, "out of memory", device = device, size = report.size, reserved = reserved);
}

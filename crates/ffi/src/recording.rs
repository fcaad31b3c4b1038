//! The captures that are under way, for the pools of a device that a group is not of.
//!
//! A pool holds blocks for its own groups. A block of another tag is held here instead.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use millpond::Stream;
use millpond_alloc_core::internal::lock;

use crate::gpu::{Gpu, Live};

/// The freed blocks of other pools that a group holds, or `None` once it is destroyed.
pub(crate) type Held = Arc<Mutex<Option<Vec<(&'static Gpu, Live)>>>>;

static ALL: Mutex<Vec<(&'static Gpu, Stream, Held)>> = Mutex::new(Vec::new());

/// Follows from the list, so that a hit need not lock it.
static ANY: AtomicBool = AtomicBool::new(false);

/// Lists a capture for as long as it lasts.
#[derive(Debug)]
pub(crate) struct Recording(Held);

impl Recording {
    pub(crate) fn begin(gpu: &'static Gpu, origin: Stream, held: &Held) -> Self {
        let mut all = lock(&ALL);
        all.push((gpu, origin, held.clone()));
        ANY.store(true, Ordering::Relaxed);
        Self(held.clone())
    }

    /// The group of another of the device's pools that `stream` is recording for, if any.
    #[inline]
    pub(crate) fn of_another(gpu: &Gpu, stream: Stream) -> Option<Held> {
        let all = ANY.load(Ordering::Relaxed).then(|| lock(&ALL).clone())?;
        let others = all
            .into_iter()
            .filter(|(other, ..)| other.device == gpu.device && !std::ptr::eq(*other, gpu));
        let mut its = others
            .filter(|&(_, origin, _)| origin == stream || gpu.device.is_forked(stream, origin));
        its.next().map(|(.., held)| held)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let mut all = lock(&ALL);
        all.retain(|(.., held)| !Arc::ptr_eq(held, &self.0));
        ANY.store(!all.is_empty(), Ordering::Relaxed);
    }
}

//! Letting go of foreign memory once no work can touch it.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use millpond_alloc_core::internal::{contain, lock};
use millpond_alloc_core::{Backend, Block, Error, Region, Reuse};

/// What was dropped while a stream of it was recording, and so could not be waited for.
static DEFERRED: Mutex<Vec<(Arc<dyn Backend>, Dropped)>> = Mutex::new(Vec::new());

/// All that may free the memory: the deleter if run or merely dropped, and the native handle.
pub(crate) struct Kept {
    pub(crate) _region: Arc<Region>,
    pub(crate) deleter: Option<Box<dyn FnOnce() + Send>>,
    pub(crate) owner: Option<Box<dyn Any + Send>>,
}

/// Foreign memory whose last handle is gone.
pub(crate) struct Dropped {
    pub(crate) block: Block,
    /// Leaked if a wait fails or panics, since work may still touch it.
    pub(crate) kept: ManuallyDrop<Kept>,
}

impl Dropped {
    pub(crate) fn delete(self, backend: &Arc<dyn Backend>) {
        if self.block.size() != 0 {
            for stream in self.block.other_streams().into_iter().chain([self.block.stream()]) {
                match backend.synchronize(stream) {
                    Ok(()) | Err(Error::DeviceLost(_)) => {}
                    Err(Error::Recording(_)) => {
                        return lock(&DEFERRED).push((backend.clone(), self));
                    }
                    Err(_) => return,
                }
            }
        }
        let mut kept = ManuallyDrop::into_inner(self.kept);
        contain(|| kept.deleter.take().map_or((), |deleter| deleter()));
        contain(|| drop(kept));
    }
}

/// Tries again to delete what is deferred on this device.
pub(crate) fn delete_deferred(backend: &Arc<dyn Backend>) {
    // Such a device never records, so its vectors need not meet at this lock.
    if backend.facts().reuse == Reuse::Immediate {
        return;
    }
    // A deleter may drop more, so none runs under the lock.
    let due: Vec<_> =
        lock(&DEFERRED).extract_if(.., |(device, _)| Arc::ptr_eq(device, backend)).collect();
    due.into_iter().for_each(|(_, dropped)| dropped.delete(backend));
}

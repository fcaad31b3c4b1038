//! A handle as the page table knows it, which outlasts a pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::Handle;

/// In place of an id, while the driver has the memory back.
const AWAY: u64 = u64::MAX;

/// Only its table touches it, through `&mut`. The fields are atomic so that the table is `Send`.
#[derive(Debug)]
pub(super) struct Page {
    pub(super) size: u64,
    id: AtomicU64,
    /// How many of its mappings the driver has.
    mapped: AtomicU32,
}

impl Page {
    pub(super) fn new(handle: Handle) -> Arc<Self> {
        Arc::new(Self { size: handle.size, id: handle.id.into(), mapped: 0.into() })
    }

    /// Anonymous memory in the same state, of another size.
    pub(super) fn resized(&self, size: u64) -> Arc<Self> {
        let (id, mapped) = (self.id.load(Relaxed).into(), self.mapped.load(Relaxed).into());
        Arc::new(Self { size, id, mapped })
    }

    pub(super) fn handle(&self) -> Option<Handle> {
        Some(Handle::new(self.id.load(Relaxed), self.size)).filter(|handle| handle.id != AWAY)
    }

    pub(super) fn set_handle(&self, handle: Option<Handle>) {
        self.id.store(handle.map_or(AWAY, |handle| handle.id), Relaxed);
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.mapped.load(Relaxed) > 0
    }

    pub(super) fn count_mapping(&self, change: i32) {
        self.mapped.store(self.mapped.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

/// A page's place in a range.
#[derive(Debug)]
pub(super) struct Mapping {
    pub(super) page: Arc<Page>,
    /// Whether the driver has it, as it does except in a pause.
    pub(super) is_on: bool,
}

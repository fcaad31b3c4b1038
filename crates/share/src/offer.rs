//! Exported bytes, and what one importer has of them.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::any::Any;
use std::collections::BTreeMap;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond_alloc_core::internal::{lock, sharing};
use millpond_alloc_core::{
    Backend, Error, Fence, Handle, Loan, Location, Region, Result, Span, Stream,
};

pub(crate) struct Offer {
    pub(crate) backend: Arc<dyn Backend>,
    /// None for no bytes.
    start: Option<(NonNull<Region>, u64)>,
    pub(crate) size: u64,
    /// The latest of each stream.
    fences: Mutex<BTreeMap<Stream, Fence>>,
    importers: AtomicUsize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the pointer stands for a `&Region`, which is `Send`.
unsafe impl Send for Offer {}
// SAFETY: as above, and it is `Sync`.
unsafe impl Sync for Offer {}

impl Offer {
    /// # Safety
    /// As for `Export::new`.
    pub(crate) unsafe fn new(span: &Span<'_>, owner: Arc<dyn Any + Send + Sync>) -> Result<Self> {
        let start = span.location().filter(|_| !span.is_empty());
        let start = start.map(|at| (NonNull::from(at.region), at.offset));
        let (backend, size, (fences, importers)) =
            (span.backend().clone(), span.len(), Default::default());
        let offer = Self { backend, start, size, fences, importers, _owner: owner };
        // So that memory which cannot be shared is the exporter's error.
        offer.handles()?;
        offer.follow(span).map(|()| offer)
    }

    pub(crate) fn follow(&self, span: &Span<'_>) -> Result<()> {
        self.location().map_or(Ok(()), |at| at.region.check_unpaused())?;
        for stream in span.streams() {
            if let Some(fence) = self.backend.record(stream)? {
                let mut fences = lock(&self.fences);
                fences.entry(stream).and_modify(|last| *last = fence.max(*last)).or_insert(fence);
            }
        }
        Ok(())
    }

    pub(crate) fn importers(&self) -> usize {
        self.importers.load(SeqCst)
    }

    /// # Safety
    /// The loan is dropped before the offer.
    pub(crate) unsafe fn lend(&self) -> Result<Loan> {
        // SAFETY: the offer keeps the block live.
        unsafe { Loan::new(self.location()) }
    }

    fn location(&self) -> Option<Location<'_>> {
        // SAFETY: the owner keeps the block live, and a region outlives its blocks.
        self.start.map(|(region, offset)| unsafe { region.as_ref() }.at(offset))
    }

    fn handles(&self) -> Result<(u64, Vec<Handle>)> {
        let sharing = sharing(&*self.backend)?;
        self.location().map_or(Ok((0, Vec::new())), |at| sharing.handles(at, self.size))
    }

    fn wait(&self) -> Result<()> {
        let fences = lock(&self.fences).clone();
        for fence in fences.into_values() {
            loop {
                match self.backend.wait(fence) {
                    // It can be waited for once a capture has ended.
                    Err(Error::Recording(_)) => std::thread::sleep(Duration::from_millis(1)),
                    waited => break waited?,
                }
            }
        }
        Ok(())
    }
}

/// Keeps the block live, and its pages where they are, for one import.
pub(crate) struct Grant {
    /// Before the offer, so that it drops before the block is freed.
    _loan: Loan,
    pub(crate) offer: Arc<Offer>,
    /// How far into the first handle the bytes start.
    pub(crate) offset: u64,
    pub(crate) handles: Vec<Handle>,
}

impl Grant {
    /// Waits for the exporter's work. The handles are found afresh, since a resume makes new ones.
    pub(crate) fn new(offer: Arc<Offer>) -> Result<Self> {
        offer.wait()?;
        // SAFETY: a grant drops it first.
        let loan = unsafe { offer.lend() }?;
        let (offset, handles) = offer.handles()?;
        offer.importers.fetch_add(1, SeqCst);
        Ok(Self { _loan: loan, offer, offset, handles })
    }

    /// The descriptors and sizes of up to `most` handles.
    pub(crate) fn export(&self, first: usize, most: usize) -> Result<Vec<(File, u64)>> {
        let sharing = sharing(&*self.offer.backend)?;
        let some = self.handles.iter().skip(first).take(most);
        // SAFETY: the loan keeps the handles alive, and the exporter has agreed to share their bytes.
        some.map(|&handle| Ok((unsafe { sharing.export(handle) }?, handle.size))).collect()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.offer.importers.fetch_sub(1, SeqCst);
    }
}

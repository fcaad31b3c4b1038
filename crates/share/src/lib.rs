//! Lends a block to another process, with no copy, under Linux.
//!
//! An [`Export`] has a *handle*, a line of text. A process of the same user makes an [`Import`] of
//! that: it connects to a Unix socket of the exporter, and is sent a file descriptor for each of the
//! block's pages. The block stays live until the importer lets go, or its connection ends.

#[cfg(not(target_os = "linux"))]
mod elsewhere;
mod handle;
#[cfg(target_os = "linux")]
mod linux;
mod offer;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

#[cfg(not(target_os = "linux"))]
use elsewhere as system;
use handle::Handle;
#[cfg(target_os = "linux")]
use linux as system;
use millpond_alloc_core::{Backend, Location, Region, Result, Span, ToBackend};
use offer::Offer;

/// Bytes that other processes may import. Dropping it makes its handle stale, and those that have
/// imported the bytes keep them.
#[must_use = "dropping an export makes its handle stale"]
pub struct Export {
    offer: Arc<Offer>,
    handle: Handle,
    text: String,
}

impl Export {
    /// Offers the bytes of `span`. An import waits for the work that is queued on them by now.
    ///
    /// The first export of a process starts the thread that serves importers.
    ///
    /// # Safety
    /// The span's block stays live, and keeps these bytes, until `owner` is dropped. That may happen
    /// on any thread. Other processes may write the pages that they lie in.
    pub unsafe fn new(span: &Span<'_>, owner: Arc<dyn Any + Send + Sync>) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let offer = Arc::new(unsafe { Offer::new(span, owner) }?);
        let handle = system::list(offer.clone())?;
        Ok(Self { offer, handle, text: handle.to_string() })
    }

    /// What an importer needs. Whoever has it, and is the same user, can have the bytes.
    pub fn handle(&self) -> &str {
        &self.text
    }

    /// How many imports of it there are now.
    pub fn importers(&self) -> usize {
        self.offer.importers()
    }

    /// Has later imports wait for the work that is queued on `span` by now, too.
    #[doc(hidden)]
    pub fn follow(&self, span: &Span<'_>) -> Result<()> {
        self.offer.follow(span)
    }

    /// Keeps the handle good, even after the drop, until one more import of it has been tried.
    /// Its pool cannot pause meanwhile.
    #[doc(hidden)]
    pub fn expect_import(&self) -> Result<()> {
        // SAFETY: the loan is kept with the offer, and dropped before it.
        unsafe { self.offer.lend() }.map(|loan| system::expect_import(self.handle, loan))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        system::withdraw(self.handle);
    }
}

/// It leaves out the handle, which is a secret.
impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export").field("importers", &self.importers()).finish_non_exhaustive()
    }
}

/// Another process's bytes, mapped in this one. They stay valid even if that process ends.
#[derive(Debug)]
pub struct Import {
    backend: Arc<dyn Backend>,
    /// None for no bytes.
    region: Option<Region>,
    offset: u64,
    size: u64,
    /// Drops after the region is released.
    _lease: system::Lease,
}

impl Import {
    /// Waits for the work that the exporter had queued on the bytes, and maps them for `device`.
    ///
    /// # Safety
    /// No work may touch the bytes when this is dropped.
    pub unsafe fn new(device: impl ToBackend, handle: &str) -> Result<Self> {
        system::import(device.to_backend(), handle.parse()?)
    }

    /// Does all that an import does but map the bytes, for a process that has them already.
    #[doc(hidden)]
    pub fn acknowledge(handle: &str) -> Result<()> {
        system::acknowledge(handle.parse()?)
    }

    /// The first byte, unless there is none.
    pub fn location(&self) -> Option<Location<'_>> {
        self.region.as_ref().map(|region| region.at(self.offset))
    }

    /// How many bytes were exported.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            // SAFETY: the back end made it, and the caller of `new` says that it is idle.
            unsafe { self.backend.release(region) };
        }
    }
}

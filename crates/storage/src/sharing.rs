//! Storage that two processes have at once.

use millpond_alloc_core::{DType, Error, Region, Result, ToBackend};
use millpond_share::{Export, Import};

use crate::memory::Origin;
use crate::{ForeignMemory, Storage};

impl Storage {
    /// Offers its elements to other processes, which can then read and write them with no copy.
    ///
    /// The block is not reused until all its storage, the export and every import are gone. An import
    /// waits for the work that is queued on it by now. On a GPU an importer can also reach the rest
    /// of its first and last handles; on the CPU the block must be from a shareable pool.
    pub fn export(&self) -> Result<Export> {
        let memory = &self.hold.0;
        if memory.origin != Origin::Allocated {
            let why = "foreign or imported memory cannot be exported; copy it to a pool first";
            return Err(Error::Unsupported(why.into()));
        } else if self.is_read_only() {
            return Err(Error::ReadOnly);
        }
        // SAFETY: the heir gets the block when its storage is gone. A block that can be exported gives
        // no slice, and storage never shrinks it.
        unsafe { Export::new(&self.span()?, memory.heir.get_or_init(Default::default).clone()) }
    }

    /// The elements behind another process's [handle](Export::handle), once the work that it had queued
    /// on them has finished. They stay valid even if that process ends.
    ///
    /// It is [foreign](Self::from_foreign) memory that gives no slice. The last handle's drop waits for
    /// its streams, and then lets go of the block.
    pub fn import(device: impl ToBackend, handle: &str, dtype: DType) -> Result<Self> {
        let device = device.to_backend();
        // SAFETY: a deleter runs once no work can touch the memory.
        let import = unsafe { Import::new(&device, handle) }?;
        let mut region = Region::new(import.size(), ()).shared();
        if let Some(at) = import.location() {
            region = region.with_address(at.address().unwrap_or_default());
            region = at.host().into_iter().fold(region, Region::with_host);
        }
        let memory = ForeignMemory::region(device, region).deleter(move || drop(import));
        // SAFETY: the import keeps the bytes valid. Others write them, but they are only ever copied.
        unsafe { Self::from_foreign(memory, dtype) }
    }
}

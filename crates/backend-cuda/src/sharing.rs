//! Handles as file descriptors, and regions that are whole handles: another process's, or made for one.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Handle, Location, Paging, Parts, Region, Result, Sharing};

use crate::device::{Memory, Source, address};
use crate::driver::call;
use crate::paging::{FILE_DESCRIPTOR, Pages};

// SAFETY: each region is a range of its own, mapped from end to end. The driver keeps a handle's
// memory for as long as any process has it.
unsafe impl Sharing for Pages {
    fn granularity(&self) -> u64 {
        self.page_size()
    }

    fn acquire_shareable(&self, size: u64, align: u64) -> Result<Region> {
        if align > self.page_size() {
            return Err(Error::Unsupported(
                "a shareable block is aligned to a page at most".into(),
            ));
        }
        self.assemble(size, false, &mut std::iter::once_with(|| self.create(size)))
    }

    fn handles(&self, at: Location<'_>, len: u64) -> Result<(u64, Vec<Handle>)> {
        let refuse = |why: &str| Error::Unsupported(why.into());
        let behind = lock(&self.mappings).behind(address(at)?, len).ok_or_else(|| {
            refuse(
                "the block is not in pages that this process made; use a pool with paging, or the \
                 device's shareable pool",
            )
        })?;
        let refused = "the driver does not let this device's memory be exported, as under WSL2";
        if self.is_exportable() { Ok(behind) } else { Err(refuse(refused)) }
    }

    unsafe fn export(&self, handle: Handle) -> Result<File> {
        let (_entered, mut descriptor) = (self.streams.context.enter()?, -1);
        // SAFETY: the caller vouches for the handle. The pointer is to a local, which gets a new descriptor.
        unsafe {
            call!(cuMemExportToShareableHandle(&mut descriptor, handle.id, FILE_DESCRIPTOR, 0))?;
            Ok(File::from_raw_fd(descriptor))
        }
    }

    fn import(&self, size: u64, parts: &mut Parts<'_>) -> Result<Region> {
        let open = |(file, size): (File, u64)| {
            let (_entered, mut id) = (self.streams.context.enter()?, 0);
            let descriptor = file.as_raw_fd() as usize;
            // SAFETY: the descriptor is open, and the pointer is to a local.
            unsafe { call!(cuMemImportFromShareableHandle(&mut id, descriptor, FILE_DESCRIPTOR)) }?;
            Ok(Handle::new(id, size))
        };
        self.assemble(size, true, &mut parts.map(|part| part.and_then(open)))
    }
}

impl Pages {
    /// A new range with these handles behind it, which it owns: all or nothing.
    fn assemble(
        &self,
        size: u64,
        is_imported: bool,
        handles: &mut dyn Iterator<Item = Result<Handle>>,
    ) -> Result<Region> {
        let misfit =
            || Error::Invalid(format!("the handles are not whole pages that make {size} bytes"));
        if size == 0 || !size.is_multiple_of(self.page_size()) {
            return Err(misfit());
        }
        let (start, mut mapped, mut done) = (self.reserve_addresses(size)?, Vec::new(), 0);
        let mut map_all = || {
            for handle in &mut *handles {
                let handle = handle?;
                let fits = (1..=size - done).contains(&handle.size)
                    && handle.size.is_multiple_of(self.page_size());
                // SAFETY: the handle is new, and the addresses are ours and empty.
                unsafe {
                    let placed = fits.then(|| self.map_at(start + done, handle, is_imported));
                    placed
                        .unwrap_or_else(|| Err(misfit()))
                        .inspect_err(|_| self.destroy(handle))?;
                }
                mapped.push(handle);
                done += handle.size;
            }
            // SAFETY: these are the mappings just made.
            if done == size { unsafe { self.open_at(start, size) } } else { Err(misfit()) }
        };
        if let Err(error) = map_all() {
            // SAFETY: no work knows of them.
            unsafe { self.dismantle(start, size, &mapped) };
            return Err(error);
        }
        let memory = Memory { streams: self.streams.clone(), source: Source::Handles(mapped) };
        Ok(Region::new(size, memory).with_address(start))
    }
}

//! What a back end offers so that two processes can have the same memory.

use std::fs::File;

use crate::{Backend, Error, Handle, Location, Region, Result};

/// The parts of an import, in order: each one's descriptor, and its size.
pub type Parts<'a> = dyn Iterator<Item = Result<(File, u64)>> + 'a;

/// Memory that passes between processes as file descriptors, one for each [`Handle`].
///
/// [`Backend::release`] gives back the regions that it makes.
///
/// # Safety
/// Those regions are as [`Backend::acquire`]'s are, except that other processes may write them, and
/// so each is [marked](Region::shared) if it has a host pointer. An imported one stays valid whatever
/// becomes of its exporter.
pub unsafe trait Sharing: Send + Sync {
    /// The unit in which memory is shared: a power of two, and at least the device's alignment.
    fn granularity(&self) -> u64;

    /// Takes a region of `size` bytes, a multiple of that, which can be exported and has its memory to itself.
    fn acquire_shareable(&self, size: u64, align: u64) -> Result<Region>;

    /// The handles behind `len` bytes, in order, and how far into the first those bytes start.
    /// Memory that cannot be exported is [`Error::Unsupported`].
    fn handles(&self, at: Location<'_>, len: u64) -> Result<(u64, Vec<Handle>)>;

    /// A new descriptor for one of those.
    ///
    /// # Safety
    /// It is alive, and whoever gets the descriptor may have all its bytes.
    unsafe fn export(&self, handle: Handle) -> Result<File>;

    /// Maps another process's handles side by side. It takes one at a time, and keeps no descriptor.
    /// Parts that do not add up to `size` are an error.
    fn import(&self, size: u64, parts: &mut Parts<'_>) -> Result<Region>;
}

/// Its sharing, or why it has none.
pub fn sharing(backend: &dyn Backend) -> Result<&dyn Sharing> {
    backend.sharing().ok_or_else(|| {
        let name = &backend.facts().name;
        Error::Unsupported(format!("{name} cannot share memory between processes"))
    })
}

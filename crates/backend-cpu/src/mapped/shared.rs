//! Memory that other processes can map: a sealed memory file for each region.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use millpond_alloc_core::{Error, Handle, Location, Parts, Region, Result, Sharing};

use super::os::{self, Pointer};
use super::{Mapped, PAGE};
use crate::checked;

/// Marks a region that is another process's, and so is in no budget.
pub(super) struct Imported;

/// A file that shrank under a mapping would kill whoever touched it.
const SEALS: libc::c_int = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;

// SAFETY: a mapping keeps its file, which cannot shrink, and every region is marked.
unsafe impl Sharing for Mapped {
    fn granularity(&self) -> u64 {
        os::base_page() as u64
    }

    fn acquire_shareable(&self, size: u64, align: u64) -> Result<Region> {
        let (len, align) = checked(&self.facts, size, align)?;
        let file = create(size).map_err(|why| failed("make a memory file", &why))?;
        self.budget.spend(size, self.facts.total, || {
            let start = self.map_file(&file, len, align).ok()?;
            Some(Region::new(size, file).with_host(start).shared())
        })
    }

    fn handles(&self, at: Location<'_>, _: u64) -> Result<(u64, Vec<Handle>)> {
        // SAFETY: only the file's number is taken.
        let file = unsafe { at.region.native::<File>() }.ok_or_else(|| {
            let why =
                "this host memory is private; take the block from the device's shareable pool";
            Error::Unsupported(why.into())
        })?;
        Ok((at.offset, vec![Handle::new(file.as_raw_fd() as u64, at.region.size())]))
    }

    unsafe fn export(&self, handle: Handle) -> Result<File> {
        // SAFETY: the caller says that the region, which owns the file, is alive.
        let copy = unsafe { BorrowedFd::borrow_raw(handle.id as i32) }.try_clone_to_owned();
        copy.map(File::from).map_err(|why| failed("copy a descriptor", &why))
    }

    fn import(&self, size: u64, parts: &mut Parts<'_>) -> Result<Region> {
        let (len, align) = checked(&self.facts, size, self.granularity())?;
        let is_whole = |(file, part): &(File, u64)| {
            // SAFETY: this only asks.
            let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
            let is_sealed = seals >= 0 && seals & SEALS == SEALS;
            is_sealed && *part == size && file.metadata().is_ok_and(|file| file.len() == size)
        };
        let Some((file, _)) = parts.next().transpose()?.filter(is_whole) else {
            return Err(Error::Invalid(
                "the exporter sent no sealed file of the right size".into(),
            ));
        };
        let start = self.map_file(&file, len, align).map_err(|why| failed("map a block", &why))?;
        Ok(Region::new(size, Imported).with_host(start).shared())
    }
}

impl Mapped {
    fn map_file(&self, file: &File, len: usize, align: usize) -> io::Result<Pointer> {
        let start = os::map(len, if len >= PAGE { align.max(PAGE) } else { align });
        let start = start.ok_or_else(io::Error::last_os_error)?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the addresses were just mapped, and nobody else knows of them.
        unsafe {
            let mapped = libc::mmap(start.as_ptr().cast(), len, access, flags, file.as_raw_fd(), 0);
            if mapped == libc::MAP_FAILED {
                let why = io::Error::last_os_error();
                os::unmap(start, len);
                return Err(why);
            }
        }
        self.advise(start, len);
        Ok(start)
    }
}

fn create(size: u64) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string, and the descriptor is new.
    let file = unsafe {
        match libc::memfd_create(c"millpond".as_ptr(), flags) {
            ..0 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.set_len(size)?;
    // SAFETY: the file is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, SEALS) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

fn failed(doing: &str, why: &io::Error) -> Error {
    let advice = match why.raw_os_error() {
        Some(libc::EMFILE) => {
            "; each shareable block is a file, so raise `ulimit -n` or use views of one"
        }
        _ => "",
    };
    Error::Device(format!("cannot {doing}: {why}{advice}"))
}

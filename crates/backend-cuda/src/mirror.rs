//! Host pages that appear at two addresses.

use std::ptr::NonNull;

/// A multiple of every system's page size, and of Windows' unit of addresses.
const GRAIN: usize = 64 << 10;

/// Two views of the same pages. It has no `Drop`, since a region that is dropped must stay valid.
///
/// The second starts at an odd multiple of a power of two that is no less than their length, and
/// the first at an even one. So wherever the second is aligned, the first is too.
#[derive(Debug)]
pub(crate) struct Mirror {
    pub(crate) first: NonNull<u8>,
    pub(crate) second: NonNull<u8>,
}

// SAFETY: the pointers are only stored here, and any thread may unmap them.
unsafe impl Send for Mirror {}
// SAFETY: as above.
unsafe impl Sync for Mirror {}

impl Mirror {
    /// Maps `len` bytes, unless the system has no room.
    pub(crate) fn new(len: usize, align: usize) -> Option<Self> {
        let apart = len.max(align).max(GRAIN).checked_next_power_of_two()?;
        let first = system::map(len, apart, apart.checked_mul(4)?)?;
        Some(Self { first, second: NonNull::new(first.as_ptr().wrapping_add(apart))? })
    }

    /// # Safety
    /// Neither view is used again.
    pub(crate) unsafe fn unmap(self) {
        let apart = self.second.addr().get() - self.first.addr().get();
        // SAFETY: these came from `map`, and the caller is done with them.
        unsafe { system::unmap(self.first.as_ptr(), apart) }
    }
}

// Each `map` finds `room` bytes of addresses, and puts the first view at a multiple of twice
// `apart` in them.

#[cfg(target_os = "linux")]
mod system {
    use std::ptr::{NonNull, null_mut};

    use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, MREMAP_FIXED, MREMAP_MAYMOVE};

    pub(super) fn map(len: usize, apart: usize, room: usize) -> Option<NonNull<u8>> {
        let anywhere = |len, access, kind| {
            // SAFETY: a mapping with no fixed address replaces nothing.
            let at = unsafe { libc::mmap(null_mut(), len, access, kind | MAP_ANONYMOUS, -1, 0) };
            (at != MAP_FAILED).then_some(at)
        };
        let pages = anywhere(len, libc::PROT_READ | libc::PROT_WRITE, MAP_SHARED)?;
        // SAFETY: every call is on addresses that were mapped here, and that no one else knows.
        unsafe {
            let first = anywhere(room, libc::PROT_NONE, MAP_PRIVATE).and_then(|start| {
                let before = start.addr().next_multiple_of(2 * apart) - start.addr();
                let first = start.byte_add(before);
                libc::munmap(start, before);
                libc::munmap(first.byte_add(2 * apart), room - before - 2 * apart);
                let mapped = [first, first.byte_add(apart)].into_iter().all(|at| {
                    // Moving none of a shared mapping makes another view of it. A forked child
                    // gets neither view, or its writes would reach the parent.
                    libc::mremap(pages, 0, len, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at
                        && libc::madvise(at, len, libc::MADV_DONTFORK) == 0
                });
                if !mapped {
                    unmap(first.cast(), apart);
                }
                NonNull::new(first.cast()).filter(|_| mapped)
            });
            libc::munmap(pages, len);
            first
        }
    }

    pub(super) unsafe fn unmap(first: *mut u8, apart: usize) {
        // SAFETY: `map` kept all these addresses, and the caller is done with them.
        unsafe { libc::munmap(first.cast(), 2 * apart) };
    }
}

#[cfg(windows)]
mod system {
    use std::ptr::{NonNull, null};

    use windows_sys::Win32::Foundation::{CloseHandle, INVALID_HANDLE_VALUE};
    use windows_sys::Win32::System::Memory::{
        CreateFileMappingW, FILE_MAP_WRITE, MEM_RELEASE, MEM_RESERVE, MEMORY_MAPPED_VIEW_ADDRESS,
        MapViewOfFileEx, PAGE_NOACCESS, PAGE_READWRITE, UnmapViewOfFile, VirtualAlloc, VirtualFree,
    };

    /// A view needs free addresses, which another thread may take once we have found them.
    const TRIES: usize = 16;

    pub(super) fn map(len: usize, apart: usize, room: usize) -> Option<NonNull<u8>> {
        let (high, low) = ((len as u64 >> 32) as u32, len as u32);
        // SAFETY: a view replaces nothing, and only what was made here is freed.
        unsafe {
            let pages =
                CreateFileMappingW(INVALID_HANDLE_VALUE, null(), PAGE_READWRITE, high, low, null());
            let pages = NonNull::new(pages)?.as_ptr();
            let view =
                |at| NonNull::new(MapViewOfFileEx(pages, FILE_MAP_WRITE, 0, 0, len, at).Value);
            let first = (0..TRIES).find_map(|_| {
                let start = NonNull::new(VirtualAlloc(null(), room, MEM_RESERVE, PAGE_NOACCESS))?;
                VirtualFree(start.as_ptr(), 0, MEM_RELEASE);
                let first = view(start.as_ptr().map_addr(|at| at.next_multiple_of(2 * apart)))?;
                let second = view(first.as_ptr().wrapping_byte_add(apart));
                if second.is_none() {
                    UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: first.as_ptr() });
                }
                second.map(|_| first.cast())
            });
            CloseHandle(pages);
            first
        }
    }

    pub(super) unsafe fn unmap(first: *mut u8, apart: usize) {
        for at in [first, first.wrapping_add(apart)] {
            // SAFETY: `map` made this view, and the caller is done with it.
            unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: at.cast() }) };
        }
    }
}

/// No other system has a CUDA driver.
#[cfg(not(any(target_os = "linux", windows)))]
mod system {
    pub(super) fn map(_: usize, _: usize, _: usize) -> Option<std::ptr::NonNull<u8>> {
        None
    }

    pub(super) unsafe fn unmap(_: *mut u8, _: usize) {}
}

//! Every call that the Linux back end makes to the system. Nothing here uses Rust's heap, except
//! [`setting`], which is for start-up.

use std::ptr::{self, NonNull};
use std::{fs, io};

pub(super) type Pointer = NonNull<u8>;

/// A number from `/proc` or `/sys`.
pub(super) fn setting(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The kernel's own, small, page size.
pub(super) fn base_page() -> usize {
    // SAFETY: `sysconf` only reports a number.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// Zeroed bytes from the C heap. `align` is a power of two, and at least a word.
pub(super) fn allocate_zeroed(len: usize, align: usize) -> Option<Pointer> {
    let mut start = ptr::null_mut();
    // SAFETY: the call writes only `start`.
    let failed = unsafe { libc::posix_memalign(&mut start, align, len) } != 0;
    let start = NonNull::new(start.cast::<u8>()).filter(|_| !failed)?;
    // SAFETY: these bytes were just allocated.
    unsafe { start.write_bytes(0, len) };
    Some(start)
}

/// # Safety
/// `start` came from [`allocate_zeroed`], and is not used again.
pub(super) unsafe fn free(start: Pointer) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(start.as_ptr().cast()) };
}

/// Maps zeros where nothing is mapped: at `wish`, if that is free.
fn map_near(wish: *mut u8, len: usize) -> Option<Pointer> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without `MAP_FIXED`, no mapping is replaced.
    let start = unsafe { libc::mmap(wish.cast(), len, access, flags, -1, 0) };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

/// Maps zeros, which take memory only when touched. `align` is a power of two.
pub(super) fn map(len: usize, align: usize) -> Option<Pointer> {
    let page = base_page();
    let (len, slack) = (len.checked_next_multiple_of(page)?, align.saturating_sub(page));
    let mapping = map_near(ptr::null_mut(), len.checked_add(slack)?)?;
    let head = mapping.addr().get().wrapping_neg() & (align - 1);
    // SAFETY: `head` is at most `slack`, so both ends lie in the new mapping, which is ours.
    unsafe {
        let start = mapping.add(head);
        unmap(mapping, head);
        unmap(start.add(len), slack - head);
        Some(start)
    }
}

/// # Safety
/// The bytes came from [`map`], and are not used again.
pub(super) unsafe fn unmap(start: Pointer, len: usize) {
    // SAFETY: the caller's promise.
    if len > 0 && unsafe { libc::munmap(start.as_ptr().cast(), len) } != 0 {
        // At the limit on mappings the kernel cannot split one. The memory can still go back.
        // SAFETY: as above.
        let _ = unsafe { discard(start, len) };
    }
}

/// Asks for huge pages. A kernel that has none refuses, which costs only speed.
pub(super) fn advise_huge(start: Pointer, len: usize) {
    // SAFETY: this advice changes no byte.
    unsafe { libc::madvise(start.as_ptr().cast(), len, libc::MADV_HUGEPAGE) };
}

/// Gives the memory back and leaves zeros mapped.
///
/// # Safety
/// The bytes came from [`map`], and nobody needs what they hold.
pub(super) unsafe fn discard(start: Pointer, len: usize) -> io::Result<()> {
    let start = start.as_ptr().cast();
    // SAFETY: the caller's promise. The kernel keeps locked pages, so they are unlocked first.
    let done = unsafe {
        let discard = || libc::madvise(start, len, libc::MADV_DONTNEED) == 0;
        discard() || (libc::munlock(start, len) == 0 && discard())
    };
    if done { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Moves memory to `to` and leaves zeros mapped at `from`. Linux before 5.7 refuses.
///
/// # Safety
/// Both ranges came from [`map`] and are unused. A failure may leave `to` unmapped.
pub(super) unsafe fn remap(from: Pointer, to: Pointer, len: usize) -> bool {
    const MREMAP_DONTUNMAP: libc::c_int = 4;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;
    // SAFETY: the caller's promise.
    unsafe { libc::mremap(from.as_ptr().cast(), len, len, flags, to.as_ptr()) != libc::MAP_FAILED }
}

/// Maps zeros at `start` if nothing is mapped there, and says whether it is mapped now.
pub(super) fn mend(start: Pointer, len: usize) -> bool {
    // SAFETY: on private memory this does nothing but fail where there is no mapping.
    if unsafe { libc::msync(start.as_ptr().cast(), len, libc::MS_ASYNC) } == 0 {
        return true;
    }
    let mapped = map_near(start.as_ptr(), len);
    if let Some(elsewhere) = mapped.filter(|&mapped| mapped != start) {
        // SAFETY: it was just mapped, and nobody knows of it.
        unsafe { unmap(elsewhere, len) };
    }
    mapped == Some(start)
}

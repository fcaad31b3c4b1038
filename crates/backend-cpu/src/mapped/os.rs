//! Every call that the Linux back end makes to the system. Nothing here uses Rust's heap, except
//! [`setting`], which is for start-up, and [`resident_bytes`].

use std::ptr::{self, NonNull};
use std::{fs, io};

pub(super) type Pointer = NonNull<u8>;

/// A number from `/proc` or `/sys`.
pub(super) fn setting(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The process's resident bytes, less those of files and shared memory.
pub(super) fn resident_bytes() -> Option<u64> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let mut pages = sizes.split(' ').skip(1).map(|pages| pages.parse::<u64>().ok());
    Some(pages.next()??.saturating_sub(pages.next()??) * base_page() as u64)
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

/// Maps zeros where nothing is mapped: exactly at `place`, or anywhere if there is none.
fn map_free(place: Option<Pointer>, len: usize) -> Option<Pointer> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let (wish, flags) = match place {
        Some(place) => (place.as_ptr().cast(), flags | libc::MAP_FIXED_NOREPLACE),
        None => (ptr::null_mut(), flags),
    };
    // SAFETY: without `MAP_FIXED`, no mapping is replaced.
    let start = unsafe { libc::mmap(wish, len, access, flags, -1, 0) };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

/// Maps zeros, which take memory only when touched. `align` is a power of two.
pub(super) fn map(len: usize, align: usize) -> Option<Pointer> {
    let page = base_page();
    let (len, slack) = (len.checked_next_multiple_of(page)?, align.saturating_sub(page));
    let mapping = map_free(None, len.checked_add(slack)?)?;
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

/// Asks for huge pages, or for none. A kernel that has none refuses, which costs only speed.
pub(super) fn advise(start: Pointer, len: usize, huge: bool) {
    let advice = if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: this advice changes no byte.
    unsafe { libc::madvise(start.as_ptr().cast(), len, advice) };
}

/// Sets the low bit of a state for each base page that is resident, or of all if it cannot tell.
pub(super) fn residence(start: Pointer, states: &mut [u8]) {
    // SAFETY: the call writes only one state for each page.
    if unsafe {
        libc::mincore(start.as_ptr().cast(), states.len() * base_page(), states.as_mut_ptr())
    } != 0
    {
        states.fill(1);
    }
}

/// Whether the page that starts at `address` is known to be resident. It need not be mapped.
pub(super) fn is_resident(address: usize) -> bool {
    let mut state = 0;
    // SAFETY: the call reads none of the page, and writes only `state`.
    unsafe { libc::mincore(ptr::without_provenance_mut(address), 1, &mut state) };
    state & 1 == 1
}

/// Reads bytes that another thread may be writing, which only the kernel can do with no data race.
pub(super) fn peek<const N: usize>(address: usize) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: N };
    let from = libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len: N };
    // SAFETY: the call writes only `bytes`, and fails if nothing is mapped at the address.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    (read == N as isize).then_some(bytes)
}

/// The cap that `ulimit -v` sets.
pub(super) fn address_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    Some(limit.rlim_cur).filter(|&cap| cap != libc::RLIM_INFINITY)
}

/// Whether new mappings are made resident at once, as after `mlockall`.
pub(super) fn locks_new_mappings() -> bool {
    let Some(page) = map_free(None, base_page()) else { return false };
    let is_locked = is_resident(page.addr().get());
    // SAFETY: the page is new, and nobody else knows of it.
    unsafe { unmap(page, base_page()) };
    is_locked
}

/// Has the C heap give the system what has been freed in it.
pub(super) fn trim_c_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no live block.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Gives the memory back and leaves zeros mapped.
///
/// # Safety
/// The bytes came from [`map`], and nobody needs what they hold.
pub(super) unsafe fn discard(start: Pointer, len: usize) -> io::Result<()> {
    // SAFETY: the caller's promise. The kernel keeps locked pages, so they are unlocked first.
    let done = unsafe {
        let discard = || discard_unless_locked(start, len);
        discard() || (libc::munlock(start.as_ptr().cast(), len) == 0 && discard())
    };
    if done { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// # Safety
/// As for [`discard`].
pub(super) unsafe fn discard_unless_locked(start: Pointer, len: usize) -> bool {
    // SAFETY: the caller's promise.
    unsafe { libc::madvise(start.as_ptr().cast(), len, libc::MADV_DONTNEED) == 0 }
}

/// Leaves zeros mapped at the source of a move. Linux before 5.7 refuses it.
const MREMAP_DONTUNMAP: libc::c_int = 4;

/// Whether the kernel would move a page now: it knows how, allows it, and has mappings to spare.
/// The trial names no target, so its failure unmaps nothing.
pub(super) fn moves_pages() -> bool {
    let (len, flags) = (base_page(), libc::MREMAP_MAYMOVE | MREMAP_DONTUNMAP);
    let Some(from) = map_free(None, len) else { return false };
    // SAFETY: both mappings are new, and nobody else knows of them.
    unsafe {
        let to = libc::mremap(from.as_ptr().cast(), len, len, flags, ptr::null_mut::<u8>());
        let to = NonNull::new(to.cast()).filter(|_| to != libc::MAP_FAILED);
        unmap(from, len);
        to.map(|to| unmap(to, len)).is_some()
    }
}

/// Whether the bytes lie in one mapping, as the source of a move must. Locking some divides it.
///
/// # Safety
/// They came from [`map`], and so did the page after them.
pub(super) unsafe fn is_one_mapping(start: Pointer, len: usize) -> bool {
    // SAFETY: it cannot grow where it is, so this always fails. It says `ENOMEM` only once the
    // bytes have passed the checks that a move makes.
    let grown = unsafe { libc::mremap(start.as_ptr().cast(), len, len + base_page(), 0) };
    grown == libc::MAP_FAILED && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}

/// Moves memory to `to` and leaves zeros mapped at `from`.
///
/// # Safety
/// Both ranges came from [`map`] and are unused. A failure may have unmapped `to`, which is then
/// the caller's again only if [`mend`] says so.
pub(super) unsafe fn remap(from: Pointer, to: Pointer, len: usize) -> bool {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;
    // SAFETY: the caller's promise.
    unsafe { libc::mremap(from.as_ptr().cast(), len, len, flags, to.as_ptr()) != libc::MAP_FAILED }
}

/// Maps zeros at `start`, unless anything is mapped there. What is may be our old mapping, or one
/// that another thread made in the hole: the two cannot be told apart.
pub(super) fn mend(start: Pointer, len: usize) -> bool {
    map_free(Some(start), len) == Some(start)
}

//! A back end with paging, written as the manual says. Its handles are memory files, so their
//! mappings hold real bytes and fault when they are gone.
#![cfg(all(test, target_os = "linux"))]
#![allow(clippy::unwrap_used)]

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE};
use millpond::conformance::{check_allocator, check_backend, check_storage};
use millpond::kit::{Facts, Handle, Location, MemoryKind, Paging, Region};
use millpond::{Backend, DType, Error, Policy, Pool, Result, Storage};

const PAGE: u64 = 1 << 20;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const BARE: c_int = MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_NORESERVE;

#[derive(Debug)]
struct Files {
    facts: Facts,
    in_handles: AtomicU64,
}

/// The start and length of all that `mmap` gave for a region.
struct Mapped(usize, usize);

impl Files {
    fn open() -> Arc<Self> {
        let mut facts = Facts::new("files", MemoryKind::Host, 64);
        (facts.total, facts.max_region) = (1 << 30, 1 << 31);
        Arc::new(Self { facts, in_handles: AtomicU64::new(0) })
    }

    fn region(&self, size: u64, align: u64, access: c_int) -> Result<Region> {
        if size > self.facts.max_region {
            return Err(self.facts.too_large(size));
        }
        let len = (size + align) as usize;
        // SAFETY: the system chooses the addresses.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, BARE, -1, 0) };
        full_unless(start != MAP_FAILED, size)?;
        let first = start.cast::<u8>().map_addr(|at| at.next_multiple_of(align as usize));
        let mapped = Mapped(start.expose_provenance(), len);
        Ok(Region::new(size, mapped).with_host(NonNull::new(first).unwrap()))
    }
}

fn full_unless(done: bool, size: u64) -> Result<()> {
    done.then_some(()).ok_or(Error::DeviceFull(size))
}

/// # Safety
/// The bytes lie in a reserved range, and nothing uses them.
unsafe fn replace(at: Location<'_>, len: u64, flags: c_int, file: c_int) -> Result<()> {
    let at = at.host().unwrap().as_ptr().cast();
    // SAFETY: the caller's promise.
    let start = unsafe { libc::mmap(at, len as usize, PROT_NONE, flags | MAP_FIXED, file, 0) };
    full_unless(start != MAP_FAILED, len)
}

// SAFETY: each region has addresses of its own, aligned as asked, and no work is queued.
unsafe impl Backend for Files {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        self.region(size, align, READ_WRITE)
    }

    unsafe fn release(&self, region: Region) {
        let Mapped(start, len) = region.into_native().unwrap();
        // SAFETY: the caller is done with the region.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(start), len) };
    }

    fn paging(&self) -> Option<&dyn Paging> {
        Some(self)
    }
}

// SAFETY: shared mappings of one file share their bytes with each other, and with nothing else.
unsafe impl Paging for Files {
    fn page_size(&self) -> u64 {
        PAGE
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        self.region(size, PAGE, PROT_NONE)
    }

    fn create(&self, size: u64) -> Result<Handle> {
        full_unless(size <= self.facts.total - self.in_handles.load(Relaxed), size)?;
        // SAFETY: the name ends in a zero.
        let file = unsafe { libc::memfd_create(c"page".as_ptr(), libc::MFD_CLOEXEC) };
        full_unless(file >= 0, size)?;
        // SAFETY: the file is new.
        assert_eq!(unsafe { libc::ftruncate(file, size as libc::off_t) }, 0);
        self.in_handles.fetch_add(size, Relaxed);
        Ok(Handle::new(file as u64, size))
    }

    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { replace(at, handle.size, MAP_SHARED, handle.id as c_int) }
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        let at = at.host().unwrap().as_ptr().cast();
        // SAFETY: the caller says that these are whole mappings.
        full_unless(unsafe { libc::mprotect(at, len as usize, READ_WRITE) } == 0, len)
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { replace(at, len, BARE, -1) }
    }

    unsafe fn destroy(&self, handle: Handle) {
        self.in_handles.fetch_sub(handle.size, Relaxed);
        // SAFETY: the caller is done with the file.
        assert_eq!(unsafe { libc::close(handle.id as c_int) }, 0);
    }
}

#[test]
fn the_back_end_and_every_pool_on_it_conform() -> Result<(), Box<dyn std::error::Error>> {
    let files = Files::open();
    check_backend(&files)?;
    for policy in Policy::all() {
        let make = || Pool::builder(&files).policy(policy).build();
        check_allocator(make)?;
        check_storage(make()?, false)?;
    }
    assert_eq!(files.in_handles.load(Relaxed), 0);
    Ok(())
}

#[test]
fn holes_serve_a_larger_block_at_the_limit_and_their_neighbours_keep_their_bytes() -> Result<()> {
    let files = Files::open();
    let pool = Pool::builder(&files).limit(16 * PAGE).build()?;
    let filled = |pages, byte| Storage::from_slice(&pool, &vec![byte; (pages * PAGE) as usize]);
    let mut small =
        (0..8u8).map(|byte| Ok((byte, filled(2, byte)?))).collect::<Result<Vec<_>>>()?;
    small.retain(|(byte, _)| byte % 2 == 1);
    let large = filled(8, 0xff)?;
    assert_eq!(files.in_handles.load(Relaxed), 16 * PAGE);
    assert!(matches!(Storage::zeros(&pool, &[1], DType::U8), Err(Error::OutOfMemory(_))));
    for (byte, storage) in small.into_iter().chain([(0xff, large)]) {
        assert!(storage.to_vec::<u8>()?.iter().all(|&each| each == byte));
    }
    assert_eq!((pool.trim()?, files.in_handles.load(Relaxed)), (16 * PAGE, 0));
    Ok(())
}

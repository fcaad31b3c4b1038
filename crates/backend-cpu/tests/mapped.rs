//! What the Linux back end asks of the kernel.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use millpond_alloc_core::{Backend, Error, Handle, Location, Paging, Region, Result, Stream};
use millpond_backend_cpu::Mapped;

const PAGE: u64 = 2 << 20;

thread_local!(static HEAP_CALLS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static GLOBAL: Counting = Counting;

/// The resident size belongs to the whole process, so the tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn resident_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("procfs");
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    kib.expect("a resident size").trim().parse::<u64>().expect("a number") >> 10
}

/// # Safety
/// As for `Paging::map`.
unsafe fn commit(cpu: &Mapped, at: Location<'_>, len: u64) -> Result<()> {
    let handle = cpu.create(len)?;
    // SAFETY: the caller's promise, and the handle is new.
    unsafe { cpu.map(at, handle).inspect_err(|_| cpu.destroy(handle)) }
}

/// # Safety
/// As for `Paging::unmap`.
unsafe fn decommit(cpu: &Mapped, at: Location<'_>, len: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { cpu.unmap(at, len).map(|()| cpu.destroy(Handle::new(0, len))) }
}

fn page_start(range: &Region, page: u64) -> *mut u8 {
    range.at(page * PAGE).host().expect("host memory").as_ptr()
}

#[test]
fn decommit_and_release_lower_the_resident_size() -> Result<()> {
    let (_turn, cpu) = (alone(), Mapped::new());
    let (plain, range) = (cpu.acquire(32 * PAGE, 64)?, cpu.reserve(1 << 34)?);
    let mut sizes = Vec::new();
    // SAFETY: only committed pages are touched.
    unsafe {
        commit(&cpu, range.at(0), 64 * PAGE)?;
        cpu.fill(range.at(0), 64 * PAGE, 1, Stream::DEFAULT)?;
        cpu.fill(plain.at(0), 32 * PAGE, 1, Stream::DEFAULT)?;
        sizes.push(resident_mib());
        decommit(&cpu, range.at(PAGE), 32 * PAGE)?;
        sizes.push(resident_mib());
        cpu.release(range);
        sizes.push(resident_mib());
        cpu.release(plain);
        sizes.push(resident_mib());
    }
    println!("resident MiB: {sizes:?}");
    assert!(sizes.windows(2).all(|pair| pair[0] >= pair[1] + 56), "64 MiB a step: {sizes:?}");
    Ok(())
}

#[test]
fn a_refused_commit_changes_nothing() -> Result<()> {
    let (_turn, cpu) = (alone(), Mapped::new().with_capacity(3 * PAGE));
    let range = cpu.reserve(8 * PAGE)?;
    // SAFETY: the range is ours, and none of it is committed twice.
    unsafe {
        commit(&cpu, range.at(0), 2 * PAGE)?;
        assert!(matches!(commit(&cpu, range.at(2 * PAGE), 2 * PAGE), Err(Error::DeviceFull(_))));
        for (offset, len) in [(1, PAGE), (4 * PAGE, 1), (8 * PAGE, PAGE), (4 * PAGE, 0)] {
            assert!(matches!(commit(&cpu, range.at(offset), len), Err(Error::Invalid(_))));
        }
        assert_eq!(cpu.free_bytes()?, Some(PAGE));
        decommit(&cpu, range.at(0), 2 * PAGE)?;
        cpu.release(range);
    }
    assert_eq!(cpu.free_bytes()?, Some(3 * PAGE));
    Ok(())
}

#[test]
fn any_mix_of_calls_keeps_live_pages_leaves_zeros_and_uses_no_heap() -> Result<()> {
    const PAGES: usize = 24;
    let (_turn, cpu) = (alone(), Mapped::new().with_capacity(PAGES as u64 * PAGE));
    let mut random = fastrand::Rng::with_seed(2);
    let heap_calls = HEAP_CALLS.get();
    let range = cpu.reserve(PAGES as u64 * PAGE)?;
    let at = |page: usize| range.at(page as u64 * PAGE);
    // The first byte of each page, which is zero for those not committed.
    let mut marks = [0_u8; PAGES];
    // SAFETY: the model says which pages are committed, and all of a range stays mapped.
    unsafe {
        for _ in 0..1500 {
            let count = random.usize(1..=3);
            let (from, to) = (random.usize(..=PAGES - count), random.usize(..=PAGES - count));
            let (full, empty) =
                (!marks[from..][..count].contains(&0), marks[to..][..count] == [0; 3][..count]);
            let len = count as u64 * PAGE;
            match (full, empty) {
                (true, true) => cpu.remap(at(from), at(to), len)?,
                (true, false) => decommit(&cpu, at(from), len)?,
                (false, true) => commit(&cpu, at(to), len)?,
                (false, false) => continue,
            }
            if full {
                marks[from..][..count].fill(0);
            }
            for page in (to..to + count).filter(|_| empty) {
                marks[page] = random.u8(1..);
                page_start(&range, page as u64).write(marks[page]);
            }
            assert_eq!(std::array::from_fn(|page| page_start(&range, page as u64).read()), marks);
            let free = marks.iter().filter(|&&mark| mark == 0).count() as u64;
            assert_eq!(cpu.free_bytes()?, Some(free * PAGE));
        }
        for page in (0..PAGES).filter(|&page| marks[page] != 0) {
            decommit(&cpu, at(page), PAGE)?;
        }
        cpu.release(range);
        cpu.release(cpu.acquire(64, 64)?);
        cpu.release(cpu.acquire(PAGE, 64)?);
    }
    assert_eq!(HEAP_CALLS.get(), heap_calls);
    Ok(())
}

#[test]
fn a_page_that_is_partly_locked_can_move_and_be_decommitted() -> Result<()> {
    let (_turn, cpu) = (alone(), Mapped::new());
    let range = cpu.reserve(4 * PAGE)?;
    // SAFETY: all of a range stays mapped.
    unsafe {
        commit(&cpu, range.at(0), 2 * PAGE)?;
        cpu.fill(range.at(0), 2 * PAGE, 1, Stream::DEFAULT)?;
        // A lock splits the page's mapping, which many kernels will then not move.
        if (0..2).any(|page| libc::mlock(page_start(&range, page).cast(), 1) != 0) {
            eprintln!("skipped: this process may not lock memory");
            return Ok(());
        }
        cpu.remap(range.at(0), range.at(3 * PAGE), PAGE)?;
        cpu.fill(range.at(3 * PAGE), PAGE, 2, Stream::DEFAULT)?;
        decommit(&cpu, range.at(PAGE), PAGE)?;
        assert_eq!([0, 1, 3].map(|page| page_start(&range, page).read()), [0, 0, 2]);
        cpu.release(range);
    }
    Ok(())
}

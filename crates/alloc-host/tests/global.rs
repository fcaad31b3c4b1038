//! `GlobalPool`'s choices, on instances of its own so that each test has its own stats.

use std::alloc::{GlobalAlloc, Layout, System};
use std::slice;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use millpond_alloc_core::{Error, Result};
use millpond_alloc_host::GlobalPool;
use millpond_alloc_pool::Pool;
use millpond_alloc_trace::{Recorder, Trace};

const MIB: usize = 1 << 20;

/// Bytes from one allocator, freed on drop.
struct Buffer<'a> {
    heap: &'a dyn GlobalAlloc,
    pointer: *mut u8,
    layout: Layout,
}

impl<'a> Buffer<'a> {
    fn zeroed(heap: &'a dyn GlobalAlloc, size: usize, align: usize) -> Option<Self> {
        let layout = Layout::from_size_align(size, align).expect("a layout");
        // SAFETY: no test asks for zero bytes.
        let pointer = unsafe { heap.alloc_zeroed(layout) };
        (!pointer.is_null()).then(|| Self { heap, pointer, layout })
    }

    fn new(heap: &'a dyn GlobalAlloc, size: usize) -> Self {
        Self::zeroed(heap, size, 8).expect("room")
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are ours, and `zeroed` and `resize` have set them all.
        unsafe { slice::from_raw_parts_mut(self.pointer, self.layout.size()) }
    }

    fn resize(&mut self, size: usize) -> bool {
        // SAFETY: the block is live and has this layout; only its new bytes are written.
        unsafe {
            let (pointer, old) = (self.heap.realloc(self.pointer, self.layout, size), self.layout);
            if pointer.is_null() {
                return false;
            }
            pointer.add(old.size().min(size)).write_bytes(0, size.saturating_sub(old.size()));
            self.pointer = pointer;
        }
        self.layout = Layout::from_size_align(size, self.layout.align()).expect("a layout");
        true
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the block is live and has this layout.
        unsafe { self.heap.dealloc(self.pointer, self.layout) };
    }
}

/// The system's allocator, with a count of its live bytes.
struct Counted<'a>(&'a AtomicIsize);

// SAFETY: every call goes unchanged to `System`.
unsafe impl GlobalAlloc for Counted<'_> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn the_threshold_divides_blocks_between_the_two_allocators() -> Result<()> {
    let small = AtomicIsize::new(0);
    let heap = GlobalPool::over(Counted(&small)).threshold(10_000);
    let mut buffer = Buffer::new(&heap, 9_999);
    assert_eq!((small.load(Relaxed), heap.stats()?.live), (9_999, 0));
    buffer.resize(10_000);
    assert_eq!((small.load(Relaxed), heap.stats()?.live), (0, 10_000));
    buffer.resize(9_999);
    assert_eq!((small.load(Relaxed), heap.stats()?.live), (9_999, 0));
    Ok(())
}

#[test]
fn a_large_block_goes_back_to_whichever_allocator_made_it() -> Result<()> {
    let small = AtomicIsize::new(0);
    let heap = GlobalPool::over(Counted(&small));
    let outer = Buffer::new(&heap, 2 * MIB);
    let inner = heap.with_pool(|_| {
        drop(outer);
        Buffer::new(&heap, MIB)
    })?;
    assert_eq!((small.load(Relaxed), heap.stats()?.live), (MIB as isize, 0));
    drop(inner);
    assert_eq!(small.load(Relaxed), 0);
    Ok(())
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn a_block_grows_in_place_unless_another_follows_it() {
    let heap = GlobalPool::new();
    let mut buffer = Buffer::new(&heap, MIB);
    buffer.bytes().fill(7);
    let start = buffer.pointer;
    buffer.resize(9 * MIB);
    assert_eq!(buffer.pointer, start);
    let _next = Buffer::new(&heap, 9 * MIB);
    buffer.resize(20 * MIB);
    assert_ne!(buffer.pointer, start);
    assert!(buffer.bytes()[..MIB] == vec![7; MIB]);
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn fresh_zeros_are_not_touched() {
    let heap = GlobalPool::new();
    let buffer = Buffer::new(&heap, 64 * MIB);
    let mut pages = vec![0u8; 64 * MIB / 4096];
    // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(buffer.pointer.cast(), 64 * MIB, pages.as_mut_ptr()) }, 0);
    assert!(pages.iter().all(|page| page & 1 == 0));
}

#[test]
fn shrinking_a_block_by_much_gives_its_bytes_back() -> Result<()> {
    let heap = GlobalPool::new();
    let mut buffer = Buffer::new(&heap, 8 * MIB);
    let start = buffer.pointer;
    buffer.resize(7 * MIB);
    assert_eq!(buffer.pointer, start);
    buffer.resize(MIB);
    assert_eq!(heap.stats()?.live, MIB as u64);
    Ok(())
}

#[test]
fn at_the_limit_growth_fails_and_loses_nothing_while_shrinking_succeeds() {
    let heap = GlobalPool::new().setup(|pool| pool.set_limit(Some(8 << 20)).map(|()| pool));
    let mut buffer = Buffer::new(&heap, 8 * MIB);
    buffer.bytes().fill(7);
    assert!(Buffer::zeroed(&heap, MIB, 8).is_none());
    assert!(!buffer.resize(9 * MIB));
    assert!(buffer.resize(MIB));
    assert!(buffer.bytes() == vec![7; MIB]);
}

#[test]
fn the_cache_is_bounded_and_trim_empties_it() -> Result<()> {
    let heap = GlobalPool::new();
    drop(Buffer::new(&heap, 8 * MIB));
    let total = millpond_backend_cpu::open()?.facts().total;
    assert_eq!(heap.stats()?.max_cached, Some(total / 4));
    assert_eq!(heap.trim()?, 8 << 20);
    assert_eq!(heap.stats()?.reserved, 0);
    Ok(())
}

#[test]
fn a_failed_setup_leaves_every_block_to_the_small_allocator() {
    let fails: fn(Pool) -> Result<Pool> = |_| Err(Error::Invalid("no luck".into()));
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose, again");
        }
    }
    for (setup, why) in [
        (fails, "no luck"),
        (|_| panic!("on purpose"), "panicked"),
        (|_| std::panic::panic_any(Bomb), "panicked"),
    ] {
        let small = AtomicIsize::new(0);
        let heap = GlobalPool::over(Counted(&small)).setup(setup);
        let mut buffer = Buffer::new(&heap, MIB);
        buffer.resize(2 * MIB);
        assert_eq!(small.load(Relaxed), 2 * MIB as isize);
        assert!(heap.stats().unwrap_err().to_string().contains(why));
    }
}

#[test]
fn a_recorder_sees_the_large_blocks() -> Result<()> {
    let heap = GlobalPool::new().setup(|pool| Ok(Pool::from_allocator(Recorder::to_ring(pool, 9))));
    drop([Buffer::new(&heap, MIB), Buffer::new(&heap, 100), Buffer::new(&heap, 2 * MIB)]);
    let trace: Option<Trace> = heap.with_pool(|pool| {
        (&**pool as &dyn std::any::Any).downcast_ref::<Recorder>()?.trace().ok()
    })?;
    assert_eq!(trace.map(|trace| trace.peak_live()), Some(3 << 20));
    Ok(())
}

#[test]
fn random_use_keeps_contents_zeros_and_alignment() -> Result<()> {
    let heap = GlobalPool::new().threshold(0);
    let mut random = fastrand::Rng::with_seed(8);
    let mut live: Vec<(Buffer<'_>, u8)> = Vec::new();
    for _ in 0..3000 {
        let bits = random.u32(8..21);
        let (size, mark) = (random.usize(1..1 << bits), random.u8(1..));
        let mut buffer = if live.len() < random.usize(1..40) {
            let mut buffer = Buffer::zeroed(&heap, size, 1 << random.u32(..23)).expect("room");
            assert!(buffer.bytes() == vec![0; size]);
            buffer
        } else {
            let (mut buffer, old_mark) = live.swap_remove(random.usize(..live.len()));
            let kept = size.min(buffer.layout.size());
            assert!(buffer.resize(size) && buffer.bytes()[..kept] == vec![old_mark; kept]);
            buffer
        };
        assert!(buffer.pointer.addr().is_multiple_of(buffer.layout.align()));
        buffer.bytes().copy_from_slice(&vec![mark; size]);
        if random.u8(..4) > 0 {
            live.push((buffer, mark));
        }
    }
    drop(live);
    assert_eq!(heap.stats()?.live, 0);
    heap.with_pool(|pool| pool.verify())?
}

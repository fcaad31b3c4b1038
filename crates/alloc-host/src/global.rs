//! The global allocator: large blocks from a pool, all else from another allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use millpond_alloc_core::internal::Bookkeeping;
use millpond_alloc_core::{Error, Result, Stats};
use millpond_alloc_pool::{Policy, Pool};

use crate::by_pointer::{ByPointer, Contents};
use crate::gate;
use crate::pages::Pages;

/// The largest size that kept page faults near their least under candle; see `benches/peers/host`.
const DEFAULT_THRESHOLD: usize = 128 << 10;

/// Above the size of the address table's nodes, so that freeing one never consults the table.
const MIN_THRESHOLD: usize = 4 << 10;

/// Under a cap on addresses, the pool keeps this fraction of them idle at most, and takes no larger block.
const ADDRESS_SHARE: u64 = 32;

/// How long other threads wait for the setup. It may itself be waiting for one of them.
const SETUP_WAIT: Duration = Duration::from_secs(1);

/// A `#[global_allocator]` that serves large blocks from a best-fit pool, on huge pages where
/// they will be filled. Small blocks, and the pool's own bookkeeping, go to the allocator `S`.
///
/// The pool is made at the first large request. It keeps idle pages up to a quarter of the
/// machine's memory, and has no limit until you set one.
///
/// ```
/// use millpond_alloc_host::GlobalPool;
///
/// #[global_allocator]
/// static HEAP: GlobalPool = GlobalPool::new().setup(|pool| {
///     pool.set_limit(Some(64 << 20))?;
///     Ok(pool)
/// });
///
/// fn main() {
///     assert!(Vec::<u8>::new().try_reserve(32 << 20).is_ok());
///     assert!(Vec::<u8>::new().try_reserve(65 << 20).is_err());
/// }
/// ```
pub struct GlobalPool<S = System> {
    small: S,
    threshold: usize,
    setup: fn(Pool) -> Result<Pool>,
    setup_began: OnceLock<Instant>,
    large: OnceLock<Result<ByPointer, String>>,
    room: OnceLock<Room>,
}

/// What the process may have. The system is the judge of a block that is larger than memory, and under
/// a cap on addresses it can resize one without needing room for two, and gives each back by itself.
struct Room {
    memory: u64,
    addresses: Option<u64>,
}

impl Room {
    fn suits(&self, pool: &Pool, size: u64, contents: Contents) -> bool {
        // The system counts only what a block gains when it doubles.
        let new = if let Contents::Moved = contents { size / 2 } else { size };
        let is_modest = |cap| size <= cap / ADDRESS_SHARE && pool.stats().live <= cap / 8;
        new <= self.memory && self.addresses.is_none_or(is_modest)
    }
}

impl GlobalPool {
    /// Leaves small blocks to the system's allocator.
    pub const fn new() -> Self {
        Self::over(System)
    }
}

impl Default for GlobalPool {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> GlobalPool<S> {
    /// Leaves small blocks to `small`, such as mimalloc.
    pub const fn over(small: S) -> Self {
        Self {
            small,
            threshold: DEFAULT_THRESHOLD,
            setup: Ok,
            setup_began: OnceLock::new(),
            large: OnceLock::new(),
            room: OnceLock::new(),
        }
    }

    /// Sets the size from which a block is large. It is 128 KiB by default, and at least 4 KiB.
    #[must_use]
    pub const fn threshold(mut self, bytes: usize) -> Self {
        self.threshold = if bytes < MIN_THRESHOLD { MIN_THRESHOLD } else { bytes };
        self
    }

    /// Passes the new pool through `setup`, which may set its caps, or wrap it in a recorder or
    /// another adaptor.
    ///
    /// If `setup` fails or panics, the reason is printed once, and `S` serves every block.
    /// Other threads wait for it for a second at most, and then `S` serves them until it is done.
    #[must_use]
    pub const fn setup(mut self, setup: fn(Pool) -> Result<Pool>) -> Self {
        self.setup = setup;
        self
    }

    /// The stats of the large blocks. This fails only if the pool could not be made.
    pub fn stats(&self) -> Result<Stats> {
        self.with_pool(|pool| pool.stats())
    }

    /// Gives the pool's idle memory back to the system, and returns how many bytes that was.
    pub fn trim(&self) -> Result<u64> {
        self.with_pool(|pool| pool.trim())?
    }

    /// Lends out the pool, to set a cap, mark a step or take a snapshot.
    ///
    /// Meanwhile `S` serves all of this thread's requests, so an adaptor of your own may allocate
    /// under its lock. This fails if the pool could not be made, or is still being set up.
    pub fn with_pool<R>(&self, use_pool: impl FnOnce(&Pool) -> R) -> Result<R> {
        let large = self.large().map_err(|why| Error::Invalid(why.into()))?;
        let _mark = Bookkeeping::begin();
        Ok(use_pool(&large.pool))
    }

    fn large(&self) -> Result<&ByPointer, &str> {
        let made = self.large.get().or_else(|| self.start());
        made.ok_or("the global pool is still being set up")?.as_ref().map_err(String::as_str)
    }

    /// Runs the setup, or waits for the thread that does.
    #[cold]
    fn start(&self) -> Option<&Result<ByPointer, String>> {
        let mut first = false;
        let began = guarded(|| {
            *self.setup_began.get_or_init(|| {
                first = true;
                Instant::now()
            })
        });
        if first {
            self.set_up();
        }
        // The setup's own calls are marked, and must not wait for it.
        while self.large.get().is_none() && !Bookkeeping::is_on() && began.elapsed() < SETUP_WAIT {
            thread::sleep(Duration::from_micros(50));
        }
        self.large.get()
    }

    fn set_up(&self) {
        let (_mark, setup) = (Bookkeeping::begin(), self.setup);
        let make = || {
            let (pool, room) = default_pool()?;
            self.room.get_or_init(|| room);
            ByPointer::new(gate::around(setup(gate::around(pool))?))
        };
        // What was thrown is leaked: its own drop could panic, and unwind out of `alloc`.
        let made = panic::catch_unwind(AssertUnwindSafe(make))
            .map_err(std::mem::forget)
            .unwrap_or_else(|()| Err(Error::Invalid("its setup panicked".into())))
            .map_err(|why| format!("the global pool is off: {why}"));
        // Printed only afterwards, since whoever has locked stderr may be waiting for the pool.
        if let Err(why) = guarded(|| self.large.get_or_init(|| made)) {
            let _ = writeln!(io::stderr(), "millpond: {why}");
        }
    }

    /// Takes a block from the pool, or null if its limit forbids that. `None` leaves the request to `S`.
    #[inline]
    fn take(&self, layout: Layout, contents: Contents) -> Option<*mut u8> {
        if self.is_for_pool(layout.size()) { self.take_large(layout, contents) } else { None }
    }

    #[inline]
    fn is_for_pool(&self, size: usize) -> bool {
        size >= self.threshold && !gate::is_inside() && !Bookkeeping::is_on()
    }

    #[inline(never)]
    fn take_large(&self, layout: Layout, contents: Contents) -> Option<*mut u8> {
        let large = self.large().ok()?;
        guarded(|| {
            let size = layout.size() as u64;
            if self.room.get().is_some_and(|room| !room.suits(&large.pool, size, contents))
                && large.pool.stats().limit.is_none()
            {
                return None;
            }
            match large.allocate(layout, contents) {
                Ok(pointer) => Some(pointer.as_ptr()),
                // Only the user's own bounds are a reason to fail what `S` might serve.
                Err(why) => {
                    let is_bounded =
                        matches!(why, Error::Frozen) || large.pool.stats().limit.is_some();
                    is_bounded.then_some(ptr::null_mut())
                }
            }
        })
    }

    /// Whether the pool may be asked now, and has a limit.
    fn is_bounded(&self) -> bool {
        let large = self.possible_owner(usize::MAX).filter(|_| self.is_for_pool(usize::MAX));
        large.is_some_and(|large| guarded(|| large.pool.stats().limit.is_some()))
    }

    /// Asks `S`, and asks again if the pool has idle memory to make room with.
    #[inline]
    fn ask_small(&self, ask: impl Fn(&S) -> *mut u8) -> *mut u8 {
        let first = ask(&self.small);
        if first.is_null() && self.make_room() { ask(&self.small) } else { first }
    }

    #[cold]
    fn make_room(&self) -> bool {
        let large = self.possible_owner(usize::MAX).filter(|_| self.is_for_pool(usize::MAX));
        large.is_some_and(|large| guarded(|| large.pool.trim().is_ok_and(|bytes| bytes > 0)))
    }

    /// The pool, if a block of `size` bytes may be in it. Size alone cannot tell that it is, since
    /// `S` serves large requests during the setup, and for the pool's bookkeeping.
    #[inline]
    fn possible_owner(&self, size: usize) -> Option<&ByPointer> {
        if size < self.threshold { None } else { self.large.get()?.as_ref().ok() }
    }
}

fn default_pool() -> Result<(Pool, Room)> {
    let memory = millpond_backend_cpu::open()?.facts().total;
    let addresses = Pages::address_limit();
    let share = addresses.map_or(u64::MAX, |cap| cap / ADDRESS_SHARE);
    let max_cached = if memory == u64::MAX { 1 << 30 } else { memory / 4 };
    let builder = Pool::builder(Arc::new(Pages::for_heap())).policy(Policy::BestFit);
    Ok((builder.max_cached(max_cached.min(share)).build()?, Room { memory, addresses }))
}

/// Works inside the gate. A global allocator must not unwind, so a panic ends the process.
#[inline(never)]
fn guarded<R>(work: impl FnOnce() -> R) -> R {
    let _inside = gate::enter();
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| process::abort())
}

// SAFETY: each block comes from the pool, which keeps the promises of `Allocator`, or from `S`, and
// the table says which. A pool block's layout never falls below the threshold, so smaller ones
// need no look-up. Nothing here unwinds.
unsafe impl<S: GlobalAlloc> GlobalAlloc for GlobalPool<S> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        let small = || self.ask_small(|small| unsafe { small.alloc(layout) });
        self.take(layout, Contents::Any).unwrap_or_else(small)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        let small = || self.ask_small(|small| unsafe { small.alloc_zeroed(layout) });
        self.take(layout, Contents::Zeros).unwrap_or_else(small)
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let large = self.possible_owner(layout.size());
        if !large.is_some_and(|large| guarded(|| large.free(pointer))) {
            // SAFETY: the block is ours and not the pool's, so `S` made it, with this layout.
            unsafe { self.small.dealloc(pointer, layout) };
        }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` is not zero, and makes a valid layout.
        let new = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        let kept = layout.size().min(size);
        let large = self.possible_owner(layout.size());
        let resized =
            large.and_then(|large| Some((large, guarded(|| large.resize(pointer, size))?)));
        let Some((large, suits)) = resized else {
            // SAFETY: the block is ours and not the pool's, so `S` made it, with this layout.
            return unsafe {
                // One that `S` serves though it is large stays there, where it may move with no copy.
                let is_new = layout.size() < self.threshold || self.is_bounded();
                match is_new.then(|| self.take(new, Contents::Moved)).flatten() {
                    None => self.ask_small(|small| small.realloc(pointer, layout, size)),
                    Some(moved) if moved.is_null() => moved,
                    Some(moved) => {
                        ptr::copy_nonoverlapping(pointer, moved, kept);
                        self.small.dealloc(pointer, layout);
                        moved
                    }
                }
            };
        };
        let may_stay = size >= self.threshold;
        // SAFETY: both blocks are live and ours. The old one's bytes past `kept` are given up.
        unsafe {
            if !(suits && may_stay) {
                let small = || self.ask_small(|small| small.alloc(new));
                let moved = self.take(new, Contents::Moved).unwrap_or_else(small);
                if !moved.is_null() && guarded(|| large.relocate(pointer, moved, kept)) {
                    return moved;
                } else if !may_stay || size > layout.size() {
                    return ptr::null_mut();
                }
            }
            // At the limit, too, a block that shrinks had better stay too large than fail.
            if size < layout.size() {
                guarded(|| large.cut(pointer, size));
            }
        }
        pointer
    }
}

/// Leaves the pool out: printing it would allocate under its lock.
impl<S> fmt::Debug for GlobalPool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GlobalPool").field("threshold", &self.threshold).finish_non_exhaustive()
    }
}

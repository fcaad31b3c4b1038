//! Regions and blocks that clean up after a failed check, and ways to see what they hold.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::thread;

use super::report::{Checked, Stop, skip};
use crate::{
    Allocator, Backend, Block, Location, MemoryKind, Region, Request, Result, SpanMut, Stats,
    Stream,
};

pub(super) const MIB: u64 = 1 << 20;

/// Bytes that are never zero, differ by seed, and show a shift by any distance.
pub(super) fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut state = seed;
    let mut bytes: Vec<u8> = (0..len.min(4099)).map(|_| next(&mut state) as u8 | 1).collect();
    while (bytes.len() as u64) < len {
        bytes.extend_from_within(..bytes.len().min(len as usize - bytes.len()));
    }
    bytes
}

/// The next number of a seeded sequence.
pub(super) fn next(state: &mut u64) -> u64 {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    *state >> 33
}

pub(super) fn holds_bytes(backend: &dyn Backend) -> bool {
    backend.facts().kind != MemoryKind::Null
}

pub(super) fn needs_bytes(backend: &dyn Backend) -> Checked {
    if holds_bytes(backend) { Ok(()) } else { skip("the device holds no memory") }
}

fn same(backend: &dyn Backend, found: &[u8], wanted: &[u8], what: &str) -> Checked {
    if holds_bytes(backend) && found != wanted {
        let at = found.iter().zip(wanted).position(|(a, b)| a != b).unwrap_or(0);
        let (found, wanted) = (found[at], wanted[at]);
        return Err(Stop::Failed(format!("{what}: byte {at} is {found:#x}, not {wanted:#x}")));
    }
    Ok(())
}

pub(super) fn aligned(at: Location<'_>, align: u64) -> Checked {
    let host = at.host().map(|host| host.addr().get() as u64);
    for address in at.address().into_iter().chain(host) {
        ensure!(address.is_multiple_of(align), "{address:#x} is not aligned to {align}");
    }
    Ok(())
}

/// Fails if two of these runs of bytes overlap, in a region or in addresses.
pub(super) fn disjoint<'a>(runs: impl Iterator<Item = (Location<'a>, u64)>) -> Checked {
    let mut keyed = Vec::new();
    for (at, len) in runs {
        keyed.push((Some(at.region.id()), at.offset, len));
        keyed.extend(at.address().map(|address| (None, address, len)));
    }
    keyed.sort_unstable();
    for (&(space, start, len), &(next_space, next, _)) in keyed.iter().zip(keyed.iter().skip(1)) {
        ensure!(
            space != next_space || len <= next - start,
            "{len} at {start:#x} overlap {next:#x}"
        );
    }
    Ok(())
}

/// The stats, once they are seen to add up.
pub(super) fn balanced(allocator: &dyn Allocator) -> Checked<Stats> {
    allocator.verify()?;
    let s = allocator.stats();
    let sum: u128 = [s.live, s.padding, s.pending, s.held, s.cached].map(u128::from).iter().sum();
    ensure!(sum == u128::from(s.reserved), "the stats do not add up: {s:?}");
    ensure!(s.peak_reserved >= s.reserved, "the peak is below the present: {s:?}");
    Ok(s)
}

/// Runs `work` on four threads at once.
pub(super) fn on_threads(work: impl Fn(u64) -> Checked + Sync) -> Checked {
    thread::scope(|scope| {
        let work = &work;
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed)));
        let ends = threads.map(|t| t.join().unwrap_or_else(|panic| Err(Stop::panicked(&*panic))));
        ends.into_iter().collect()
    })
}

/// A stream that is finished and closed when dropped.
pub(super) struct OpenStream<'a>(&'a dyn Backend, pub(super) Stream);

impl<'a> OpenStream<'a> {
    pub(super) fn new(backend: &'a dyn Backend) -> Result<Self> {
        Ok(Self(backend, backend.create_stream()?))
    }
}

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        if self.1 != Stream::DEFAULT {
            let _ = self.0.synchronize(self.1);
            self.0.close_stream(self.1);
        }
    }
}

/// A region that is released when dropped. Any [`OpenStream`] that uses it must be dropped first.
pub(super) struct OwnedRegion<'a> {
    backend: &'a dyn Backend,
    region: ManuallyDrop<Region>,
}

impl<'a> OwnedRegion<'a> {
    pub(super) fn new(backend: &'a dyn Backend, region: Region) -> Self {
        Self { backend, region: ManuallyDrop::new(region) }
    }

    /// Takes at least `size` bytes.
    pub(super) fn acquire(backend: &'a dyn Backend, size: u64, align: u64) -> Checked<Self> {
        let size = backend.facts().padded(size)?;
        let region = Self::new(backend, backend.acquire(size, align)?);
        ensure!(region.size() == size, "asked for {size} bytes, and got {:?}", *region);
        Ok(region)
    }

    /// # Safety
    /// The bytes are backed, and other streams are ordered around the default one.
    pub(super) unsafe fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.backend.write(self.at(offset), bytes, Stream::DEFAULT) }
    }

    /// # Safety
    /// As for [`write`](Self::write), and the bytes are initialised.
    pub(super) unsafe fn holds(&self, offset: u64, wanted: &[u8], what: &str) -> Checked {
        // SAFETY: the caller's promise.
        unsafe { holds(self.backend, self.at(offset), wanted, what) }
    }
}

/// # Safety
/// The bytes are backed and initialised, and other streams are ordered around the default one.
pub(super) unsafe fn holds(
    backend: &dyn Backend,
    at: Location<'_>,
    wanted: &[u8],
    what: &str,
) -> Checked {
    let mut found = vec![0xEE; wanted.len()];
    // SAFETY: the caller's promise.
    unsafe { backend.read(at, &mut found, Stream::DEFAULT) }?;
    same(backend, &found, wanted, what)
}

impl Deref for OwnedRegion<'_> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

impl Drop for OwnedRegion<'_> {
    fn drop(&mut self) {
        if self.backend.synchronize(Stream::DEFAULT).is_ok() {
            // SAFETY: it is this back end's, its work has finished, and it is taken only here.
            unsafe { self.backend.release(ManuallyDrop::take(&mut self.region)) };
        }
    }
}

/// A block that is freed when dropped, and remembers what was written to it.
pub(super) struct OwnedBlock<'a> {
    allocator: &'a dyn Allocator,
    block: Block,
    /// The seed and length of its pattern.
    stamp: (u64, u64),
}

impl<'a> OwnedBlock<'a> {
    /// Checks that `block`, from `allocator`, is what `request` asked for.
    pub(super) fn new(
        allocator: &'a dyn Allocator,
        block: Block,
        request: &Request,
    ) -> Checked<Self> {
        let block = Self { allocator, block, stamp: (0, 0) };
        let (size, facts) = (request.size, allocator.backend().facts());
        let as_asked = block.size() == size && block.stream() == request.stream;
        ensure!(as_asked, "{request:?} gave {:?}", *block);
        ensure!(size == 0 || block.location().is_some(), "{:?} lies in no region", *block);
        if let Some(at) = block.location() {
            let inside = at.offset.checked_add(size).is_some_and(|end| end <= at.region.size());
            ensure!(inside, "{:?} does not lie in {:?}", *block, at.region);
            let align = request.align.max(facts.alignment);
            let step = if at.address().is_some() { facts.alignment } else { align };
            ensure!(at.offset.is_multiple_of(step), "{:?} is not aligned to {step}", *block);
            aligned(at, align)?;
        }
        Ok(block)
    }

    pub(super) fn take(allocator: &'a dyn Allocator, request: &Request) -> Checked<Self> {
        Self::new(allocator, allocator.allocate(request)?, request)
    }

    pub(super) fn of_size(allocator: &'a dyn Allocator, size: u64) -> Checked<Self> {
        Self::take(allocator, &Request::new(size))
    }

    pub(super) fn span(&mut self) -> SpanMut<'_> {
        // SAFETY: the allocator made it, it is borrowed exclusively, and only bytes that were
        // written or zeroed are read.
        unsafe { SpanMut::new(self.allocator, &self.block) }
    }

    pub(super) fn stamp(&mut self, seed: u64) -> Result<()> {
        let len = self.size();
        self.stamp = (seed, len);
        self.span().write(&pattern(seed, len))
    }

    pub(super) fn keeps_stamp(&mut self) -> Checked {
        self.starts_with(&pattern(self.stamp.0, self.stamp.1), "a live block changed")
    }

    pub(super) fn starts_with(&mut self, wanted: &[u8], what: &str) -> Checked {
        let mut found = vec![0xEE; wanted.len()];
        self.span().slice(0, wanted.len() as u64)?.read(&mut found)?;
        same(&**self.allocator.backend(), &found, wanted, what)
    }

    pub(super) fn run(&self) -> Option<(Location<'_>, u64)> {
        Some((self.location()?, self.size()))
    }

    pub(super) fn leave(&mut self) -> Block {
        std::mem::replace(&mut self.block, Block::empty(1, Stream::DEFAULT))
    }
}

impl Deref for OwnedBlock<'_> {
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.block
    }
}

impl DerefMut for OwnedBlock<'_> {
    fn deref_mut(&mut self) -> &mut Block {
        &mut self.block
    }
}

impl Drop for OwnedBlock<'_> {
    fn drop(&mut self) {
        // A refusal shows in the stats.
        let _ = self.allocator.deallocate(self.leave());
    }
}

//! A back end written outside the library: a card with 256 MiB, which the host cannot address.
//!
//! Its "driver" is a vector for each region. Every pool works on it, and the conformance suite
//! checks both.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use millpond_alloc_core::conformance::{check_allocator, check_backend};
use millpond_alloc_core::{
    AllocGuard, Backend, Error, Facts, Location, MemoryKind, Region, Request, Result, Reuse, Stream,
};
use millpond_alloc_pool::{Policy, Pool};

/// The driver's handle to one allocation.
type Buffer = Mutex<Vec<u8>>;

#[derive(Debug)]
struct Card {
    facts: Facts,
    free: AtomicU64,
}

impl Card {
    fn open() -> Arc<Self> {
        let mut facts = Facts::new("card", MemoryKind::Device, 256);
        facts.total = 256 << 20;
        facts.max_region = 128 << 20;
        // Every call finishes before it returns, so the default fences will do.
        facts.reuse = Reuse::Immediate;
        Arc::new(Self { free: AtomicU64::new(facts.total), facts })
    }
}

/// Runs `work` on `len` bytes at `at`.
///
/// # Safety
/// The caller may touch those bytes.
unsafe fn with_bytes(at: Location<'_>, len: usize, work: impl FnOnce(&mut [u8])) -> Result<()> {
    // SAFETY: only the caller's bytes are touched, and the handle is left as it is.
    let buffer = unsafe { at.region.native::<Buffer>() };
    let buffer = buffer.ok_or_else(|| Error::Invalid("the region is not this card's".into()))?;
    let range: Range<usize> = at.offset as usize..at.offset as usize + len;
    work(&mut buffer.lock().unwrap_or_else(PoisonError::into_inner)[range]);
    Ok(())
}

// SAFETY: each region is a vector of its own, with no address to align, and no work is queued.
unsafe impl Backend for Card {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(Some(self.free.load(Relaxed)))
    }

    fn acquire(&self, size: u64, _align: u64) -> Result<Region> {
        if size > self.facts.max_region {
            return Err(self.facts.too_large(size));
        }
        // `DeviceFull` tells a pool to make room and try again.
        let taken = self.free.try_update(Relaxed, Relaxed, |free| free.checked_sub(size));
        taken.map_err(|_| Error::DeviceFull(size))?;
        Ok(Region::new(size, Buffer::new(vec![0; size as usize])))
    }

    unsafe fn release(&self, region: Region) {
        self.free.fetch_add(region.size(), Relaxed);
    }

    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], _: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { with_bytes(from, into.len(), |bytes| into.copy_from_slice(bytes)) }
    }

    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], _: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { with_bytes(to, bytes.len(), |target| target.copy_from_slice(bytes)) }
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        let mut staging = vec![0; len as usize];
        // SAFETY: the caller's promise.
        unsafe { self.read(from, &mut staging, on).and_then(|()| self.write(to, &staging, on)) }
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, _: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { with_bytes(to, len as usize, |target| target.fill(byte)) }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let card = Card::open();
    println!("the back end: {}", check_backend(&card)?);
    for policy in Policy::all() {
        let report = check_allocator(|| Pool::builder(&card).policy(policy).build())?;
        println!("{policy}: {report}");
    }
    assert_eq!(card.free_bytes()?, Some(card.facts.total), "every region came back");

    let pool = Pool::builder(&card).build()?;
    let _weights = AllocGuard::zeroed(&pool, &Request::new(1 << 20).label("weights"))?;
    println!("{}", pool.stats());
    Ok(())
}

#[test]
fn the_card_and_every_pool_on_it_conform() -> Result<(), Box<dyn std::error::Error>> {
    main()
}

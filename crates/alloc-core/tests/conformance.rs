//! The suite passes what is sound, and names the fault in what is not.

use std::sync::{Arc, Mutex};

use millpond_alloc_core::conformance::{Report, check_allocator, check_backend};
use millpond_alloc_core::{
    Allocator, Backend, Block, Direct, Facts, Fence, ForeignBlock, Location, NullDevice, Region,
    Request, Result, Reuse, Stats, Stream,
};
use millpond_backend_cpu::Heap;

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[test]
fn the_null_devices_and_direct_conform() -> Outcome {
    let null = NullDevice::builder;
    let fenced = null().fixed().manual_fences().reuse(Reuse::AfterFence);
    for builder in [null(), null().fixed(), null().manual_fences(), fenced] {
        let device = builder.capacity(64 << 20).build()?;
        println!("{}", check_backend(&device)?);
        println!("{}", check_allocator(|| Ok(Direct::new(&device)))?);
        assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
    }
    Ok(())
}

#[test]
fn skips_come_with_their_reasons() -> Outcome {
    let report = check_backend(NullDevice::builder().fixed().build()?)?.to_string();
    assert!(report.contains("skipped moving pages: the device has no paging"), "{report}");
    assert!(report.contains("skipped fills: the device holds no memory"), "{report}");
    Ok(())
}

fn assert_fails(outcome: Result<Report, Report>, check: &str) {
    let report = outcome.expect_err(check);
    assert!(report.failed().any(|(name, _)| name == check), "{check} should fail:\n{report}");
}

/// Each fault is named for the check that must find it.
#[derive(Debug)]
struct BrokenBackend {
    heap: Heap,
    facts: Facts,
    fault: &'static str,
}

// SAFETY: it is not sound, but its faults stay inside memory that the suite owns.
unsafe impl Backend for BrokenBackend {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn acquire(&self, size: u64, align: u64) -> Result<Region> {
        assert!(self.fault != "too large" || size <= self.facts.max_region, "a panic");
        let region = self.heap.acquire(size, align)?;
        // SAFETY: the region is new.
        unsafe { self.heap.fill(region.at(0), size, 0x55, Stream::DEFAULT) }?;
        Ok(match self.fault {
            "alignment" => region.with_address(8),
            "no overlap" => region.with_address(1 << 30),
            _ => region,
        })
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise.
        unsafe { self.heap.release(region) }
    }

    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        let len = if self.fault == "fills" { len.next_multiple_of(4) } else { len };
        // SAFETY: the suite's odd fills end well inside their region.
        unsafe { self.heap.fill(to, len, byte, stream) }
    }

    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        on: Stream,
    ) -> Result<()> {
        if self.fault == "copies" && from.region.id() == to.region.id() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.heap.copy(from, to, len, on) }
    }

    fn record(&self, stream: Stream) -> Result<Option<Fence>> {
        Ok((self.fault == "fences").then_some(Fence::new(stream, 1)))
    }

    fn poll(&self, _: Fence) -> Result<bool> {
        Ok(false)
    }
}

#[test]
fn broken_back_ends_are_caught() -> Outcome {
    let broken = |fault| {
        let heap = Heap::aligned();
        let mut facts = heap.facts().clone();
        facts.fresh_is_zero = fault == "fresh regions are zero";
        facts.reuse = Reuse::SameStream;
        check_backend(Arc::new(BrokenBackend { heap, facts, fault }))
    };
    broken("none")?;
    let zero = "fresh regions are zero";
    for fault in ["alignment", "too large", "no overlap", "fills", "copies", "fences", zero] {
        assert_fails(broken(fault), fault);
    }
    Ok(())
}

#[derive(Debug)]
struct BrokenAllocator {
    inner: Arc<Direct>,
    fault: &'static str,
    /// A freed block, handed out again with no thought for its streams.
    cache: Mutex<Option<Block>>,
}

// SAFETY: as for `BrokenBackend`.
unsafe impl Allocator for BrokenAllocator {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.inner.backend()
    }

    fn upstream(&self) -> Option<&dyn Allocator> {
        Some(&*self.inner)
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        let fits = |b: &mut Block| (b.size(), b.stream()) == (request.size, request.stream);
        if let Some(block) = self.cache.lock().expect("no panic").take_if(fits) {
            return Ok(block);
        }
        let align = if self.fault.ends_with("alignment") { 1 } else { request.align };
        self.inner.allocate(&request.clone().align(align))
    }

    fn allocate_zeroed(&self, request: &Request) -> Result<Block> {
        let block = self.inner.allocate_zeroed(request)?;
        if let Some(at) = block.location().filter(|_| self.fault == "zeroed reuse") {
            // SAFETY: the last byte of a new block.
            unsafe { self.backend().fill(at.region.at(block.size() - 1), 1, 1, block.stream()) }?;
        }
        Ok(block)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        match self.fault {
            "foreign blocks" => self.inner.deallocate(block).or(Ok(())),
            "streams" => {
                let old = self.cache.lock().expect("no panic").replace(block);
                old.map_or(Ok(()), |old| self.inner.deallocate(old))
            }
            _ => self.inner.deallocate(block),
        }
    }

    fn stats(&self) -> Stats {
        let mut stats = self.inner.stats();
        stats.padding *= u64::from(self.fault != "stats");
        stats
    }

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        if self.fault == "capture" { Ok(()) } else { self.inner.mark_used(block, stream) }
    }

    fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.inner.set_limit(limit.filter(|_| self.fault != "limit"))
    }

    fn trim(&self) -> Result<u64> {
        Ok(self.inner.trim()? + u64::from(self.fault == "trim"))
    }

    fn freeze(&self) -> Result<()> {
        if self.fault == "freeze" { Ok(()) } else { self.inner.freeze() }
    }

    fn reset(&self) -> Result<()> {
        if self.fault == "reset" { Ok(()) } else { self.inner.reset() }
    }
}

#[test]
fn broken_allocators_are_caught() -> Outcome {
    let broken = |fault| {
        check_allocator(|| {
            let inner = match fault {
                "zeroed reuse" => Direct::new(Arc::new(Heap::aligned())),
                _ => Direct::new(NullDevice::builder().manual_fences().build()?),
            };
            Ok(Arc::new(BrokenAllocator { inner, fault, cache: Mutex::default() }))
        })
    };
    broken("none")?;
    let blocks =
        ["alignment", "bad alignment", "zeroed reuse", "foreign blocks", "streams", "stats"];
    for fault in blocks.into_iter().chain(["capture", "limit", "trim", "freeze", "reset"]) {
        assert_fails(broken(fault), fault);
    }
    Ok(())
}

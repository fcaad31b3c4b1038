//! Replays: what is measured, what is left behind, and that the check catches a faulty allocator.
#![cfg(test)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use millpond_alloc_core::internal::PageTable;
use millpond_alloc_core::{
    Allocator, Backend, Block, Direct, Error, Facts, ForeignBlock, MemoryKind, NullDevice, Owner,
    Region, Request, Result, Reuse, Stats, Stream, ToBackend,
};
use millpond_alloc_trace::{Meter, Replay, Trace};

fn trace(rows: &str) -> Trace {
    Trace::read(format!("op,id,size,stream\n{rows}").as_bytes(), "t.csv").unwrap()
}

fn null() -> Arc<NullDevice> {
    NullDevice::builder().manual_fences().build().unwrap()
}

#[test]
fn steady_figures_cover_the_last_quarter_of_the_steps() {
    let step = |size: u64| format!("alloc,1,{size},0\nfree,1,,\nstep,,,\n");
    let trace = trace(&[4096, 8192, 2048, 1024].map(step).concat());
    let allocator = Direct::new(Meter::new(NullDevice::builder().build().unwrap()));
    let report = Replay::new(&trace).run(&*allocator).unwrap();
    let figures =
        [report.whole, report.steady].map(|f| (f.events, f.peak_reserved, f.device_calls));
    assert_eq!(figures, [(8, 8192, 8), (2, 1024, 2)]);
    let by_kind = [report.whole, report.steady].map(|f| (f.steps, f.calls.mallocs, f.calls.frees));
    assert_eq!(by_kind, [(4, 4, 4), (1, 1, 1)]);
}

#[test]
fn waits_are_counted_apart_from_the_calls_for_memory() {
    // With no pool, each free waits for its stream, if that is busy.
    let trace = trace("alloc,1,1024,0\nfree,1,,\nalloc,2,1024,0\nfree,2,,\n");
    let figures = [null(), NullDevice::builder().build().unwrap()].map(|device| {
        let whole = Replay::new(&trace).run(&*Direct::new(Meter::new(device))).unwrap().whole;
        (whole.calls.waits, whole.device_calls)
    });
    assert_eq!(figures, [(2, 4), (0, 4)]);
}

#[test]
fn a_failed_replay_names_its_event_and_leaves_the_allocator_as_it_was() {
    let trace = trace("limit,,1024,\n\nalloc,1,512,0\nstep,,,\nuse,1,,3\nfail,,1024,3\n");
    let allocator = Direct::new(Meter::new(null()));
    let error = Replay::new(&trace).run(&*allocator).unwrap_err();
    assert!(error.does_not_fit());
    assert_eq!((error.event, error.line), (Some(3), Some(7)));
    assert_eq!((allocator.stats().live, allocator.stats().limit), (0, None));
    Replay::new(&trace).limit(2048).run(&*allocator).unwrap();
}

#[test]
fn progress_runs_to_its_total() {
    let mut last = (0, 0);
    let allocator = Direct::new(Meter::new(null()));
    let trace = trace("alloc,1,8,0\nstep,,,\n");
    Replay::new(&trace).on_progress(|done, total| last = (done, total)).run(&*allocator).unwrap();
    assert_eq!(last, (10, 10));
}

#[test]
fn an_allocator_with_no_meter_is_refused() {
    let error = Replay::new(&trace("")).run(&*Direct::new(null())).unwrap_err();
    assert!(error.to_string().contains("Meter"), "{error}");
}

/// Host memory out of vectors.
#[derive(Debug)]
struct Heap(Facts);

// SAFETY: each region owns a vector of its size; alignment is 1, and tests ask for no more.
unsafe impl Backend for Heap {
    fn facts(&self) -> &Facts {
        &self.0
    }

    fn acquire(&self, size: u64, _: u64) -> Result<Region> {
        let mut bytes = vec![0u8; size as usize];
        let host = NonNull::new(bytes.as_mut_ptr()).unwrap();
        Ok(Region::new(size, bytes).with_host(host))
    }

    unsafe fn release(&self, _: Region) {}
}

/// Puts blocks `stride` bytes apart, however large they are.
#[derive(Debug)]
struct Careless {
    backend: Arc<dyn Backend>,
    region: Arc<Region>,
    stride: u64,
    next: AtomicU64,
}

// SAFETY: blocks overlap on purpose, but lie in the region and are only touched by raw copies.
unsafe impl Allocator for Careless {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        let at = self.region.at(self.next.fetch_add(self.stride, Ordering::Relaxed));
        // SAFETY: as above; the region outlives the replay.
        Ok(unsafe { Block::new(at, request.size, request.stream, Owner::unique(), 0) })
    }

    fn deallocate(&self, _: Block) -> Result<(), ForeignBlock> {
        Ok(())
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }
}

#[test]
fn the_check_catches_blocks_that_share_one_byte() {
    let heap = Arc::new(Heap(Facts::new("heap", MemoryKind::Host, 1))).to_backend();
    for (device, finding) in [(heap, "1 was overwritten"), (null().to_backend(), "2 overlaps")] {
        let check = |size: u64| {
            let backend = Meter::new(&device).to_backend();
            let region = Arc::new(backend.acquire(1 << 16, 1).unwrap());
            let trace = trace(&format!("alloc,1,{size},0\nalloc,2,11,0\n"));
            let allocator = Careless { backend, region, stride: 256, next: 0.into() };
            Replay::new(&trace).check(true).run(&allocator)
        };
        check(256).unwrap();
        let cause = check(257).unwrap_err().cause;
        assert!(matches!(&cause, Error::Corrupt(what) if what.contains(finding)), "{cause}");
    }
}

#[test]
fn the_check_catches_blocks_that_share_a_byte_at_different_addresses() {
    const PAGE: u64 = 2 << 20;
    let check = |rows: String| {
        let backend = Meter::new(null()).to_backend();
        let mut table = PageTable::new(backend.clone(), Arc::default());
        let region = table.reserve(4 * PAGE).unwrap();
        // Behind the four pages are the handles A, B, C and B again.
        // SAFETY: each call maps whole pages of the range that were not mapped.
        unsafe {
            table.commit(&region, 0, 3 * PAGE, PAGE).unwrap();
            table.alias([(&region, PAGE, PAGE)], (&region, 3 * PAGE)).unwrap();
        }
        let allocator = Careless { backend, region, stride: 2 * PAGE, next: 0.into() };
        Replay::new(&trace(&rows)).once().check(true).run(&allocator)
    };
    let (page, more) = (PAGE, PAGE + 1);
    check(format!("alloc,1,{page},0\nalloc,2,{more},0\n")).unwrap();
    check(format!("alloc,1,{more},0\nalloc,2,{page},0\n")).unwrap();
    check(format!("alloc,1,{more},0\nfree,1,,\nalloc,2,{more},0\n")).unwrap();
    let cause = check(format!("alloc,1,{more},0\nalloc,2,{more},0\n")).unwrap_err().cause;
    let finding = "block 2 overlaps live block 1";
    assert!(matches!(&cause, Error::Corrupt(what) if what == finding), "{cause}");
}

#[test]
fn one_pass_reports_the_reserved_bytes_after_each_entry() {
    let trace = trace("alloc,1,1024,0\nstep,,,\nfail,,512,0\nfree,1,,\n");
    let device = NullDevice::builder().build().unwrap();
    let allocator = Direct::new(Meter::new(&device));
    let mut seen = Vec::new();
    let replay = Replay::new(&trace).once().on_reserved(|event, bytes| seen.push((event, bytes)));
    replay.run(&*allocator).unwrap();
    assert_eq!(seen, [(1, 1024), (1, 1024), (2, 1536), (3, 0)]);
    assert_eq!(device.counts().releases, 2);
}

#[test]
fn a_stream_is_busy_from_each_event_on_it_until_it_finishes() {
    // Each row, and the streams that are busy after it.
    let script = [
        ("limit,,,", ""),
        ("alloc,1,8,1", "1"),
        ("use,1,,2", "12"),
        ("alloc,2,8,0", "012"),
        ("sync,,,1", "02"),
        ("sync,,,", ""),
        ("free,1,,", "12"),
        ("step,,,", ""),
        ("free,2,,", "0"),
        ("fail,,8,2", "02"),
        ("trim,,,", ""),
    ];
    let trace = trace(&script.map(|(row, _)| format!("{row}\n")).concat());
    let (device, mut seen) = (null(), Vec::new());
    let look = |_, _| {
        let busy = (0..3).filter(|&id| !device.is_idle(Stream::new(id)).unwrap());
        seen.push(busy.map(|id| id.to_string()).collect::<String>());
    };
    Replay::new(&trace).once().limit(1 << 20).on_reserved(look).run(&Hasty::new(&device)).unwrap();
    assert_eq!(seen, script.map(|(_, busy)| busy));
}

/// Puts every block at the same place, and asks the device nothing.
#[derive(Debug)]
struct Hasty {
    backend: Arc<dyn Backend>,
    region: Region,
    trims: AtomicU64,
}

impl Hasty {
    fn new(device: &Arc<NullDevice>) -> Self {
        let backend = Meter::new(device).to_backend();
        Self { region: backend.acquire(1 << 16, 1).unwrap(), backend, trims: 0.into() }
    }
}

// SAFETY: bytes are reused too early on purpose, but a null device has none to touch.
unsafe impl Allocator for Hasty {
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        let at = self.region.at(0);
        // SAFETY: as above; the region outlives the replay.
        Ok(unsafe { Block::new(at, request.size, request.stream, Owner::unique(), 0) })
    }

    fn deallocate(&self, _: Block) -> Result<(), ForeignBlock> {
        Ok(())
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }

    fn set_limit(&self, _: Option<u64>) -> Result<()> {
        Ok(())
    }

    fn trim(&self) -> Result<u64> {
        self.trims.fetch_add(1, Ordering::Relaxed);
        Ok(0)
    }
}

#[test]
fn trims_reach_the_allocator_and_syncs_are_not_its_waits() {
    let (trace, device) = (trace("alloc,1,8,1\nsync,,,1\ntrim,,,\nsync,,,\ntrim,,,\n"), null());
    let allocator = Hasty::new(&device);
    assert_eq!(Replay::new(&trace).once().run(&allocator).unwrap().whole.events, 1);
    assert_eq!((allocator.trims.into_inner(), device.counts().waits), (2, 0));
}

/// What the check finds when a careless allocator gives each block the same place.
fn finding(device: &Arc<NullDevice>, rows: &str) -> Option<String> {
    let trace = trace(&rows.replace(' ', "\n"));
    match Replay::new(&trace).once().check(true).run(&Hasty::new(device)).err()?.cause {
        Error::Corrupt(what) => Some(what),
        other => panic!("{other}"),
    }
}

const TOO_EARLY: &str = "block 2 has bytes of freed block 1, which a stream may still use";

#[test]
fn the_check_catches_memory_that_changes_streams_too_early() {
    // What comes between a request on stream 1 and the next, the stream of that, and if it is safe.
    for (between, stream, is_safe) in [
        ("free,1,,", 1, true),
        ("free,1,,", 2, false),
        ("free,1,, sync,,,1", 2, true),
        ("free,1,, sync,,,2", 2, false),
        ("sync,,,1 free,1,,", 2, false),
        ("free,1,, sync,,,1 fail,,0,1", 2, true),
        ("free,1,, sync,,,", 2, true),
        ("free,1,, step,,,", 2, true),
        ("free,1,, trim,,,", 2, true),
        ("use,1,,2 free,1,,", 1, false),
        ("use,1,,2 free,1,,", 2, false),
        ("use,1,,2 sync,,,2 free,1,,", 1, false),
        ("use,1,,2 free,1,, sync,,,2", 1, true),
        ("use,1,,2 free,1,, sync,,,1", 2, true),
        ("use,1,,2 free,1,, sync,,,1", 3, false),
        ("use,1,,2 free,1,, sync,,,2", 3, false),
        ("use,1,,2 free,1,, sync,,,1 sync,,,2", 3, true),
    ] {
        let rows = format!("alloc,1,8,1 {between} alloc,2,8,{stream} ");
        assert_eq!(finding(&null(), &rows).as_deref(), (!is_safe).then_some(TOO_EARLY), "{rows}");
    }
}

#[test]
fn the_check_follows_the_device_s_rule_for_reuse() {
    let device = |reuse| NullDevice::builder().manual_fences().reuse(reuse).build().unwrap();
    let rows = |stream| format!("alloc,1,8,1 free,1,, alloc,2,8,{stream} ");
    assert_eq!(finding(&device(Reuse::Immediate), &rows(2)), None);
    assert_eq!(finding(&device(Reuse::AfterFence), &rows(1)).as_deref(), Some(TOO_EARLY));
}

#[test]
fn the_check_remembers_each_freed_byte_at_any_address() {
    const PAGE: u64 = 2 << 20;
    let check = |stride: u64, rows: String| {
        let backend = Meter::new(null()).to_backend();
        let mut table = PageTable::new(backend.clone(), Arc::default());
        let region = table.reserve(2 * PAGE).unwrap();
        // SAFETY: each call maps a whole page of the range that was not mapped.
        unsafe {
            table.commit(&region, 0, PAGE, PAGE).unwrap();
            table.alias([(&region, 0, PAGE)], (&region, PAGE)).unwrap();
        }
        let allocator = Careless { backend, region, stride, next: 0.into() };
        let trace = trace(&rows.replace(' ', "\n"));
        Replay::new(&trace).once().check(true).run(&allocator).err().map(|error| error.to_string())
    };
    // Small blocks, enough of them for a sweep, take parts of the first before the last one does.
    let parts: String = (3..2000).map(|id| format!("alloc,{id},8,1 free,{id},, ")).collect();
    for (stride, size, between, is_safe) in [
        (PAGE, 1, "", false),
        (PAGE + 256, 256, "", true),
        (PAGE + 256, 257, "", false),
        (256, 1998 * 256, &*parts, true),
        (256, 1998 * 256 + 1, &*parts, false),
    ] {
        let found = check(stride, format!("alloc,1,{size},1 free,1,, {between}alloc,2,8,2 "));
        assert_eq!(
            found.map(|what| what.contains(TOO_EARLY)),
            (!is_safe).then_some(true),
            "{size}"
        );
    }
}

#[test]
fn the_check_accepts_an_allocator_s_own_wait_and_changes_no_figure() {
    /// Waits for the stream at each free.
    #[derive(Debug)]
    struct Patient(Hasty);

    // SAFETY: as for `Hasty`.
    unsafe impl Allocator for Patient {
        fn backend(&self) -> &Arc<dyn Backend> {
            self.0.backend()
        }

        fn allocate(&self, request: &Request) -> Result<Block> {
            self.0.allocate(request)
        }

        fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
            self.backend().synchronize(block.stream()).unwrap();
            Ok(())
        }

        fn stats(&self) -> Stats {
            Stats::default()
        }
    }

    let trace = trace("alloc,1,8,1\nfree,1,,\nalloc,2,8,2\n");
    let [checked, plain] = [true, false].map(|check| {
        let replay = Replay::new(&trace).once().check(check);
        replay.run(&Patient(Hasty::new(&null()))).unwrap().whole.calls
    });
    assert_eq!((checked, checked.waits), (plain, 1));
}

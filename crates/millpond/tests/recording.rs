//! Recordings and snapshots of live pools.
#![cfg(test)]

use std::path::{Path, PathBuf};

use millpond::debug::ExtentState;
use millpond::trace::{Event, Meter, Recorder, Replay, Trace};
use millpond::{Allocator, Capture, Device, NullDevice, Policy, Pool, Request, Settings, Stream};

const MIB: u64 = 1 << 20;

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

fn busy_pool(policy: Policy) -> Pool {
    let device = NullDevice::builder().manual_fences().build().unwrap();
    Pool::builder(Meter::new(device)).policy(policy).build().unwrap()
}

/// Steps on two streams, which leave one labelled block live.
fn work(pool: &dyn Allocator, steps: u64) {
    let other = pool.backend().create_stream().unwrap();
    let _weights = pool.allocate(&Request::new(5 * MIB).label("=weights, \"all\"")).unwrap();
    for step in 0..steps {
        let a = pool.allocate(&Request::new(MIB + 1000 * step).align(4096)).unwrap();
        let b = pool.allocate_zeroed(&Request::new(3 * MIB).stream(other)).unwrap();
        pool.mark_used(&a, other).unwrap();
        pool.mark_used(&a, other).unwrap();
        pool.deallocate(a).unwrap();
        pool.deallocate(b).unwrap();
        pool.backend().synchronize(other).unwrap();
        pool.end_step();
    }
}

#[test]
fn a_recorded_run_replays_with_the_same_stats() {
    for policy in [Policy::Direct, Policy::Bucket, Policy::Pow2, Policy::BestFit] {
        let path = scratch("same-stats.csv");
        let recorder = Recorder::to_file(busy_pool(policy), &path).unwrap();
        work(&*recorder, 10);
        let (stats, trace) = (recorder.stats(), Trace::open(&path).unwrap());
        let report = Replay::new(&trace).check(true).run(&*busy_pool(policy)).unwrap();
        assert_eq!(
            (trace.peak_live(), report.whole.peak_reserved, report.whole.device_calls),
            (stats.peak_live, stats.peak_reserved, stats.device_calls),
            "{policy}"
        );
        assert_eq!(trace.events().filter(|e| matches!(e, Event::Use { .. })).count(), 10);
        let Some(Event::Alloc { demand, .. }) = trace.events().next() else { panic!() };
        assert_eq!(demand.label, Some("=weights, \"all\""));
        assert!(recorder.take_error().is_none());
    }
}

#[test]
fn a_ring_is_bounded_keeps_older_live_blocks_and_is_dumped_on_out_of_memory() {
    let path = scratch("ring.csv.gz");
    let _ = std::fs::remove_file(&path);
    let recorder = Recorder::to_ring(busy_pool(Policy::BestFit), 20);
    recorder.dump_on_out_of_memory(&path).unwrap();
    recorder.set_limit(Some(64 * MIB)).unwrap();
    work(&*recorder, 100);
    assert!(!path.exists());
    recorder.allocate(&Request::new(60 * MIB)).unwrap_err();

    let trace = Trace::open(&path).unwrap();
    assert!(trace.events().count() <= 24);
    assert_eq!(trace.peak_live(), recorder.stats().peak_live);
    let failure = Replay::new(&trace).run(&*busy_pool(Policy::BestFit)).unwrap_err();
    assert!(failure.does_not_fit());
    assert_eq!(failure.event, Some(trace.event_count()));
}

#[test]
fn growth_is_recorded_and_a_failed_dump_is_reported() {
    let recorder = Recorder::to_ring(busy_pool(Policy::BestFit), 100);
    let mut block = recorder.allocate_growable(&Request::new(MIB), 64 * MIB).unwrap();
    recorder.grow(&mut block, 9 * MIB).unwrap();
    recorder.deallocate(block).unwrap();
    assert_eq!(recorder.trace().unwrap().peak_live(), 9 * MIB);
    recorder.dump_on_out_of_memory(scratch("no-such-folder/dump.csv")).unwrap_err();
    recorder.allocate(&Request::new(u64::MAX / 2)).unwrap_err();
    assert!(recorder.take_error().is_some());
}

#[cfg(feature = "conformance")]
#[test]
fn the_recorder_conforms() {
    let pool = || Pool::builder(Device::open("cpu")?).build();
    millpond::conformance::check_allocator(|| Ok(Recorder::to_ring(pool()?, 64))).unwrap();
}

#[test]
fn one_setting_records_and_each_pool_gets_a_file() {
    let settings: Settings = format!("record={}", scratch("set.csv").display()).parse().unwrap();
    for (file, size) in [("set.csv", 1000), ("set.null.csv", 2000), ("set.null.2.csv", 3000)] {
        let pool = settings.pool(Device::open("null").unwrap()).unwrap();
        pool.deallocate(pool.allocate(&Request::new(size)).unwrap()).unwrap();
        assert_eq!(Trace::open(scratch(file)).unwrap().peak_live(), size);
    }
    for bad in ["record=", "record=x.csv.gz", "record_last=10", "record=no/such/folder.csv"] {
        let pool = bad.parse().and_then(|s: Settings| s.pool(Device::open("null")?));
        assert!(pool.unwrap_err().to_string().contains("record"), "{bad}");
    }
}

#[test]
fn a_missing_folder_is_an_error_at_the_start() {
    for more in ["", ",record_last=10"] {
        let settings: Settings =
            format!("record=nowhere/a{}.csv{more}", more.len()).parse().unwrap();
        let error = settings.pool(Device::open("null").unwrap()).unwrap_err().to_string();
        assert!(error.contains("nowhere") && error.contains("folder does not exist"), "{error}");
    }
}

#[test]
fn two_recorders_with_one_name_get_a_file_each() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let recorders = [1, 2, 3].map(|size| {
        let recorder = Recorder::to_file(busy_pool(Policy::BestFit), &path).unwrap();
        recorder.deallocate(recorder.allocate(&Request::new(size)).unwrap()).unwrap();
        recorder
    });
    assert_eq!(recorders[0].path(), Some(path));
    assert_eq!(recorders.map(|r| Trace::open(r.path().unwrap()).unwrap().peak_live()), [1, 2, 3]);
}

#[test]
fn saving_replaces_a_file_and_never_cuts_it() {
    let folder = tempfile::tempdir().unwrap();
    let trace = Trace::read("op,id,size\nalloc,1,512\n".as_bytes(), "example").unwrap();
    let device = Device::open("null").unwrap();
    let plan = millpond::plan::from_trace(&trace, &device, millpond::plan::Solver::new()).unwrap();
    let saves: [&dyn Fn(&Path); 2] = [&|to| trace.save(to).unwrap(), &|to| plan.save(to).unwrap()];
    for save in saves {
        let path = folder.path().join("file");
        std::fs::write(&path, "earlier").unwrap();
        let reader = std::fs::File::open(&path).unwrap();
        save(&path);
        assert_eq!(std::io::read_to_string(reader).unwrap(), "earlier");
        assert_ne!(std::fs::read(&path).unwrap(), b"earlier");
    }
}

#[test]
fn a_snapshot_agrees_with_the_stats() {
    for policy in Policy::all().into_iter().filter(|&policy| policy != Policy::Direct) {
        let pool = busy_pool(policy);
        let take = |size| pool.allocate(&Request::new(size)).unwrap();
        let check = || {
            let (snapshot, stats) = (pool.snapshot().unwrap(), pool.stats());
            let extents = || snapshot.regions.iter().flat_map(|region| &region.extents);
            let sum = |state| extents().filter(|e| e.state == state).map(|e| e.size).sum::<u64>();
            use ExtentState::{Cached, Held, Live, Pending};
            assert_eq!(
                [Live, Pending, Held, Cached].map(sum),
                [stats.live + stats.padding, stats.pending, stats.held, stats.cached],
                "{policy}\n{snapshot}"
            );
            for region in &snapshot.regions {
                assert!(region.extents.is_sorted_by(|a, b| a.offset + a.size <= b.offset));
            }
            snapshot.to_string()
        };
        let _kv = pool.allocate_growable(&Request::new(MIB).label("kv"), 64 * MIB).unwrap();
        for _ in 0..5 {
            let (a, b) = (take(3 * MIB), take(1000));
            pool.deallocate(a).unwrap();
            check();
            pool.deallocate(b).unwrap();
            pool.end_step();
        }
        let _capture = Capture::begin(&pool, Stream::DEFAULT).unwrap();
        pool.deallocate(take(MIB)).unwrap();
        let shared = pool.allocate(&Request::new(MIB).stream(Stream::new(1))).unwrap();
        pool.mark_used(&shared, Stream::new(2)).unwrap();
        pool.deallocate(shared).unwrap();
        let map = check();
        assert!(["live  \"kv\"", "held", "pending"].iter().all(|word| map.contains(word)), "{map}");
    }
}

//! Other programs' files, files that are cut off, and files made to hurt the reader.
#![cfg(test)]

use std::io::{self, Read, Write};
use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use millpond_alloc_trace::{Event, Trace};

const SNAPSHOT: &[u8] = include_bytes!("fixtures/snapshot.pickle");
const PROFILE: &[u8] = include_bytes!("fixtures/profile.json");
const RMM: &[u8] = include_bytes!("fixtures/rmm.csv");

fn read(bytes: impl AsRef<[u8]>) -> Trace {
    Trace::read(bytes.as_ref(), "t").unwrap()
}

#[track_caller]
fn assert_refused(input: impl Read, cause: &str) {
    let error = Trace::read(input, "t").unwrap_err();
    assert!(error.cause.contains(cause), "{cause}: {error}");
}

fn rows(trace: &Trace) -> Vec<String> {
    let mut csv = Vec::new();
    trace.write_csv(&mut csv).unwrap();
    let text = String::from_utf8(csv).unwrap();
    text.lines().skip(1).map(|row| row.trim_end_matches(',').to_owned()).collect()
}

fn through_snapshot(trace: &Trace) -> Trace {
    let mut bytes = Vec::new();
    trace.write_snapshot(&mut bytes).unwrap();
    read(bytes)
}

#[test]
fn a_snapshot_gives_earlier_blocks_labels_steps_and_the_reserve() {
    let trace = read(SNAPSHOT);
    let expected = [
        "alloc,0,1000,0,(before the recording)",
        "alloc,1,300,0,(before the recording)",
        "start",
        "alloc,2,5000,0,src/model.py:12 forward,,,0,\"aten::mm",
        "torch/nn/linear.py:9 forward",
        "src/model.py:12 forward\"",
        "free,1",
        "step",
        "free,2",
        "trim",
        "fail,,34359738368,0",
    ];
    assert_eq!(rows(&trace), expected);
    assert_eq!(trace.recorded_reserved(), Some(4096 + 8192));
    assert_eq!(trace.recorded().reserved, [(2, 4096), (2, 4096 + 8192), (5, 4096)]);
    assert_eq!(trace.recorded().room, [(6, 4096 + 5)]);
    assert!(trace.warnings()[0].contains("busiest, cuda:1"));
}

#[test]
fn stacks_and_the_start_survive_both_formats() {
    let stack = "\"=a, \"\"b\"\"\nmy dir/x.py:3 <module>\n-c\"";
    let csv = format!("op,id,size,label,stack\nalloc,0,8,,{stack}\nstart\nalloc,1,8,l,{stack}\n");
    for trace in [SNAPSHOT, PROFILE, csv.as_bytes()].map(read) {
        let mut csv = Vec::new();
        trace.write_csv(&mut csv).unwrap();
        assert!(read(&csv).events().eq(trace.events()));
        let stacks = |trace: &Trace| {
            let of = |event| {
                if let Event::Alloc { demand, .. } = event {
                    demand.stack.map(String::from)
                } else {
                    None
                }
            };
            (trace.events().filter_map(of).collect::<Vec<_>>(), trace.recorded().earlier)
        };
        assert!(!stacks(&trace).0.is_empty() && stacks(&trace).1 > 0);
        assert_eq!(
            [stacks(&read(csv)), stacks(&through_snapshot(&trace))],
            [stacks(&trace), stacks(&trace)]
        );
    }
    assert_refused(&b"op,id,size,stack_id\nalloc,0,8,3\n"[..], "stack_id 3");
}

#[test]
fn a_profile_that_cannot_be_used_says_what_to_do() {
    let old = r#"[{"name":"[memory]","ts":1,"args":{"Bytes":8,"Device Type":0}}]"#;
    assert_refused(old.as_bytes(), "record again with a later one");
    for timeline in ["[[1, 2], [[0, 8], [0, 16]]]", "[\n [\n  -1, 1, 8, 2]]"] {
        assert_refused(timeline.as_bytes(), "call export_chrome_trace");
    }
}

#[test]
fn a_notebooks_frames_and_an_optimizers_steps_are_read_from_a_profile() {
    let profile = str::from_utf8(PROFILE).unwrap().replace("ProfilerStep#0", "Optimizer.step#SGD");
    let rows = rows(&read(profile.replace("model.py(12)", "<ipython-input-3>(12)")));
    assert!(rows[3].contains(",<ipython-input-3>:12 forward,") && rows[6] == "step", "{rows:?}");
}

#[test]
fn a_step_with_no_time_is_kept_and_numbers_may_be_quoted() {
    let memory = |ts, bytes| {
        let args = format!(r#"{{"Addr":"8","Bytes":"{bytes}","Device Type":"1"}}"#);
        format!(r#"{{"name":"[memory]","ts":"{ts}","args":{args}}}"#)
    };
    for time in ["", r#","ts":2"#] {
        let json =
            format!(r#"[{},{{"name":"ProfilerStep#0"{time}}},{}]"#, memory(1, 8), memory(3, -8));
        assert_eq!(rows(&read(json)), ["alloc,0,8,0", "step", "free,0"]);
    }
}

#[test]
fn a_profile_is_read_in_order_of_time() {
    let trace = read(PROFILE);
    let expected = [
        "alloc,0,512,0,(before the recording)",
        "alloc,1,256,0,(before the recording)",
        "start",
        "alloc,2,1024,0,model.py:12 forward,,,0,\"aten::mm",
        "model.py:12 forward\"",
        "free,1",
        "step",
        "free,2",
    ];
    assert_eq!(rows(&trace), expected);
    assert_eq!(trace.recorded_reserved(), Some(4096));
}

/// A snapshot with this history for each device. An entry is an action, an address and a stream.
fn snapshot(histories: &[&[(&str, u8, u8)]]) -> Trace {
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let mut bytes = [&b"\x80\x04}"[..], &text("device_traces"), b"]"].concat();
    for &history in histories {
        bytes.push(b']');
        for &(action, address, stream) in history {
            bytes.extend([&b"}("[..], &text("action"), &text(action)].concat());
            for (key, number) in [("addr", address), ("size", 8), ("stream", stream)] {
                bytes.extend([&text(key)[..], &[b'K', number]].concat());
            }
            bytes.extend(b"ua");
        }
        bytes.push(b'a');
    }
    read([&bytes[..], b"s."].concat())
}

#[test]
fn each_run_of_released_segments_is_one_trim() {
    let trace = snapshot(&[&[
        ("alloc", 8, 1),
        ("free_requested", 8, 1),
        ("segment_free", 16, 1),
        ("free_completed", 8, 1),
        ("segment_free", 8, 1),
        ("segment_map", 8, 2),
        ("alloc", 8, 2),
        ("segment_unmap", 24, 2),
    ]]);
    assert_eq!(rows(&trace), ["alloc,0,8,1", "free,0", "trim", "alloc,1,8,2", "trim"]);
    assert_eq!((trace.floor(), trace.warnings()), (8, &[][..]));
}

#[test]
fn a_trim_does_not_make_a_device_the_busiest() {
    let trace = snapshot(&[&[("alloc", 8, 0)], &[("alloc", 8, 1), ("segment_free", 16, 1)]]);
    assert_eq!(rows(&trace), ["alloc,0,8,0"]);
}

#[test]
fn a_fall_in_a_profile_s_reserved_bytes_is_a_trim_of_that_device() {
    let changes = [(0, 8, "64"), (1, 8, "16"), (0, -8, "64"), (0, 8, "null"), (0, -8, "32")];
    let events = (0..).zip(changes).map(|(time, (device, bytes, reserved))| {
        let place = format!(r#""Addr":8,"Device Type":1,"Device Id":{device}"#);
        let args = format!(r#"{{{place},"Bytes":{bytes},"Total Reserved":{reserved}}}"#);
        format!(r#"{{"name":"[memory]","ts":{time},"args":{args}}}"#)
    });
    let profile = format!(r#"{{"traceEvents":[{}]}}"#, events.collect::<Vec<_>>().join(","));
    let of = |device| rows(&Trace::read_device(profile.as_bytes(), "t", Some(device)).unwrap());
    assert_eq!(of("0"), ["alloc,0,8,0", "free,0", "alloc,1,8,0", "trim", "free,1"]);
    assert_eq!(of("1"), ["alloc,0,8,0"]);
}

#[test]
fn an_rmm_log_keeps_streams_and_failures() {
    let expected = [
        "alloc,0,1000,0,(before the recording)",
        "start",
        "alloc,1,4096,0",
        "free,0",
        "alloc,2,2048,21968",
        "fail,,1099511627776,0",
        "free,1",
        "alloc,3,8192,0",
    ];
    assert_eq!(rows(&read(RMM)), expected);
    assert_eq!(rows(&read(RMM.trim_ascii_end())), expected);
    assert_refused(RMM.chain(&b"1,t,allocate,0x7f0000001000,8,0\n"[..]), "still live");
}

fn rmm(rows: &str) -> Trace {
    read(format!("Thread,Action,Pointer,Size,Stream\n{rows}"))
}

#[test]
fn each_thread_of_an_rmm_log_has_its_own_per_thread_stream() {
    let trace = rmm("7,allocate,0x10,8,0x2\n9,allocate,0x20,8,0x2\n7,allocate,0x30,8,0x2\n\
                     9,free,0x20,8,0x2\n9,allocate failure,(nil),8,0x2\n");
    let expected =
        ["alloc,0,8,2", "alloc,1,8,4294967298", "alloc,2,8,2", "free,1", "fail,,8,4294967298"];
    assert_eq!(rows(&trace), expected);
    assert!(trace.warnings().is_empty());
}

#[test]
fn a_block_that_rmm_frees_on_another_stream_is_used_there() {
    let trace = rmm("7,allocate,0x10,8,0x2\n9,free,0x10,8,0x2\n\
                     7,allocate,0x10,8,0x50\n9,free,0x10,8,0x60\n");
    let expected =
        ["alloc,0,8,2", "use,0,,4294967298", "free,0", "alloc,1,8,80", "use,1,,96", "free,1"];
    assert_eq!(rows(&trace), expected);
}

#[test]
fn the_legacy_stream_of_an_rmm_log_is_stream_0_in_every_thread() {
    assert_eq!(rows(&rmm("7,allocate,0x10,8,0x1\n9,free,0x10,8,0\n")), ["alloc,0,8,0", "free,0"]);
}

#[test]
fn threads_that_cannot_be_told_apart_share_a_stream_with_a_warning() {
    let many: String =
        (1..5000).map(|thread| format!("{thread},allocate,{thread},8,2\n")).collect();
    for trace in [rmm(&many), read("Action,Pointer,Size,Stream\nallocate,0x10,8,0x2\n")] {
        assert!(trace.warnings()[0].contains("taken for one"));
    }
}

#[test]
fn another_device_can_be_chosen() {
    for (file, device, peak) in [(SNAPSHOT, "0", 7), (SNAPSHOT, "CUDA:0", 7), (PROFILE, "cpu", 40)]
    {
        let trace = Trace::read_device(file, "t", Some(device)).unwrap();
        assert_eq!((trace.peak_live(), trace.warnings().len()), (peak, 0));
    }
    let error = Trace::read_device(SNAPSHOT, "t", Some("5")).unwrap_err();
    assert!(error.cause.contains("only cuda:0, cuda:1"));
}

#[test]
fn a_kind_that_names_several_devices_says_which_was_taken() {
    let trace = Trace::read_device(SNAPSHOT, "t", Some("cuda")).unwrap();
    assert!(trace.warnings()[0].contains("busiest, cuda:1"));
}

#[test]
fn spaces_around_a_name_hide_no_event_of_a_profile() {
    let padded = str::from_utf8(PROFILE).unwrap().replacen("[memory]", " [memory] ", 1);
    assert_eq!(rows(&read(padded)), rows(&read(PROFILE)));
}

#[test]
fn a_profile_s_whole_numbers_may_have_a_point_unless_that_may_have_rounded_them() {
    let profile = |address, bytes| {
        let args = format!(r#"{{"Addr":{address},"Bytes":{bytes},"Device Type":0.0}}"#);
        format!(r#"{{"traceEvents":[{{"name":"[memory]","ts":1.0,"args":{args}}}]}}"#)
    };
    assert_eq!(rows(&read(profile("4096.0", "1024.0"))), ["alloc,0,1024,0"]);
    assert_refused(profile("4096.0", "1024.5").as_bytes(), "no valid `Bytes`");
    assert_refused(profile("9007199254740993.0", "8").as_bytes(), "no valid `Addr`");
}

#[test]
fn every_format_may_be_gzipped_but_not_cut_off_then() {
    for file in [SNAPSHOT, PROFILE, RMM] {
        let packed = gzip(file);
        assert_eq!(rows(&read(&packed)), rows(&read(file)));
        assert_refused(&packed[..packed.len() - 3], "cut off");
    }
    assert_refused(&SNAPSHOT[..500], "cut off");
    assert_refused(&PROFILE[..500], "cut off");
}

#[test]
fn a_written_snapshot_reads_back_the_same() {
    let long: String = (0..3000u64)
        .map(|id| format!("alloc,{id},{},l{id}\ntrim\nstep\ntrim\n", id << 21))
        .collect();
    for trace in [SNAPSHOT, PROFILE, RMM, format!("op,id,size,label\n{long}").as_bytes()].map(read)
    {
        let again = through_snapshot(&trace);
        assert_eq!(rows(&again), rows(&trace));
        assert_eq!(again.recorded_reserved(), trace.recorded_reserved());
    }
}

#[test]
fn a_recording_cut_anywhere_gives_its_whole_rows_and_no_other_number() {
    let files = [
        "op,id,size\nalloc,1,1024\nalloc,12,2048\nfree,12,\nlimit,,4096\n",
        "op,id,size,stream,label,align,long_lived\nalloc,1,1024,25,\"a,b\",256,\nfree,1,,,,,\n",
        "op,id,size,stream\nalloc,1,1024,0\nalloc,12,64,0\nfree,12,,\nfree,1,,\n",
    ];
    for file in files {
        let all = rows(&read(file));
        for end in file.find('\n').unwrap() + 1..file.len() {
            let trace = read(&file[..end]);
            let (kept, whole) = (rows(&trace), file[..end].matches('\n').count() - 1);
            assert!(kept.len() >= whole && all.starts_with(&kept), "{}", &file[..end]);
            let dropped = !file[..end].ends_with('\n') && kept.len() == whole;
            assert_eq!(trace.warnings().len(), usize::from(dropped), "{}", &file[..end]);
        }
    }
}

#[test]
fn a_recording_that_lost_its_end_says_so_in_every_form() {
    for end in ["lost,,,,,,\n", "lost\n", "lost,,", "lost"] {
        let trace =
            read(format!("op,id,size,stream,label,align,long_lived\nalloc,1,8,0,,,\n{end}"));
        for trace in [through_snapshot(&trace), trace] {
            let [warning] = trace.warnings() else { panic!("{:?}", trace.warnings()) };
            assert!(["INCOMPLETE", "missing", "lower bound"].iter().all(|w| warning.contains(w)));
            assert_eq!(rows(&trace)[1..], ["lost"]);
            assert_eq!((trace.event_count(), trace.peak_live()), (1, 8));
        }
    }
}

#[test]
fn a_label_that_starts_like_a_formula_is_escaped() {
    let trace = read("op,id,size,label\nalloc,1,8,=SUM(A1)\n");
    assert_eq!(rows(&trace), ["alloc,1,8,0,'=SUM(A1)"]);
    let trace = read("op,id,size,label\nalloc,1,8,'=SUM(A1)\n");
    let Some(Event::Alloc { demand, .. }) = trace.events().next() else { panic!("no event") };
    assert_eq!(demand.label, Some("=SUM(A1)"));
}

#[test]
fn a_pickle_that_names_a_class_or_function_is_refused() {
    assert_refused(&b"\x80\x02cmath\nsqrt\n."[..], "class or function");
    assert_refused(&b"\x80\x04\x8c\x04math\x8c\x04sqrt\x93."[..], "class or function");
}

#[test]
fn deep_doubling_and_cyclic_pickles_cost_only_their_size() {
    let deep = [&b"\x80\x04N"[..], &[0x85; 300_000], b"."].concat();
    let doubling = [&b"\x80\x04]"[..], &b"2\x86".repeat(200), b"."].concat();
    for pickle in [&deep[..], &doubling, b"\x80\x04]\x94h\x00a."] {
        assert_refused(pickle, "not a memory snapshot");
    }
    let shared = b"\x80\x04}\x8c\x0ddevice_traces](]}a2es.";
    assert_refused(&shared[..], "one list twice");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

#[test]
fn a_small_gzipped_pickle_cannot_take_much_memory() {
    let start = b"\x80\x04}\x8c\x0ddevice_traces]](}(\
        \x8c\x06action\x8c\x03oom\x8c\x04sizeK\x01u";
    // One record four million times over; and six million empty lists.
    for filling in [b"2".repeat(4 << 20), b"]0".repeat(6 << 20)] {
        let packed = gzip(&[&start[..], &filling, b"eas."].concat());
        assert!(packed.len() < 16 << 10);
        assert_refused(&packed[..], "unpack it first");
    }
    let plain = [&start[..], &b"2".repeat(1 << 20), b"eas."].concat();
    assert_eq!(read(plain).event_count(), (1 << 20) + 1);
}

#[test]
fn input_beyond_a_limit_is_refused() {
    let endless = |start: &'static [u8], byte| start.chain(io::repeat(byte));
    assert_refused(endless(b"\x80\x04", b'('), "128 levels");
    assert_refused(endless(b"\x80\x04X", 0xff), "1 MiB");
    assert_refused(endless(b"\x80\x04Nr", 0xff), "memo index");
    assert_refused(endless(b"{\"a\":", b'['), "128 levels");
    assert_refused(endless(b"{\"a\":\"", b'x'), "16 MiB");
}

#[test]
fn files_written_by_pytorch_have_their_true_peaks() {
    let Some(folder) = std::env::var_os("MILLPOND_TEST_DATA") else {
        // Unlike `eprintln!`, this is not captured by the test harness.
        writeln!(io::stderr(), "skipped: MILLPOND_TEST_DATA is not set").unwrap();
        return;
    };
    for (name, peak) in [
        ("snapshot-train.pickle", 12_426_629_128),
        ("snapshot-infer.pickle", 2_877_435_904),
        ("snapshot-windows.pickle", 13_923_997_700),
        ("snapshot-no-history.pickle", 16_380_108_176),
        ("profiler-cpu.json.gz", 29_997_908),
    ] {
        let trace = Trace::open(Path::new(&folder).join("foreign").join(name)).unwrap();
        assert_eq!((trace.peak_live(), trace.warnings()), (peak, &[][..]), "{name}");
        assert_eq!(through_snapshot(&trace).peak_live(), peak, "{name}");
    }
}

#[test]
fn a_size_with_a_thousands_comma_is_not_read_as_two_cells() {
    for file in [
        "op,id,size,stream\nalloc,1,1,024\n",
        "op,id,size,stream\nalloc,1,65,536,\n",
        "op,id,size,stream,label\nalloc,1,65,536,0,\n",
    ] {
        assert_refused(file.as_bytes(), "is ambiguous");
    }
    assert_eq!(rows(&read("op,id,size,stream\nalloc,1,65,536\n")), ["alloc,1,65,536"]);
    assert_eq!(rows(&read("op;id;size;stream\nalloc;1;65;536;\n")), ["alloc,1,65,536"]);
}

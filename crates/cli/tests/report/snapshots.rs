//! PyTorch's files: devices, stacks, and what a file cannot tell.

use std::path::Path;
use std::{env, fs};

use serde_json::{Value, json};

use crate::{MIB, Report, millpond, skip};

const LINEAR: &str = "/env/site-packages/torch/nn/modules/linear.py:134 forward";

/// Writes a snapshot as JSON. Sizes are in MiB, and each block has a segment to itself.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    segments: Vec<Value>,
    traces: [Vec<Value>; 2],
    device: usize,
}

fn frames(stack: &[&str]) -> Vec<Value> {
    let frame = |frame: &&str| {
        let (place, name) = frame.rsplit_once(' ').unwrap();
        let (file, line) = place.rsplit_once(':').unwrap();
        json!({"filename": file, "line": line.parse::<u32>().unwrap(), "name": name})
    };
    stack.iter().map(frame).collect()
}

impl Snapshot {
    fn note(&mut self, action: &str, index: usize) -> &mut Value {
        let (segment, trace) = (&self.segments[index], &mut self.traces[self.device]);
        trace.push(json!({
            "action": action, "addr": segment["address"], "size": segment["total_size"],
            "stream": segment["stream"], "frames": segment["blocks"][0]["frames"],
        }));
        &mut self.segments[index]
    }

    /// A block that is older than the history.
    fn old(&mut self, size: u64, stack: &[&str]) -> usize {
        let (index, size) = (self.segments.len(), size * MIB);
        self.segments.push(json!({
            "device": self.device, "address": (index + 1) << 36, "total_size": size, "stream": 0,
            "blocks": [{"size": size, "state": "active_allocated", "frames": frames(stack)}],
        }));
        index
    }

    fn alloc(&mut self, size: u64, stack: &[&str]) -> usize {
        let index = self.old(size, stack);
        self.note("segment_alloc", index);
        self.note("alloc", index);
        index
    }

    fn free(&mut self, index: usize) -> &mut Value {
        self.note("free_requested", index);
        let segment = self.note("free_completed", index);
        segment["blocks"][0]["state"] = "inactive".into();
        segment
    }

    fn fail(&mut self, size: u64, free: u64, stack: &[&str]) {
        let entry = json!({"action": "oom", "size": size * MIB, "device_free": free * MIB, "frames": frames(stack)});
        self.traces[self.device].push(entry);
    }

    /// One line of the user's, with so many blocks of 64 MiB from each of three callers.
    pub(crate) fn of_callers(blocks: [usize; 3]) -> Self {
        let mut snapshot = Self::default();
        for (line, blocks) in [31, 52, 73].into_iter().zip(blocks) {
            let caller = format!("/src/model.py:{line} forward");
            for _ in 0..blocks {
                snapshot.alloc(
                    64,
                    &[LINEAR, "/src/layers.py:20 project", &caller, "/src/train.py:90 main"],
                );
            }
        }
        snapshot
    }

    pub(crate) fn text(&self) -> String {
        let segments: Vec<_> = self.segments.iter().filter(|segment| !segment.is_null()).collect();
        json!({"segments": segments, "device_traces": self.traces}).to_string()
    }

    pub(crate) fn report(&self) -> Report {
        Report::of(self.text(), "")
    }
}

pub(crate) fn stack_through(line: u32) -> Value {
    let caller = format!("src/model.py:{line} forward");
    json!([
        "torch/nn/modules/linear.py:134 forward",
        "src/layers.py:20 project",
        caller,
        "src/train.py:90 main"
    ])
}

#[test]
fn the_device_that_failed_comes_first_and_its_peak_counts_the_request() {
    let mut snapshot = Snapshot::default();
    (0..9).for_each(|_| _ = snapshot.alloc(2048, &["/a.py:1 calm"]));
    snapshot.device = 1;
    snapshot.alloc(7680, &["/a.py:2 kept"]);
    snapshot.fail(1920, 64, &["/a.py:3 refused"]);
    let report = snapshot.report();
    let lines = report.json_lines("report t");
    let figures: Vec<_> = lines.iter().map(|line| json!([line["device"], line["needs"]])).collect();
    assert_eq!(figures, [json!(["cuda:1", 9600 * MIB]), json!(["cuda:0", 9 * 2048 * MIB])]);
    assert_eq!(
        lines[0]["at_peak"][1],
        json!({"bytes": 1920 * MIB, "blocks": 1, "stack": ["a.py:3 refused"]})
    );
    assert_eq!(
        (&lines[0]["recorded_reserved"], &lines[0]["caveats"]),
        (&json!(7680 * MIB), &json!([]))
    );
    report.assert_says(&[
        "another allocator will not help",
        "7.56 GiB that it can have",
        "on cuda:0",
    ]);
    assert_eq!(report.data()["failures"], json!([[2, 7680 * MIB, 1920 * MIB]]));
    assert_eq!(report.json_lines("report t --trace-device 0").len(), 1);
}

#[test]
fn a_failure_beside_idle_segments_is_one_that_millpond_cures_unless_a_cap_caused_it() {
    for (free, next) in [(0, "Next: run it on millpond"), (9000, "with more, run it on millpond")] {
        let mut snapshot = Snapshot::default();
        for _ in 0..8 {
            let index = snapshot.alloc(100, &["/a.py:1 f"]);
            snapshot.free(index);
        }
        snapshot.fail(400, free, &[]);
        snapshot.report().assert_says(&[next, "lost 700 MiB"]);
    }
}

#[test]
fn an_emptied_cache_is_emptied_in_the_replay_and_on_the_recorded_curve() {
    let mut snapshot = Snapshot::default();
    for stream in 1..5 {
        let index = snapshot.old(1280 / stream, &[]);
        snapshot.segments[index]["stream"] = stream.into();
        ["segment_alloc", "alloc"].iter().for_each(|action| _ = snapshot.note(action, index));
        snapshot.free(index);
        snapshot.note("segment_free", index).take();
    }
    let report = snapshot.report();
    assert_eq!(
        [&report.json()["default_reserved"], &report.json()["recorded_reserved"]],
        [1280 * MIB; 2]
    );
    assert_eq!(report.data()["recorded"]["points"][7], 320 * MIB);
}

#[test]
fn each_caller_of_a_line_has_its_own_stack_through_every_conversion() {
    let report = Snapshot::of_callers([2, 7, 1]).report();
    report.assert_says(&["640 MiB, of which 448 MiB through \"src/model.py:52 forward\""]);
    let expected = [(52, 7), (31, 2), (73, 1)]
        .map(|(line, blocks)| json!({"bytes": blocks * 64 * MIB, "blocks": blocks, "stack": stack_through(line)}));
    for (from, to) in [("t", "a.csv"), ("a.csv", "b.pickle"), ("b.pickle", "c.csv.gz")] {
        assert!(
            millpond(report.folder.path(), &format!("convert {from} -o {to}")).status.success()
        );
        assert_eq!(report.json_lines(&format!("report {to}"))[0]["at_peak"], json!(expected));
        assert_eq!(report.json_lines(&format!("diff t {to}")), [(); 0].map(|()| Value::Null));
    }
}

pub(crate) fn diff() -> Report {
    let [before, after] = [[2, 7, 1], [1, 7, 4]].map(|blocks| Snapshot::of_callers(blocks).text());
    Report::run(&[("a", before.as_bytes()), ("b", after.as_bytes())], "diff a b")
}

#[test]
fn a_diff_gives_each_stack_that_changed_with_the_largest_gain_first() {
    let diff = diff();
    diff.assert_says(&[
        "128 MiB more is live",
        "192 MiB more (+3 blocks)",
        "called by src/model.py:73",
    ]);
    let change = |line, blocks: i64| json!({"bytes": blocks << 26, "blocks": blocks, "stack": stack_through(line)});
    assert_eq!(diff.json_lines("diff a b"), [change(73, 3), change(31, -1)]);
}

#[test]
fn files_of_one_name_stay_apart_and_a_users_folder_may_be_named_torch() {
    let mut snapshot = Snapshot::default();
    let library = "/env/site-packages/einops/einops.py:500 rearrange";
    snapshot.alloc(128, &[library, "/src/encoder/model.py:39 forward"]);
    snapshot.alloc(128, &[library, "/src/decoder/model.py:39 forward"]);
    snapshot.alloc(192, &[library, "/home/u/torch/job/loss.py:5 forward"]);
    snapshot.report().assert_says(&["\"~/torch/job/loss.py:5 forward\" holds the most: 192 MiB"]);
}

#[test]
fn memory_is_split_by_use() {
    let mut snapshot = Snapshot::default();
    let torch = |frame| format!("/env/site-packages/torch/{frame}");
    let (step, call) = (torch("optim/adam.py:9 step"), torch("nn/modules/module.py:7 _call_impl"));
    snapshot.alloc(2, &[&torch("nn/modules/module.py:8 _apply"), "/a.py:1 main"]);
    snapshot.alloc(4, &[]);
    snapshot.alloc(6, &[&step]);
    snapshot
        .alloc(8, &["/a.py:2 helper", &call, &torch("autograd/graph.py:3 _engine_run_backward")]);
    let scratch = snapshot.alloc(10, &[&torch("optim/adam.py:5 _single"), &step]);
    snapshot.free(scratch);
    let split = "parameters 2 MiB, gradients 4 MiB, optimizer state 6 MiB, activations 8 MiB, the rest 10 MiB";
    snapshot.report().assert_says(&[split]);
}

#[test]
fn a_snapshot_with_no_history_is_one_moment() {
    let mut snapshot = Snapshot::default();
    (0..5).for_each(|_| _ = snapshot.old(10, &[]));
    let report = snapshot.report();
    report.assert_says(&["needs at least 50 MiB", "lower bound", "_record_memory_history()"]);
    assert!(!report.verdict.contains("At the peak") && !report.verdict.contains("would reserve"));
    let Some(text) = report.text() else { return };
    assert!(text.contains("Live at that moment: 50 MiB") && !text.contains("Live and reserved"));
}

#[test]
fn a_history_that_starts_late_starts_at_what_was_live_and_says_so() {
    let mut snapshot = Snapshot::default();
    let old = [10, 20, 30].map(|size| snapshot.old(size, &[]));
    snapshot.alloc(4, &["/a.py:1 f"]);
    snapshot.free(old[0]);
    let report = snapshot.report();
    assert_eq!(report.data()["live"]["points"], json!([60, 64, 54].map(|size| size * MIB)));
    assert_eq!(report.data()["recorded"]["points"], json!([60, 64, 64].map(|size| size * MIB)));
    assert!(millpond(report.folder.path(), "convert t -o t.csv").status.success());
    for file in ["t", "t.csv"] {
        let caveats = report.json_lines(&format!("report {file}"))[0]["caveats"].to_string();
        assert!(
            caveats.contains("starts with 60 MiB already live") && caveats.contains("max_entries")
        );
    }
}

#[test]
fn a_cpu_profile_says_what_it_cannot_see() {
    let profile = r#"[{"name":"[memory]","ts":1,"args":{"Addr":8,"Bytes":8,"Device Type":0}}]"#;
    let report = Report::of(profile, "");
    report.assert_says(&["A CPU profile shows only", "with_stack=True"]);
    assert!(!report.verdict.contains("driver"));
}

#[test]
fn a_graphs_pool_and_a_block_that_waits_for_a_stream_are_no_loss() {
    let mut snapshot = Snapshot::default();
    let scratch = snapshot.alloc(100, &["/a.py:1 captured"]);
    snapshot.free(scratch)["segment_pool_id"] = json!([1, 0]);
    let shared = snapshot.alloc(40, &["/a.py:2 sent"]);
    snapshot.note("free_requested", shared)["blocks"][0]["state"] = "active_pending_free".into();
    let idle = snapshot.alloc(6, &["/a.py:3 f"]);
    snapshot.free(idle);
    snapshot.alloc(200, &["/a.py:4 f"]);
    let report = snapshot.report();
    let json = report.json();
    assert_eq!(
        [&json["lost"], &json["waiting"], &json["in_graphs"]],
        [6 * MIB, 40 * MIB, 100 * MIB]
    );
    report
        .assert_says(&["40 MiB were freed and still waited", "100 MiB were kept for CUDA graphs"]);
    report.assert_says(&["would reserve 340 MiB", "will not help much", "trace is 340 MiB"]);
    Report::of(snapshot.text(), "--limit 300MiB")
        .assert_says(&["needs 40 MiB more", "does not fit"]);
}

#[test]
fn files_written_by_pytorch_keep_their_peaks_in_a_page_of_bounded_size() {
    let Some(folder) = env::var_os("MILLPOND_TEST_DATA") else {
        return skip("MILLPOND_TEST_DATA is not set");
    };
    for (name, peak, says) in [
        ("snapshot-train.pickle", 12_426_629_128u64, "starts with 4.75 GiB"),
        ("snapshot-infer.pickle", 2_877_435_904, "would reserve 2.69 GiB"),
        ("snapshot-windows.pickle", 13_923_997_700, "cs336_basics/model.py:39"),
        ("snapshot-no-history.pickle", 16_380_108_176, "one moment"),
        ("profiler-cpu.json.gz", 29_997_908, "optimizer state"),
    ] {
        let report =
            Report::of(fs::read(Path::new(&folder).join("foreign").join(name)).unwrap(), "");
        let json = report.json();
        let stacks = json["at_peak"].as_array().unwrap().iter();
        assert_eq!(stacks.filter_map(|one| one["bytes"].as_u64()).sum::<u64>(), peak);
        assert_eq!(json["needs"], peak);
        report.assert_says(&[says]);
    }
}

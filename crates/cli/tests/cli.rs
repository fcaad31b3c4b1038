//! The `millpond` program, run as a user runs it.
#![cfg(test)]

use std::fs;
use std::process::{Command, Output, Stdio};

use millpond::Policy;
use serde_json::Value;

const MIB: u64 = 1 << 20;
const HEADER: &str = "op,id,size,stream\n";
const BUILT_IN: &[u8] = include_bytes!("../traces/vit-infer.csv.gz");

fn millpond(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
    command.args(args.split_whitespace());
    command
}

struct Run {
    status: Option<i32>,
    out: String,
    err: String,
    placements: String,
}

impl Run {
    fn new(output: Output, placements: String) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let (out, err) = (text(output.stdout), text(output.stderr));
        Self { status: output.status.code(), out, err, placements }
    }

    #[track_caller]
    fn json(&self) -> Vec<Value> {
        assert_eq!(self.status, Some(0), "{}", self.err);
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, Some(status), "{}", self.err);
        assert!(words.iter().all(|word| self.err.contains(word)), "{words:?}: {}", self.err);
    }
}

fn run(args: &str) -> Run {
    Run::new(millpond(args).output().unwrap(), String::new())
}

fn replay_file(content: &[u8], args: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.csv"), content).unwrap();
    let output = millpond(&format!("replay t.csv {args}")).current_dir(&folder).output().unwrap();
    assert_eq!(fs::read(folder.path().join("t.csv")).unwrap(), content, "the trace was changed");
    Run::new(output, fs::read_to_string(folder.path().join("p.csv")).unwrap_or_default())
}

fn replay(rows: &str, args: &str) -> Run {
    replay_file(format!("{HEADER}{rows}").as_bytes(), args)
}

#[test]
fn the_built_in_trace_is_compared_across_every_pool() {
    let run = run("replay");
    assert_eq!((run.status, run.err.as_str()), (Some(0), ""));
    assert!(run.out.contains("34,120 events"), "{}", run.out);
    for policy in Policy::all() {
        assert!(run.out.lines().any(|line| line.starts_with(policy.name())), "{}", run.out);
    }
}

#[test]
fn json_gives_the_figures_of_a_real_trace() {
    let lines = run("replay --pool best-fit --check --json").json();
    let [line] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!(line["pool"], "best-fit");
    assert_eq!(line["events"], 34_120);
    assert_eq!(line["peak_live"], 597_928_864);
    assert_eq!(line["steady_device_calls"], 0);
    assert!(line["peak_reserved"].as_u64() >= line["steady_reserved"].as_u64());
    assert!(line["steady_reserved"].as_u64() >= line["peak_live"].as_u64());
    for key in ["device_calls", "ns_per_event", "steady_ns_per_event", "steady_steps"] {
        assert!(line[key].as_f64().unwrap() > 0.0, "{key}");
    }
    let sum = |key| line[key].as_object().unwrap().values().filter_map(Value::as_u64).sum::<u64>();
    assert_eq!(line["device_calls"], sum("calls") - line["calls"]["queries"].as_u64().unwrap());
    assert_eq!((sum("steady_calls"), &line["calls"]["waits"]), (0, &0.into()));
}

#[test]
fn the_floor_is_shown_where_streams_raise_it() {
    for (between, floor) in [("", 8 * MIB), ("sync,,,1\n", 4 * MIB), ("trim,,,\n", 4 * MIB)] {
        let rows = format!("alloc,1,{0},1\nfree,1,,\n{between}alloc,2,{0},2\n", 4 * MIB);
        assert_eq!(replay(&rows, "--pool direct --json").json()[0]["floor"], floor);
        let out = replay(&rows, "--check").out;
        assert_eq!(out.contains("the trace needs 8"), between.is_empty(), "{out}");
        assert!(out.contains("Check passed"), "{out}");
    }
}

/// Leaves two holes of 4 MiB in 12, and asks for 8.
fn holes() -> String {
    let rows: String = (1..=3).map(|id| format!("alloc,{id},{},0\n", 4 * MIB)).collect();
    format!("{rows}free,1,,\nfree,3,,\nalloc,4,{},0\n", 8 * MIB)
}

#[test]
fn stitching_needs_no_limit_and_no_wait_where_moving_needs_both() {
    let figures = |args: &str| {
        let line = &replay(&holes(), &format!("--pool best-fit --json {args}")).json()[0];
        let [unmaps, waits] = ["unmaps", "waits"].map(|key| line["calls"][key].as_u64().unwrap());
        (line["peak_reserved"].as_u64().unwrap() / MIB, unmaps, waits)
    };
    assert_eq!(figures(""), (12, 0, 0));
    assert_eq!(figures("--paging stitch --limit 12MiB"), (12, 0, 0));
    assert_eq!(figures("--paging move"), (16, 0, 0));
    assert_eq!(figures("--paging move --limit 12MiB"), (12, 2, 1));
}

#[test]
fn paging_reaches_the_pools_that_have_it_and_gives_way_to_the_device() {
    let modes = |args: &str| {
        let lines = replay(&holes(), &format!("--json {args}")).json();
        let paged = lines.iter().filter(|line| line["calls"]["handles"] != 0);
        paged.map(|line| format!("{} {}", line["pool"], line["paging"])).collect::<Vec<_>>()
    };
    assert_eq!(modes(""), [r#""best-fit" "stitch""#, r#""planned" "stitch""#]);
    assert_eq!(modes("--paging move"), [r#""best-fit" "move""#, r#""planned" "move""#]);
    assert!(modes("--paging off").is_empty());
    assert!(modes("--paging stitch --device null-fixed").is_empty());
}

#[test]
fn the_table_says_what_was_done_with_pages() {
    let out = replay(&holes(), "--paging move --limit 12MiB").out;
    assert!(out.contains("best-fit, paging move: handles 6, maps 8, unmaps 2.\n"), "{out}");
    assert!(!out.contains("pow2, paging"), "{out}");
}

#[test]
fn every_pool_passes_the_check_on_every_device() {
    let rows = "op,id,size,stream,label,align,long_lived\nalloc,1,3000000,0,w,,1\nalloc,2,0,0\n\
                alloc,3,1,5\nalloc,4,13,0,,4096\nuse,4,,5\nfree,4\nstep\nfail,,100,0\n\
                alloc,4,9000,5\nfree,3\nfree,2\nstep\n";
    for device in ["null", "null-fixed", "cpu"] {
        let lines =
            replay_file(rows.as_bytes(), &format!("--device {device} --check --json")).json();
        assert_eq!(lines.len(), Policy::all().len());
        assert!(lines.iter().all(|line| line["peak_live"] == 3_009_001), "{lines:?}");
    }
}

#[test]
fn the_default_pool_is_reported_by_its_own_name() {
    assert_eq!(replay("alloc,1,8,0\n", "--pool default --json").json()[0]["pool"], "best-fit");
}

#[test]
fn a_trace_with_no_events_replays() {
    let line = &replay("", "--pool best-fit --json").json()[0];
    assert_eq!((&line["events"], &line["ns_per_event"]), (&0.into(), &0.0.into()));
}

#[test]
fn placements_never_reuse_a_region_number() {
    let rows = "alloc,9,512,0\nfree,9,,\nstep,,,\nalloc,4,512,0\nalloc,5,0,0\n";
    let run = replay(rows, "--pool direct --placements p.csv");
    assert_eq!(run.placements, "id,region,offset\n9,0,0\n4,1,0\n5,,\n", "{}", run.err);
}

#[test]
fn a_block_used_on_another_stream_is_not_reused_until_the_step_ends() {
    let size = 8 * MIB;
    let reserved = |between: &str| {
        let rows = format!("alloc,1,{size},0\nuse,1,,1\nfree,1,,\n{between}alloc,2,{size},0\n");
        replay(&rows, "--pool best-fit --json").json()[0]["peak_reserved"].as_u64().unwrap()
    };
    assert_eq!((reserved(""), reserved("step,,,\n")), (2 * size, size));
}

#[test]
fn a_trace_that_does_not_fit_names_the_event() {
    let rows = format!("alloc,1,{MIB},0\nstep,,,\nalloc,2,{},1\n", 64 * MIB);
    replay(&rows, "--limit 16MiB").assert_fails(3, &["event 2", "line 4", "out of memory"]);
}

#[test]
fn the_limit_flag_overrides_the_limits_in_the_trace() {
    let rows = format!("limit,,{},\nfail,,{},0\n", 4 * MIB, 8 * MIB);
    replay(&rows, "--pool best-fit").assert_fails(3, &["event 1", "line 3"]);
    assert_eq!(replay(&rows, "--pool best-fit --limit 1.5GB").status, Some(0));
}

#[test]
fn a_comparison_succeeds_if_any_pool_fits() {
    // No whole page fits under this limit, but an exact region does.
    let lines = replay("alloc,1,1024,0\n", "--limit 1024 --json").json();
    assert_eq!(lines.iter().find(|line| line["pool"] == "direct").unwrap()["peak_reserved"], 1024);
}

#[test]
fn a_malformed_trace_gets_the_file_the_line_and_the_cause() {
    for (row, cause) in [
        ("grow,2,8,0", "unknown op"),
        ("free,2,,", "not live"),
        ("alloc,1,8,0", "repeated"),
        ("alloc,2,-8,0", "negative"),
        ("alloc,2,1.5E+09,0", "ambiguous"),
    ] {
        replay(&format!("alloc,1,8,0\n{row}\n"), "").assert_fails(2, &["t.csv: line 3", cause]);
    }
    replay_file(&BUILT_IN[..BUILT_IN.len() / 2], "").assert_fails(2, &["t.csv: line ", "cut off"]);
}

#[test]
fn bad_arguments_are_named() {
    run("replay nowhere.csv").assert_fails(2, &["nowhere.csv"]);
    run("replay --pool worst-fit").assert_fails(2, &["worst-fit", "best-fit"]);
    run("replay --device abacus").assert_fails(2, &["abacus", "null-fixed"]);
    run("replay --limit lots").assert_fails(2, &["lots"]);
    run("replay --paging glue").assert_fails(2, &["glue", "stitch"]);
    run("replay --paging move --pool pow2").assert_fails(2, &["--paging", "best-fit"]);
    replay("", "--placements p.csv").assert_fails(2, &["--pool"]);
    replay("", "--pool direct --placements t.csv").assert_fails(2, &["overwrite the input"]);
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = millpond("devices").stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn each_device_is_listed_with_the_paging_of_its_default_pool() {
    for listed in run("devices --json").json() {
        let device = millpond::Device::open(listed["device"].as_str().unwrap()).unwrap();
        let pool = millpond::Pool::builder(device).build().unwrap();
        assert_eq!(listed["paging"], pool.stats().paging.to_string());
    }
    assert!(run("devices").out.contains(" stitch "));
}

#[test]
fn every_listed_device_can_be_replayed_on() {
    let devices = run("devices --json").json();
    assert!(devices.iter().any(|device| device["device"] == "cpu"));
    for device in devices {
        let name = device["device"].as_str().unwrap();
        assert!(run("devices").out.contains(name));
        assert_eq!(replay("alloc,1,8,0\n", &format!("--device {name}")).status, Some(0));
    }
}

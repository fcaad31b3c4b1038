//! `millpond report`: its verdict, its file, and the page in a real browser.
#![cfg(test)]

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const HOSTILE: [&str; 4] = [
    "</script><script>window.injected=1</script>",
    "<img src=x onerror=window.injected=1>",
    "<!--<script>/* data */ &amp;",
    "a\u{1b}[2Jb",
];

struct Report {
    folder: TempDir,
    verdict: String,
    html: String,
}

fn millpond(folder: &Path, args: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
    command.current_dir(folder).args(args.split_whitespace()).output().unwrap()
}

impl Report {
    /// `rows` are `op,id,size,label`.
    fn new(rows: &str, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("t.csv"), format!("op,id,size,label\n{rows}")).unwrap();
        let run = millpond(folder.path(), &format!("report t.csv -o t.html {flags}"));
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let html = fs::read_to_string(folder.path().join("t.html")).unwrap();
        Self { folder, verdict: String::from_utf8(run.stdout).unwrap(), html }
    }

    fn data(&self) -> Value {
        json_after(&self.html, "id=\"data\">")
    }

    #[track_caller]
    fn assert_says(&self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(self.verdict.contains(phrase), "{phrase:?} is not in:\n{}", self.verdict);
        }
    }

    /// Opens the page, and returns what `report/probe.js` saw; `None` without a browser.
    fn browse(&self) -> Option<Value> {
        let names = ["chromium", "chromium-browser"];
        let Some(browser) = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .flat_map(|folder| names.map(|name| folder.join(name)))
            .find(|path| path.is_file())
        else {
            // Written past the test harness, which would hide `eprintln!`.
            writeln!(io::stderr(), "skipped: chromium is not on PATH").unwrap();
            return None;
        };
        let page = self.folder.path().join("probed.html");
        let listen = "<script>var errors = []; onerror = (e) => errors.push(e);</script></head>";
        let probe = include_str!("report/probe.js");
        let html = self.html.replacen("</head>", listen, 1);
        fs::write(&page, format!("{html}<script>{probe}</script>")).unwrap();

        let mut command = Command::new(browser);
        command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
        command.args(["--disable-background-networking", "--disable-component-update"]);
        command.args(["--disable-sync", "--window-size=1200,1000", "--dump-dom"]);
        command.arg(format!("--user-data-dir={}", self.folder.path().join("profile").display()));
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&page.metadata().unwrap()) == 0 {
            // We made that file, so we are root, for whom Chromium starts no other way.
            command.arg("--no-sandbox");
        }
        let run = command.arg(&page).stdin(Stdio::null()).output().unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let seen = json_after(&String::from_utf8(run.stdout).unwrap(), "id=\"seen\">");
        assert_eq!(seen["errors"], json!([]));
        Some(seen)
    }
}

fn json_after(html: &str, marker: &str) -> Value {
    let (_, rest) = html.split_once(marker).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn hostile_rows() -> String {
    (0..).zip(HOSTILE).map(|(id, label)| format!("alloc,{id},{MIB},{label}\n")).collect()
}

#[test]
fn the_smallest_limit_is_one_that_replay_fits_and_a_page_less_is_not() {
    // Half of each page is freed, so the pages under the live blocks are more than their bytes.
    let mut rows: String = (0..16).map(|id| format!("alloc,{id},{MIB},\n")).collect();
    rows.extend((0..16).step_by(2).map(|id| format!("free,{id},,\n")));
    let report = Report::new(&format!("{rows}alloc,99,{},\n", 8 * MIB), "--limit 16MiB");
    let (_, rest) = report.verdict.split_once("finishes the trace is ").unwrap();
    let smallest: u64 = rest.split(' ').next().unwrap().parse().unwrap();
    assert!(smallest > 16);
    report.assert_says(&["Needs 16 MiB", "does not fit", "The live bytes would fit"]);
    let status = |limit| {
        let args = format!("replay t.csv --pool best-fit --limit {limit}MiB");
        millpond(report.folder.path(), &args).status.code()
    };
    assert_eq!([status(smallest), status(smallest - 2)], [Some(0), Some(3)]);
}

#[test]
fn a_recorded_failure_is_explained_with_what_would_fit() {
    let rows =
        format!("limit,,{},\nalloc,1,{},weights\nfail,,{},logits\n", 8 * MIB, 6 * MIB, 4 * MIB);
    Report::new(&rows, "").assert_says(&[
        "Needs 10 MiB; best-fit fits in 10 MiB.",
        "4 MiB (\"logits\") failed at event 2 with 6 MiB live",
        "pass the limit of 8 MiB by 2 MiB",
        "raise the limit by 2 MiB",
        "\"weights\" holds the most",
    ]);
}

#[test]
fn a_failure_with_room_to_spare_is_blamed_on_the_allocator() {
    let rows = format!("limit,,{},\nalloc,1,{MIB},\nfail,,{MIB},\n", 8 * MIB);
    Report::new(&rows, "").assert_says(&["6 MiB under the limit", "best-fit finishes."]);
}

#[test]
fn a_trace_that_fits_no_device_still_gets_a_report() {
    let report = Report::new(&format!("alloc,1,512,\nfail,,{},\n", u64::MAX), "");
    report.assert_says(&["cannot finish under any limit"]);
    let Some(seen) = report.browse() else { return };
    assert!(seen["text"].as_str().unwrap().contains("does not fit"));
}

#[test]
fn an_empty_trace_says_so() {
    Report::new("step,,,\nalloc,1,0,\n", "").assert_says(&["allocates no memory"]);
    let Some(seen) = Report::new("", "").browse() else { return };
    assert!(seen["text"].as_str().unwrap().contains("allocates no memory"));
}

#[test]
fn a_leak_grows_but_warm_up_and_a_cache_that_empties_do_not() {
    let mut rows = String::new();
    for step in 0..13 {
        writeln!(rows, "alloc,{step},4096,losses\nalloc,{},8192,cache", 100 + step).unwrap();
        if step < 2 {
            writeln!(rows, "alloc,{},{MIB},optimizer", 200 + step).unwrap();
        }
        if step % 5 == 4 {
            rows.extend((step - 4..=step).map(|old| format!("free,{},,\n", 100 + old)));
        }
        rows += "step,,,\n";
    }
    let report = Report::new(&rows, "");
    report.assert_says(&["\"losses\" grows by 4 KiB a step."]);
    let leak = json!({"label": "losses", "bytes": 11 * 4096, "steps": 11, "rises": 11, "left_behind": [4096, 11]});
    assert_eq!(report.data()["growth"], json!([leak]));
}

#[test]
fn a_long_trace_is_thinned_but_keeps_its_peak_and_says_what_was_left_out() {
    const SIZE: u64 = MIB;
    const SPIKE: u64 = 1 << 38;
    // Long labels, lives and addresses, so that even the most blocks a map may have are too many.
    let mut rows = String::new();
    for id in 0..251_000 {
        let label = if id < 3000 { format!("{id}{}", "<".repeat(900)) } else { String::new() };
        writeln!(rows, "alloc,{id},{SIZE},{label}").unwrap();
        if id == 99_999 {
            writeln!(rows, "alloc,999999,{SPIKE},\nfree,999999,,").unwrap();
        }
    }
    let report = Report::new(&rows, "");
    assert!(report.html.len() < 10_000_000, "{}", report.html.len());
    let data = report.data();
    let most = |list: &Value| list.as_array().unwrap().iter().filter_map(Value::as_u64).max();
    let peak = Some(100_000 * SIZE + SPIKE);
    assert_eq!(most(&data["live"]["points"]), peak);
    assert_eq!(data["pools"][0]["name"], "direct");
    assert_eq!(most(&data["pools"][0]["reserved"]["points"]), peak);
    let shown = data["map"]["size"].as_array().unwrap().len() as u64;
    assert!((100_000..250_000).contains(&shown), "{shown}");
    assert_eq!(data["map"]["left_out"], 251_001 - shown);
    let Some(seen) = report.browse() else { return };
    assert!(seen["text"].as_str().unwrap().contains("are left out"));
}

#[test]
fn labels_stay_text_in_the_terminal_the_file_and_the_browser() {
    let report = Report::new(&format!("{}fail,,1,{}\n", hostile_rows(), HOSTILE[3]), "");
    report.assert_says(&["a\\u{1b}[2Jb"]);
    assert!(!report.verdict.contains('\u{1b}'));
    assert_eq!(report.html.matches("</script>").count(), 2);
    assert_eq!(report.data()["map"]["labels"], json!(HOSTILE));
    let Some(seen) = report.browse() else { return };
    assert_eq!(seen["injected"], false);
    for label in HOSTILE {
        assert!(seen["text"].as_str().unwrap().contains(label), "{label}");
    }
}

#[test]
fn the_map_names_the_block_under_the_pointer_and_zooms() {
    let Some(seen) = Report::new(&hostile_rows(), "").browse() else { return };
    let tip = |when: &str| seen[when].as_str().unwrap().lines().next().unwrap_or_default();
    assert_eq!([tip("whole"), tip("zoomed"), tip("reset")], [HOSTILE[2], HOSTILE[0], HOSTILE[2]]);
}

#[test]
fn the_page_warns_of_a_recording_that_lost_its_end() {
    const WARNING: &str = "THE RECORDING IS INCOMPLETE";
    let report = Report::new("alloc,1,8,\nlost,,,\n", "");
    assert!(report.data()["warnings"][0].as_str().unwrap().starts_with(WARNING));
    let Some(seen) = report.browse() else { return };
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains(WARNING) && text.contains("only a lower bound"), "{text}");
}

#[test]
fn the_trace_is_never_overwritten() {
    let report = Report::new("alloc,1,8,\n", "");
    assert_eq!(millpond(report.folder.path(), "report t.csv -o ./t.csv").status.code(), Some(2));
    assert!(fs::read_to_string(report.folder.path().join("t.csv")).unwrap().starts_with("op,"));
}

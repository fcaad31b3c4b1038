//! The page: its size, and what a reader can do in it.

use std::fmt::Write as _;

use serde_json::{Value, json};

use crate::browser::{NARROW, WIDE};
use crate::snapshots::{Snapshot, diff, stack_through};
use crate::{MIB, Report};

const HOSTILE: [&str; 4] = [
    "</script><script>window.injected=1</script>",
    "<img src=x onerror=window.injected=1>",
    "<!--<script>/* data */ &amp;",
    "a\u{1b}[2Jb",
];

fn hostile_rows() -> String {
    (0..).zip(HOSTILE).map(|(id, label)| format!("alloc,{id},{MIB},{label}\n")).collect()
}

#[test]
fn a_trace_that_fits_no_device_still_gets_a_report() {
    let report = Report::new(&format!("alloc,1,512,\nfail,,{},\n", u64::MAX), "");
    report.assert_says(&["no device could hold it"]);
    assert!(report.text().is_none_or(|text| text.contains("does not fit")));
}

#[test]
fn an_empty_trace_says_so() {
    Report::new("step,,,\nalloc,1,0,\n", "").assert_says(&["allocates no memory"]);
    assert!(Report::new("", "").text().is_none_or(|text| text.contains("allocates no memory")));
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
    let data = report.data();
    let most = |list: &Value| list.as_array().unwrap().iter().filter_map(Value::as_u64).max();
    let peak = Some(100_000 * SIZE + SPIKE);
    assert_eq!(most(&data["live"]["points"]), peak);
    assert_eq!(data["pools"][0]["name"], "direct");
    assert_eq!(most(&data["pools"][0]["reserved"]["points"]), peak);
    let shown = data["map"]["size"].as_array().unwrap().len() as u64;
    assert!((100_000..250_000).contains(&shown), "{shown}");
    assert_eq!(data["map"]["left_out"], 251_001 - shown);
    assert!(report.text().is_none_or(|text| text.contains("are left out")));
}

#[test]
fn many_devices_with_deep_stacks_fit_in_one_page() {
    let frames = |device| {
        (0..60).map(
            move |n| json!({"filename": format!("{}{device}.py", "<".repeat(190)), "line": n + 1}),
        )
    };
    let traces: Vec<_> = (0..200)
        .map(|device| json!([{"action": "alloc", "addr": 8, "size": 8, "frames": Vec::from_iter(frames(device))}]))
        .collect();
    let report = Report::of(json!({"device_traces": traces}).to_string(), "");
    assert_eq!(report.json_lines("report t").len(), 200);
    assert!(report.text().is_none_or(|text| text.contains("174 devices remain")));
}

#[test]
fn labels_stay_text_in_the_terminal_the_file_and_the_browser() {
    let rows = format!("op,id,size,label\n{}fail,,1,{}\n", hostile_rows(), HOSTILE[3]);
    let files = [("a", &b"op,id,size\n"[..]), ("b", rows.as_bytes())];
    for report in ["report b", "diff a b"].map(|command| Report::run(&files, command)) {
        report.assert_says(&["a\\u{1b}[2Jb"]);
        assert!(!report.verdict.contains('\u{1b}'));
        assert_eq!(report.html.matches("</script>").count(), 2);
        let steps = r#"seen.all = [...document.querySelectorAll("table .link")].flatMap((link) => (link.click(), opened()));"#;
        let Some(seen) = report.browse(WIDE, &[], steps) else { continue };
        for label in HOSTILE {
            assert!(seen["text"].as_str().unwrap().contains(label), "{label}");
            assert!(seen["all"].as_array().unwrap().contains(&label.into()), "{label}");
        }
    }
}

#[test]
fn the_map_names_the_block_under_the_pointer_and_zooms() {
    let steps = r#"
        seen.whole = point(".map", "pointermove", 0.9, 0.4);
        point(".map", "pointerdown", 0.2, 0.8);
        point(".map", "pointerup", 0.8, 0.9);
        seen.zoomed = point(".map", "pointermove", 0.9, 0.4);
        find(".reset").click();
        seen.reset = point(".map", "pointermove", 0.9, 0.4);
        dispatchEvent(new Event("scroll"));
        seen.scrolled = tip();"#;
    let Some(seen) = Report::new(&hostile_rows(), "").browse(WIDE, &[], steps) else { return };
    let tip = |when: &str| seen[when].as_str().unwrap().lines().next().unwrap_or_default();
    assert_eq!(
        ["whole", "zoomed", "reset", "scrolled"].map(tip),
        [HOSTILE[2], HOSTILE[0], HOSTILE[2], ""]
    );
    assert!(seen["whole"].as_str().unwrap().ends_with("live at the end"));
}

#[test]
fn on_a_phone_a_block_a_row_a_branch_and_a_legend_entry_each_open_their_stack() {
    let steps = r#"
        tap(".map", 0.95, 0.5);
        seen.touch = opened();
        ["ArrowUp", "Enter"].forEach(press);
        seen.keys = opened();
        find(".by-size .link").click();
        seen.row = opened();
        find(".tree .link").click();
        seen.branch = opened();
        find(".map-legend .link").click();
        seen.legend = opened().length;
        seen.labelWidth = find(".by-size td").offsetWidth;
        find(".map").scrollIntoView();
        seen.tipFits = [0.3, 0.6, 0.95].every((x) => {
            const text = point(".map", "pointermove", x, 0.9);
            const { left, right, top, bottom } = find('#tip').getBoundingClientRect();
            return text !== "" && left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
        });"#;
    let Some(seen) = Snapshot::of_callers([2, 7, 1]).report().browse(NARROW, &[], steps) else {
        return;
    };
    for way in ["touch", "keys", "row", "branch"] {
        assert_eq!(seen[way], stack_through(52), "{way}");
    }
    assert_eq!((&seen["legend"], &seen["tipFits"]), (&json!(12), &json!(true)));
    assert!(seen["labelWidth"].as_u64().unwrap() > 300);
}

#[test]
fn any_moment_can_be_picked_and_zooming_to_the_peak_narrows_both_axes() {
    let rows: String = (0..300).map(|id| format!("alloc,{id},{MIB},line {}\n", id / 10)).collect();
    let steps = r#"
        seen.checked = [...document.querySelectorAll("label:has(:checked)")].map((label) => label.innerText);
        find(".by-line .more").click();
        seen.rows = find(".by-line table").rows.length;
        find(".moment").value = 15;
        find(".moment").dispatchEvent(new Event("input"));
        seen.tree = find(".moment-title").innerText + find(".tree").innerText.replaceAll("\n", " ");
        find(".to-peak").click();
        seen.shares = [views[0].time, ...views[0].plots.map((plot) => plot.space)].map((axis) => axis.span / axis.end);
        seen.background = getComputedStyle(document.body).backgroundColor;"#;
    let dark = ["--blink-settings=preferredColorScheme=0"];
    let Some(seen) = Report::new(&rows, "").browse(WIDE, &dark, steps) else { return };
    assert!(seen["text"].as_str().unwrap().contains("20 rows remain") && seen["rows"] == 31);
    assert_eq!(seen["checked"], json!(["live", "millpond"]));
    assert_eq!(seen["tree"], "Live at event 15: 15 MiB10 MiB line 0 5 MiB line 1");
    assert!(seen["shares"].as_array().unwrap().iter().all(|share| share.as_f64().unwrap() < 0.2));
    assert_eq!(seen["background"], "rgb(17, 21, 26)");
}

#[test]
fn a_diffs_page_opens_each_stack() {
    let steps = r##"seen.stacks = ["#gains", "#falls"].map((id) => (find(`${id} .link`).click(), opened()));"##;
    let Some(seen) = diff().browse(NARROW, &[], steps) else { return };
    assert!(seen["text"].as_str().unwrap().contains("+192 MiB"));
    assert_eq!(seen["stacks"], json!([73, 31].map(stack_through)));
}

#[test]
fn the_page_warns_of_a_recording_that_lost_its_end() {
    const WARNING: &str = "THE RECORDING IS INCOMPLETE";
    let report = Report::new("alloc,1,8,\nlost,,,\n", "");
    assert!(report.json()["caveats"][0].as_str().unwrap().starts_with(WARNING));
    assert!(
        report
            .text()
            .is_none_or(|text| text.contains(WARNING) && text.contains("only a lower bound"))
    );
}

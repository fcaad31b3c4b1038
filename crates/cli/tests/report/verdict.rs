//! Limits, failures and leaks, in our own traces.

use std::fmt::Write as _;
use std::fs;

use crate::{MIB, Report, millpond};

#[test]
fn the_smallest_limit_is_one_that_replay_fits_and_a_page_less_is_not() {
    // Half of each page is freed, so the pages under the live blocks are more than their bytes.
    let mut rows: String = (0..16).map(|id| format!("alloc,{id},{MIB},\n")).collect();
    rows.extend((0..16).step_by(2).map(|id| format!("free,{id},,\n")));
    let report = Report::new(&format!("{rows}alloc,99,{},\n", 8 * MIB), "--limit 16MiB");
    let smallest = report.json()["smallest_limit"].as_u64().unwrap() / MIB;
    assert!(smallest > 16);
    report.assert_says(&["needs 16 MiB", "does not fit", "The live bytes would fit"]);
    report.assert_says(&[&format!("finishes the trace is {smallest} MiB"), "driver"]);
    let status = |limit| {
        let args = format!("replay t --pool best-fit --limit {limit}MiB");
        millpond(report.folder.path(), &args).status.code()
    };
    assert_eq!([status(smallest), status(smallest - 2)], [Some(0), Some(3)]);
}

#[test]
fn the_headlines_figure_fits_as_a_limit() {
    let rows = "alloc,0,2877435904,\n";
    Report::new(rows, "--limit 2.68GiB").assert_says(&["would reserve 2.69 GiB", "does not fit"]);
    Report::new(rows, "--limit 2.69GiB").assert_says(&["millpond finishes the trace."]);
}

#[test]
fn a_recorded_failure_is_explained_with_what_would_fit() {
    let rows =
        format!("limit,,{},\nalloc,1,{},weights\nfail,,{},logits\n", 8 * MIB, 6 * MIB, 4 * MIB);
    Report::new(&rows, "").assert_says(&[
        "Out of memory. The job needs 10 MiB; millpond would reserve 10 MiB",
        "another allocator will not help",
        "4 MiB (\"logits\") failed with 6 MiB live",
        "pass the 8 MiB that it could have by 2 MiB",
        "raise the limit by 2 MiB",
        "\"weights\" holds the most",
    ]);
}

#[test]
fn a_failure_with_room_to_spare_is_blamed_on_the_allocator() {
    let rows = format!("limit,,{},\nalloc,1,{MIB},\nfail,,{MIB},\n", 8 * MIB);
    Report::new(&rows, "").assert_says(&["6 MiB under the 8 MiB", "Next: run it on millpond"]);
}

#[test]
fn a_request_that_passed_on_a_retry_is_not_counted() {
    let [six, four] = [6 * MIB, 4 * MIB];
    let start = format!("alloc,1,{six},\nfail,,{four},x\nfree,1,,\ntrim,,,\n");
    let report = Report::new(&format!("{start}alloc,2,{four},\n"), "");
    assert_eq!([&report.json()["needs"], &report.json()["default_reserved"]], [six; 2]);
    assert!(!report.verdict.contains("Out of memory"));
    report.assert_says(&["passed on a retry are not counted: 1, of up to 4 MiB"]);
    let next_batch = format!("{start}alloc,3,8,\nalloc,2,{four},x\n");
    assert_eq!(Report::new(&next_batch, "").json()["needs"], six + four);
}

#[test]
fn neither_a_trickle_nor_outputs_that_replace_inputs_is_called_a_leak() {
    let steps =
        |row: &dyn Fn(u64) -> String| (0..8).map(|n| row(n) + "\nstep,,,\n").collect::<String>();
    let trickle = Report::new(
        &format!("alloc,99,{},\n{}", 4096 * MIB, steps(&|n| format!("alloc,{n},4,loss"))),
        "",
    );
    trickle.assert_says(&["\"loss\" grows by 4 B a step"]);
    let inputs: String = (0..8).map(|n| format!("alloc,{n},{},in\n", 16 * MIB)).collect();
    let falling = steps(&|n| format!("free,{n},,\nalloc,{n},{},out", 8 * MIB));
    for report in [trickle, Report::new(&(inputs + &falling), "")] {
        assert!(report.verdict.starts_with("The job needs"), "{}", report.verdict);
    }
}

#[test]
fn steps_after_the_last_allocation_neither_hide_a_leak_nor_clear_one() {
    let leak = |step: &str| (0..4).map(|n| format!("alloc,{n},{MIB},\n{step}")).collect::<String>();
    let torn_down = leak("step,,,\n") + "free,0,,\nfree,1,,\nfree,2,,\nstep,,,\n";
    assert_eq!(Report::new(&torn_down, "").json()["growth_per_step"], MIB);
    Report::new(&(leak("") + &"step,,,\n".repeat(4)), "").assert_says(&["the file has 1."]);
}

#[test]
fn a_larger_limit_gets_the_credit_for_a_fit() {
    let rows = format!("limit,,{},\nalloc,1,{},\nfail,,{},\n", 8 * MIB, 6 * MIB, 4 * MIB);
    Report::new(&rows, "--limit 20MiB").assert_says(&["Next: give it 20 MiB"]);
}

#[test]
fn a_leak_grows_but_warm_up_and_a_cache_that_empties_do_not() {
    for leak in [4096, 0] {
        let mut rows = String::new();
        for step in 0..13 {
            writeln!(rows, "alloc,{step},{leak},losses\nalloc,{},8192,cache", 100 + step).unwrap();
            if step < 2 {
                writeln!(rows, "alloc,{},{MIB},optimizer", 200 + step).unwrap();
            }
            if step % 5 == 4 {
                rows.extend((step - 4..=step).map(|old| format!("free,{},,\n", 100 + old)));
            }
            rows += "step,,,\n";
        }
        let report = Report::new(&rows, "");
        let said =
            if leak > 0 { "\"losses\" grows by 4 KiB a step." } else { "Nothing keeps growing" };
        report.assert_says(&[said]);
        assert_eq!(report.verdict.starts_with("Likely a leak"), leak > 0);
        let growth = report.data()["growth"].take();
        assert_eq!(growth.as_array().unwrap().len(), usize::from(leak > 0));
        assert!(leak == 0 || growth[0]["left_behind"] == serde_json::json!([4096, 11]));
    }
}

#[test]
fn a_leak_is_seen_although_each_block_has_its_own_label() {
    let rows: String =
        (0..30).map(|n| format!("alloc,{n},{},request {n}\nstep,,,\n", 8 * MIB)).collect();
    let report = Report::new(&rows, "");
    assert!(report.verdict.starts_with("Likely a leak: memory grows by 8 MiB a step."));
    assert_eq!(report.json()["growth_per_step"], 8 * MIB);
}

#[test]
fn a_label_of_several_lines_is_a_stack() {
    let report = Report::new("alloc,0,8,\"inner\nouter\"\n", "");
    assert_eq!(report.json()["at_peak"][0]["stack"], serde_json::json!(["inner", "outer"]));
}

#[test]
fn no_input_is_overwritten() {
    let report = Report::new("alloc,1,8,\n", "");
    for command in ["report t -o ./t", "diff - t -o ./t"] {
        assert_eq!(millpond(report.folder.path(), command).status.code(), Some(2));
    }
    assert!(fs::read_to_string(report.folder.path().join("t")).unwrap().starts_with("op,"));
}

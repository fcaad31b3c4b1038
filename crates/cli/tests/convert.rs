//! `millpond convert`, and the reading of files that every command shares.
#![cfg(test)]

use std::fs;
use std::path::Path;
use std::process::Command;

const TRACE: &str = "op,id,size,stream\nalloc,0,1024,0\nstep,,,\nfree,0,,\n";

/// The exit status and standard error.
fn run(folder: &Path, args: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
    let output = command.args(args.split(' ')).current_dir(folder).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_cut_recording_passes_through_every_format_with_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("a.csv"), format!("{TRACE}alloc,1,20")).unwrap();
    let (status, err) = run(folder, "convert a.csv -o b.pickle");
    assert!(status == Some(0) && err.starts_with("warning: a.csv: line 5"), "{err}");
    assert_eq!(run(folder, "convert b.pickle --trace-device 0 -o c.csv.gz").0, Some(0));
    assert_eq!(run(folder, "convert c.csv.gz -o d.csv").0, Some(0));
    assert_eq!(fs::read_to_string(folder.join("d.csv")).unwrap(), TRACE);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 4);

    let (status, err) = run(folder, "plan a.csv -o p");
    assert!(status == Some(0) && err.starts_with("warning: a.csv: line 5"), "{err}");
    assert_eq!(run(folder, "plan b.pickle --trace-device 0 -o p").0, Some(0));
    assert_eq!(run(folder, "plan b.pickle --trace-device 7 -o p").0, Some(2));
}

#[test]
fn a_bad_output_is_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.csv"), TRACE).unwrap();
    for (output, cause) in
        [("a.csv", "overwrite"), ("b.txt", ".pickle"), ("no/b.csv", "cannot write")]
    {
        let (status, err) = run(folder.path(), &format!("convert a.csv -o {output}"));
        assert!(status == Some(2) && err.contains(cause), "{err}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn the_trace_is_not_overwritten_through_a_hard_link_or_standard_input() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("a.csv");
    fs::write(&trace, TRACE).unwrap();
    fs::hard_link(&trace, folder.path().join("b.csv")).unwrap();
    for args in ["report a.csv -o b.csv", "report - -o a.csv", "convert - -o a.csv"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
        command.args(args.split(' ')).current_dir(&folder).stdin(fs::File::open(&trace).unwrap());
        let err = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(err.contains("would overwrite"), "{args}: {err}");
        assert_eq!(fs::read_to_string(&trace).unwrap(), TRACE);
    }
}

#[test]
fn what_a_snapshot_has_no_place_for_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("plain.csv"), TRACE).unwrap();
    assert_eq!(run(folder, "convert plain.csv -o b.pickle"), (Some(0), String::new()));
    let rich = "op,id,size,stream,align\nlimit,,9999,,\nalloc,0,8,0,64\nuse,0,,1,\nuse,0,,2,\n";
    fs::write(folder.join("rich.csv"), rich).unwrap();
    assert_eq!(run(folder, "convert rich.csv -o b.csv"), (Some(0), String::new()));
    let (status, err) = run(folder, "convert rich.csv -o b.pickle");
    let named = err.ends_with(": `use` rows (2), `limit` rows (1), `align` (1)\n");
    assert!(status == Some(0) && named, "{err}");
}

#[test]
fn trims_and_syncs_stay_in_csv_and_leave_a_plan_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let read = |name| fs::read(folder.join(name)).unwrap();
    fs::write(folder.join("plain.csv"), TRACE).unwrap();
    fs::write(folder.join("a.csv"), TRACE.replace("step", "sync,,,3\nsync,,,\ntrim,,,\nstep"))
        .unwrap();
    for args in ["convert a.csv -o b.csv", "plan a.csv -o p", "plan plain.csv -o q", "report a.csv"]
    {
        assert_eq!(run(folder, args), (Some(0), String::new()), "{args}");
    }
    assert_eq!((read("a.csv"), read("p")), (read("b.csv"), read("q")));
    let (status, err) = run(folder, "convert a.csv -o b.pickle");
    assert!(status == Some(0) && err.ends_with(": `sync` rows (2)\n"), "{err}");
    assert_eq!(run(folder, "convert b.pickle -o c.csv").0, Some(0));
    assert_eq!(read("c.csv"), TRACE.replace("step", "trim,,,\nstep").as_bytes());
}

//! `millpond plan` and `replay --plan`, run as a user runs them.
#![cfg(test)]

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const PROBLEM: &str = "id,lower,upper,size\na,0,2,100\nb,1,3,50\nc,2,4,100\n";

/// A folder with the file `in`.
struct Folder(TempDir);

impl Folder {
    fn with(input: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in"), input).unwrap();
        Self(folder)
    }

    /// Returns standard output on success, and standard error otherwise.
    #[track_caller]
    fn run(&self, args: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
        let output = command.args(args.split(' ')).current_dir(&self.0).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert_eq!(output.status.code(), Some(status), "{args}: {err}");
        if status == 0 { out } else { err }
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn offsets(&self) -> Vec<u64> {
        let offset = |row: &str| row.rsplit(',').next().unwrap().parse().unwrap();
        self.text("out").lines().skip(1).map(offset).collect()
    }
}

#[test]
fn a_plan_serves_a_whole_run_in_its_peak_live_bytes() {
    let step = "alloc,2,4194304,3\nalloc,3,0,3\nalloc,4,2097152,3\nfree,2,,\n\
                alloc,5,6291456,3\nfree,3,,\nfree,4,,\nfree,5,,\nstep,,,\n";
    let folder =
        Folder::with(format!("op,id,size,stream\nalloc,1,2097152,3\nstep,,,\n{}", step.repeat(4)));
    assert!(folder.run("plan in -o out", 0).contains("a repeating step of 3"));
    let args = "replay in --plan out --device null-fixed --check --placements p";
    let line: Value = serde_json::from_str(&folder.run(&format!("{args} --json"), 0)).unwrap();
    assert_eq!((&line["pool"], &line["peak_reserved"]), (&"planned".into(), &line["peak_live"]));
    assert!(line["planned_share"].as_f64().unwrap() >= 13.0 / 17.0, "{line}");
    assert!(folder.run("replay in --plan out --pool pow2", 2).contains("--pool planned"));
    assert!(folder.run("replay in --plan in", 2).contains("in: this is not a plan"));
}

#[test]
fn a_plan_for_another_program_does_no_harm() {
    let folder = Folder::with("op,id,size\nalloc,1,999999999\nfree,1,\nalloc,2,999999999\n");
    folder.run("plan in -o out", 0);
    assert!(folder.run("replay --plan out --check", 0).contains("Check passed"));
}

#[test]
fn a_problem_is_written_back_with_offsets() {
    let folder = Folder::with(PROBLEM);
    assert!(folder.run("plan in -o out --capacity 150 --time-limit 5", 0).contains("150 B"));
    assert!(folder.text("out").starts_with("id,lower,upper,size,offset\na,0,2,100,"));
    assert!([[0, 100, 0], [50, 0, 50]].iter().any(|right| folder.offsets() == right));
    folder.run("plan out -o again", 0);
    assert_eq!(folder.text("again"), folder.text("out"));
}

#[test]
fn a_spreadsheet_with_inclusive_ends_and_alignments_is_understood() {
    let folder = Folder::with(
        "\u{feff}Model\r\nSize;End;ID;Start;Alignment\r\n10;1;a;0;64\r\n10.0;2;b;1;64\r\n",
    );
    folder.run("plan in -o out --time-limit 0", 0);
    assert_eq!(folder.offsets().iter().sum::<u64>(), 64);
    assert!(folder.text("out").contains("\n10,2,b,1,64,"));
}

#[test]
fn a_missed_capacity_exits_with_3_and_keeps_the_answer() {
    let folder = Folder::with(PROBLEM);
    assert!(folder.run("plan in -o out --capacity 149", 3).contains("150 bytes are live"));
    assert_eq!(folder.offsets().len(), 3);
}

#[test]
fn mistakes_are_named_and_lose_nothing() {
    for (input, args, words) in [
        ("id,lower,upper,size\na,5,2,1\n", "-o out", "line 2: the buffer ends at 2"),
        ("id,lower,upper,size\na,1,2,\n", "-o out", "line 2: `size` is missing"),
        ("id,lower,size\na,1,2\n", "-o out", "no `upper` column"),
        ("id,lower,upper,size\na,1,2,3\nTotal,1,2,3\n", "-o out", "line 3: this looks like"),
        (PROBLEM, "-o in", "overwrite the input"),
        (PROBLEM, "-o no/out", "folder does not exist"),
        (PROBLEM, "-o out --time-limit -1", "number of seconds"),
    ] {
        let folder = Folder::with(input);
        let error = folder.run(&format!("plan in {args}"), 2);
        assert!(error.contains(words), "{error}");
        assert_eq!(folder.text("in"), input);
        assert!(!folder.0.path().join("out").exists());
    }
}

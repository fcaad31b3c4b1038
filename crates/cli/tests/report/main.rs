//! `millpond report` and `diff`: what they say, their files, and their pages in a real browser.
#![cfg(test)]

mod browser;
mod page;
mod snapshots;
mod verdict;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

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
        Self::of(format!("op,id,size,label\n{rows}"), flags)
    }

    fn of(file: impl AsRef<[u8]>, flags: &str) -> Self {
        Self::run(&[("t", file.as_ref())], &format!("report t {flags}"))
    }

    fn run(files: &[(&str, &[u8])], command: &str) -> Self {
        let folder = TempDir::new().unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        let run = millpond(folder.path(), &format!("{command} -o t.html"));
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let html = fs::read_to_string(folder.path().join("t.html")).unwrap();
        assert!(html.len() < 10_000_000, "{}", html.len());
        Self { folder, verdict: String::from_utf8(run.stdout).unwrap(), html }
    }

    /// What the page knows of the first device.
    fn data(&self) -> Value {
        json_after(&self.html, "id=\"data\">")["devices"][0].take()
    }

    fn json_lines(&self, command: &str) -> Vec<Value> {
        let lines = millpond(self.folder.path(), &format!("{command} --json")).stdout;
        let lines = String::from_utf8(lines).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn json(&self) -> Value {
        self.json_lines("report t").remove(0)
    }

    #[track_caller]
    fn assert_says(&self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(self.verdict.contains(phrase), "{phrase:?} is not in:\n{}", self.verdict);
        }
    }
}

fn json_after(html: &str, marker: &str) -> Value {
    let (_, rest) = html.rsplit_once(marker).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

/// Says so past the test harness, which would hide `eprintln!`.
fn skip(why: &str) {
    use std::io::Write;
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

//! `cargo xtask test`: every test and doctest, then one summary that counts skips as skips.
//!
//! libtest cannot skip at run time. A test that lacks something writes one line,
//! `SKIPPED <test>: <why>`, straight to `std::io::stderr()` and returns. A GPU back end's tests
//! write `<back end> tests run on: <what>` in the same way, and the summary repeats it.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use crate::backend::BACKENDS;
use crate::process::{self, cargo, describe};
use crate::torch;

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    if arguments == ["candle"] {
        return process::run(&mut Command::new(
            process::root().join("benches/peers/candle/run.sh"),
        ));
    }
    let mut summary = Summary::default();
    let mut outcomes = Vec::new();
    let filters = arguments.split_first().filter(|(first, _)| *first == "torch").map(|all| all.1);
    if filters.is_none() {
        let mut command = cargo(&["test", "--all-features", "--no-fail-fast"]);
        outcomes.push(summary.run(command.args(select(arguments))));
    }
    let required = std::env::var("MILLPOND_REQUIRE").unwrap_or_default().contains("torch");
    if filters.is_some() || arguments.is_empty() && (required || torch::is_installed()) {
        match torch::tests(filters.unwrap_or_default()) {
            Ok(commands) => outcomes.extend(commands.into_iter().map(|mut c| summary.run(&mut c))),
            Err(error) => outcomes.push(Err(error)),
        }
    } else if arguments.is_empty() {
        summary.skipped += 1;
        let why = "PyTorch is not in the cache; `cargo xtask test torch` downloads it";
        summary.notes.push(format!("SKIPPED the Python package: {why}"));
    }
    println!("\n{summary}");
    process::all(outcomes)
}

/// Turns a leading back end's name into its packages. Without one, the whole workspace runs.
fn select(arguments: &[String]) -> Vec<&str> {
    let mut words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match BACKENDS.iter().find(|backend| words.first() == Some(&backend.name)) {
        Some(backend) => {
            let driver = backend.test_driver.map(|(package, _)| package);
            let packages = std::iter::once(backend.package).chain(backend.twin).chain(driver);
            words.splice(..1, packages.flat_map(|package| ["-p", package]));
        }
        None => words.insert(0, "--workspace"),
    }
    words
}

/// Copies lines as they come, and returns them all.
fn relay(from: impl Read, mut to: impl Write) -> io::Result<String> {
    let mut from = BufReader::new(from);
    let mut text = Vec::new();
    loop {
        let start = text.len();
        if from.read_until(b'\n', &mut text)? == 0 {
            return Ok(String::from_utf8_lossy(&text).into_owned());
        }
        to.write_all(&text[start..])?;
    }
}

#[derive(Debug, Default)]
struct Summary {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// A line for each test that failed or was skipped.
    notes: Vec<String>,
    /// What each GPU back end ran on.
    hardware: BTreeSet<String>,
}

impl Summary {
    /// Runs a command that reports as `cargo test` does, passing its output on.
    fn run(&mut self, command: &mut Command) -> Result<()> {
        let shown = describe(command);
        eprintln!("$ {shown}");
        // Two pipes, so that libtest's own output cannot land in the middle of a skip's line.
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start `{shown}`"))?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).context("cargo has no pipes")?;
        let errors = std::thread::spawn(move || relay(stderr, io::stderr()));
        let output = relay(stdout, io::stdout());
        let status = child.wait()?;
        let errors = errors.join().map_err(|_| anyhow!("cannot read cargo's standard error"))?;

        let before = self.passed + self.skipped;
        self.read(&output?, &errors?);
        ensure!(status.success(), "`{shown}` failed ({status})");
        ensure!(self.passed + self.skipped > before, "`{shown}` ran no test");
        Ok(())
    }

    fn read(&mut self, stdout: &str, stderr: &str) {
        for line in stdout.lines() {
            self.read_libtest(line);
        }
        let mut skipped = std::collections::HashSet::new();
        for line in stderr.lines() {
            if line.starts_with("SKIPPED ") {
                // libtest has counted this test as passed, once, however many parts it skipped.
                if skipped.insert(line.split(": ").next()) {
                    self.passed = self.passed.saturating_sub(1);
                    self.skipped += 1;
                }
                self.notes.push(line.to_owned());
            } else if line.contains(" tests run on: ") {
                self.hardware.insert(line.to_owned());
            } else if let Some((_, program)) = line.split_once("process didn't exit successfully: ")
                && program.contains("deps")
                && !program.contains("--crate-name")
            {
                // A test program that crashes prints no result of its own.
                self.failed += 1;
                self.notes.push(format!("CRASHED {program}"));
            }
        }
    }

    fn read_libtest(&mut self, line: &str) {
        let Some(line) = line.strip_prefix("test ") else { return };
        if let Some(counts) = line.strip_prefix("result: ") {
            self.passed += count_before("passed;", counts);
            self.failed += count_before("failed;", counts);
            self.skipped += count_before("ignored;", counts);
        } else if let Some((test, outcome)) = line.split_once(" ... ") {
            if outcome == "FAILED" {
                self.notes.push(format!("FAILED {test}"));
            } else if outcome.starts_with("ignored") {
                self.notes.push(format!("SKIPPED {test}: {outcome}"));
            }
        }
    }
}

fn count_before(word: &str, line: &str) -> usize {
    let number = line.split_once(word).and_then(|(before, _)| before.split_whitespace().last());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for note in self.notes.iter().chain(&self.hardware) {
            writeln!(f, "{note}")?;
        }
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary_of(stdout: &str, stderr: &str) -> Summary {
        let mut summary = Summary::default();
        summary.read(stdout, stderr);
        summary
    }

    const THREE_PASS: &str = "test result: ok. 3 passed; 0 failed; 0 ignored; 0 measured\r\n";

    #[test]
    fn results_add_up_across_programs() {
        let stdout = format!(
            "{THREE_PASS}test a::b ... FAILED\ntest c ... ignored, slow\n\
             test result: FAILED. 10 passed; 1 failed; 1 ignored; 0 measured\n"
        );
        assert_eq!(
            summary_of(&stdout, "").to_string(),
            "FAILED a::b\nSKIPPED c: ignored, slow\n13 passed, 1 failed, 1 skipped"
        );
    }

    #[test]
    fn a_reported_skip_is_not_a_pass() {
        assert_eq!(
            summary_of(THREE_PASS, "   Running tests/a.rs\nSKIPPED a::b: no device\n").to_string(),
            "SKIPPED a::b: no device\n2 passed, 0 failed, 1 skipped"
        );
    }

    #[test]
    fn the_summary_says_once_what_a_back_end_ran_on() {
        assert_eq!(
            summary_of(THREE_PASS, &"CUDA tests run on: a GPU\n".repeat(2)).to_string(),
            "CUDA tests run on: a GPU\n3 passed, 0 failed, 0 skipped"
        );
    }

    #[test]
    fn a_back_end_narrows_the_packages_and_any_other_word_goes_to_cargo() {
        assert_eq!(select(&["cpu".into(), "huge".into()]), ["-p", "millpond-backend-cpu", "huge"]);
        assert_eq!(select(&["huge".into()]), ["--workspace", "huge"]);
    }

    #[test]
    fn a_crashed_program_is_a_failure() {
        let stderr = "  process didn't exit successfully: `target/debug/deps/a-1` (signal: 11)\n";
        let summary = summary_of(THREE_PASS, stderr);
        assert_eq!((summary.passed, summary.failed), (3, 1));
    }
}

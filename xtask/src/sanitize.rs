//! `cargo xtask sanitize`: loom's models, then the suites under AddressSanitizer and valgrind.

use std::process::Command;

use anyhow::{Result, bail};

use crate::process::{self, cargo};

/// Sanitizers want a named target, so that build scripts and macros are left alone.
const TARGET: &str = "x86_64-unknown-linux-gnu";

/// The crates whose `unsafe` needs no GPU driver.
const PACKAGES: [&str; 4] =
    ["millpond-alloc-core", "millpond-alloc-pool", "millpond-backend-cpu", "millpond-storage"];

/// The tests that do most with real memory in the least time.
const QUICK: [&str; 6] = ["soak", "thread_caches", "span", "backends", "devices", "foreign"];

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let quick = match arguments {
        [] => false,
        [flag] if flag == "--quick" => true,
        _ => bail!("`sanitize` takes only --quick"),
    };
    let mut loom = cargo(&["test", "-p", "millpond-alloc-pool", "--lib", "models"]);
    loom.args(["--target-dir", "target/loom"]).env("RUSTFLAGS", "--cfg loom");
    let mut commands = vec![loom];

    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        let mut address = suites(quick);
        address.args(["--target", TARGET, "--target-dir", "target/asan"]);
        // The flag is unstable, but a stable toolchain ships the runtime.
        address.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
        // Tests leak on purpose: a forgotten guard, or a pool dropped under live blocks.
        address.env("ASAN_OPTIONS", "detect_leaks=0:allocator_may_return_null=1");
        commands.push(address);
        if !quick {
            let mut valgrind = suites(true);
            let runner = "valgrind --quiet --error-exitcode=1 --fair-sched=yes";
            valgrind.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", runner);
            valgrind.env("MILLPOND_SOAK", "50000");
            commands.push(valgrind);
        }
    } else {
        eprintln!("SKIPPED AddressSanitizer and valgrind: they are set up for {TARGET} only");
    }
    process::all(commands.iter_mut().map(process::run))
}

fn suites(quick: bool) -> Command {
    let mut command = cargo(&["test", "--no-fail-fast", "--all-features"]);
    command.args(PACKAGES.iter().flat_map(|package| ["-p", package]));
    if quick {
        command.args(QUICK.iter().flat_map(|test| ["--test", test]));
    } else {
        command.arg("--tests");
    }
    command.env("MILLPOND_SANITIZING", "1");
    command
}

//! `cargo xtask sanitize`: loom's models, then the suites under two sanitizers and valgrind.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use crate::process::{self, cargo};

/// Sanitizers want a named target, so that build scripts and macros are left alone.
const TARGET: &str = "x86_64-unknown-linux-gnu";

/// The crates with synchronisation of their own.
const MODELLED: [&str; 2] = ["millpond-alloc-pool", "millpond-alloc-host"];

/// The crates that touch host memory themselves.
const UNSAFE: [&str; 5] = [
    "millpond-alloc-core",
    "millpond-alloc-host",
    "millpond-alloc-pool",
    "millpond-backend-cpu",
    "millpond-storage",
];

/// Their tests that do most with real memory in the least time.
const QUICK: [&str; 9] = [
    "backends",
    "devices",
    "dlpack",
    "foreign",
    "global",
    "in_pool",
    "soak",
    "span",
    "thread_caches",
];

/// The facade's features that need no GPU.
const FEATURES: &str =
    "millpond/conformance,millpond/dlpack,millpond/host,millpond/serde,millpond/tracing";

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let quick = match arguments {
        [] => false,
        [flag] if flag == "--quick" => true,
        _ => bail!("`sanitize` takes only --quick"),
    };
    let mut commands = vec![loom()];
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        eprintln!("SKIPPED the sanitizers and valgrind: they are set up for {TARGET} only");
    } else if quick {
        commands.push(address(quick_suites()));
    } else {
        commands.push(address(all_suites()));
        match std_sources() {
            Some(sources) => commands.push(thread(all_suites(), &sources)),
            None => eprintln!(
                "SKIPPED ThreadSanitizer: it rebuilds std, so add rustup's rust-src component, or \
                 set RUST_SRC_PATH to this Rust's `library` folder"
            ),
        }
        // The C programs link the library, which would need a sanitizer's runtime linked in too.
        commands.extend([quick_suites(), tests(&["millpond-ffi"], &["c"])].map(valgrind));
    }
    process::all(commands.iter_mut().map(process::run))
}

/// The named test programs of `packages`, or all of them.
fn tests(packages: &[&str], names: &[&str]) -> Command {
    let mut command = cargo(&["test", "--no-fail-fast"]);
    command.args(packages.iter().flat_map(|package| ["-p", package]));
    command.args(names.iter().flat_map(|name| ["--test", name]));
    command.env("MILLPOND_SANITIZING", "1");
    // It would override our flags, and the suites would pass with no model and no sanitizer.
    command.env_remove("CARGO_ENCODED_RUSTFLAGS");
    command
}

fn quick_suites() -> Command {
    let mut command = tests(&UNSAFE, &QUICK);
    command.args(["--features", "millpond-alloc-pool/plan"]);
    command
}

fn all_suites() -> Command {
    let mut command = tests(&[&UNSAFE[..], &["millpond-alloc-trace", "millpond"]].concat(), &[]);
    command.args(["--tests", "--features", FEATURES]);
    command
}

fn loom() -> Command {
    let mut command = tests(&MODELLED, &[]);
    command.args(["--target-dir", "target/loom", "--lib", "models"]).env("RUSTFLAGS", "--cfg loom");
    command
}

fn sanitized(mut command: Command, sanitizer: &str, folder: &str) -> Command {
    command.args(["--target", TARGET, "--target-dir", folder]);
    // The flag is unstable, but a stable toolchain ships the runtimes.
    command.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", format!("-Zsanitizer={sanitizer}"));
    command
}

fn address(suites: Command) -> Command {
    let mut command = sanitized(suites, "address", "target/asan");
    // Tests leak on purpose: a forgotten guard, or a pool dropped under live blocks.
    command.env("ASAN_OPTIONS", "detect_leaks=0:allocator_may_return_null=1");
    command
}

/// It sees only instrumented synchronisation, so std is rebuilt from `sources`.
fn thread(suites: Command, sources: &Path) -> Command {
    let mut command = sanitized(suites, "thread", "target/tsan");
    // Cargo has no other way to be told of sources outside the toolchain.
    command.arg("-Zbuild-std").env("__CARGO_TESTS_ONLY_SRC_ROOT", sources);
    command.env("TSAN_OPTIONS", "allocator_may_return_null=1");
    command
}

fn std_sources() -> Option<PathBuf> {
    let in_toolchain = || {
        let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().ok()?.stdout;
        Some(Path::new(str::from_utf8(&sysroot).ok()?.trim()).join("lib/rustlib/src/rust/library"))
    };
    let sources = std::env::var_os("RUST_SRC_PATH").map(PathBuf::from).or_else(in_toolchain)?;
    sources.join("std").is_dir().then_some(sources)
}

fn valgrind(mut suites: Command) -> Command {
    let runner = "valgrind --quiet --error-exitcode=1 --fair-sched=yes --trace-children=yes \
                  --trace-children-skip=*/cc,*/cargo";
    suites.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    suites.env("MILLPOND_SOAK", "50000");
    suites
}

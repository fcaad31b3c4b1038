//! `cargo xtask lint`: rustfmt, clippy and rustdoc, with warnings denied.

use anyhow::Result;

use crate::process::{self, cargo};

pub(crate) fn run(_: &[String]) -> Result<()> {
    let rustfmt = cargo(&["fmt", "--all", "--check"]);

    let mut clippy = cargo(&["clippy", "--workspace", "--all-targets", "--all-features"]);
    clippy.args(["--", "-D", "warnings"]);

    // Libraries only: the program and the facade are both `millpond`, and would share a folder.
    let mut rustdoc = cargo(&["doc", "--workspace", "--lib", "--all-features", "--no-deps"]);
    let flags = std::env::var("RUSTDOCFLAGS").unwrap_or_default();
    rustdoc.env("RUSTDOCFLAGS", format!("{flags} -D warnings"));

    process::all([rustfmt, clippy, rustdoc].map(|mut command| process::run(&mut command)))
}

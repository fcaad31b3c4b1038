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

    // Outside the workspace, and too slow to build for clippy.
    let peers = ["allocators", "host", "vulkan"].map(|peer| {
        cargo(&["fmt", "--check", "--manifest-path", &format!("benches/peers/{peer}/Cargo.toml")])
    });

    let commands = peers.into_iter().chain([rustfmt, clippy, rustdoc]);
    process::all(commands.map(|mut command| process::run(&mut command)))
}

//! `cargo xtask lint`: rustfmt, clippy and rustdoc, with warnings denied.

use anyhow::{Result, bail};

use crate::process::{self, cargo};

const OUTSIDE: [&str; 4] =
    ["benches/peers/allocators", "benches/peers/host", "benches/peers/vulkan", "fuzz"];

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    match arguments {
        [] => workspace(),
        [flag] if flag == "--outside" => outside(),
        _ => bail!("`lint` takes only --outside"),
    }
}

fn workspace() -> Result<()> {
    let rustfmt = cargo(&["fmt", "--all", "--check"]);

    let mut clippy = cargo(&["clippy", "--workspace", "--all-targets", "--all-features"]);
    clippy.args(["--", "-D", "warnings"]);

    // Libraries only: the program and the facade are both `millpond`, and would share a folder.
    let mut rustdoc = cargo(&["doc", "--workspace", "--lib", "--all-features", "--no-deps"]);
    let flags = std::env::var("RUSTDOCFLAGS").unwrap_or_default();
    rustdoc.env("RUSTDOCFLAGS", format!("{flags} -D warnings"));

    process::all([rustfmt, clippy, rustdoc].map(|mut command| process::run(&mut command)))
}

/// The packages that the workspace leaves out. They build other allocators, which takes minutes.
fn outside() -> Result<()> {
    let commands = OUTSIDE.into_iter().flat_map(|folder| {
        let manifest = format!("{folder}/Cargo.toml");
        let mut clippy = cargo(&["clippy", "--manifest-path", &manifest, "--all-targets"]);
        clippy.args(["--all-features", "--target-dir", "target/outside", "--", "-D", "warnings"]);
        [cargo(&["fmt", "--check", "--manifest-path", &manifest]), clippy]
    });
    process::all(commands.map(|mut command| process::run(&mut command)))
}

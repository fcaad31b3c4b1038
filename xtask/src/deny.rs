//! `cargo xtask deny`: the licences and sources of all dependencies, by the rules in `deny.toml`.

use anyhow::{Result, ensure};

use crate::process::{self, cargo};

pub(crate) fn run(_: &[String]) -> Result<()> {
    ensure!(is_installed(), "cargo-deny is missing; `cargo install --locked cargo-deny` adds it");
    // Advisories are left out: they need the network, and change with no commit of ours.
    process::run(&mut cargo(&["deny", "check", "licenses", "bans", "sources"]))
}

pub(crate) fn is_installed() -> bool {
    cargo(&["deny", "--version"]).output().is_ok_and(|output| output.status.success())
}

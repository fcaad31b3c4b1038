//! `cargo xtask soak`: the long form of the soak test.

use anyhow::Result;

use crate::process::{self, cargo};

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let mut soak = cargo(&["test", "--release", "-p", "millpond-alloc-pool", "--features", "plan"]);
    soak.args(["--test", "soak", "--", "--nocapture"]);
    process::run(soak.env("MILLPOND_SOAK", arguments.first().map_or("100000000", String::as_str)))
}

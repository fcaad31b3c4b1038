//! `cargo xtask ci`: all that a change must pass.

use anyhow::Result;

use crate::{lint, process, test};

pub(crate) fn run(_: &[String]) -> Result<()> {
    process::all([lint::run(&[]), test::run(&[])])
}

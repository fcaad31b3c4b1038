//! `cargo xtask ci`: all that a change must pass.

use anyhow::Result;

use crate::{lint, process, sanitize, test};

pub(crate) fn run(_: &[String]) -> Result<()> {
    process::all([lint::run(&[]), sanitize::run(&["--quick".into()]), test::run(&[])])
}

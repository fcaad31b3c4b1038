//! `cargo xtask ci`: all that a change must pass.

use anyhow::Result;

use crate::{deny, lint, package, process, sanitize, test};

pub(crate) fn run(_: &[String]) -> Result<()> {
    let quick = ["--quick".to_owned()];
    process::all([
        lint::run(&[]),
        if cfg!(target_os = "linux") {
            lint::run(&["--outside".to_owned()])
        } else {
            skip("lint --outside: the peers need Linux")
        },
        if deny::is_installed() { deny::run(&[]) } else { skip("deny: cargo-deny is missing") },
        // The licence texts are symbolic links, which a checkout on Windows may not have.
        if cfg!(unix) { package::run(&quick) } else { skip("package: it needs Linux or macOS") },
        sanitize::run(&quick),
        // Last, so that its summary ends the output.
        test::run(&[]),
    ])
}

fn skip(what: &str) -> Result<()> {
    eprintln!("SKIPPED {what}");
    Ok(())
}

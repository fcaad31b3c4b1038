//! `cargo xtask wheel`: the Python package, in a form that installs with no Rust.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{self, root};

pub(crate) fn run(_: &[String]) -> Result<()> {
    build().map(|wheel| println!("{}", wheel.display()))
}

pub(crate) fn build() -> Result<PathBuf> {
    let folder = root().join("target/wheels");
    // setuptools would pack again what it copied from sources that are gone.
    for stale in [&folder, &root().join("target/python-build")] {
        if stale.exists() {
            fs::remove_dir_all(stale)
                .with_context(|| format!("cannot clear {}", stale.display()))?;
        }
    }
    process::run(pip("python3", "wheel").args(["--no-deps", "-w"]).arg(&folder).arg(root()))?;
    Ok(folder.read_dir()?.next().context("pip wrote no wheel")??.path())
}

pub(crate) fn pip(python: impl AsRef<std::ffi::OsStr>, verb: &str) -> Command {
    let mut command = Command::new(python);
    command.args(["-m", "pip", verb, "--quiet", "--disable-pip-version-check"]);
    command
}

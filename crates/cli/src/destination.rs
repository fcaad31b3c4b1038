//! The file that a command writes: checked before the work, and written whole after it.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use same_file::Handle;

use crate::output;

#[derive(Debug)]
pub(crate) struct Destination<'a>(&'a Path);

impl<'a> Destination<'a> {
    /// Refuses a path that cannot be written, or that is one of `inputs` under any name.
    pub(crate) fn new<'i>(
        path: &'a Path,
        inputs: impl IntoIterator<Item = &'i Path>,
    ) -> Result<Self> {
        // Opening a named pipe just to compare it would disturb its other end.
        let handle = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
        if let Some(earlier) = handle(path) {
            for input in inputs {
                let stdin = (input == Path::new("-")).then(|| Handle::stdin().ok()).flatten();
                let is_input = stdin.iter().chain(&handle(input)).any(|input| *input == earlier);
                ensure!(!is_input, "writing {} would overwrite the input", path.display());
            }
        }
        // In `/dev/null` a message spoils nothing.
        if path != Path::new("/dev/null") && millpond_file::standard_output(path).is_some() {
            output::print_to_stderr();
        }
        let destination = Self(path);
        destination.save(millpond_file::check)?;
        Ok(destination)
    }

    pub(crate) fn write(
        &self,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        self.save(|path| millpond_file::write(path, content))
    }

    /// For a library call that itself goes through `millpond_file`.
    pub(crate) fn save(&self, save: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        save(self.0).with_context(|| format!("cannot write {self}"))
    }
}

impl std::fmt::Display for Destination<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(f)
    }
}

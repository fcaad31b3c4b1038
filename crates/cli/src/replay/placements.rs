//! The file of `--placements`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use millpond::trace::Placement;

#[derive(Debug)]
pub(super) struct Placements<'a> {
    path: &'a Path,
    file: BufWriter<File>,
    /// The first failure, kept for `finish` because a replay cannot take it.
    written: io::Result<()>,
}

impl<'a> Placements<'a> {
    pub(super) fn create(path: &'a Path, trace: Option<&Path>) -> Result<Self> {
        trace.map(|trace| crate::input::refuse_overwrite(trace, path)).transpose()?;
        let file =
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut file = BufWriter::new(file);
        let written = writeln!(file, "id,region,offset");
        Ok(Self { path, file, written })
    }

    pub(super) fn write(&mut self, Placement { id, at, .. }: Placement) {
        if self.written.is_ok() {
            self.written = match at {
                Some((region, offset)) => writeln!(self.file, "{id},{region},{offset}"),
                None => writeln!(self.file, "{id},,"),
            };
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let written = self.written.and_then(|()| self.file.flush());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

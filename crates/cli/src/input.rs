//! The trace that a command works on: a file, standard input, or the built-in one.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use millpond::trace::Trace;

use crate::progress::Reading;

const BUILT_IN: &[u8] = include_bytes!("../traces/vit-infer.csv.gz");

/// Returns the trace, and what to call it in messages.
pub(crate) fn read_trace(path: Option<&Path>) -> Result<(String, Trace)> {
    let read =
        |input: &mut dyn io::Read, name: &str| Ok((name.to_owned(), Trace::read(input, name)?));
    match path {
        None => read(&mut { BUILT_IN }, "vit-infer (built in)"),
        Some(path) if path == Path::new("-") => read(&mut io::stdin().lock(), "standard input"),
        Some(path) => {
            let name = path.display().to_string();
            ensure!(!path.is_dir(), "{name} is a folder, not a trace");
            let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
            let length = file.metadata().map_or(0, |metadata| metadata.len());
            read(&mut Reading::new(file, &name, length), &name)
        }
    }
}

//! The trace files, and what holds of each whichever allocator runs it.

use std::fs::{self, File};
use std::io::read_to_string;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};

use crate::bench::results::finish;
use crate::process::root;

#[derive(Clone, Debug)]
pub(super) struct Trace {
    pub(super) name: String,
    pub(super) peak_live: u64,
    /// The sum of each stream's peak within a step, plus what uses hold back.
    pub(super) floor: u64,
    /// The same for a pool that hears of each of the program's syncs.
    pub(super) strict_floor: u64,
    pub(super) streams: u64,
    pub(super) steps_repeat: bool,
}

impl Trace {
    fn read(name: &str, facts: &Value) -> Option<Self> {
        Some(Self {
            name: name.to_owned(),
            peak_live: facts["peak_live"].as_u64()?,
            floor: facts["floor"].as_u64()?,
            strict_floor: facts["strict_floor"].as_u64()?,
            streams: facts["streams"].as_u64()?,
            steps_repeat: facts["steps_repeat"].as_bool()?,
        })
    }

    /// The job that runs it under a limit of 1.01 x its peak live bytes.
    pub(super) fn limited(&self) -> String {
        format!("{} under a limit", self.name)
    }

    /// The job that runs it without telling the pool where steps end.
    pub(super) fn unmarked(&self) -> String {
        format!("{} with no step marks", self.name)
    }

    /// The waste of a pool that reserves `bytes`, in percent.
    pub(super) fn waste_at(&self, bytes: u64) -> f64 {
        (bytes as f64 / self.peak_live as f64 - 1.0) * 100.0
    }
}

fn folder() -> PathBuf {
    root().join("benches").join("traces")
}

pub(super) fn file(trace: &str) -> PathBuf {
    folder().join(format!("{trace}.csv.gz"))
}

/// The trace of [`Trace::unmarked`]: all streams still finish where a step ended.
pub(super) fn unmarked(trace: &Trace) -> Result<TempPath> {
    let rows = read_to_string(MultiGzDecoder::new(File::open(file(&trace.name))?))?;
    temporary(&rows.replace("\nstep,", "\nsync,"))
}

/// The trace of [`FILL`](super::FILL).
pub(super) fn fill() -> Result<TempPath> {
    let rows: String = (0..80 * 16).map(|id| format!("alloc,{id},{}\n", 64 << 20)).collect();
    temporary(&format!("op,id,size\n{rows}"))
}

fn temporary(rows: &str) -> Result<TempPath> {
    let file = NamedTempFile::new()?.into_temp_path();
    fs::write(&file, rows)?;
    Ok(file)
}

/// Every trace, as the `measure` program describes it. Those with one stream come first.
pub(super) fn traces(measure: &Path) -> Result<Vec<Trace>> {
    let (folder, mut traces) = (folder(), Vec::new());
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".csv.gz") {
            let facts = finish(Command::new(measure).arg("describe").arg(file(name)))?.stdout;
            let trace = Trace::read(name, &serde_json::from_slice(&facts)?);
            traces.push(trace.with_context(|| format!("bad description of {name}"))?);
        }
    }
    ensure!(!traces.is_empty(), "{} holds no .csv.gz trace", folder.display());
    traces.sort_by_key(|trace| (trace.streams > 1, trace.name.clone()));
    Ok(traces)
}

//! The trace that a command works on: a file, standard input, or the built-in one.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use millpond::trace::Trace;

use crate::progress::Reading;
use crate::{memory, output};

const BUILT_IN: &[u8] = include_bytes!("../traces/vit-infer.csv.gz");

/// How to read a trace. Every command that takes one flattens this into its arguments.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// Which device to take from a file that recorded several: cuda:1, cpu [default: the busiest; in a report or a diff, all]
    #[arg(long, value_name = "DEVICE")]
    trace_device: Option<String>,
}

impl Args {
    /// Returns what to call the trace in messages, and the trace. Prints its warnings.
    pub(crate) fn read_trace(&self, path: Option<&Path>) -> Result<(String, Trace)> {
        let (name, input) = open(path)?;
        let trace = self.parse(input, &name)?;
        Ok((name, trace))
    }

    /// As `read_trace`, from an input that is already open.
    pub(crate) fn parse(&self, input: impl io::Read, name: &str) -> Result<Trace> {
        let trace = Trace::read_device(input, name, self.trace_device.as_deref())?;
        note(name, &trace);
        Ok(trace)
    }

    /// As `read_trace`, with a trace for each device.
    pub(crate) fn read_all(&self, path: &Path) -> Result<(String, Vec<Trace>)> {
        let (name, input) = open(Some(path))?;
        let traces = Trace::read_all(input, &name, self.trace_device.as_deref())?;
        traces.iter().for_each(|trace| note(&name, trace));
        Ok((name, traces))
    }
}

fn note(name: &str, trace: &Trace) {
    memory::blame(name);
    for warning in trace.warnings() {
        output::warn(format_args!("{name}: {warning}"));
    }
}

/// Returns what to call the input in messages, and its bytes.
pub(crate) fn open(path: Option<&Path>) -> Result<(String, Box<dyn io::Read>)> {
    Ok(match path {
        None => ("vit-infer (built in)".to_owned(), Box::new(BUILT_IN)),
        Some(path) if path == Path::new("-") => {
            ("standard input".to_owned(), Box::new(io::stdin().lock()))
        }
        Some(path) => {
            let name = path.display().to_string();
            ensure!(!path.is_dir(), "{name} is a folder, not a file");
            let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
            let length = file.metadata().map_or(0, |metadata| metadata.len());
            let input = Box::new(Reading::new(file, &name, length));
            (name, input)
        }
    })
}

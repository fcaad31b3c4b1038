//! The allocators under measurement, and the programs that hold them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{cargo, output, root};

const PEERS: &str = "benches/peers/allocators/Cargo.toml";

/// What tunes a `malloc`. Only a subject's own tuning may reach it.
const TUNING_PREFIXES: [&str; 4] = ["GLIBC_TUNABLES", "MALLOC_", "MIMALLOC_", "_RJEM_"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Program {
    /// `millpond`, for its replays.
    Millpond,
    /// `measure`, from `benches/src/bin`.
    Measure,
    /// One of `benches/peers/allocators`.
    Peer(&'static str),
    /// The script in `benches/peers/pytorch`.
    PyTorch,
}

/// One allocator in one configuration.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subject {
    pub(super) name: &'static str,
    pub(super) program: Program,
    arguments: &'static [&'static str],
    tuning: &'static [(&'static str, &'static str)],
}

impl Subject {
    pub(super) const fn new(
        name: &'static str,
        program: Program,
        arguments: &'static [&'static str],
    ) -> Self {
        Self { name, program, arguments, tuning: &[] }
    }

    /// The same allocator, with these variables in its environment.
    pub(super) const fn tuned(
        self,
        name: &'static str,
        tuning: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self { name, tuning, ..self }
    }

    pub(super) fn is_ours(&self) -> bool {
        self.name.starts_with("millpond")
    }

    pub(super) fn answers_to(&self, word: &str) -> bool {
        self.name.to_lowercase().contains(word)
    }
}

/// A subject whose program is ready.
#[derive(Clone, Debug)]
pub(super) struct Entrant {
    pub(super) subject: Subject,
    pub(super) file: PathBuf,
}

impl Entrant {
    /// Its program and its own arguments, to which a job's are added.
    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.file);
        for (variable, _) in std::env::vars_os() {
            if TUNING_PREFIXES.iter().any(|start| variable.to_string_lossy().starts_with(start)) {
                command.env_remove(variable);
            }
        }
        command.envs(self.subject.tuning.iter().copied()).args(self.subject.arguments);
        command
    }
}

/// A program's file, or why a peer cannot run here.
type Prepared = Result<PathBuf, String>;

/// Builds each program when it is first needed.
#[derive(Default)]
pub(super) struct Programs(HashMap<Program, Prepared>);

impl Programs {
    /// Fails only if one of our own programs cannot be built.
    pub(super) fn prepare(&mut self, program: Program) -> Result<Prepared> {
        if let Some(prepared) = self.0.get(&program) {
            return Ok(prepared.clone());
        }
        let prepared = match program {
            Program::Millpond => {
                Ok(build("millpond", &["--package", "millpond-cli", "--no-default-features"])?)
            }
            Program::Measure => {
                Ok(build("measure", &["--package", "millpond-benches", "--features", "pools"])?)
            }
            Program::Peer(name) => build(name, &["--manifest-path", PEERS, "--features", name]),
            Program::PyTorch => pytorch(),
        };
        let prepared = prepared.map_err(|error| format!("{error:#}"));
        self.0.insert(program, prepared.clone());
        Ok(prepared)
    }
}

fn build(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let mut command = cargo(&["build", "--release", "--bin", name]);
    command.args(arguments).arg("--message-format=json-render-diagnostics");
    // Only cargo knows where its target folder is.
    let file = output(&mut command)?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from));
    file.with_context(|| format!("cargo built no `{name}` program"))
}

/// Has the script build PyTorch's allocator, by replaying a trace once.
fn pytorch() -> Result<PathBuf> {
    ensure!(cfg!(target_os = "linux"), "its allocator is replayed only on Linux");
    // Asked first, so that a missing compiler is not found only after the download.
    require("g++", "g++", &["--version"])?;
    require("pip", "python3", &["-m", "pip", "--version"])?;
    require("unzip", "unzip", &["-v"])?;
    eprintln!("preparing PyTorch's allocator (the first time, this downloads about 550 MB)");
    let script = root().join("benches/peers/pytorch/replay");
    let mut command = Command::new(&script);
    command.arg(root().join("benches/traces/vit-infer.csv.gz")).stdout(Stdio::null());
    ensure!(command.status()?.success(), "benches/peers/pytorch/replay could not build it");
    Ok(script)
}

/// Fails unless `program` runs with these arguments.
pub(super) fn require(tool: &str, program: &str, arguments: &[&str]) -> Result<()> {
    let output = Command::new(program).args(arguments).output();
    let found = output.is_ok_and(|output| output.status.success());
    ensure!(found, "it needs {tool}, which is not installed");
    Ok(())
}

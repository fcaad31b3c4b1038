//! Runs the two replay programs, ours and PyTorch's, and reads their line of JSON.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{cargo, describe, root};

/// The exit status of both programs when the trace does not fit.
const OUT_OF_MEMORY: i32 = 3;

/// A replay that finished.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) peak_live: u64,
    pub(super) peak_reserved: u64,
    pub(super) device_calls: u64,
    /// Only our program reports this.
    pub(super) steady_device_calls: Option<u64>,
    pub(super) ns_per_event: f64,
}

impl Run {
    /// Reserved bytes beyond the live ones, at their peaks, in percent.
    pub(super) fn waste(&self) -> f64 {
        (self.peak_reserved as f64 / self.peak_live as f64 - 1.0) * 100.0
    }

    pub(super) fn keep_faster(&mut self, other: Self) {
        self.ns_per_event = self.ns_per_event.min(other.ns_per_event);
    }

    fn parse(line: &[u8]) -> Result<Self> {
        let json: Value = serde_json::from_slice(line)?;
        let count = |key: &str| json[key].as_u64().with_context(|| format!("no `{key}`"));
        Ok(Self {
            peak_live: count("peak_live")?,
            peak_reserved: count("peak_reserved")?,
            device_calls: count("device_calls")?,
            steady_device_calls: json["steady_device_calls"].as_u64(),
            ns_per_event: json["ns_per_event"].as_f64().context("no `ns_per_event`")?,
        })
    }
}

/// The release build of the `millpond` program.
pub(super) struct Millpond(PathBuf);

impl Millpond {
    pub(super) fn build() -> Result<Self> {
        let mut command = cargo(&["build", "--release", "--package", "millpond-cli"]);
        command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
        let output = command.output().context("cannot start cargo")?;
        ensure!(output.status.success(), "`{}` failed", describe(&command));
        // Only cargo knows where its target folder is.
        let program = String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|message| message["target"]["name"] == "millpond")
            .find_map(|message| message["executable"].as_str().map(PathBuf::from));
        program.map(Self).context("cargo built no `millpond` program")
    }

    /// `None` if the trace does not fit.
    pub(super) fn replay(
        &self,
        trace: &Path,
        device: &str,
        limit: Option<u64>,
    ) -> Result<Option<Run>> {
        let mut command = Command::new(&self.0);
        command.arg("replay").arg(trace).args(["--pool", "best-fit", "--json", "--device", device]);
        if let Some(limit) = limit {
            command.args(["--limit", &limit.to_string()]);
        }
        read_run(&mut command)
    }
}

/// PyTorch's caching allocator, built over a device that holds no memory.
pub(super) struct PyTorch(PathBuf);

impl PyTorch {
    /// Has the peer build itself by replaying `trace` once, or says why it cannot run here.
    pub(super) fn prepare(trace: &Path) -> Result<Self, String> {
        if !cfg!(target_os = "linux") {
            return Err("its allocator is replayed only on Linux".into());
        }
        // Asked first, so that a missing compiler is not found only after the download.
        let tools: [(&str, &str, &[&str]); 3] = [
            ("g++", "g++", &["--version"]),
            ("pip", "python3", &["-m", "pip", "--version"]),
            ("unzip", "unzip", &["-v"]),
        ];
        for (tool, program, arguments) in tools {
            let output = Command::new(program).args(arguments).output();
            if !output.is_ok_and(|output| output.status.success()) {
                return Err(format!("it needs {tool}, which is not installed"));
            }
        }
        eprintln!("preparing PyTorch's allocator (the first time, this downloads about 550 MB)");
        let peer = Self(root().join("benches/peers/pytorch/replay"));
        peer.replay(trace, false, None).map_err(|error| format!("{error:#}"))?;
        Ok(peer)
    }

    /// `None` if the trace does not fit.
    pub(super) fn replay(
        &self,
        trace: &Path,
        expandable: bool,
        limit: Option<u64>,
    ) -> Result<Option<Run>> {
        let mut command = Command::new("bash");
        command.arg(&self.0).args(expandable.then_some("--expandable")).arg(trace);
        read_run(command.args(limit.map(|limit| limit.to_string())))
    }
}

fn read_run(command: &mut Command) -> Result<Option<Run>> {
    let shown = describe(command);
    let output = command.output().with_context(|| format!("cannot start `{shown}`"))?;
    if output.status.code() == Some(OUT_OF_MEMORY) {
        return Ok(None);
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{shown}` failed ({}): {}", output.status, errors.trim());
    Run::parse(&output.stdout).map(Some).with_context(|| format!("bad output from `{shown}`"))
}

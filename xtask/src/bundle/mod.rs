//! `cargo xtask gpu-bundle`: one folder that tests and measures every GPU back end, without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::backend::{BACKENDS, Backend};
use crate::process::{self, cargo, describe, output, root};
use crate::wheel;

const MIB: u64 = 1 << 20;
const MAX_BYTES: u64 = 50 * MIB;

/// A program or library that cargo built.
struct Artifact {
    name: String,
    kind: String,
    is_test: bool,
    file: PathBuf,
}

pub(crate) fn run(_: &[String]) -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the bundle is for x86-64 Linux, and must be built there"
    );
    let backends = || BACKENDS.iter().filter(|backend| backend.gpu_feature.is_some());

    // Apart from the tests, whose features must not slow what is measured.
    let mut arguments = vec!["-p", "millpond-cli", "-p", "millpond-benches", "--bin", "millpond"];
    for backend in backends() {
        arguments.extend(backend.gpu_feature.iter().flat_map(|&feature| ["--features", feature]));
        arguments.extend(backend.benchmarks.iter().flat_map(|&name| ["--bench", name]));
    }
    let programs = build(&arguments)?;
    let cli = programs.iter().find(|program| program.kind == "bin");
    let cli = &cli.context("cargo did not build the millpond program")?.file;

    let target = cli.ancestors().nth(2).context("the program is not in a target folder")?;
    let folder = target.join("gpu-bundle");
    if folder.exists() {
        fs::remove_dir_all(&folder)
            .with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    copy(cli, &folder.join("millpond"))?;
    copy(&root().join("xtask/src/bundle/run.sh"), &folder.join("run.sh"))?;
    for trace in root().join("benches/traces").read_dir()? {
        let trace = trace?;
        if trace.file_name().to_string_lossy().ends_with(".csv.gz") {
            copy(&trace.path(), &folder.join("traces").join(trace.file_name()))?;
        }
    }
    for backend in backends() {
        pack(backend, &programs, &folder.join("backends").join(backend.name))?;
    }
    pack_pytorch(&folder.join("pytorch"))?;

    compress(&folder)?;
    let bytes = size(&folder)?;
    println!(
        "{}: {:.1} MiB. Start it with `sh run.sh`.",
        folder.display(),
        bytes as f64 / MIB as f64
    );
    check_size(bytes)
}

/// Lays out one back end as `run.sh` expects it.
fn pack(backend: &Backend, programs: &[Artifact], folder: &Path) -> Result<()> {
    let built = build(&["-p", backend.package, "--all-features", "--tests", "--examples"])?;
    ensure!(built.iter().any(|artifact| artifact.is_test), "{} has no tests", backend.package);
    for Artifact { name, kind, is_test, file } in &built {
        if *is_test {
            copy(file, &folder.join("tests").join(name))?;
        } else if kind == "example" {
            copy(file, &folder.join("examples").join(name))?;
        }
    }
    if let Some(twin) = backend.twin {
        for test in build(&["-p", twin, "--tests"])?.iter().filter(|artifact| artifact.is_test) {
            copy(&test.file, &folder.join("tests").join(format!("{twin}-{}", test.name)))?;
        }
    }
    if let Some((package, loaded_as)) = backend.test_driver {
        let driver = built.iter().find(|artifact| artifact.name == package.replace('-', "_"));
        let file = &driver.with_context(|| format!("cargo did not build {package}"))?.file;
        // Once where the tests' harness looks, and once for the library path.
        copy(file, &folder.join(file.file_name().unwrap_or_default()))?;
        copy(file, &folder.join("test-driver").join(loaded_as))?;
    }
    if let Some(Artifact { file, .. }) = built.iter().find(|one| one.name == "millpond_cuda_async")
    {
        copy(file, &folder.join("libmillpond_cuda_async.so"))?;
    }
    for name in backend.benchmarks {
        let bench =
            programs.iter().find(|program| program.kind == "bench" && program.name == *name);
        let bench = bench.with_context(|| format!("cargo did not build the {name} benchmark"))?;
        copy(&bench.file, &folder.join("benchmarks").join(name))?;
    }
    Ok(())
}

/// The wheel, its tests, and the comparison with PyTorch's allocator.
fn pack_pytorch(folder: &Path) -> Result<()> {
    copy(&wheel::build()?, &folder.join("millpond.whl"))?;
    for (from, to) in [("python/tests", "tests"), ("benches/pytorch", "benchmarks")] {
        for file in root().join(from).read_dir()? {
            let file = file?;
            if file.file_type()?.is_file() {
                copy(&file.path(), &folder.join(to).join(file.file_name()))?;
            }
        }
    }
    Ok(())
}

fn build(arguments: &[&str]) -> Result<Vec<Artifact>> {
    let mut command = cargo(&["build", "--profile", "bundle"]);
    command.args(arguments).arg("--message-format=json-render-diagnostics");
    eprintln!("$ {}", describe(&command));
    Ok(output(&mut command)?.lines().filter_map(artifact).collect())
}

fn artifact(message: &str) -> Option<Artifact> {
    let message: Value = serde_json::from_str(message).ok()?;
    let mut files = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
    let file = message["executable"].as_str().or_else(|| files.find(|file| file.ends_with(".so")));
    Some(Artifact {
        name: message["target"]["name"].as_str()?.into(),
        kind: message["target"]["kind"][0].as_str()?.into(),
        is_test: message["profile"]["test"] == true,
        file: file?.into(),
    })
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    ensure!(!to.exists(), "two files of the bundle would both be {}", to.display());
    let folder = to.parent().map_or(Ok(()), fs::create_dir_all);
    let copied = folder.and_then(|()| fs::copy(from, to));
    copied.map(drop).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Packs the back ends as one archive. Several programs each hold all of wgpu, and would not fit apart.
fn compress(folder: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.current_dir(folder).env("XZ_OPT", "-9");
    process::run(tar.args(["--sort=name", "--remove-files", "-cJf", "backends.tar.xz", "backends"]))
}

fn size(path: &Path) -> Result<u64> {
    if !path.is_dir() {
        return Ok(path.metadata()?.len());
    }
    path.read_dir()?.map(|entry| size(&entry?.path())).sum()
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes < MAX_BYTES, "the bundle must stay under {} MiB", MAX_BYTES / MIB);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_of_fifty_mebibytes_is_too_large() {
        assert!(check_size(50 * MIB - 1).is_ok());
        assert!(check_size(50 * MIB).is_err());
    }

    #[test]
    fn only_programs_and_shared_libraries_are_artifacts() {
        let message = |files| {
            format!(r#"{{"target": {{"name": "a", "kind": ["lib"]}}, "filenames": [{files}]}}"#)
        };
        assert!(artifact(&message(r#""liba.rlib""#)).is_none());
        let library = artifact(&message(r#""liba.rlib", "liba.so""#)).unwrap();
        assert_eq!(library.file, Path::new("liba.so"));
    }
}

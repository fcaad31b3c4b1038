//! `cargo xtask torch`: Python with this checkout's package and the CUDA build of PyTorch, over the
//! test driver. PyTorch is installed into a cache, without NVIDIA's libraries.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process::{self, cargo, output, root};
use crate::wheel::{self, pip};

const VERSION: &str = "2.16.0";
const NEEDS: [&str; 7] =
    ["filelock", "fsspec", "jinja2", "networkx", "numpy", "sympy", "typing-extensions"];
/// For its headers.
const RUNTIME: &str = "nvidia-cuda-runtime==13.2.86";
const GIB: u64 = 1 << 30;

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    // Room for the largest jobs, whose bytes the host could not hold.
    process::run(Environment::prepare()?.python(80 * GIB, 4096).args(arguments))
}

/// The package's tests, and the everyday ones and the reports' again on PyTorch's own allocator.
pub(crate) fn tests(filters: &[String]) -> Result<Vec<Command>> {
    let environment = Environment::prepare()?;
    let tests = |enable, filters: &[String]| {
        let mut command = environment.python(8 * GIB, GIB / 16);
        command.env("MILLPOND_ENABLE", enable).env_remove("MILLPOND_CONF");
        command.arg(root().join("python/tests/run.py")).args(filters);
        command
    };
    let native =
        filters.is_empty().then(|| tests("0", &["test_everyday".into(), "test_reports".into()]));
    Ok(native.into_iter().chain([tests("1", filters)]).collect())
}

pub(crate) fn is_installed() -> bool {
    packages().is_ok_and(|folder| folder.exists())
}

fn version() -> String {
    env::var("MILLPOND_TORCH").unwrap_or_else(|_| VERSION.into())
}

/// Where PyTorch is kept, for this Python.
fn packages() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let tag = print("python3".as_ref(), "import sys; print(sys.implementation.cache_tag)")?;
    Ok(cache
        .context("there is no home folder")?
        .join(format!("millpond/torch-{}-{tag}", version())))
}

fn print(python: &Path, script: &str) -> Result<String> {
    Ok(output(Command::new(python).args(["-c", script]))?.trim().to_owned())
}

fn install(folder: &Path) -> Result<()> {
    // It gets its name only when it is whole.
    let parent = folder.parent().context("the cache has no parent")?;
    fs::create_dir_all(parent)?;
    let partial = tempfile::tempdir_in(parent)?;
    let into = || {
        let mut command = pip("python3", "install");
        command.arg("--target").arg(partial.path());
        command
    };
    process::run(into().args(["--no-deps", &format!("torch=={}", version()), RUNTIME]))?;
    process::run(into().args(NEEDS))?;
    // PyTorch would load the real runtime from here, ahead of the test driver.
    fs::remove_dir_all(partial.path().join("nvidia/cu13/lib"))?;
    Ok(fs::rename(partial.path(), folder)?)
}

struct Environment(PathBuf);

impl Environment {
    fn prepare() -> Result<Self> {
        let supported = cfg!(all(target_os = "linux", target_arch = "x86_64"));
        ensure!(supported, "PyTorch runs over the test driver only on x86-64 Linux");
        let (packages, folder) = (packages()?, root().join("target/torch"));
        if !packages.exists() {
            install(&packages)?;
        }
        let python = folder.join("venv/bin/python");
        process::run(
            Command::new("python3").args(["-m", "venv", "--clear"]).arg(folder.join("venv")),
        )?;
        let site = print(&python, "import site; print(site.getsitepackages()[0])")?;
        process::run(pip(&python, "install").arg(wheel::build()?))?;
        fs::write(Path::new(&site).join("torch.pth"), packages.as_os_str().as_encoded_bytes())?;

        let mut driver = cargo(&["build", "--release", "-p", "millpond-cuda-test-driver"]);
        process::run(driver.arg("--target-dir").arg(root().join("target")))?;
        let mut stand_in = Command::new(&python);
        stand_in.arg(root().join("python/tests/stand_in.py"));
        stand_in.arg(root().join("target/release/libmillpond_cuda_test_driver.so"));
        process::run(stand_in.arg(folder.join("lib")))?;
        Ok(Self(folder))
    }

    fn python(&self, capacity: u64, longest_copy: u64) -> Command {
        // Kernels do nothing, so a count that one should have written had better be zero.
        let setup = format!(
            "capacity 0 {capacity}; capacity 1 {capacity}; longest-copy {longest_copy}; fresh 0"
        );
        let mut command = Command::new(self.0.join("venv/bin/python"));
        command.env("LD_LIBRARY_PATH", self.0.join("lib")).env("MILLPOND_CUDA_TEST_SETUP", setup);
        command.env("MILLPOND_CACHE_DIR", self.0.join("cache"));
        // cuDNN's older interface needs far fewer answers, and made-up kernels must not be kept.
        command.envs([("TORCH_CUDNN_V8_API_DISABLED", "1"), ("USE_PYTORCH_KERNEL_CACHE", "0")]);
        command
    }
}

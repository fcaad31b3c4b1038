//! `cargo xtask package`: makes the crates that would be published, and uses them as a stranger
//! would, outside the checkout. `--quick` leaves out wgpu, which is most of the time.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::process::{self, cargo, output, root};

/// The crates that a user with a device of their own compiles, and what they may not pull in.
const LIGHT: [&str; 2] = ["millpond-alloc-core", "millpond-alloc-pool"];
const HEAVY: [&str; 9] = [
    "millpond-backend",
    "ash",
    "cudarc",
    "libloading",
    "naga",
    "wgpu",
    "anyhow",
    "clap",
    "indicatif",
];

const PROFILE: &str = "[profile.dev]\ndebug = false\nincremental = false\n";

struct Package {
    name: String,
    /// Its name and version, as its archive has them.
    folder: String,
    features: Vec<String>,
}

/// A folder outside the checkout.
struct Outside {
    path: PathBuf,
    /// Kept between runs, and apart from the checkout's own builds.
    target: PathBuf,
    quick: bool,
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let quick = match arguments {
        [] => false,
        [flag] if flag == "--quick" => true,
        _ => bail!("`package` takes only `--quick`"),
    };
    let metadata: Value = serde_json::from_str(&output(&mut cargo(&[
        "metadata",
        "--no-deps",
        "--format-version=1",
    ]))?)?;
    let packages = published(&metadata)?;
    let target = metadata["target_directory"].as_str().context("cargo names no target folder")?;
    // A new path each time: archives have fixed dates, so cargo would take changed files for old.
    let folder = tempfile::tempdir()?;
    let outside =
        Outside { path: folder.path().into(), target: Path::new(target).join("packaged"), quick };

    outside.unpack(&packages)?;
    process::all([
        process::all(LIGHT.map(is_light)),
        outside.run_program("crates/program", &format!("\"{}\"", env!("CARGO_PKG_VERSION"))),
        outside.install(&packages),
        outside.check_each_alone(&packages),
        outside.check_tests(&packages),
        outside.run_from_git(),
    ])?;
    println!("{} crates are packaged in {}", packages.len(), outside.archives().display());
    Ok(())
}

/// The packages that may be published, once their metadata is found complete.
fn published(metadata: &Value) -> Result<Vec<Package>> {
    let all = metadata["packages"].as_array().context("cargo lists no packages")?;
    let read = |package: &Value| {
        let text = |key: &str| package[key].as_str().unwrap_or_default();
        let name = text("name").to_owned();
        for key in ["description", "license", "readme", "rust_version", "keywords", "categories"] {
            let given = !text(key).is_empty() || package[key].get(0).is_some();
            ensure!(given, "{name} has no {key}");
        }
        let features = package["features"].as_object().into_iter().flat_map(|all| all.keys());
        let features = features.filter(|&feature| feature != "default").cloned().collect();
        Ok(Package { folder: format!("{name}-{}", text("version")), name, features })
    };
    all.iter().filter(|package| package["publish"].is_null()).map(read).collect()
}

fn is_light(package: &str) -> Result<()> {
    let mut tree = cargo(&["tree", "--all-features", "--edges=no-dev", "--prefix=none"]);
    let tree = output(tree.args(["--target=all", "--package", package]))?;
    match tree.lines().find(|line| HEAVY.iter().any(|heavy| line.starts_with(heavy))) {
        Some(heavy) => bail!("{package} must stay light, but depends on {heavy}"),
        None => Ok(()),
    }
}

impl Outside {
    fn archives(&self) -> PathBuf {
        self.target.join("package")
    }

    fn cargo(&self, folder: &str, arguments: &[&str]) -> Command {
        let mut command = cargo(arguments);
        command.current_dir(self.path.join(folder)).env("CARGO_TARGET_DIR", &self.target);
        command
    }

    fn skips(&self, name: &str) -> bool {
        self.quick && name.contains("wgpu")
    }

    /// Makes a workspace of the archives, in which they stand in for the registry's copies.
    fn unpack(&self, packages: &[Package]) -> Result<()> {
        let mut package = cargo(&["package", "--quiet", "--allow-dirty", "--no-verify"]);
        package.args(packages.iter().flat_map(|package| ["-p", &package.name]));
        process::run(package.env("CARGO_TARGET_DIR", &self.target))?;

        let crates = self.path.join("crates");
        fs::create_dir(&crates)?;
        let mut manifest = format!(
            "[workspace]\nresolver = \"3\"\nmembers = [\"millpond*\", \"program\"]\n\
             {PROFILE}[patch.crates-io]\n"
        );
        for Package { name, folder, .. } in packages {
            let archive = self.archives().join(format!("{folder}.crate"));
            // Packaged files all have one fixed date, under which cargo would reuse an older build.
            output(Command::new("tar").arg("-xmzf").arg(archive).current_dir(&crates))?;
            for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
                let packaged = fs::read(crates.join(folder).join(licence)).unwrap_or_default();
                ensure!(packaged == fs::read(root().join(licence))?, "{name} lacks {licence}");
            }
            manifest += &format!("{name} = {{ path = \"{folder}\" }}\n");
        }
        fs::write(crates.join("Cargo.toml"), manifest)?;
        fs::copy(root().join("Cargo.lock"), crates.join("Cargo.lock"))?;
        Ok(())
    }

    /// Runs the manual's first program, with `dependency` as its millpond.
    fn run_program(&self, folder: &str, dependency: &str) -> Result<()> {
        let page = fs::read_to_string(root().join("docs/getting-started.md"))?;
        let code = page.split("```").find_map(|part| part.strip_prefix("rust"));
        let path = self.path.join(folder);
        fs::create_dir_all(path.join("src"))?;
        fs::write(path.join("src/main.rs"), code.context("the page has no Rust")?)?;
        let manifest = format!(
            "[package]\nname = \"program\"\nedition = \"2024\"\n\
             [dependencies]\nmillpond = {dependency}\n"
        );
        fs::write(path.join("Cargo.toml"), manifest)?;
        process::run(&mut self.cargo(folder, &["run", "--quiet"]))
    }

    /// This takes the last commit, and not the working tree.
    fn run_from_git(&self) -> Result<()> {
        let mut git = Command::new("git");
        git.current_dir(root()).args(["rev-parse", "--is-shallow-repository"]);
        if !root().join(".git").exists() || output(&mut git)?.trim() != "false" {
            eprintln!("SKIPPED the git dependency: cargo can fetch only from a full clone");
            return Ok(());
        }
        let git = self.path.join("git");
        fs::create_dir(&git)?;
        let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = [\"program\"]\n{PROFILE}");
        fs::write(git.join("Cargo.toml"), manifest)?;
        fs::copy(root().join("Cargo.lock"), git.join("Cargo.lock"))?;
        let path = root().to_string_lossy().replace('\\', "/");
        let url = Value::from(format!("file:///{}", path.trim_start_matches('/')));
        self.run_program("git/program", &format!("{{ git = {url} }}"))
    }

    fn install(&self, packages: &[Package]) -> Result<()> {
        let cli = packages.iter().find(|package| package.name == "millpond-cli");
        let cli = &cli.context("the program is not published")?.folder;
        let mut install = self.cargo("crates", &["install", "--quiet", "--debug", "--locked"]);
        install.args(["--path", cli, "--root"]).arg(&self.path);
        process::run(install.args(self.quick.then_some("--no-default-features")))?;

        let mut replay = Command::new(self.path.join("bin/millpond"));
        replay.args(["replay", "--pool", "best-fit", "--check", "--json"]).current_dir(&self.path);
        let line: Value = serde_json::from_str(&output(&mut replay)?)?;
        let [live, reserved] = ["peak_live", "peak_reserved"].map(|key| line[key].as_u64());
        ensure!(live > Some(0) && reserved >= live, "the installed program printed {line}");
        Ok(())
    }

    /// In a build of the whole workspace, one crate's features hide what another forgot to ask for.
    fn check_each_alone(&self, packages: &[Package]) -> Result<()> {
        let each = packages.iter().flat_map(|package| {
            let features = package.features.iter().map(String::as_str);
            std::iter::once("").chain(features).map(|feature| (package.name.as_str(), feature))
        });
        let each = each.filter(|(name, feature)| !self.skips(name) && !self.skips(feature));
        process::all(each.map(|(name, feature)| {
            let mut check = self.cargo("crates", &["check", "--quiet", "--no-default-features"]);
            process::run(check.args(["-p", name, &format!("--features={feature}")]))
        }))
    }

    /// The tests and examples that are packaged need nothing that is not.
    fn check_tests(&self, packages: &[Package]) -> Result<()> {
        let mut check =
            self.cargo("crates", &["check", "--quiet", "--all-targets", "--no-default-features"]);
        for Package { name, features, .. } in packages.iter().filter(|p| !self.skips(&p.name)) {
            let features = features.iter().filter(|feature| !self.skips(feature));
            check.args(["-p", name]).args(features.map(|feature| format!("-F{name}/{feature}")));
        }
        process::run(&mut check)
    }
}

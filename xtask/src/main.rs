//! The project's development commands: `cargo xtask COMMAND`.
//!
//! A command is a module with a `run` function, and a row in `COMMANDS`.

mod backend;
mod bench;
mod bundle;
mod ci;
mod deny;
mod lint;
mod package;
mod process;
mod sanitize;
mod soak;
mod test;
mod torch;
mod wheel;

use std::process::ExitCode;

use anyhow::Result;

struct Task {
    name: &'static str,
    arguments: &'static str,
    about: &'static str,
    run: fn(&[String]) -> Result<()>,
}

const COMMANDS: &[Task] = &[
    Task {
        name: "test",
        arguments: "[BACK END|torch|candle] [ARGUMENTS]",
        about: "Run every test and doctest, or those of one part",
        run: test::run,
    },
    Task {
        name: "lint",
        arguments: "[--outside]",
        about: "Run rustfmt, clippy and rustdoc",
        run: lint::run,
    },
    Task {
        name: "sanitize",
        arguments: "[--quick]",
        about: "Run loom, the sanitizers and valgrind",
        run: sanitize::run,
    },
    Task {
        name: "soak",
        arguments: "[OPERATIONS]",
        about: "Run the soak test at length",
        run: soak::run,
    },
    Task {
        name: "deny",
        arguments: "",
        about: "Check the licences and sources of dependencies",
        run: deny::run,
    },
    Task {
        name: "package",
        arguments: "[--quick]",
        about: "Package the crates, and use them from outside the checkout",
        run: package::run,
    },
    Task {
        name: "wheel",
        arguments: "",
        about: "Build the Python package's wheel",
        run: wheel::run,
    },
    Task {
        name: "torch",
        arguments: "[PYTHON ARGUMENTS]",
        about: "Run Python with the package and PyTorch, over the test driver",
        run: torch::run,
    },
    Task {
        name: "ci",
        arguments: "",
        about: "Run lint, deny, test, and the quick package and sanitize",
        run: ci::run,
    },
    Task {
        name: "bench",
        arguments: "[PART] [OPTIONS]",
        about: "Measure beside other allocators: traces, cpu, threads, scale",
        run: bench::run,
    },
    Task {
        name: "gpu-bundle",
        arguments: "",
        about: "Pack the GPU tests and benchmarks for a machine with no Rust",
        run: bundle::run,
    },
];

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let name = arguments.first().map_or("help", String::as_str);
    if matches!(name, "help" | "--help" | "-h") {
        print!("{}", usage());
        return ExitCode::SUCCESS;
    }
    let Some(task) = COMMANDS.iter().find(|task| task.name == name) else {
        eprint!("error: there is no command `{name}`\n\n{}", usage());
        return ExitCode::from(2);
    };
    if let ("", Some(extra)) = (task.arguments, arguments.get(1)) {
        eprintln!("error: `{name}` takes no arguments, but was given `{extra}`");
        return ExitCode::from(2);
    }
    match (task.run)(&arguments[1..]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn usage() -> String {
    let mut text = String::from("Usage: cargo xtask COMMAND\n\n");
    for task in COMMANDS {
        text += &format!("  {:<42}{}\n", format!("{} {}", task.name, task.arguments), task.about);
    }
    text
}

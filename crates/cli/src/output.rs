//! Printing that survives a closed pipe, which `println!` does not.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Keeps results off standard output, since the command's file goes there.
pub(crate) fn print_to_stderr() {
    STDOUT_IS_TAKEN.store(true, Relaxed);
}

/// Prints a line of the result. A reader that has left, as `head` does, is not an error.
pub(crate) fn print(line: impl Display) -> Result<()> {
    let output: &mut dyn Write =
        if STDOUT_IS_TAKEN.load(Relaxed) { &mut io::stderr() } else { &mut io::stdout() };
    match writeln!(output, "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints an error.
pub(crate) fn complain(message: impl Display) {
    // If standard error is gone too, the exit status is all that is left to say it.
    let _ = writeln!(io::stderr(), "error: {message}");
}

/// Prints something that the user should know, though the command goes on.
pub(crate) fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

//! Printing that survives a closed pipe, which `println!` does not.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Prints a line of the result. A reader that has left, as `head` does, is not an error.
pub(crate) fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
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

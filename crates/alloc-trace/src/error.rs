//! Why a trace was refused.

use std::{fmt, io};

use crate::Trace;

/// An event that cannot follow the ones before it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidEvent {
    /// Two live blocks would share an id.
    #[error("id {0} is repeated: it is allocated again while its block is still live")]
    RepeatedId(u64),
    /// A free or a use names no live block.
    #[error("id {0} is not live: it was never allocated, or was already freed")]
    NotLive(u64),
    /// The alignment is not a power of two.
    #[error("align {0} is not a power of two")]
    Alignment(u64),
    /// The live blocks add up to more than 64 bits can count.
    #[error("size {0} takes the live bytes beyond 64 bits")]
    Overflow(u64),
    /// The trace has too many rows.
    #[error("the trace has more than the limit of {} rows", Trace::MAX_ROWS)]
    TooManyRows,
    /// The trace names too many streams.
    #[error("the trace has more than the limit of {} streams", Trace::MAX_STREAMS)]
    TooManyStreams,
    /// The distinct labels take too many bytes.
    #[error("the distinct labels take more than the limit of {} bytes", Trace::MAX_LABEL_BYTES)]
    TooManyLabels,
    /// The system refused the memory to hold the trace.
    #[error("the input does not fit within the system's limit on this process's memory")]
    OutOfMemory,
}

/// A file that could not be read as a trace: which file, where, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct ReadError {
    /// The file's path, or the name given to the input.
    pub file: String,
    /// The line, counted from 1, if the fault lies in one.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}: line {line}: {}", self.file, self.cause),
            None => write!(f, "{}: {}", self.file, self.cause),
        }
    }
}

/// A [`ReadError`] that has yet to learn its file.
#[derive(Debug)]
pub(crate) struct Fault {
    line: Option<u64>,
    cause: String,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::anywhere(error)
    }
}

impl From<InvalidEvent> for Fault {
    fn from(error: InvalidEvent) -> Self {
        Self::anywhere(error)
    }
}

impl Fault {
    pub(crate) fn at(line: u64, cause: impl ToString) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    pub(crate) fn anywhere(cause: impl ToString) -> Self {
        Self { line: None, cause: cause.to_string() }
    }

    pub(crate) fn in_file(self, file: &str) -> ReadError {
        ReadError { file: file.to_owned(), line: self.line, cause: self.cause }
    }
}

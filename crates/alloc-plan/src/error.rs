//! Why a problem or a plan was refused.

/// Why a problem or a plan was refused. Buffers are named by their index.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// One buffer, or its place, makes no sense.
    #[error("buffer {index} {fault}")]
    #[non_exhaustive]
    Buffer {
        /// Which one.
        index: usize,
        /// What is wrong with it.
        fault: String,
    },
    /// Two buffers share bytes while both are live.
    #[error("buffers {0} and {1} overlap while both are live")]
    Overlap(usize, usize),
    /// A plan file could not be written, read or believed.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// Which file.
        path: std::path::PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The whole makes no sense.
    #[error("{0}")]
    Invalid(String),
}

impl PlanError {
    pub(crate) fn buffer(index: usize, fault: impl Into<String>) -> Self {
        Self::Buffer { index, fault: fault.into() }
    }
}

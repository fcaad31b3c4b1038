//! PyTorch's files: memory snapshots, which we read and write, and profiles.

mod frames;
mod from_json;
mod graphs;
mod json;
mod layout;
mod pickle;
pub(crate) mod profile;
mod scalar;
pub(crate) mod snapshot;
mod write;

/// Starts the name of the annotation that spans one iteration.
const STEP: &str = "ProfilerStep#";
const OPTIMIZER_STEP: &str = "Optimizer.step#";
/// The file name of a frame whose function name is one of our labels.
const LABEL_FILE: &str = "<label>";
/// The file name of a frame whose function name is a whole line of a stack.
const FRAME_FILE: &str = "<frame>";
/// In a snapshot of ours: how many blocks are older than the recording.
const EARLIER_KEY: &str = "millpond_earlier";
/// In a snapshot of ours, whose segment is made up: the recorded reserve, or 0 if unknown.
const RESERVED_KEY: &str = "millpond_recorded_reserved";
/// In a snapshot of ours: present if the recording is incomplete.
const LOST_KEY: &str = "millpond_lost";

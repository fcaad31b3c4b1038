//! Our own trace format: CSV with the header `op,id,size,stream`.

mod cell;
mod problem;
mod read;
mod table;
mod write;

pub use problem::{Lifetime, PackingProblem};
pub(crate) use read::read;
pub use write::CsvWriter;

/// Every column, in the order that we write them.
const COLUMNS: [&str; 7] = ["op", "id", "size", "stream", "label", "align", "long_lived"];

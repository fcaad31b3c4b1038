//! Our own trace format: CSV with the header `op,id,size,stream`; and RMM's logs.

mod cell;
mod cut;
mod formula;
mod problem;
mod read;
mod rmm;
mod table;
mod write;

pub use problem::{Lifetime, PackingProblem};
use table::Table;
pub(crate) use write::CsvWriter;

use crate::Trace;
use crate::error::Fault;
use crate::input::budget::Budget;

/// Every column, in the order that we write them.
const COLUMNS: [&str; 9] =
    ["op", "id", "size", "stream", "label", "align", "long_lived", "stack_id", "stack"];

/// The op of the row that follows the blocks that were live when a recording began.
const START: &str = "start";

/// The op of the row that ends a recording that could not go on.
const LOST: &str = "lost";

/// Reads a trace of ours or an RMM log, whichever the header says.
pub(crate) fn read(input: impl std::io::Read, budget: &Budget) -> Result<Trace, Fault> {
    match Table::open(input, budget, &[&COLUMNS[..3], &rmm::REQUIRED])? {
        (0, table) => read::read(table, budget),
        (_, table) => rmm::read(table, budget),
    }
}

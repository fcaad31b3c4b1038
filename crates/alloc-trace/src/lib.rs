//! Allocation traces: what a program asked of its allocator, in order.

mod csv;
mod error;
mod event;
mod input;
mod trace;

pub use crate::csv::CsvWriter;
pub use error::{InvalidEvent, ReadError};
pub use event::{Demand, Event};
pub use trace::{Trace, TraceBuilder};

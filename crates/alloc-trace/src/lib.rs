//! Allocation traces: what a program asked of its allocator, in order.
//!
//! A [`Trace`] is read from CSV or made of [`Event`]s by a [`TraceBuilder`], and is valid from
//! then on. A [`Replay`] runs it through any allocator that stands on a [`Meter`], which counts
//! bytes and calls where no pool can flatter them.
//!
//! ```
//! use millpond_alloc_core::{Direct, NullDevice};
//! use millpond_alloc_trace::{Meter, Replay, Trace};
//!
//! let trace = Trace::read("op,id,size\nalloc,7,1000\nfree,7,\n".as_bytes(), "example")?;
//! let allocator = Direct::new(Meter::new(NullDevice::builder().build()?));
//! let report = Replay::new(&trace).check(true).run(&*allocator)?;
//! assert_eq!((report.whole.peak_reserved, report.whole.device_calls), (1024, 2));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod calls;
mod csv;
mod error;
mod event;
mod floor;
mod history;
mod input;
mod meter;
mod pytorch;
mod record;
mod recorded;
mod replay;
mod save;
mod trace;

pub use crate::csv::{Lifetime, PackingProblem};
pub use calls::Calls;
pub use error::{InvalidEvent, ReadError};
pub use event::{Demand, Event};
pub use meter::Meter;
pub use record::Recorder;
pub use recorded::{Changes, Recorded};
pub use replay::{Figures, Placement, Replay, ReplayError, Report};
pub use trace::{Trace, TraceBuilder};

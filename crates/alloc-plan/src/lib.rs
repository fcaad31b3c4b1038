//! Packs buffers whose lifetimes are known into as few bytes as it can.
//!
//! ```
//! use millpond_alloc_plan::{Buffer, Solver};
//!
//! let buffers = [Buffer::new(0..2, 100), Buffer::new(1..3, 50), Buffer::new(2..4, 100)];
//! let packing = Solver::new().solve(&buffers)?;
//! assert_eq!(packing.size(), 150);
//! packing.check(&buffers)?;
//! # Ok::<(), millpond_alloc_plan::PlanError>(())
//! ```
//!
//! [`Solver`] and [`Packing`] are all that a graph compiler needs. A [`Plan`] is a packing of a
//! program's requests in order, made from a [`Run`], which a pool can follow.
#![forbid(unsafe_code)]

mod error;
mod file;
mod packing;
mod plan;
mod run;
mod solve;
mod step;

pub use error::PlanError;
pub use packing::{Buffer, Packing, Place, peak_load};
pub use plan::{Entry, Plan};
pub use run::Run;
pub use solve::{Progress, Solver};
// What the planned pool learns with. It is no part of the API.
#[doc(hidden)]
pub use step::Step;

//! What every pool must do, seen from outside. A new policy joins through `Policy::all`.

mod callbacks;
mod captures;
mod conformance;
mod groups;
mod limits;
mod misuse;
mod model;
#[cfg(feature = "plan")]
mod planning;
#[cfg(feature = "plan")]
mod planning_at_random;
mod random;
#[cfg(feature = "plan")]
mod script;
mod sharing;
mod stitching;
mod streams;
mod support;
mod threads;

//! What every pool must do, seen from outside. A new policy joins through `Policy::all`.

mod budgets;
mod callbacks;
mod captures;
mod conformance;
mod forks_at_random;
mod groups;
mod growables;
mod handlers;
mod limits;
mod misuse;
mod model;
mod pausing;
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

//! The workloads that millpond's benchmarks share, for any device and any rival allocator.
//!
//! A [`Subject`] is an allocator under measurement, and a [`Workload`] times it. A program that
//! `cargo xtask bench` starts hands its subject to a [`Job`].

mod churn;
mod gauge;
mod job;
#[cfg(any(test, doctest))]
mod pages;
mod script;
mod shape;
mod subject;
mod team;
mod workload;

pub use churn::Churn;
pub use job::Job;
pub use script::Script;
pub use shape::{step_floor, steps_repeat};
pub use subject::{Malloc, MallocBlock, Subject, high_water};
pub use workload::Workload;

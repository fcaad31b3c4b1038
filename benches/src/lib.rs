//! The workloads that millpond's benchmarks share, for any device and any rival allocator.
//!
//! A [`Subject`] is an allocator under measurement, and a [`Workload`] times it.

#[cfg(any(test, doctest))]
mod pages;
mod subject;
mod workload;

pub use subject::{Subject, SystemAllocator, SystemBlock};
pub use workload::Workload;

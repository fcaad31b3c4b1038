//! The Vulkan back end on a real driver, under validation.
#![allow(clippy::unwrap_used)]

mod conformance;
mod failures;
mod harness;
mod memory;
mod submissions;
mod work;

//! One suite that every [`Backend`](crate::Backend) and [`Allocator`](crate::Allocator) must pass.
//!
//! It asks for under 64 MiB at a time, needs no addresses, and skips what a device or an allocator
//! does not offer. The [`Report`] names each check that failed or was skipped, and says why.
//! It comes back as an error if any check failed.
//!
//! ```
//! use millpond_alloc_core::{Direct, NullDevice, conformance};
//!
//! let device = NullDevice::builder().build()?;
//! conformance::check_backend(&device)?;
//! let report = conformance::check_allocator(|| Ok(Direct::new(&device)))?;
//! assert!(report.skipped().any(|(check, _why)| check == "growable blocks"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

/// Fails the check, with a message, unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(super::report::Stop::Failed(format!($($message)+)));
        }
    };
}

/// Fails the check unless the call's result is an error of this pattern.
macro_rules! ensure_refused {
    ($call:expr, $error:pat, $($what:tt)+) => {
        let result = $call.map(drop);
        ensure!(matches!(result, Err($error)), "{} gave {result:?}", format!($($what)+));
    };
}

mod backend;
mod blocks;
mod controls;
mod memory;
mod paging;
mod report;

pub use report::Report;
// For the suite of `millpond-storage`. It is no part of the API.
#[doc(hidden)]
pub use report::Stop;

use crate::{Result, ToAllocator, ToBackend};

/// Checks a back end's facts, regions, transfers, streams, paging and use from several threads.
pub fn check_backend(backend: impl ToBackend) -> Result<Report, Report> {
    let backend = backend.to_backend();
    let mut report = Report::new();
    for (name, check) in backend::CHECKS {
        report.run(name, || check(&*backend));
    }
    for (name, check) in paging::CHECKS {
        report.run(name, || check(&backend));
    }
    report.into_result()
}

/// Checks an allocator. `make` is called for each check, and gives a new one with no live blocks.
pub fn check_allocator<A: ToAllocator>(
    mut make: impl FnMut() -> Result<A>,
) -> Result<Report, Report> {
    let mut report = Report::new();
    for (name, check) in blocks::CHECKS.iter().chain(controls::CHECKS) {
        report.run(name, || {
            let allocator = make()?.to_allocator();
            check(&allocator)?;
            memory::balanced(&*allocator).map(drop)
        });
    }
    report.run("foreign blocks", || {
        blocks::foreign(&make()?.to_allocator(), &make()?.to_allocator())
    });
    report.into_result()
}

//! What the suite found.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// Why a check did not pass.
#[derive(Debug)]
pub enum Stop {
    /// It found a fault.
    Failed(String),
    /// It does not apply.
    Skipped(String),
}

pub(super) type Checked<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(format!("a call failed: {error}"))
    }
}

impl Stop {
    pub(super) fn panicked(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::Failed(format!("it panicked: {}", text.unwrap_or("with no message")))
    }
}

pub(super) fn skip<T>(why: &str) -> Checked<T> {
    Err(Stop::Skipped(why.into()))
}

/// Skips the check if the ability that it is about is not offered.
pub(super) fn offered<T>(result: Result<T>) -> Checked<T> {
    match result {
        Err(Error::Unsupported(why)) => Err(Stop::Skipped(why)),
        result => Ok(result?),
    }
}

/// The outcome of each check. It prints as one line for each that did not pass, and a total.
pub struct Report {
    checks: Vec<(&'static str, Checked)>,
}

impl Report {
    /// Runs another of our crates' checks, each under its name. It is no part of the API.
    #[doc(hidden)]
    pub fn of(
        checks: impl IntoIterator<Item = (&'static str, impl FnOnce() -> Checked)>,
    ) -> Result<Self, Self> {
        let mut report = Self::new();
        checks.into_iter().for_each(|(name, check)| report.run(name, check));
        report.into_result()
    }

    pub(super) fn new() -> Self {
        Self { checks: Vec::new() }
    }

    pub(super) fn run(&mut self, name: &'static str, check: impl FnOnce() -> Checked) {
        let outcome = catch_unwind(AssertUnwindSafe(check));
        self.checks.push((name, outcome.unwrap_or_else(|panic| Err(Stop::panicked(&*panic)))));
    }

    /// The names of the checks that passed.
    pub fn passed(&self) -> impl Iterator<Item = &str> {
        self.checks.iter().filter(|(_, outcome)| outcome.is_ok()).map(|(name, _)| *name)
    }

    /// The checks that failed: each one's name, and what went wrong.
    pub fn failed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.checks.iter().filter_map(|(name, outcome)| match outcome {
            Err(Stop::Failed(why)) => Some((*name, why.as_str())),
            _ => None,
        })
    }

    /// The checks that did not apply: each one's name, and the reason.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &str)> {
        self.checks.iter().filter_map(|(name, outcome)| match outcome {
            Err(Stop::Skipped(why)) => Some((*name, why.as_str())),
            _ => None,
        })
    }

    /// The same report, as an error if any check failed.
    pub(super) fn into_result(self) -> Result<Self, Self> {
        if self.failed().next().is_none() { Ok(self) } else { Err(self) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failed().try_for_each(|(name, why)| writeln!(f, "FAILED {name}: {why}"))?;
        self.skipped().try_for_each(|(name, why)| writeln!(f, "skipped {name}: {why}"))?;
        let (failed, skipped) = (self.failed().count(), self.skipped().count());
        write!(f, "{} passed, {failed} failed, {skipped} skipped", self.passed().count())
    }
}

/// As [`Display`](fmt::Display), since this is what a failed test prints.
impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Report {}

//! Other systems cannot share.

use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, Loan, Result};

use crate::{Handle, Import, Offer};

#[derive(Debug)]
pub(crate) enum Lease {}

fn unsupported() -> Error {
    Error::Unsupported("sharing memory between processes needs Linux".into())
}

pub(crate) fn list(_: Arc<Offer>) -> Result<Handle> {
    Err(unsupported())
}

pub(crate) fn expect_import(_: Handle, _: Loan) {}

pub(crate) fn withdraw(_: Handle) {}

pub(crate) fn import(_: Arc<dyn Backend>, _: Handle) -> Result<Import> {
    Err(unsupported())
}

pub(crate) fn acknowledge(_: Handle) -> Result<()> {
    Err(unsupported())
}

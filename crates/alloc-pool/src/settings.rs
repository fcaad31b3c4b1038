//! What never changes in a pool.

use std::sync::Arc;

use millpond_alloc_core::internal::Account;
use millpond_alloc_core::{Backend, Facts, Owner, PagingMode, Request};

use crate::fork::Generation;

pub(crate) struct Settings {
    pub(crate) backend: Arc<dyn Backend>,
    /// A copy, so that a hit makes no virtual call.
    pub(crate) facts: Facts,
    pub(crate) owner: Owner,
    pub(crate) generation: Generation,
    pub(crate) account: Account,
    pub(crate) paging: PagingMode,
    pub(crate) evict_at_limit: bool,
}

impl Settings {
    /// Whether a request needs nothing but a size and a stream.
    #[inline]
    pub(crate) fn is_plain(&self, request: &Request) -> bool {
        request.size.wrapping_sub(1) < self.facts.max_region
            // A power of two, and no more than the device's.
            && request.align.wrapping_sub(1) & (request.align | self.facts.alignment.wrapping_neg()) == 0
            && request.label.is_none()
            && !request.long_lived
            && request.address.is_none()
            && self.generation.is_alive()
    }
}

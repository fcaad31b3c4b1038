//! The handle that users hold, and its builder.

use std::ops::Deref;
use std::sync::Arc;

use millpond_alloc_core::{
    Allocator, Backend, Direct, Error, OutOfMemory, Result, ToAllocator, ToBackend,
};

use crate::Policy;
use crate::best_fit::BestFit;
use crate::engine::{Engine, Handler};

/// A pool of one device's memory. Clones share it, and it derefs to [`Allocator`].
#[derive(Clone, Debug)]
pub struct Pool(Arc<dyn Allocator>);

impl Pool {
    /// Starts from the policy that suits the device, with no limit.
    pub fn builder(device: impl ToBackend) -> PoolBuilder {
        let backend = device.to_backend();
        PoolBuilder { backend, policy: None, limit: None, max_cached: None, handler: None }
    }

    /// Gives any allocator, such as an adaptor around a pool, this type.
    pub fn from_allocator(allocator: impl ToAllocator) -> Self {
        Self(allocator.to_allocator())
    }
}

impl Deref for Pool {
    type Target = dyn Allocator;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl ToAllocator for Pool {
    #[inline]
    fn to_allocator(&self) -> Arc<dyn Allocator> {
        self.0.clone()
    }
}

/// Sets up a [`Pool`]. Nothing is reserved until the first allocation.
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    backend: Arc<dyn Backend>,
    policy: Option<Policy>,
    limit: Option<u64>,
    max_cached: Option<u64>,
    handler: Option<Handler>,
}

impl PoolBuilder {
    /// Chooses how memory is reused.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Bounds the bytes taken from the device.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Bounds the bytes kept in whole idle regions or pages; the oldest go first.
    pub fn max_cached(mut self, bytes: u64) -> Self {
        self.max_cached = Some(bytes);
        self
    }

    /// Calls `handler` when the pool has tried everything else. If it returns `true`, having
    /// freed something, the request is tried again.
    ///
    /// It runs on the thread that asked, under no lock, and may use the pool. A panic in it counts
    /// as `false`. A handler that owns a clone of its pool keeps that pool alive for ever.
    pub fn on_out_of_memory(
        mut self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.handler = Some(Handler::new(handler));
        self
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        let Self { backend, policy, limit, max_cached, handler } = self;
        let facts = backend.facts();
        let page = backend.paging().map(|paging| paging.page_size());
        let pool = match policy.unwrap_or_else(|| Policy::default_for(facts)) {
            Policy::Direct if handler.is_some() => {
                let why = "the direct allocator takes no out-of-memory handler; choose a pool";
                return Err(Error::Invalid(why.into()));
            }
            Policy::Direct => Pool(Direct::new(backend)),
            Policy::BestFit => {
                let placement = BestFit::new(facts, page);
                Pool(Engine::new(backend, placement, handler))
            }
        };
        pool.set_limit(limit)?;
        pool.set_max_cached(max_cached)?;
        Ok(pool)
    }
}

//! The handle that users hold.

use std::ops::Deref;
use std::sync::Arc;

use millpond_alloc_core::{Allocator, Handler, OutOfMemory, Result, ToAllocator, ToBackend};

use crate::PoolBuilder;

/// A pool of one device's memory. Clones share it, and it derefs to [`Allocator`].
#[derive(Clone, Debug)]
pub struct Pool(Arc<dyn Allocator>);

impl Pool {
    /// Starts from the policy that suits the device, with no limit.
    pub fn builder(device: impl ToBackend) -> PoolBuilder {
        PoolBuilder::new(device.to_backend())
    }

    /// Gives any allocator, such as an adaptor around a pool, this type.
    pub fn from_allocator(allocator: impl ToAllocator) -> Self {
        Self(allocator.to_allocator())
    }

    /// Replaces the [handler](PoolBuilder::on_out_of_memory), as of a device's default pool.
    pub fn on_out_of_memory(
        &self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        self.set_handler(Some(Handler::new(handler)))
    }

    /// The plan that a planned pool has learnt or was given, if it has one now.
    #[cfg(feature = "plan")]
    pub fn plan(&self) -> Option<millpond_alloc_plan::Plan> {
        type PlannedPool = crate::engine::Engine<crate::planner::Planner>;
        let layers = std::iter::successors(Some(&*self.0), |layer| layer.upstream());
        let pool: &PlannedPool = (layers.last()? as &dyn std::any::Any).downcast_ref()?;
        pool.plan().map(Arc::unwrap_or_clone)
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

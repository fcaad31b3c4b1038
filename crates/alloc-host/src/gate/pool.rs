//! A pool whose every call passes through the gate, so that its clones work anywhere.

use std::any::Any;
use std::sync::Arc;

use millpond_alloc_core::{
    Allocator, Backend, Block, CaptureId, Error, ForeignBlock, Handler, Keep, Request, Result,
    Snapshot, Stats, Stream,
};
use millpond_alloc_pool::Pool;

#[derive(Debug)]
struct Gated(Pool);

/// Puts `pool` behind the gate, unless it is an adaptor around a pool that is.
pub(crate) fn around(pool: Pool) -> Pool {
    let mut layers = std::iter::successors(Some(&*pool), |layer| layer.upstream());
    let gated = layers.any(|layer| (layer as &dyn Any).is::<Gated>());
    if gated { pool } else { Pool::from_allocator(Arc::new(Gated(pool))) }
}

macro_rules! inside {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $output)? {
            let _inside = super::enter();
            self.0.$name($($argument),*)
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) $(-> $output)? {
            let _inside = super::enter();
            // SAFETY: the caller's promise is passed on.
            unsafe { self.0.$name($($argument),*) }
        }
    )*};
}

#[deny(clippy::missing_trait_methods)]
// SAFETY: every block is the pool's, and passes through unchanged.
unsafe impl Allocator for Gated {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.0.backend()
    }

    /// None, since that would be a way around the gate.
    fn upstream(&self) -> Option<&dyn Allocator> {
        None
    }

    unsafe fn pause(&self, _: Keep) -> Result<()> {
        Err(Error::Unsupported("the heap's pool cannot pause".into()))
    }

    inside! {
        fn allocate(request: &Request) -> Result<Block>;
        fn allocate_zeroed(request: &Request) -> Result<Block>;
        fn allocate_growable(request: &Request, max_size: u64) -> Result<Block>;
        fn deallocate(block: Block) -> Result<(), ForeignBlock>;
        fn mark_used(block: &Block, stream: Stream) -> Result<()>;
        fn grow(block: &mut Block, size: u64) -> Result<()>;
        fn shrink(block: &mut Block, size: u64) -> Result<()>;
        fn set_handler(handler: Option<Handler>) -> Result<()>;
        fn resume() -> Result<()>;
        fn is_paused() -> bool;
        fn stats() -> Stats;
        fn trim() -> Result<u64>;
        fn set_limit(limit: Option<u64>) -> Result<()>;
        fn set_max_cached(max_cached: Option<u64>) -> Result<()>;
        fn reset() -> Result<()>;
        fn reset_peaks();
        fn freeze() -> Result<()>;
        fn unfreeze();
        fn is_frozen() -> bool;
        fn begin_capture(stream: Stream) -> Result<CaptureId>;
        fn end_step();
        fn snapshot() -> Result<Snapshot>;
        fn verify() -> Result<()>;
    }

    inside! {
        unsafe fn fork(from: &Block, request: &Request, max_size: u64) -> Result<Block>;
        unsafe fn resume_capture(capture: CaptureId, stream: Stream) -> Result<()>;
        unsafe fn end_capture(capture: CaptureId);
        unsafe fn release_capture(capture: CaptureId, streams: &[Stream]);
    }
}

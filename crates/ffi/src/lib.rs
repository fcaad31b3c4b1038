//! A C library over the default pools of CUDA devices, and the hooks of PyTorch's
//! `CUDAPluggableAllocator`. `include/millpond.h` declares and explains every function.

mod api;
mod gpu;
mod pytorch;
mod status;
mod streams;

use std::sync::{LockResult, PoisonError};

/// Takes an `RwLock` without poisoning: each change under ours is a single insertion or removal.
fn held<G>(lock: LockResult<G>) -> G {
    lock.unwrap_or_else(PoisonError::into_inner)
}

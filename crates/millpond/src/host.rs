//! A pool of host memory as Rust's global allocator, or under a collection.

pub use millpond_alloc_host::*;

use crate::{Amount, Device, Policy, Pool, Result, Settings};

/// A [setup](GlobalPool::setup) that obeys `MILLPOND_CONF`'s `limit`, `max_cached`, `paging`,
/// `record` and `record_last`. Its `pool` is ignored: the global pool is always best fit.
///
/// ```
/// use millpond::host::{self, GlobalPool};
///
/// #[global_allocator]
/// static HEAP: GlobalPool = GlobalPool::new().setup(host::from_env);
/// # fn main() { assert!(HEAP.stats().is_ok()) }
/// ```
pub fn from_env(pool: Pool) -> Result<Pool> {
    let mut settings = Settings::from_env()?;
    // The heap's back end has no capacity for a share to be of.
    let machine = Device::open("cpu")?;
    for amount in [&mut settings.limit, &mut settings.max_cached].into_iter().flatten() {
        *amount = Amount::Bytes(amount.bytes(machine.facts()).map_err(Settings::in_variable)?);
    }
    settings.pool = Some(Policy::BestFit);
    settings.max_cached = settings.max_cached.or(pool.stats().max_cached.map(Amount::Bytes));
    settings.pool(pool.backend()).map_err(Settings::in_variable)
}

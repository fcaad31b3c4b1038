//! One limit over several pools.

mod account;
mod handler;
mod patience;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

pub use account::{Account, Member};
pub use handler::Handler;
pub use patience::Patience;

use crate::usage::Usage;
use crate::{Bytes, Result, Stats, lock};

/// One limit over several pools. Clones share it.
///
/// A pool that lacks room, under the limit or on its device, takes idle memory from the others
/// before any handler runs. The budget does not keep its pools alive.
#[derive(Clone, Debug, Default)]
pub struct Budget(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    usage: Arc<Usage>,
    pools: Mutex<Vec<Weak<dyn Member>>>,
}

impl Budget {
    /// A budget of `limit` bytes, with no pool yet. The default one has no limit.
    pub fn new(limit: u64) -> Self {
        let budget = Self::default();
        budget.0.usage.set_limit(Some(limit));
        budget
    }

    /// The bound on the bytes that its pools reserve together.
    pub fn limit(&self) -> Option<u64> {
        self.totals().limit
    }

    /// Moves that bound. Lowering it releases what can be released, in every pool.
    pub fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        self.0.usage.set_limit(limit);
        self.pools().iter().map(|pool| pool.apply_limit()).fold(Ok(()), Result::and)
    }

    /// The bytes that its pools have taken from their device.
    pub fn reserved(&self) -> u64 {
        self.0.usage.reserved()
    }

    /// The most that [`reserved`](Self::reserved) has been.
    pub fn peak_reserved(&self) -> u64 {
        self.totals().peak_reserved
    }

    /// The stats of each of its pools, oldest first.
    pub fn stats(&self) -> Vec<Stats> {
        self.pools().iter().map(|pool| pool.stats()).collect()
    }

    fn totals(&self) -> Stats {
        let mut totals = Stats::default();
        self.0.usage.report(&mut totals);
        totals
    }

    /// The last handle to a pool may be among these, so they are dropped under no lock.
    fn pools(&self) -> Vec<Arc<dyn Member>> {
        lock(&self.0.pools).iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "reserved {}", Bytes(self.reserved()))?;
        if let Some(limit) = self.limit() {
            write!(f, " under a limit of {}", Bytes(limit))?;
        }
        self.stats().iter().try_for_each(|pool| write!(f, "\n  {}", pool.summary()))
    }
}

//! What a forked child needs to start a recording of its own, kept so that it can always be read.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, TryLockError};

use millpond_alloc_core::{Request, Stream};

use super::target::Target;

/// A block's region and offset.
pub(super) type Key = (u64, u64);

#[derive(Clone, Debug)]
pub(super) struct Live {
    pub(super) id: u64,
    pub(super) request: Request,
    /// The bytes that a fork shares, which its request leaves out since they are recorded already.
    pub(super) inherited: u64,
    pub(super) other_streams: Vec<Stream>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Ledger {
    pub(super) live: HashMap<Key, Live>,
    pub(super) limit: Option<u64>,
    pub(super) dump_to: Option<Target>,
}

/// Two copies, which change in turn, so that a fork catches at most one of them half changed.
///
/// A fork handler could take a lock instead. But under the global pool it would hold up threads
/// that the pool's own handler then waits for.
#[derive(Debug, Default)]
pub(super) struct Copies([RwLock<Ledger>; 2]);

impl Copies {
    pub(super) fn new(ledger: Ledger) -> Self {
        Self([ledger.clone(), ledger].map(RwLock::new))
    }

    /// The caller keeps other threads from reading or changing meanwhile.
    pub(super) fn change<R>(&self, change: impl Fn(&mut Ledger) -> R) -> R {
        change(&mut self.0[0].write().unwrap_or_else(PoisonError::into_inner));
        change(&mut self.0[1].write().unwrap_or_else(PoisonError::into_inner))
    }

    /// A whole copy, even if a thread that a fork left behind has the other for ever.
    pub(super) fn read(&self) -> RwLockReadGuard<'_, Ledger> {
        match self.0[0].try_read() {
            Ok(ledger) => ledger,
            Err(TryLockError::Poisoned(ledger)) => ledger.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.0[1].read().unwrap_or_else(PoisonError::into_inner)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_copy_serves_a_child_that_finds_the_other_locked() {
        for locked in 0..2 {
            let copies = Copies::default();
            copies.change(|ledger| ledger.limit = Some(7));
            let mut torn = copies.0[locked].write().unwrap();
            torn.limit = None;
            assert_eq!(copies.read().limit, Some(7));
        }
    }
}

//! Where a device's memory is mapped, and which other devices may reach it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use millpond_alloc_core::Handle;
use millpond_alloc_core::internal::lock;

/// The pages that are mapped.
#[derive(Debug, Default)]
pub(crate) struct Mappings {
    /// The devices that every mapping is open to, beside its own.
    pub(crate) peers: Vec<i32>,
    by_address: BTreeMap<u64, Handle>,
    /// The sizes of those of other processes' memory, which is no change to ours.
    pub(crate) imported: BTreeMap<u64, u64>,
    /// Each handle's first address, and how many it has.
    homes: HashMap<u64, (u64, u32)>,
}

impl Mappings {
    pub(crate) fn add(&mut self, address: u64, handle: Handle, changes: &Changes) {
        self.by_address.insert(address, handle);
        let (_, count) = self.homes.entry(handle.id).or_insert((address, 0));
        *count += 1;
        if *count == 1 {
            changes.note(Change { address, size: handle.size, is_taken: true });
        }
    }

    pub(crate) fn remove(&mut self, address: u64, changes: &Changes) {
        self.imported.remove(&address);
        let Some(handle) = self.by_address.remove(&address) else { return };
        let Entry::Occupied(mut home) = self.homes.entry(handle.id) else { return };
        home.get_mut().1 -= 1;
        if home.get().1 == 0 {
            changes.note(Change { address: home.remove().0, size: handle.size, is_taken: false });
        }
    }

    /// The start and size of each of our own.
    pub(crate) fn all(&self) -> impl Iterator<Item = (u64, u64)> {
        self.by_address.iter().map(|(&address, handle)| (address, handle.size))
    }

    /// How far into the first of them these bytes start, and our own handles behind them.
    #[cfg(target_os = "linux")]
    pub(crate) fn behind(&self, start: u64, len: u64) -> Option<(u64, Vec<Handle>)> {
        let (&first, _) = self.by_address.range(..=start).next_back()?;
        let (mut handles, mut end) = (Vec::new(), first);
        while end < start + len {
            let handle = *self.by_address.get(&end)?;
            handles.push(handle);
            end += handle.size;
        }
        Some((start - first, handles))
    }
}

/// Memory that came from the driver, or went back. A second mapping of a page is no change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// Where it starts.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
    /// Whether it came.
    pub is_taken: bool,
}

/// The changes that nobody has asked for yet. None is kept before the first question.
#[derive(Debug, Default)]
pub struct Changes {
    queue: OnceLock<Mutex<VecDeque<Change>>>,
    /// Follows from the queue, so that a hit need not lock it.
    any: AtomicBool,
}

impl Changes {
    pub(crate) fn note(&self, change: Change) {
        if let Some(mut queue) = self.queue.get().map(lock) {
            queue.push_back(change);
            self.any.store(true, Ordering::Relaxed);
        }
    }

    /// Takes the oldest.
    #[inline]
    pub fn pop(&self) -> Option<Change> {
        let queue = self.queue.get_or_init(Mutex::default);
        let mut queue = self.any.load(Ordering::Relaxed).then(|| lock(queue))?;
        self.any.store(queue.len() > 1, Ordering::Relaxed);
        queue.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_comes_with_its_first_mapping_and_goes_with_its_last() {
        let (mut mappings, changes) = (Mappings::default(), Changes::default());
        mappings.add(100, Handle::new(1, 8), &changes);
        assert_eq!(changes.pop(), None);
        [200, 900].iter().for_each(|&at| mappings.add(at, Handle::new(2, 4), &changes));
        [200, 900].iter().for_each(|&at| mappings.remove(at, &changes));
        let change = |is_taken| Some(Change { address: 200, size: 4, is_taken });
        assert_eq!([(); 3].map(|()| changes.pop()), [change(true), change(false), None]);
        assert_eq!(mappings.all().collect::<Vec<_>>(), [(100, 8)]);
    }
}

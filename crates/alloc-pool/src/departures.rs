//! Telling a pool that a thread has let go of a value that they share, with no lock and no heap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(loom))]
pub(crate) use std::sync::{Arc, atomic::AtomicBool};

#[cfg(loom)]
pub(crate) use loom::sync::{Arc, atomic::AtomicBool};

/// Raised when a [`Watched`] handle goes.
#[derive(Default)]
pub(crate) struct Departures(Arc<AtomicBool>);

/// The thread's handle to a value.
pub(crate) struct Watched<T> {
    pub(crate) value: Arc<T>,
    /// After `value`, so that the pool has the only handle by the time that it hears.
    _farewell: Farewell,
}

struct Farewell(Arc<AtomicBool>);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.swap(true, Release);
    }
}

impl Departures {
    pub(crate) fn watch<T>(&self, value: &Arc<T>) -> Watched<T> {
        Watched { value: value.clone(), _farewell: Farewell(self.0.clone()) }
    }

    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Takes the values whose threads have let go out of `all`.
    pub(crate) fn collect<T>(&self, all: &mut Vec<Arc<T>>) -> Vec<T> {
        self.0.swap(false, Acquire);
        let left = all.extract_if(.., |value| Arc::strong_count(value) == 1);
        left.filter_map(|value| Arc::try_unwrap(value).ok()).collect()
    }
}

#[cfg(all(test, loom))]
mod models {
    use super::{Arc, Departures};

    #[test]
    fn no_departure_goes_unheard() {
        loom::model(|| {
            let (departures, mut all) = (Departures::default(), vec![Arc::new(1), Arc::new(2)]);
            let watched = [0, 1].map(|index| departures.watch(&all[index]));
            let threads = watched.map(|handle| loom::thread::spawn(move || drop(handle)));
            let mut look = || if departures.any() { departures.collect(&mut all) } else { vec![] };
            let mut heard = look();
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            heard.extend(look());
            assert_eq!(heard.len(), 2);
        });
    }
}

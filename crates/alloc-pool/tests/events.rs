//! The `tracing` events.
#![cfg(test)]
#![cfg(feature = "tracing")]

use std::sync::{Arc, Mutex};

use millpond_alloc_core::{NullDevice, Request};
use millpond_alloc_pool::{Policy, Pool};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

struct Names(Arc<Mutex<Vec<&'static str>>>, Pool);

impl Subscriber for Names {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        // This takes every lock of the pool, so it would hang if the event came under one.
        self.1.verify().unwrap();
        self.0.lock().unwrap().push(event.metadata().name());
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn each_step_of_a_blocks_life_is_an_event_sent_under_no_lock() {
    for policy in Policy::all().into_iter().filter(|&policy| policy != Policy::Direct) {
        let device = NullDevice::builder().build().unwrap();
        let pool = Pool::builder(device).policy(policy).limit(4 << 20).build().unwrap();
        let names = Arc::new(Mutex::default());
        tracing::subscriber::with_default(Names(names.clone(), pool.clone()), || {
            for _ in 0..2 {
                pool.deallocate(pool.allocate(&Request::new(1000)).unwrap()).unwrap();
            }
            pool.trim().unwrap();
            pool.allocate(&Request::new(8 << 20)).unwrap_err();
        });
        let expected = "miss allocate free hit allocate free evict out of memory";
        assert_eq!(names.lock().unwrap().join(" "), expected, "{policy}");
    }
}

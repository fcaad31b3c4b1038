//! A recorder around the global pool, called from outside it.
#![cfg(test)]

use std::hint::black_box;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{process, thread};

use millpond::Pool;
use millpond::host::GlobalPool;
use millpond::trace::Recorder;

static RECORDER: OnceLock<Arc<Recorder>> = OnceLock::new();

/// With the least threshold, a trace is itself made of large blocks.
#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new().threshold(0).setup(|pool| {
    Ok(Pool::from_allocator(RECORDER.get_or_init(|| Recorder::to_ring(pool, 100_000))))
});

#[test]
fn its_trace_can_be_taken_anywhere() {
    let _blocks = black_box(vec![vec![1u8; 5000]; 2000]);
    let (send, receive) = mpsc::channel();
    thread::spawn(move || send.send(RECORDER.get().unwrap().trace().unwrap().peak_live()));
    // After a hang, a panic would wait for the heap too.
    let peak = receive.recv_timeout(Duration::from_secs(20)).unwrap_or_else(|_| process::abort());
    assert!(peak >= 2000 * 5000);
}

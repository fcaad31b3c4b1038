//! Runs a test on a real driver, and fails it on any message from wgpu or the validation layers.

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use crate::api::Wgpu;
use millpond::{Backend, Error};

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub(crate) static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// Tests take turns, so that each message belongs to one.
static TURN: Mutex<()> = Mutex::new(());

struct Collector;

impl log::Log for Collector {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let message = record.args().to_string();
        // The loader also speaks, of drivers that it passed over.
        let is_loader = message.starts_with("GENERAL [Loader") || message.starts_with("\tobjects:");
        if record.level() <= log::Level::Warn && !is_loader {
            lock(&MESSAGES).push(message);
        } else if message.contains("VALIDATION requested, but unable to find layer") {
            skip("its Vulkan validation, since the layers are not installed");
        }
    }

    fn flush(&self) {}
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says that the test cannot run here, whatever is required.
pub(crate) fn note_skip(why: &str) {
    let thread = std::thread::current();
    // One write, so that other tests' output cannot split the line.
    let line = format!("SKIPPED {}: {why}\n", thread.name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn skip(why: &str) {
    let required = std::env::var("MILLPOND_REQUIRE").unwrap_or_default();
    assert!(required.split(',').all(|name| name.trim() != "wgpu"), "required, yet skipped: {why}");
    note_skip(why);
}

fn name_once(gpu: &Wgpu) {
    static ONCE: Once = Once::new();
    let line = format!("wgpu tests run on: {}\n", gpu.facts().description);
    ONCE.call_once(|| _ = std::io::stderr().write_all(line.as_bytes()));
}

/// Runs `test` on a newly opened device.
pub(crate) fn on_gpu(test: impl FnOnce(Arc<Wgpu>) -> Outcome) {
    let _turn = lock(&TURN);
    let _ = log::set_logger(&Collector);
    log::set_max_level(log::LevelFilter::Debug);
    lock(&MESSAGES).clear();
    let outcome = match Wgpu::open(0) {
        Err(Error::Unavailable(why)) => return skip(&why),
        opened => opened.inspect(|gpu| name_once(gpu)).map_err(Into::into).and_then(test),
    };
    let messages = std::mem::take(&mut *lock(&MESSAGES));
    assert!(messages.is_empty(), "validation: {messages:#?}");
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

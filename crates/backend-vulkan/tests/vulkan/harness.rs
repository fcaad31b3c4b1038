//! Runs a test on a device under validation, where any message fails it.

use std::io::Write;
use std::sync::{Arc, Mutex};

use millpond::vulkan::{Builder, Vulkan};
use millpond::{Backend, Error};

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The ways that bytes can travel. The first is the device's own choice.
pub(crate) fn paths() -> [Builder; 4] {
    let small = || Vulkan::builder().staging(1 << 20);
    [
        Vulkan::builder(),
        small().force_staging(),
        small().force_non_coherent(),
        small().force_staging().force_non_coherent(),
    ]
}

/// Runs `test` on each device, or reports one skip.
pub(crate) fn on(
    builders: impl IntoIterator<Item = Builder>,
    test: impl Fn(&Arc<Vulkan>) -> Outcome,
) {
    for builder in builders {
        let Some(messages) = messages_of(builder.clone(), &test) else { return };
        assert!(messages.is_empty(), "with {builder:?}:\n{}", messages.join("\n"));
    }
}

/// What validation said from the device's opening to its destruction, or `None` after a skip.
pub(crate) fn messages_of(
    builder: Builder,
    test: impl Fn(&Arc<Vulkan>) -> Outcome,
) -> Option<Vec<String>> {
    let messages = Arc::new(Mutex::new(Vec::new()));
    let heard = messages.clone();
    let opened =
        builder.clone().validate(move |text| heard.lock().unwrap().push(text.into())).open(0);
    let vulkan = match opened {
        Err(Error::Unavailable(why)) => {
            let required = std::env::var("MILLPOND_REQUIRE").unwrap_or_default();
            assert!(!required.split(',').any(|name| name.trim() == "vulkan"), "required: {why}");
            say(&format!("SKIPPED {}: {why}", std::thread::current().name().unwrap_or("a test")));
            return None;
        }
        opened => opened.unwrap(),
    };
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| say(&format!("Vulkan tests run on: {}", vulkan.facts().description)));
    if let Err(error) = test(&vulkan) {
        panic!("with {builder:?}: {error}\n{:?}", messages.lock().unwrap());
    }
    drop(vulkan);
    // The instance holds the other handle, and every buffer holds the instance.
    Some(Arc::into_inner(messages).expect("the device or a buffer leaked").into_inner().unwrap())
}

/// One write, past libtest's capture.
fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

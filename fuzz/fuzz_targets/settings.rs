//! The text of `MILLPOND_CONF`.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = text.parse::<millpond::Settings>();
});

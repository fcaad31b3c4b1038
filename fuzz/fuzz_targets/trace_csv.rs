//! Our trace CSV, and the telling of formats by content.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    millpond_fuzz::check_trace(bytes);
});

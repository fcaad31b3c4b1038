//! PyTorch's profiles, and snapshots that were saved as JSON.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"{") || bytes.starts_with(b"[") {
        millpond_fuzz::check_trace(bytes);
    }
});

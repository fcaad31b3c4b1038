//! PyTorch's pickled snapshots.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    millpond_fuzz::check_trace(&[b"\x80\x04", bytes].concat());
});

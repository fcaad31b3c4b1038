//! The rows of an RMM log.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    millpond_fuzz::check_trace(&[b"Thread,Time,Action,Pointer,Size,Stream\n", bytes].concat());
});

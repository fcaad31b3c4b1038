//! The plan file. Each input is also tried with a right checksum, to reach the checks behind it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let body = &bytes[..bytes.len().saturating_sub(4)];
    let signed = [body, &crc32fast::hash(body).to_le_bytes()].concat();
    for file in [bytes, &signed] {
        if let Ok(plan) = millpond::plan::Plan::read(file) {
            // Not the file itself: an entry with no place has an offset that means nothing.
            let written = plan.to_bytes();
            let again = millpond::plan::Plan::read(&written[..]).expect("our own plan");
            assert_eq!(again.to_bytes(), written);
        }
    }
});

//! Byte sizes, such as `1.5 GiB`.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(size) = text.parse::<millpond::Bytes>() {
        assert_eq!(size.0.to_string().parse::<millpond::Bytes>().ok(), Some(size));
        assert!(!size.to_string().is_empty());
    }
});

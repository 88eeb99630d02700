//! An amount that is read is written so that it reads the same.

#![no_main]

use dovetail::api::Resources;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for name in [Resources::CPU, Resources::MEMORY] {
        if let Ok(amount) = Resources::parse_amount(name, text) {
            assert_eq!(Resources::parse_amount(name, &Resources::format_amount(name, amount)).ok(), Some(amount));
        }
    }
});

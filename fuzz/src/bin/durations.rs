//! Go's durations, as fields and as flags.

#![no_main]

use dovetail::api::{Duration, duration};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(duration::parse(text).is_some() || duration::parse_flag(text).is_err());
    serde_json::from_value::<Duration>(text.into()).map(|field| field.get()).ok();
});

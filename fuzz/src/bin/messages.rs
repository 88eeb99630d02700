//! What the interruption queue may hold: any text, and an event with any detail.

#![no_main]

#[path = "../../../src/aws/interruption.rs"]
mod interruption;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let event = format!(
        r#"{{"source": "aws.ec2", "detail-type": "EC2 Instance State-change Notification", "detail": {text}}}"#
    );
    for parsed in [text, &event].into_iter().filter_map(interruption::parse_event) {
        assert!(parsed.instances.iter().all(|id| !id.contains('/')), "{}", parsed.kind.as_str());
    }
});

//! Durations in Go's notation (`1h30m`), which keep their original text so that a GitOps tool sees no diff.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use jiff::SignedDuration;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A length of time, or `Never`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration {
    text: String,
    length: Option<SignedDuration>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration, such as 30s, 10m or 1h30m")]
pub struct InvalidDuration(pub String);

impl Duration {
    pub fn never() -> Self {
        Self { text: "Never".into(), length: None }
    }

    pub fn from_secs(seconds: u32) -> Self {
        Self { text: format!("{seconds}s"), length: Some(SignedDuration::from_secs(seconds.into())) }
    }

    pub fn from_hours(hours: u16) -> Self {
        Self { text: format!("{hours}h"), length: Some(SignedDuration::from_hours(hours.into())) }
    }

    /// `None` stands for `Never`.
    pub fn get(&self) -> Option<SignedDuration> {
        self.length
    }
}

/// Reads an unsigned duration. As in Go, it may be at most 292 years long, so adding it to a time cannot overflow.
pub fn parse(text: &str) -> Option<SignedDuration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(SignedDuration::ZERO);
    }
    let mut nanos = 0i64;
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, after) = after.split_at(after.find(numeric).unwrap_or(after.len()));
        let unit: i64 = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let value: f64 = number.parse().ok()?;
        let whole = (value as i64).checked_mul(unit)?;
        nanos = nanos.checked_add(whole)?.checked_add((value.fract() * unit as f64).round() as i64)?;
        if after.is_empty() {
            return Some(SignedDuration::from_nanos(nanos));
        }
        rest = after;
    }
}

/// Parses a flag value: a duration of at most one year.
pub fn parse_flag(text: &str) -> Result<std::time::Duration, String> {
    let length = parse(text).filter(|length| length.as_hours() <= 365 * 24).map(|length| length.unsigned_abs());
    length.ok_or(format!("{text:?} is not a duration of up to a year, such as 500ms or 1m30s"))
}

impl TryFrom<String> for Duration {
    type Error = InvalidDuration;

    fn try_from(text: String) -> Result<Self, InvalidDuration> {
        match parse(&text) {
            None if text != "Never" => Err(InvalidDuration(text)),
            length => Ok(Self { text, length }),
        }
    }
}

impl FromStr for Duration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, InvalidDuration> {
        text.to_owned().try_into()
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> String {
        duration.text
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl JsonSchema for Duration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_parsed_and_keeps_its_original_text() {
        for (text, millis) in [("0", 0), ("0s", 0), ("1h30m", 5_400_000), ("1.5h", 5_400_000), ("90s250ms", 90_250)] {
            let duration: Duration = text.parse().unwrap();
            assert_eq!(duration.get(), Some(SignedDuration::from_millis(millis)));
            assert_eq!(duration.to_string(), text);
        }
        assert_eq!("Never".parse(), Ok(Duration::never()));
    }

    #[test]
    fn invalid_durations_are_rejected() {
        for text in ["", "5", "h", "1d", "-1h", "1h 5m", "1.2.3s", "never", "9999999h"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }
}

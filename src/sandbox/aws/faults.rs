//! Faults that the control API injects into calls, and the record of all calls.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::sandbox::world::{Seconds, matches_pattern};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Fault {
    /// A pattern for the call's name, such as `CreateFleet`, `CreateFleet:DryRun` or `*`.
    pub action: String,
    /// How many calls it strikes; all if absent.
    pub times: Option<u64>,
    /// Holds the call until the faults are cleared. It goes on even if its caller has died.
    pub stall: Option<StallPhase>,
    pub delay_seconds: Seconds,
    /// Answers with this error code, and does nothing.
    pub error: Option<String>,
    /// With `error`: the call takes effect all the same, as when a reply is lost.
    pub takes_effect: bool,
    /// Answers with success and no content, and does nothing.
    pub empty: bool,
}

/// Before or after a call takes effect.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StallPhase {
    Before,
    After,
}

/// Returns the first fault that matches `action` and decrements its `times`. The default fault has no effect.
pub fn consume_fault(faults: &mut [Fault], action: &str) -> Fault {
    let Some(fault) = faults.iter_mut().find(|fault| fault.times != Some(0) && matches_pattern(&fault.action, action))
    else {
        return Fault::default();
    };
    fault.times = fault.times.map(|times| times - 1);
    fault.clone()
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CallRecord {
    pub action: String,
    pub at: Timestamp,
    /// `received`, `stalled`, `ok` or an error code.
    pub outcome: String,
    pub message: String,
    /// Kept as text: a fleet's hundreds of overrides would take megabytes as a tree.
    pub input: Box<serde_json::value::RawValue>,
}

impl CallRecord {
    pub fn new(action: String, input: &Value) -> Self {
        let input = serde_json::value::to_raw_value(input).unwrap_or_default();
        Self { action, at: Timestamp::now(), outcome: "received".into(), message: String::new(), input }
    }
}

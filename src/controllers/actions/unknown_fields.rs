//! Finds the fields of a stored pool or class that Dovetail does not know: a typo, or a newer Karpenter's field.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::core::Request;

use crate::api::HasConditions;
use crate::api::conditions::{ConditionStatus, FIELDS_HONOURED};
use crate::controllers::Context;
use crate::controllers::runtime::writes::ApiObject;

/// Returns a note for each unknown field in the object's spec. The cache lacks them, so this reads it again.
pub async fn read_unknown_fields<K: ApiObject>(ctx: &Context, object: &K) -> anyhow::Result<Vec<String>> {
    let request = Request::new(K::url_path(&(), None)).get(&object.name_any(), &Default::default())?;
    let (json, mut paths) = (ctx.send_request(request).await?, Vec::new());
    // serde_ignored writes `?` for each Option on the path.
    let record_path = |path: serde_ignored::Path| paths.push(path.to_string().replace(".?", ""));
    let _: K = serde_ignored::deserialize(&mut serde_json::Deserializer::from_str(&json), record_path)?;
    let in_spec = paths.iter().filter_map(|path| path.strip_prefix("spec."));
    Ok(in_spec.map(|path| format!("{path}: Dovetail does not know this field, and ignores it")).collect())
}

/// Sets the condition `FieldsHonoured` to `notes`, or removes it if there are none.
pub fn report_unhonoured_fields(object: &mut impl HasConditions, notes: &[String], now: Timestamp) {
    match notes {
        [] => object.remove_condition(FIELDS_HONOURED),
        _ => object.set_condition(FIELDS_HONOURED, ConditionStatus::False, "FieldsNotHonoured", &notes.join(". "), now),
    };
}

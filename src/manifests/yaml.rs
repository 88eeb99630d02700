//! YAML into JSON that has each key on the line where the YAML had it.
//!
//! An object's type is known only once its `kind` has been read, so it must be held in some form first. JSON text
//! is a tenth the size of a tree of values, and lets one reader, with one kind of error, serve both formats.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::options::AliasLimits;
use serde_saphyr::{DuplicateKeyPolicy, MessageFormatter, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use super::Error;

const MAX_DEPTH: usize = 100;
/// What aliases may add to a file, in values and in bytes of text.
const MAX_ALIASED_VALUES: usize = 2_000_000;
const MAX_ALIASED_BYTES: usize = 64 << 20;

/// One YAML document. Keys whose value is null are left out, as the API server leaves them out.
pub struct JsonDocument {
    pub json: String,
    /// The line of the file on which `json` starts.
    pub first_line: usize,
}

pub fn parse_documents<'a>(file: &'a str, text: &'a str) -> impl Iterator<Item = Result<JsonDocument, Error>> + 'a {
    let mut alias_limits = AliasLimits::default();
    alias_limits.max_total_replayed_events = MAX_ALIASED_VALUES;
    // Quantities that grow only with the file's size are bounded by `MAX_FILE_BYTES`.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: text.len() + MAX_ALIASED_BYTES,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_anchors: usize::MAX,
            max_aliases: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: alias_limits,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        legacy_octal_numbers: true,
        emit_comments: false,
        with_snippet: false,
    };
    serde_saphyr::iter_from_str_with_options(text, options)
        .map(|read| read.map_err(|error| convert_yaml_error(file, text, &error)))
}

fn convert_yaml_error(file: &str, text: &str, error: &serde_saphyr::Error) -> Error {
    let line = error.location().map_or(1, |location| location.line().max(1) as usize);
    let is_template = text.lines().nth(line - 1).is_some_and(|source| source.contains("{{"));
    let cause = match error.budget_breach() {
        Some(BudgetBreach::Depth { .. }) => format!("nested deeper than the limit of {MAX_DEPTH} levels"),
        Some(_) => "aliases expand past the limit".into(),
        None if is_template => "this is a template, not yet YAML: render it first, as with `helm template`".into(),
        None => UserMessageFormatter.format_message(error).into_owned(),
    };
    Error::Invalid { file: file.into(), line, cause }
}

impl<'de> Deserialize<'de> for JsonDocument {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value: writer, referenced, .. } = Spanned::<JsonWriter>::deserialize(deserializer)?;
        let json = String::from_utf8(writer.json).map_err(de::Error::custom)?;
        Ok(Self { json, first_line: writer.first_line.unwrap_or(referenced.line()).max(1) as usize })
    }
}

#[derive(Default)]
struct JsonWriter {
    json: Vec<u8>,
    first_line: Option<u64>,
    newline_count: u64,
}

impl JsonWriter {
    fn advance_to(&mut self, line: u64) {
        let reached = *self.first_line.get_or_insert(line) + self.newline_count;
        let missing = line.saturating_sub(reached);
        self.json.extend((0..missing).map(|_| b'\n'));
        self.newline_count += missing;
    }

    fn write_scalar<E: de::Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.json, &value).map_err(E::custom)
    }
}

impl<'de> Deserialize<'de> for JsonWriter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut writer = Self::default();
        deserializer.deserialize_any(&mut writer)?;
        Ok(writer)
    }
}

impl<'de> DeserializeSeed<'de> for &mut JsonWriter {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut JsonWriter {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.write_scalar(())
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.write_scalar(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        // kubectl sends `3.0` and `1e3` as integers, so they are valid where an integer is expected.
        if value as i64 as f64 == value { self.write_scalar(value as i64) } else { self.write_scalar(value) }
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        self.json.push(b'[');
        while elements.next_element_seed(&mut *self)?.is_some() {
            self.json.push(b',');
        }
        self.json.pop_if(|last| *last == b',');
        self.json.push(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.json.push(b'{');
        let mut empty = true;
        while let Some(key) = members.next_key::<Spanned<String>>()? {
            self.advance_to(key.referenced.line());
            let start = self.json.len();
            self.json.extend((!empty).then_some(b','));
            self.write_scalar(key.value)?;
            self.json.push(b':');
            members.next_value_seed(&mut *self)?;
            if self.json.ends_with(b":null") {
                self.json.truncate(start);
            } else {
                empty = false;
            }
        }
        self.json.push(b'}');
        Ok(())
    }
}

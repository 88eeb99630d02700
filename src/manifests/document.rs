//! Locates the objects of a file without fully parsing them, and builds errors with file and line.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_ignored::Path;
use serde_json::value::RawValue;

use super::{DocumentVisitor, Error, yaml};

/// Each level is one more pass over the text.
const MAX_LIST_DEPTH: usize = 4;

/// JSON text, with its file and starting line.
#[derive(Clone, Copy)]
pub(super) struct JsonSource<'a> {
    pub file: &'a str,
    pub json: &'a str,
    pub first_line: usize,
    /// The file was found by listing a directory, so it may not be a manifest, like a chart's values.
    pub is_from_directory: bool,
}

/// The fields that identify an object's type.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a Kubernetes object, with apiVersion and kind")]
struct ObjectHeader<'a> {
    #[serde(borrow, default)]
    api_version: Cow<'a, str>,
    #[serde(borrow, default)]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
    metadata: Option<IgnoredAny>,
}

/// The type that a list such as a PodList gives to items that state none.
#[derive(Clone, Copy, Default)]
struct ListContext<'a> {
    api_version: &'a str,
    kind: &'a str,
    depth: usize,
}

impl<'a> JsonSource<'a> {
    pub fn visit_documents(self, visit: &mut dyn DocumentVisitor) -> Result<(), Error> {
        if !self.json.trim_start().starts_with('{') {
            return self.visit_item(self.json.trim(), ListContext::default(), visit);
        }
        let mut stream = serde_json::Deserializer::from_str(self.json).into_iter();
        let mut start = 0;
        while let Some(header) = stream.next() {
            let header = header.map_err(|error| self.convert_json_error(self.json, &error))?;
            let json = self.json[start..stream.byte_offset()].trim_start();
            self.visit_object(json, header, ListContext::default(), visit)?;
            start = stream.byte_offset();
        }
        Ok(())
    }

    pub fn into_document(self, api_version: &'a str, kind: &'a str) -> Document<'a> {
        Document { api_version, kind, json: self.json, text: self }
    }

    fn visit_item(self, json: &'a str, context: ListContext, visit: &mut dyn DocumentVisitor) -> Result<(), Error> {
        let convert_error = |error| self.convert_json_error(json, &error);
        if json.starts_with('{') {
            self.visit_object(json, serde_json::from_str(json).map_err(convert_error)?, context, visit)
        } else if json.starts_with('[') {
            self.visit_items(serde_json::from_str(json).map_err(convert_error)?, context, visit)
        } else if self.is_from_directory || json == "null" {
            Ok(())
        } else {
            Err(self.build_error(json, 1, "expected a Kubernetes object, with apiVersion and kind"))
        }
    }

    fn visit_items(
        self,
        items: Vec<&'a RawValue>,
        context: ListContext,
        visit: &mut dyn DocumentVisitor,
    ) -> Result<(), Error> {
        let context = ListContext { depth: context.depth + 1, ..context };
        items.into_iter().try_for_each(|item| match context.depth {
            ..=MAX_LIST_DEPTH => self.visit_item(item.get(), context, visit),
            _ => {
                Err(self.build_error(item.get(), 1, format!("lists nested deeper than the limit of {MAX_LIST_DEPTH}")))
            }
        })
    }

    fn visit_object(
        self,
        json: &'a str,
        header: ObjectHeader<'a>,
        context: ListContext,
        visit: &mut dyn DocumentVisitor,
    ) -> Result<(), Error> {
        let api_version = if header.api_version.is_empty() { context.api_version } else { &header.api_version };
        let kind = if header.kind.is_empty() { context.kind } else { &header.kind };
        if let Some(kind) = kind.strip_suffix("List") {
            let api_version = if kind.is_empty() { "" } else { api_version };
            self.visit_items(header.items.unwrap_or_default(), ListContext { api_version, kind, ..context }, visit)
        } else if !kind.is_empty() && !api_version.is_empty() {
            visit(&Document { api_version, kind, json, text: self })
        } else if json == "{}" || (self.is_from_directory && header.metadata.is_none()) {
            Ok(())
        } else {
            let missing = if kind.is_empty() { "kind" } else { "apiVersion" };
            Err(self.build_error(json, 1, format!("this object has no {missing}")))
        }
    }

    /// An error on the `line`th line of `part`, which is a slice of this text.
    fn build_error(self, part: &str, line: usize, cause: impl Display) -> Error {
        let before = &self.json[..part.as_ptr().addr() - self.json.as_ptr().addr()];
        let line = self.first_line + before.matches('\n').count() + line.saturating_sub(1);
        Error::Invalid { file: self.file.into(), line, cause: cause.to_string() }
    }

    fn convert_json_error(self, part: &str, error: &serde_json::Error) -> Error {
        self.build_error(part, error.line(), format_cause(error))
    }
}

/// The message of `error` without its position, which is not the position in the file.
fn format_cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    let is_scalar =
        ["integer", "floating", "boolean"].iter().any(|kind| cause.starts_with(&format!("invalid type: {kind}")));
    let hint = if is_scalar && cause.ends_with("expected a string") { "; put it in quotes" } else { "" };
    format!("{cause}{hint}")
}

/// An object whose type is known, and whose contents are parsed on request.
pub struct Document<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    json: &'a str,
    text: JsonSource<'a>,
}

impl Document<'_> {
    /// The API group, which is empty for the core kinds.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(self.json).or_else(|_| self.parse_with_paths(|_| ()))
    }

    /// Parses, and rejects a field that `T` doesn't know, except in the parts that controllers write.
    pub fn parse_strictly<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let mut unknown = None;
        let parsed = self.parse_with_paths(|path| {
            let segments = split_path(&path);
            if !["apiVersion", "kind", "status"].contains(&segments.first().map_or("", String::as_str)) {
                unknown.get_or_insert(segments);
            }
        });
        // A misspelt field is often the cause of a missing one, so it is named first.
        unknown.map_or(parsed, |segments| {
            Err(self.build_field_error(&segments, format!("unknown field {}", segments.join("."))))
        })
    }

    /// The slow path: treats null as absent, and tracks the path of the field that is being read.
    fn parse_with_paths<T: DeserializeOwned>(&self, mut ignored: impl FnMut(Path)) -> Result<T, Error> {
        let normalized = yaml::parse_documents(self.text.file, self.json).next().and_then(Result::ok);
        let (json, first_line) =
            normalized.as_ref().map_or((self.json, 1), |normalized| (&normalized.json, normalized.first_line));
        let mut deserializer = serde_json::Deserializer::from_str(json);
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut deserializer, &mut ignored)).map_err(
            |error| {
                let field = if error.path().iter().len() == 0 { String::new() } else { format!("{}: ", error.path()) };
                let cause = format!("{}: {field}{}", self.format_title(), format_cause(error.inner()));
                self.text.build_error(self.json, first_line + error.inner().line().saturating_sub(1), cause)
            },
        )
    }

    /// An error on the line of the field at the path `segments`, or of its nearest existing ancestor.
    pub fn build_field_error(&self, segments: &[impl AsRef<str>], cause: impl Display) -> Error {
        let part = segments.iter().fold(self.json, |json, segment| get_member(json, segment.as_ref()).unwrap_or(json));
        self.text.build_error(part, 1, format!("{}: {cause}", self.format_title()))
    }

    fn format_title(&self) -> String {
        let name = get_member(self.json, "metadata").and_then(|metadata| get_member(metadata, "name"));
        name.map_or_else(|| self.kind.into(), |name| format!("{} {name}", self.kind))
    }
}

/// The JSON of an object's field, or of a list's element.
fn get_member<'a>(json: &'a str, segment: &str) -> Option<&'a str> {
    let found = if json.starts_with('[') {
        *serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(segment.parse::<usize>().ok()?)?
    } else {
        *serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok()?.get(segment)?
    };
    Some(found.get())
}

fn split_path(path: &Path) -> Vec<String> {
    let (parent, segment) = match path {
        Path::Root => return Vec::new(),
        Path::Seq { parent, index } => (parent, Some(index.to_string())),
        Path::Map { parent, key } => (parent, Some(key.clone())),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => (parent, None),
    };
    split_path(parent).into_iter().chain(segment).collect()
}

//! Logic shared by EC2's Describe actions: ID lists, filters and pagination.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::wire::{ApiError, ApiResult, Request, build_error, parse_number, to_strings};
use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::{Tags, matches_pattern};

pub const NO_TAGS: &Tags = &Tags::new();

/// A request's filters. A resource must match at least one value of every filter.
pub struct Filters<'a>(Vec<(&'a str, Vec<&'a str>)>);

impl<'a> Filters<'a> {
    /// `supported_names` lists the attributes that this action can filter on, apart from tags.
    pub fn from_request(request: &'a Request, supported_names: &[&str]) -> Result<Self, ApiError> {
        let filters = as_array(&request.input["Filter"]).iter();
        let filters: Vec<_> = filters.map(|filter| (as_str(&filter["Name"]), to_strings(&filter["Value"]))).collect();
        if filters.iter().map(|(_, values)| values.len()).sum::<usize>() > 200 {
            return build_error(
                "FilterLimitExceeded",
                "The maximum number of filter values specified on a single call is 200",
            );
        }
        let unknown = |name: &&str| !supported_names.contains(name) && *name != "tag-key" && !name.starts_with("tag:");
        match filters.iter().map(|(name, _)| *name).find(unknown) {
            Some(name) => build_error("InvalidParameterValue", format!("The filter '{name}' is invalid")),
            None => Ok(Self(filters)),
        }
    }

    /// Adds the request parameter `list`, unless it is empty, as a filter on `name`.
    pub fn with_list(mut self, name: &'a str, list: &'a Value) -> Self {
        self.0.extend(Some((name, to_strings(list))).filter(|(_, values)| !values.is_empty()));
        self
    }

    pub fn matches(&self, attributes: &[(&str, &str)], tags: &Tags) -> bool {
        self.0.iter().all(|(name, patterns)| {
            let is_match = |value: &str| patterns.iter().any(|pattern| matches_pattern(pattern, value));
            match name.strip_prefix("tag:") {
                Some(key) => tags.get(key).is_some_and(|value| is_match(value)),
                None if *name == "tag-key" => tags.keys().any(|key| is_match(key)),
                None => attributes.iter().any(|(attribute, value)| attribute == name && is_match(value)),
            }
        })
    }
}

/// Fails the whole call with `code` if any of `ids` does not exist.
pub fn ensure_all_exist(ids: &Value, code: &str, exists: impl Fn(&str) -> bool) -> Result<(), ApiError> {
    match to_strings(ids).into_iter().find(|id| !exists(id)) {
        Some(id) => build_error(code, format!("The ID '{id}' does not exist")),
        None => Ok(()),
    }
}

/// Returns one page of the `rows` for which `render` returns a value, under `result_key`.
pub fn paginate<T>(
    request: &Request,
    result_key: &str,
    page_sizes: RangeInclusive<usize>,
    rows: impl IntoIterator<Item = T>,
    render: impl Fn(T) -> Option<Value>,
) -> ApiResult {
    let size = parse_number(&request.input["MaxResults"]).map_or(*page_sizes.end(), |size| size as usize);
    if !page_sizes.contains(&size) {
        return build_error("InvalidParameterValue", format!("MaxResults must be in {page_sizes:?}"));
    }
    // The token indexes unfiltered rows, so no row is skipped when another stops matching between two pages.
    let offset = parse_number(&request.input["NextToken"]).unwrap_or_default() as usize;
    let mut rendered = rows.into_iter().enumerate().skip(offset).filter_map(|(index, row)| Some((index, render(row)?)));
    let rows: Value = rendered.by_ref().take(size).map(|(_, row)| row).collect();
    Ok(json!({result_key: rows, "nextToken": rendered.next().map(|(index, _)| index.to_string())}))
}

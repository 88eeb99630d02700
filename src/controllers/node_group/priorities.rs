//! The priority expander's ConfigMap.

use std::collections::BTreeMap;

use anyhow::Context as _;
use regex_lite::Regex;

use crate::controllers::Context;

const CONFIG_MAP: &str = "cluster-autoscaler-priority-expander";

/// Patterns for the names of groups, the lowest priority first.
#[derive(Default)]
pub struct Priorities(Vec<(i64, Regex)>);

impl Priorities {
    /// A ConfigMap that is missing or malformed gives no group a priority.
    pub async fn read_config_map(ctx: &Context) -> anyhow::Result<Self> {
        let Some(map) = ctx.get_uncached(&ctx.build_config_map(CONFIG_MAP)).await? else { return Ok(Self::default()) };
        let text =
            map.data.as_ref().and_then(|data| data.get("priorities")).context("there is no key called priorities");
        Ok(text.and_then(|text| Self::parse(text)).unwrap_or_else(|error| {
            ctx.events.publish_warning(&map, "PriorityConfigMapInvalid", format!("No group has a priority: {error:#}"));
            Self::default()
        }))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let listed: BTreeMap<i64, Vec<String>> = serde_saphyr::from_str(text)?;
        let patterns = listed
            .iter()
            .flat_map(|(priority, patterns)| patterns.iter().map(|pattern| Ok((*priority, Regex::new(pattern)?))));
        patterns.collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn get_priority(&self, group: &str) -> Option<i64> {
        self.0.iter().rfind(|(_, pattern)| pattern.is_match(group)).map(|(priority, _)| *priority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_matching_priority_applies() {
        let priorities = Priorities::parse("50:\n  - .*spot.*\n10:\n  - .*large\n").unwrap();
        assert_eq!(
            ["a-spot-large", "large", "small"].map(|name| priorities.get_priority(name)),
            [Some(50), Some(10), None]
        );
        assert!(Priorities::parse("10: ['(']").is_err());
    }
}

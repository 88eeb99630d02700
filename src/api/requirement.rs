//! A constraint on one node label.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::{self, Rule};
use super::{Labels, labels};

/// A constraint on one label of the nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(max = 316), regex(pattern = schema::LABEL_KEY), transform = schema::constrain_requirement_key)]
    pub key: String,
    pub operator: Operator,
    /// The values for In and NotIn, or one integer for a comparison.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Vec<String>>,
    /// How many different values a launch must leave open to EC2.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 50))]
    pub min_values: Option<i32>,
}

/// How the label's value is tested. The four comparisons read it as an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Requirement {
    pub fn new(key: &str, operator: Operator, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let values: Vec<String> = values.into_iter().map(Into::into).collect();
        Self { key: key.into(), operator, values: (!values.is_empty()).then_some(values), min_values: None }
    }

    pub fn values(&self) -> &[String] {
        self.values.as_deref().unwrap_or_default()
    }

    /// Whether a node with this value for the key, or with none, meets the requirement.
    pub fn matches_value(&self, value: Option<&str>) -> bool {
        let listed = || self.values().iter().any(|listed| Some(listed.as_str()) == value);
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values().first()?.parse().ok()?));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
            Operator::Gte => order().is_some_and(|order| order.is_ge()),
            Operator::Lte => order().is_some_and(|order| order.is_le()),
        }
    }

    pub fn matches_labels(&self, labels: &Labels) -> bool {
        self.matches_value(
            labels.get(labels::canonicalize_key(&self.key)).or_else(|| labels.get(&self.key)).map(String::as_str),
        )
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.key, self.operator)?;
        if self.values().is_empty() { Ok(()) } else { write!(f, " [{}]", self.values().join(", ")) }
    }
}

pub(super) const IN_HAS_A_VALUE: Rule =
    Rule("self.all(r, r.operator != 'In' || has(r.values) && r.values.size() > 0)", "operator In needs a value");
pub(super) const COMPARISON_HAS_A_NUMBER: Rule = Rule(
    "self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(r.values) && r.values.size() == 1 && int(r.values[0]) >= 0)",
    "operators Gt, Lt, Gte and Lte need exactly one value, an integer that is not negative",
);
pub(super) const ENOUGH_VALUES: Rule = Rule(
    "self.all(r, r.operator != 'In' || !has(r.minValues) || has(r.values) && r.values.size() >= r.minValues)",
    "minValues cannot exceed the number of values",
);

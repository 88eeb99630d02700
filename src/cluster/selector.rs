//! Selectors over the labels of nodes and pods, and tolerations of taints.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::api::{Labels, Operator, Requirement, labels};

/// The pseudo-label key under which `matchFields` reads a node's name. It is not a valid label key.
pub const NODE_NAME: &str = "the node's name";

pub static NO_LABELS: Labels = Labels::new();

/// A node's labels, in layers so that thousands of offerings can share most of theirs. The first layer takes
/// precedence.
#[derive(Clone, Copy)]
pub struct NodeLabels<'a> {
    pub layers: [&'a Labels; 3],
    pub name: Option<&'a str>,
    /// Whether the node is predicted, in which case the deprecated aliases of well-known labels also resolve.
    pub predicted: bool,
}

impl<'a> NodeLabels<'a> {
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let literal = |key: &str| self.layers.iter().find_map(|layer| layer.get(key)).map(String::as_str);
        literal(key).or_else(|| match labels::canonicalize_key(key) {
            NODE_NAME => self.name,
            canonical if self.predicted && canonical != key => literal(canonical),
            _ => None,
        })
    }

    pub fn find_unmet_requirement<'r>(&self, requirements: &'r [Requirement]) -> Option<&'r Requirement> {
        requirements.iter().find(|requirement| !requirement.matches_value(self.get(&requirement.key)))
    }
}

/// An unknown `operator` matches nothing, like `In` with no values.
fn parse_requirement(key: &str, operator: &str, values: &Option<Vec<String>>) -> Requirement {
    let operator = match operator {
        "In" => Operator::In,
        "NotIn" => Operator::NotIn,
        "Exists" => Operator::Exists,
        "DoesNotExist" => Operator::DoesNotExist,
        "Gt" => Operator::Gt,
        "Lt" => Operator::Lt,
        _ => return parse_requirement(key, "In", &None),
    };
    Requirement::new(key, operator, values.iter().flatten())
}

pub fn to_equality_requirements(labels: &Option<Labels>) -> impl Iterator<Item = Requirement> {
    labels.iter().flatten().map(|(key, value)| Requirement::new(key, Operator::In, [value]))
}

/// Node selector terms. A node must meet all the requirements of at least one term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeTerms(pub Vec<Vec<Requirement>>);

impl NodeTerms {
    pub fn from_requirements(requirements: impl IntoIterator<Item = Requirement>) -> Self {
        Self(vec![requirements.into_iter().collect()])
    }

    pub fn from_terms<'a>(terms: impl IntoIterator<Item = &'a core::NodeSelectorTerm>) -> Self {
        let term = |term: &core::NodeSelectorTerm| -> Vec<_> {
            let on_labels =
                term.match_expressions.iter().flatten().map(|e| parse_requirement(&e.key, &e.operator, &e.values));
            let on_name =
                term.match_fields.iter().flatten().map(|e| parse_requirement(NODE_NAME, &e.operator, &e.values));
            on_labels.chain(on_name).collect()
        };
        // An empty term matches no node.
        Self(terms.into_iter().map(term).filter(|term| !term.is_empty()).collect())
    }

    pub fn matches_labels(&self, labels: &NodeLabels) -> bool {
        self.0.iter().any(|term| labels.find_unmet_requirement(term).is_none())
    }

    /// Returns the first unmet requirement of the term with the fewest unmet requirements.
    pub fn find_closest_mismatch(&self, labels: &NodeLabels) -> Option<&Requirement> {
        let count_mismatches =
            |term: &&Vec<Requirement>| term.iter().filter(|r| !r.matches_value(labels.get(&r.key))).count();
        labels.find_unmet_requirement(self.0.iter().min_by_key(count_mismatches)?)
    }
}

/// A label selector. An absent one selects nothing, and an empty one everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Option<Vec<Requirement>>);

impl Selector {
    pub fn new(selector: Option<&LabelSelector>) -> Self {
        Self(selector.map(|selector| {
            let expressions = selector.match_expressions.iter().flatten();
            let expressions = expressions.map(|e| parse_requirement(&e.key, &e.operator, &e.values));
            to_equality_requirements(&selector.match_labels).chain(expressions).collect()
        }))
    }

    /// Adds requirements on the values that `labels` has for `keys`, as `matchLabelKeys` and `mismatchLabelKeys`
    /// specify.
    pub fn with_label_keys(mut self, operator: Operator, keys: &Option<Vec<String>>, labels: &Labels) -> Self {
        if let Some(requirements) = &mut self.0 {
            let added =
                keys.iter().flatten().filter_map(|key| Some(Requirement::new(key, operator, [labels.get(key)?])));
            requirements.extend(added);
        }
        self
    }

    pub fn requirements(&self) -> &[Requirement] {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn matches_labels(&self, labels: &Labels) -> bool {
        self.0.is_some() && self.requirements().iter().all(|r| r.matches_value(labels.get(&r.key).map(String::as_str)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Toleration {
    key: Option<String>,
    /// `None` tolerates any value.
    value: Option<String>,
    effect: Option<String>,
}

impl Toleration {
    pub fn new(toleration: &core::Toleration) -> Option<Self> {
        let non_empty = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let value = match toleration.operator.as_deref() {
            Some("Exists") => None,
            None | Some("" | "Equal") => Some(toleration.value.clone().unwrap_or_default()),
            Some(_) => return None,
        };
        Some(Self { key: non_empty(&toleration.key), value, effect: non_empty(&toleration.effect) })
    }

    pub fn from_key(key: &str) -> Self {
        Self { key: Some(key.into()), value: None, effect: None }
    }

    pub fn tolerates_taint(&self, taint: &core::Taint) -> bool {
        self.key.as_ref().is_none_or(|key| *key == taint.key)
            && self.effect.as_ref().is_none_or(|effect| *effect == taint.effect)
            && self.value.as_ref().is_none_or(|value| value == taint.value.as_deref().unwrap_or_default())
    }
}

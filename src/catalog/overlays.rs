//! NodeOverlays, resolved into the prices and extended resources that plans assume.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::{Catalog, NodeSize};
use crate::api::{NodeOverlay, Requirement, Resources, labels};

/// The node class determines these resources, so an overlay cannot set them.
const RESERVED_RESOURCES: [&str; 5] = [
    "vpc.amazonaws.com/pod-eni",
    "vpc.amazonaws.com/efa",
    "aws.amazon.com/neuron",
    "aws.amazon.com/neuroncore",
    "habana.ai/gaudi",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overlays {
    /// In order of precedence.
    accepted: Vec<Overlay>,
    pub rejected: BTreeMap<String, OverlayError>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverlayError {
    #[error("{0}")]
    Invalid(String),
    #[error("the overlay {0} has the same weight, and changes the same price or resource of some offering")]
    Conflict(String),
}

#[derive(Clone, Debug, PartialEq)]
struct Overlay {
    name: String,
    weight: i32,
    requirements: Vec<Requirement>,
    price: Option<PriceAdjustment>,
    capacity: BTreeMap<String, i64>,
}

/// A new price is the old one times `factor`, plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct PriceAdjustment {
    factor: f64,
    offset: f64,
}

impl Overlays {
    pub fn new<'a>(manifests: impl IntoIterator<Item = &'a NodeOverlay>, catalog: &Catalog) -> Self {
        let mut manifests: Vec<_> = manifests.into_iter().collect();
        manifests.sort_by_key(|overlay| (overlay.spec.weight, overlay.name_any()));
        let mut overlays = Self::default();
        for source in manifests.into_iter().rev() {
            let checked = Overlay::new(source).map_err(OverlayError::Invalid).and_then(|overlay| {
                let conflicting = overlays.accepted.iter().find(|other| other.conflicts_with(&overlay, catalog));
                conflicting.map_or(Ok(overlay), |conflicting| Err(OverlayError::Conflict(conflicting.name.clone())))
            });
            match checked {
                Ok(overlay) => overlays.accepted.push(overlay),
                Err(rejection) => drop(overlays.rejected.insert(source.name_any(), rejection)),
            }
        }
        overlays
    }

    fn iter_matching<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> impl Iterator<Item = &Overlay> {
        let accepts = move |requirement: &Requirement| requirement.matches_value(label(&requirement.key));
        self.accepted.iter().filter(move |overlay| overlay.requirements.iter().all(&accepts))
    }

    /// The price of a node with these labels, if an overlay sets it.
    pub fn compute_price<'a>(&self, label: impl Fn(&str) -> Option<&'a str>, list_price: f64) -> Option<f64> {
        let PriceAdjustment { factor, offset } = self.iter_matching(label).find_map(|overlay| overlay.price)?;
        Some((list_price * factor + offset).max(0.0))
    }

    /// Returns the claim annotations that record which kinds of overlay apply to a node with these labels.
    pub fn list_annotations<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> impl Iterator<Item = &'static str> {
        self.iter_matching(label).flat_map(|overlay| {
            let price = overlay.price.map(|_| labels::PRICE_OVERLAY_APPLIED);
            price.into_iter().chain((!overlay.capacity.is_empty()).then_some(labels::CAPACITY_OVERLAY_APPLIED))
        })
    }

    /// The extended resources that overlays give a node with these labels.
    pub fn compute_capacity<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> Resources {
        let (mut capacity, mut seen_names) = (Resources::default(), BTreeSet::new());
        for (name, amount) in self.iter_matching(label).flat_map(|overlay| &overlay.capacity) {
            if seen_names.insert(name) {
                capacity.set(name, *amount);
            }
        }
        capacity
    }
}

impl NodeSize {
    /// Sets the extended resources that [`Overlays::compute_capacity`] returned.
    pub fn with_overlay_capacity(mut self, capacity: &Resources) -> Self {
        for (name, amount) in capacity.extended() {
            self.capacity.set(name, amount);
            self.allocatable.set(name, amount);
        }
        self
    }
}

impl Overlay {
    fn new(source: &NodeOverlay) -> Result<Self, String> {
        let spec = &source.spec;
        let number =
            |text: &str| text.parse().ok().filter(|n: &f64| n.abs() < 1e9).ok_or(format!("{text} is not a price"));
        let price = match (&spec.price, spec.price_adjustment.as_deref()) {
            (Some(price), _) => Some(PriceAdjustment { factor: 0.0, offset: number(price)? }),
            (None, Some(change)) => Some(match change.strip_suffix('%') {
                Some(percent) => PriceAdjustment { factor: 1.0 + number(percent)? / 100.0, offset: 0.0 },
                None => PriceAdjustment { factor: 1.0, offset: number(change)? },
            }),
            (None, None) => None,
        };
        let amounts =
            spec.capacity.iter().flatten().map(|(name, quantity)| match Resources::parse_amount(name, &quantity.0) {
                _ if RESERVED_RESOURCES.contains(&name.as_str()) => Err(format!("an overlay cannot set {name}")),
                amount => Ok((name.clone(), amount.map_err(|error| error.to_string())?)),
            });
        let canonical = |requirement: &Requirement| Requirement {
            key: labels::canonicalize_key(&requirement.key).into(),
            ..requirement.clone()
        };
        Ok(Self {
            name: source.name_any(),
            weight: spec.weight.unwrap_or_default(),
            requirements: spec.requirements.iter().map(canonical).collect(),
            capacity: amounts.collect::<Result<_, _>>()?,
            price,
        })
    }

    fn conflicts_with(&self, other: &Self, catalog: &Catalog) -> bool {
        let has_common_field = (self.price.is_some() && other.price.is_some())
            || self.capacity.keys().any(|name| other.capacity.contains_key(name));
        if self.weight != other.weight || !has_common_field {
            return false;
        }
        let types = &catalog.instance_types;
        let is_type_requirement =
            |requirement: &&Requirement| types.iter().any(|known| known.labels.contains_key(&requirement.key));
        let (on_type, on_rest): (Vec<_>, Vec<_>) =
            self.requirements.iter().chain(&other.requirements).partition(is_type_requirement);
        on_rest.iter().all(|requirement| is_satisfiable(&on_rest, &requirement.key))
            && types.iter().any(|known| on_type.iter().all(|requirement| requirement.matches_labels(&known.labels)))
    }
}

/// Whether some value of `key`, or its absence, meets all the requirements on it.
fn is_satisfiable(requirements: &[&Requirement], key: &str) -> bool {
    let on_key = || requirements.iter().filter(|requirement| requirement.key == key);
    let named = || on_key().flat_map(|requirement| requirement.values());
    let numbers = named().filter_map(|value| value.parse::<i64>().ok());
    let neighbours = numbers.flat_map(|n| [n.saturating_sub(1), n.saturating_add(1)]).map(|n| n.to_string());
    let mut values = named().cloned().chain(neighbours).chain(["any other value".into()]).map(Some).chain([None]);
    values.any(|value| on_key().all(|requirement| requirement.matches_value(value.as_deref())))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn build_overlays<const N: usize>(specs: [(&str, Value); N]) -> Overlays {
        let manifests = specs.map(|(name, spec)| NodeOverlay::new(name, serde_json::from_value(spec).unwrap()));
        Overlays::new(&manifests, &Catalog::from_builtin())
    }

    fn require_value(key: &str, value: &str) -> Value {
        json!([{"key": key, "operator": "In", "values": [value]}])
    }

    #[test]
    fn the_match_with_the_highest_weight_sets_the_price_and_capacities_merge() {
        let overlays = build_overlays([
            ("all", json!({"requirements": [], "priceAdjustment": "-25%", "capacity": {"a/x": "1", "a/y": "1"}})),
            (
                "team",
                json!({"requirements": require_value("team", "a"), "weight": 5, "priceAdjustment": "-9", "capacity": {"a/x": "4"}}),
            ),
        ]);
        assert_eq!(overlays.compute_price(|_| None, 2.0), Some(1.5));
        assert_eq!(overlays.compute_price(|_| Some("a"), 2.0), Some(0.0));
        assert_eq!(Vec::from_iter(overlays.compute_capacity(|_| Some("a")).extended()), [("a/x", 4), ("a/y", 1)]);
    }

    #[test]
    fn equal_weights_conflict_only_over_an_offering_that_both_match() {
        let overlays = build_overlays([
            ("a", json!({"requirements": require_value(labels::INSTANCE_TYPE, "m5.large"), "price": "1"})),
            ("b", json!({"requirements": require_value(labels::INSTANCE_TYPE, "c5.large"), "price": "2"})),
            ("c", json!({"requirements": require_value(labels::INSTANCE_FAMILY, "m5"), "price": "3"})),
            ("d", json!({"requirements": require_value(labels::CAPACITY_TYPE, "spot"), "capacity": {"a/x": "1"}})),
            ("e", json!({"requirements": require_value(labels::CAPACITY_TYPE, "on-demand"), "capacity": {"a/x": "2"}})),
            ("f", json!({"requirements": [], "capacity": {"vpc.amazonaws.com/efa": "1"}})),
        ]);
        assert_eq!(Vec::from_iter(overlays.rejected.keys()), ["a", "f"]);
        assert_eq!(overlays.rejected["a"], OverlayError::Conflict("c".into()));
    }
}

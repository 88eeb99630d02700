//! Instance types and the one inner node class, and what follows from them: labels, allocatable and prices.

mod auto_mode;
pub mod estimate;
mod instance_type;
mod node_class;
mod node_group;
mod offers;
mod overlays;
mod size;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use auto_mode::{AutoMode, Unhonoured};
pub use instance_type::{Accelerator, Burst, EbsAttachments, Facts, Gpu, InstanceType};
pub use node_class::{NodeClass, Observed, PlacementGroup};
pub use node_group::{GroupInstance, LaunchSettings, NodeGroup, NodeTemplate, threshold};
pub use offers::{Offer, Reservation};
pub use overlays::{Overlays, Rejection};
pub use size::{Size, Sizing};

/// us-east-1, as `scripts/builtin_catalog.py` wrote it. Its `source` says where the data is from, and how old.
pub const BUILTIN_JSON: &str = include_str!("builtin.json");

/// A region's instance types and prices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub region: String,
    /// Where the data came from, in a sentence.
    pub source: Option<String>,
    pub zones: Vec<Zone>,
    /// Sorted by name.
    pub instance_types: Vec<InstanceType>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Zone {
    pub name: String,
    #[serde(default)]
    pub id: String,
}

/// In the order in which launches prefer them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CapacityType {
    Reserved,
    Spot,
    OnDemand,
}

impl CapacityType {
    pub const ALL: [Self; 3] = [Self::Reserved, Self::Spot, Self::OnDemand];

    /// The value of the label `karpenter.sh/capacity-type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::Spot => "spot",
            Self::OnDemand => "on-demand",
        }
    }

    pub fn parse(label: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|capacity_type| capacity_type.as_str() == label)
    }
}

impl fmt::Display for CapacityType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidCatalog {
    #[error("not a catalogue, as `dovetail catalog` writes them")]
    Syntax(#[source] serde_json::Error),
    #[error("the catalogue lists {0} twice")]
    Repeated(String),
    #[error("{name} in the catalogue has {fault}")]
    Implausible { name: String, fault: &'static str },
}

/// The catalogue as a file. Unknown fields are skipped and later ones have defaults, so every release reads it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    region: String,
    source: Option<String>,
    zones: Vec<Zone>,
    instance_types: Vec<Facts>,
}

/// Returns roughly what a dollar is worth in the currency of `region`: yuan in China, euros in the European Sovereign
/// Cloud. It converts only built-in figures, never a price that AWS has quoted.
pub fn get_exchange_rate(region: &str) -> f64 {
    match region.split('-').next() {
        Some("cn") => 7.0,
        Some("eusc") => 0.9,
        _ => 1.0,
    }
}

impl Catalog {
    pub fn new(region: String, zones: Vec<Zone>, types: impl IntoIterator<Item = Facts>) -> Self {
        let mut instance_types: Vec<_> = types.into_iter().map(|facts| InstanceType::new(facts, &zones)).collect();
        instance_types.sort_by(|a, b| a.name.cmp(&b.name));
        Self { region, source: None, zones, instance_types }
    }

    /// For plans without an AWS account, and for prices while the Pricing API is out of reach.
    pub fn builtin() -> Self {
        Self::builtin_in_currency_of("us-east-1")
    }

    /// The built-in catalogue, with its prices converted into the currency in which AWS quotes `region`.
    pub fn builtin_in_currency_of(region: &str) -> Self {
        let file: File = serde_json::from_str(BUILTIN_JSON).expect("a test reads the built-in catalogue");
        let (mut types, exchange_rate) = (file.instance_types, get_exchange_rate(region));
        let prices = types.iter_mut().flat_map(|facts| facts.on_demand.iter_mut().chain(facts.spot.values_mut()));
        prices.for_each(|price| *price *= exchange_rate);
        estimate::estimate_on_demand_prices(&mut types);
        estimate::estimate_spot_prices(&mut types);
        estimate::estimate_branch_interfaces(&mut types);
        Self { source: file.source, ..Self::new(file.region, file.zones, types) }
    }

    pub fn from_json(text: &str) -> Result<Self, InvalidCatalog> {
        let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(InvalidCatalog::Syntax)?;
        let mut seen = BTreeSet::new();
        let mut names = file.zones.iter().map(|zone| &zone.name).chain(file.instance_types.iter().map(|t| &t.name));
        if let Some(name) = names.find(|name| !seen.insert(*name)) {
            return Err(InvalidCatalog::Repeated(name.clone()));
        }
        if let Some((facts, fault)) = file.instance_types.iter().find_map(|facts| Some((facts, facts.fault()?))) {
            return Err(InvalidCatalog::Implausible { name: facts.name.clone(), fault });
        }
        Ok(Self { source: file.source, ..Self::new(file.region, file.zones, file.instance_types) })
    }

    /// One type to a line, so that two catalogues can be compared with `diff`.
    pub fn to_json(&self) -> serde_json::Result<String> {
        let types = self.instance_types.iter().map(|instance_type| serde_json::to_string(&instance_type.facts));
        Ok(format!(
            "{{\"region\": {},\n \"source\": {},\n \"zones\": {},\n \"instanceTypes\": [\n  {}\n]}}\n",
            serde_json::to_string(&self.region)?,
            serde_json::to_string(&self.source)?,
            serde_json::to_string(&self.zones)?,
            types.collect::<Result<Vec<_>, _>>()?.join(",\n  ")
        ))
    }

    /// The same types and prices, taken to be sold in each of these zones.
    pub fn relocated(&self, region: &str, names: &BTreeSet<String>) -> Self {
        let moved = |facts: &Facts| Facts {
            zones: names.iter().cloned().collect(),
            spot: names.iter().cloned().zip(facts.spot.values().copied().cycle()).collect(),
            ..facts.clone()
        };
        let zones = names.iter().map(|name| Zone { name: name.clone(), id: String::new() }).collect();
        Self::new(region.into(), zones, self.instance_types.iter().map(|known| moved(&known.facts)))
    }

    pub fn get(&self, name: &str) -> Option<&InstanceType> {
        self.position(name).map(|at| &self.instance_types[at])
    }

    /// The type's index in `instance_types`.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.instance_types.binary_search_by(|instance_type| instance_type.name.as_str().cmp(name)).ok()
    }

    /// The zone's index in `zones`.
    pub fn zone(&self, name: &str) -> Option<usize> {
        self.zones.iter().position(|zone| zone.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_catalogue_reads_back_whole() {
        let catalog = Catalog::builtin();
        assert!(catalog.instance_types.len() > 500);
        assert!(Catalog::from_json(&catalog.to_json().unwrap()).unwrap() == catalog);
    }

    #[test]
    fn an_impossible_type_is_named() {
        let text =
            BUILTIN_JSON.replace(r#""m5.large","arch":"amd64","vcpus":2"#, r#""m5.large","arch":"amd64","vcpus":0"#);
        assert_eq!(
            Catalog::from_json(&text).unwrap_err().to_string(),
            "m5.large in the catalogue has no CPUs or memory"
        );
    }
}

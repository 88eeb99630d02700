//! Amounts of node resources: millicores for CPU, whole units for all else.

use std::collections::BTreeMap;
use std::ops::{AddAssign, SubAssign};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity::{self, InvalidQuantity};

/// A resource that is not listed has the amount zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub pods: i64,
    pub storage: i64,
    /// Sorted by name, and without zeros.
    extended: Vec<(Box<str>, i64)>,
}

impl Resources {
    pub const CPU: &str = "cpu";
    pub const MEMORY: &str = "memory";
    pub const PODS: &str = "pods";
    pub const STORAGE: &str = "ephemeral-storage";

    pub fn new(cpu: i64, memory: i64, pods: i64, storage: i64) -> Self {
        Self { cpu, memory, pods, storage, extended: Vec::new() }
    }

    /// Reads a quantity in the unit that the resource `name` is counted in.
    pub fn parse_amount(name: &str, text: &str) -> Result<i64, InvalidQuantity> {
        if name == Self::CPU { quantity::parse_millis(text) } else { quantity::parse_units(text) }
    }

    pub fn parse<'a>(list: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Result<Self, InvalidQuantity> {
        let mut resources = Self::default();
        for (name, quantity) in list {
            resources.set(name, Self::parse_amount(name, &quantity.0)?);
        }
        Ok(resources)
    }

    /// For quantities that the API server has validated. An invalid list, as from a file, is treated as empty.
    pub fn from_quantities(list: Option<&super::Quantities>) -> Self {
        Self::parse(list.into_iter().flatten()).unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> i64 {
        match name {
            Self::CPU => self.cpu,
            Self::MEMORY => self.memory,
            Self::PODS => self.pods,
            Self::STORAGE => self.storage,
            _ => self.find_index(name).map_or(0, |index| self.extended[index].1),
        }
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            Self::CPU => self.cpu = amount,
            Self::MEMORY => self.memory = amount,
            Self::PODS => self.pods = amount,
            Self::STORAGE => self.storage = amount,
            _ => match self.find_index(name) {
                Ok(index) if amount == 0 => drop(self.extended.remove(index)),
                Ok(index) => self.extended[index].1 = amount,
                Err(index) if amount != 0 => self.extended.insert(index, (name.into(), amount)),
                Err(_) => {}
            },
        }
    }

    fn find_index(&self, name: &str) -> Result<usize, usize> {
        self.extended.binary_search_by(|(listed, _)| (**listed).cmp(name))
    }

    /// Every amount that is not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        [(Self::CPU, self.cpu), (Self::MEMORY, self.memory), (Self::PODS, self.pods), (Self::STORAGE, self.storage)]
            .into_iter()
            .filter(|&(_, amount)| amount != 0)
            .chain(self.extended())
    }

    /// The amounts other than CPU, memory, pods and storage.
    pub fn extended(&self) -> impl Iterator<Item = (&str, i64)> {
        self.extended.iter().map(|(name, amount)| (&**name, *amount))
    }

    /// Replaces each amount with `merge(ours, theirs)`, where `merge(x, 0)` must be `x`.
    fn combine(&mut self, other: &Self, merge: impl Fn(i64, i64) -> i64) {
        self.cpu = merge(self.cpu, other.cpu);
        self.memory = merge(self.memory, other.memory);
        self.pods = merge(self.pods, other.pods);
        self.storage = merge(self.storage, other.storage);
        for (name, amount) in other.extended() {
            self.set(name, merge(self.get(name), amount));
        }
    }

    /// Raises each amount to at least that of `other`.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, i64::max);
    }

    /// Lowers each amount to at most that of `other`.
    pub fn lower_to(&mut self, other: &Self) {
        self.clone().iter().for_each(|(name, amount)| self.set(name, amount.min(other.get(name))));
    }

    /// Returns the first resource whose amount exceeds that in `available`.
    pub fn find_exceeded(&self, available: &Self) -> Option<&str> {
        self.iter().find(|&(name, amount)| amount > available.get(name)).map(|(name, _)| name)
    }

    pub fn to_quantities(&self) -> BTreeMap<String, Quantity> {
        self.iter().map(|(name, amount)| (name.into(), Quantity(Self::format_amount(name, amount)))).collect()
    }

    /// Formats the exact amount as `kubectl` would.
    pub fn format_amount(name: &str, amount: i64) -> String {
        if name == Self::CPU {
            return if amount % 1000 == 0 { (amount / 1000).to_string() } else { format!("{amount}m") };
        }
        let in_bytes = name == Self::MEMORY || name == Self::STORAGE || name.starts_with("hugepages-");
        [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")]
            .into_iter()
            .find(|(shift, _)| in_bytes && amount != 0 && amount % (1 << shift) == 0)
            .map_or_else(|| amount.to_string(), |(shift, suffix)| format!("{}{suffix}", amount >> shift))
    }
}

impl AddAssign<&Resources> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, i64::saturating_add);
    }
}

impl SubAssign<&Resources> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, i64::saturating_sub);
    }
}

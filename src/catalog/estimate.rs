//! Estimates for data that AWS has not published about an instance type. Each is biased against selecting the type.

use std::collections::HashMap;

use super::InstanceTypeFacts;

/// Spot prices seldom exceed this fraction of the on-demand price.
const SPOT_PRICE_FRACTION: f64 = 0.7;

/// Types that are priced alike, from the narrowest group to the widest.
#[derive(PartialEq, Eq, Hash)]
enum PeerGroup {
    Family(String),
    Category { has_devices: bool, name: String },
    Devices(bool),
    All,
}

fn list_peer_groups(facts: &InstanceTypeFacts) -> [PeerGroup; 4] {
    let (family, has_devices) = (facts.split_name().0, facts.gpu.is_some() || facts.accelerator.is_some());
    let name = family.chars().take_while(char::is_ascii_lowercase).collect();
    [
        PeerGroup::Family(family.into()),
        PeerGroup::Category { has_devices, name },
        PeerGroup::Devices(has_devices),
        PeerGroup::All,
    ]
}

/// The geometric mean of vCPUs and memory, to which the prices within a peer group are roughly proportional.
fn compute_scale(facts: &InstanceTypeFacts) -> f64 {
    (f64::from(facts.vcpus) * f64::from(facts.memory_mib)).sqrt()
}

/// Gives each type without an on-demand price the highest rate of its narrowest peer group that has prices.
pub fn estimate_on_demand_prices(types: &mut [InstanceTypeFacts]) {
    let mut highest_rates = HashMap::<_, f64>::new();
    for (facts, price) in types.iter().filter_map(|facts| Some((facts, facts.on_demand?))) {
        for group in list_peer_groups(facts) {
            let rate = highest_rates.entry(group).or_default();
            *rate = rate.max(price / compute_scale(facts));
        }
    }
    for facts in types.iter_mut().filter(|facts| facts.on_demand.is_none() && facts.supports_usage("on-demand")) {
        let rate = list_peer_groups(facts).iter().find_map(|group| highest_rates.get(group));
        facts.on_demand = rate.map(|rate| (rate * compute_scale(facts) * 1e4).ceil() / 1e4);
        facts.price_estimated = facts.on_demand.is_some();
    }
}

/// Derives the spot prices that are missing from the on-demand prices.
pub fn estimate_spot_prices(types: &mut [InstanceTypeFacts]) {
    for facts in types.iter_mut().filter(|facts| facts.spot.is_empty() && facts.supports_usage("spot")) {
        let price = facts.on_demand.map(|price| (price * SPOT_PRICE_FRACTION * 1e4).ceil() / 1e4);
        facts.spot = facts.zones.iter().filter_map(|zone| Some((zone.clone(), price?))).collect();
    }
}

/// Gives each type without a published limit on branch interfaces the lowest limit of the types with as many vCPUs.
pub fn estimate_branch_interfaces(types: &mut [InstanceTypeFacts]) {
    let mut lowest_limits = HashMap::<_, u16>::new();
    for facts in types.iter() {
        if let Some(limit @ 1..) = facts.branch_interfaces {
            lowest_limits.entry(facts.vcpus).and_modify(|lowest| *lowest = limit.min(*lowest)).or_insert(limit);
        }
    }
    // Neither Xen nor burstable types have trunk interfaces.
    let may_have_trunk = |facts: &InstanceTypeFacts| facts.hypervisor != "xen" && facts.get_burst_pricing().is_none();
    for facts in types.iter_mut().filter(|facts| facts.branch_interfaces.is_none() && may_have_trunk(facts)) {
        facts.branch_interfaces = lowest_limits.get(&facts.vcpus).copied();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;

    fn build_facts(name: &str, vcpus: u16, on_demand: Option<f64>) -> InstanceTypeFacts {
        InstanceTypeFacts {
            name: name.into(),
            vcpus,
            memory_mib: u32::from(vcpus) * 4096,
            on_demand,
            ..InstanceTypeFacts::default()
        }
    }

    #[test]
    fn a_missing_price_is_the_highest_rate_of_the_family_or_else_of_the_category() {
        let mut types = [
            build_facts("m5.large", 2, Some(0.125)),
            build_facts("m5n.large", 2, Some(0.25)),
            build_facts("r5.large", 2, Some(0.5)),
            build_facts("m5.xlarge", 4, None),
            build_facts("m9.xlarge", 4, None),
            InstanceTypeFacts {
                unsupported_usage_classes: vec!["on-demand".into()],
                ..build_facts("m9.2xlarge", 8, None)
            },
        ];
        estimate_on_demand_prices(&mut types);
        let prices = types.map(|facts| (facts.on_demand, facts.price_estimated));
        assert_eq!(prices[2..], [(Some(0.5), false), (Some(0.25), true), (Some(0.5), true), (None, false)]);
    }

    #[test]
    fn the_built_in_catalogue_prices_new_families_in_the_currency_of_the_region() {
        let (dollars, yuan) = (Catalog::from_builtin(), Catalog::from_builtin_for_region("cn-north-1"));
        for name in ["m5.large", "m8i.large", "c8i.large", "p5en.48xlarge", "p6-b200.48xlarge"] {
            let [in_dollars, in_yuan] =
                [&dollars, &yuan].map(|catalog| catalog.get(name).unwrap().facts.on_demand.unwrap());
            assert!((6.0..8.0).contains(&(in_yuan / in_dollars)), "{name}");
        }
    }

    #[test]
    fn branch_interfaces_are_the_published_limit_or_else_the_lowest_of_that_size() {
        let catalog = Catalog::from_builtin();
        let limits = ["m5.large", "t3.large"].map(|name| catalog.get(name).unwrap().facts.branch_interfaces);
        assert_eq!(limits, [Some(9), Some(0)]);
        let mut types = [("m5.large", Some(9)), ("m6g.large", Some(5)), ("m9.large", None), ("t9.large", None)]
            .map(|(name, branch_interfaces)| InstanceTypeFacts { branch_interfaces, ..build_facts(name, 2, None) });
        estimate_branch_interfaces(&mut types);
        assert_eq!(types.map(|facts| facts.branch_interfaces), [Some(9), Some(5), Some(5), None]);
    }
}

//! A node group's offerings. AWS chooses among them, so each has the size of the smallest and the average price.

use std::sync::Arc;

use crate::api::{Labels, NodePool, Resources, labels};
use crate::catalog::{CapacityType, InstanceType, NodeClass, NodeGroup, NodeSize, NodeTemplate};
use crate::cluster::Name;
use crate::cluster::capacity_sources::CapacitySources;
use crate::cluster::offerings::{NodeCapacity, Offering, PurchaseOption, SourceOfferings};

/// The fallback hourly price for a type with no price in the catalogue.
const DOLLARS_PER_VCPU: f64 = 0.05;

impl SourceOfferings {
    pub(in crate::cluster) fn from_node_group(sources: &CapacitySources, source: &Name, group: &NodeGroup) -> Self {
        let (template, catalog) = (&group.template, &sources.catalog);
        let mut pool = NodePool::new(&group.name, Default::default());
        pool.spec.template.spec.taints = Some(template.taints.clone());
        let mut class = crate::api::Ec2NodeClass::new(&group.name, Default::default());
        class.spec.block_device_mappings = Some(group.launch.disks.clone());
        let class = Arc::new(NodeClass::from(&class));
        let well_known = [(labels::OS, "linux"), (labels::REGION, &catalog.region), (labels::HOSTNAME, "a new node")];
        let shared = build_labels(well_known).into_iter().chain(template.labels.clone()).collect();
        let mut source_offerings = Self::new_empty(sources, source, &Arc::new(pool), &class, shared);

        let types = list_type_indexes(sources, template);
        let sizes = types
            .iter()
            .filter_map(|&type_index| predict_size(sources, &class, template, &catalog.instance_types[type_index]));
        let Some(size) = sizes.reduce(compute_min_size) else { return source_offerings };
        let capacity_type = if template.is_spot { CapacityType::Spot } else { CapacityType::OnDemand };
        for zone in template.zones.iter().filter_map(|name| catalog.find_zone_index(name)) {
            let price = |type_info: &InstanceType| {
                let list_price = type_info.get_price(zone, capacity_type).or(type_info.facts.on_demand);
                list_price.unwrap_or(f64::from(type_info.facts.vcpus) * DOLLARS_PER_VCPU)
            };
            let price = types.iter().map(|&type_index| price(&catalog.instance_types[type_index])).sum::<f64>()
                / types.len() as f64;
            for &instance_type in &types {
                let (type_info, zone_info) = (&catalog.instance_types[instance_type], &catalog.zones[zone]);
                let name = if template.min_cpu_and_memory.is_none() { type_info.name.as_str() } else { "" };
                let arch = type_info.facts.arch.as_str();
                let option_labels = [
                    (labels::ZONE, &*zone_info.name),
                    (labels::ZONE_ID, &zone_info.id),
                    (labels::INSTANCE_TYPE, name),
                    (labels::ARCH, arch),
                ];
                let purchase_option = PurchaseOption {
                    zone,
                    capacity_type,
                    reservation: None,
                    commitment: None,
                    labels: build_labels(option_labels),
                };
                let node_labels = crate::cluster::offerings::build_predicted_labels([
                    &purchase_option.labels,
                    &source_offerings.labels,
                    &source_offerings.labels,
                ]);
                let daemons = sources.daemons.values().filter(|daemon| {
                    daemon.constraints.node_rules.tolerates_taints(&template.taints)
                        && daemon.constraints.node_rules.matches_labels(&node_labels)
                });
                let node_capacity = Arc::new(NodeCapacity::new(sources, size.clone(), daemons));
                let (burst, is_exotic) = (type_info.burst, type_info.is_specialized());
                source_offerings.offerings.push(Offering {
                    instance_type,
                    option_index: source_offerings.purchase_options.len(),
                    price,
                    burst,
                    is_specialized: is_exotic,
                    node_capacity,
                });
                source_offerings.purchase_options.push(purchase_option);
            }
        }
        source_offerings.offerings.sort_by(|a, b| a.price.total_cmp(&b.price));
        source_offerings
    }
}

fn build_labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value.into())).collect()
}

/// Returns catalogue indexes. If `template` specifies only attributes, the smallest matching type represents all.
fn list_type_indexes(sources: &CapacitySources, template: &NodeTemplate) -> Vec<usize> {
    let Some((vcpus, mib)) = template.min_cpu_and_memory else {
        return template.instance_types.iter().filter_map(|name| sources.catalog.find_type_index(name)).collect();
    };
    let arch = template.labels.get(labels::ARCH).map_or("amd64", String::as_str);
    let matching = sources.catalog.instance_types.iter().enumerate().filter(|(_, type_info)| {
        let facts = &type_info.facts;
        i64::from(facts.vcpus) >= vcpus
            && i64::from(facts.memory_mib) >= mib
            && facts.arch == arch
            && !type_info.is_specialized()
    });
    Vec::from_iter(
        matching
            .min_by_key(|(_, type_info)| (type_info.facts.vcpus, type_info.facts.memory_mib))
            .map(|(type_index, _)| type_index),
    )
}

fn predict_size(
    sources: &CapacitySources,
    class: &NodeClass,
    template: &NodeTemplate,
    type_info: &InstanceType,
) -> Option<NodeSize> {
    let mut size = class.compute_size(type_info, &sources.settings.sizing)?;
    for (name, amount) in template.resources.iter() {
        let reserved = if name == Resources::PODS { 0 } else { size.capacity.get(name) - size.allocatable.get(name) };
        size.capacity.set(name, amount);
        size.allocatable.set(name, (amount - reserved).max(0));
    }
    template
        .observed_allocatable
        .get(&type_info.name)
        .into_iter()
        .flat_map(Resources::iter)
        .for_each(|(name, amount)| size.allocatable.set(name, amount));
    Some(size)
}

fn compute_min_size(mut first: NodeSize, second: NodeSize) -> NodeSize {
    first.capacity.lower_to(&second.capacity);
    first.allocatable.lower_to(&second.allocatable);
    NodeSize { volume_slots: first.volume_slots.min(second.volume_slots), ..first }
}

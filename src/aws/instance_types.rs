//! The region's catalogue, from EC2.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use aws_sdk_ec2::types::{
    AttachmentLimitType, EbsOptimizedSupport, EphemeralNvmeSupport, InstanceTypeInfo, LocationType,
    SupportedAdditionalProcessorFeature,
};
use tokio::time::timeout;
use tracing::warn;

use super::{Account, Error, build_filter};
use crate::catalog::{Accelerator, Catalog, EbsAttachments, Gpu, InstanceTypeFacts, Zone, estimate};

/// The Pricing API is often unreachable from private subnets, and must not block startup.
const PRICING_TIMEOUT: Duration = Duration::from_secs(45);

impl Account {
    /// If AWS returns no price list, uses that of `fallback`, which must be in the region's currency. Individual
    /// missing prices are estimated. The catalogue's `source` records both cases.
    pub async fn fetch_catalog(&self, fallback: &Catalog, isolated: bool) -> Result<Catalog, Error> {
        let on_demand = async {
            let timed_out =
                |_| Err(Error::new("GetProducts", "RequestTimeout", format!("no reply in {PRICING_TIMEOUT:?}")));
            timeout(PRICING_TIMEOUT, self.fetch_on_demand_prices(isolated)).await.unwrap_or_else(timed_out)
        };
        let (types, offered, zone_ids, on_demand, spot) = tokio::join!(
            self.list_instance_types(),
            self.list_offerings(),
            self.list_zone_ids(),
            on_demand,
            self.fetch_spot_prices()
        );
        let (mut types, mut offered, mut zone_ids) = (types?, offered?, zone_ids?);
        self.prices_failed.store(on_demand.is_err() || spot.is_err(), Ordering::Relaxed);
        let log_error = |error: &Error| warn!("keeping the prices that are known: {error}");
        let (on_demand, spot) = (on_demand.inspect_err(log_error).ok().flatten(), spot.inspect_err(log_error).ok());
        zone_ids.extend(spot.iter().flat_map(|spot| spot.zone_ids.clone()));
        let names: BTreeSet<_> = offered.values().flatten().cloned().collect();
        let zones =
            names.into_iter().map(|name| Zone { id: zone_ids.remove(&name).unwrap_or_default(), name }).collect();
        for facts in &mut types {
            let known = fallback.get(&facts.name).map(|known| &known.facts);
            facts.zones = offered.remove(&facts.name).unwrap_or_default().into_iter().collect();
            facts.branch_interfaces = known.and_then(|known| known.branch_interfaces);
            facts.on_demand = match &on_demand {
                Some(prices) => prices.get(&facts.name).copied(),
                None => known.filter(|known| !known.price_estimated).and_then(|known| known.on_demand),
            };
            let spot_price = |zone: &String| match &spot {
                Some(spot) => spot.prices.get(&(facts.name.clone(), zone.clone())).copied(),
                None => known.and_then(|known| known.spot.get(zone).or(known.spot.values().next()).copied()),
            };
            facts.spot = facts.zones.iter().filter_map(|zone| Some((zone.clone(), spot_price(zone)?))).collect();
        }
        types.retain(|facts| !facts.zones.is_empty());
        if types.is_empty() {
            return Err(Error::incomplete("DescribeInstanceTypes"));
        }
        estimate::estimate_branch_interfaces(&mut types);
        estimate::estimate_on_demand_prices(&mut types);
        // EC2 has a price for every spot offering that it sells.
        if spot.is_none() {
            estimate::estimate_spot_prices(&mut types);
        }
        let stale = [("on-demand", on_demand.is_none()), ("spot", spot.is_none())].into_iter().filter(|kind| kind.1);
        let mut notes: String =
            stale.map(|(kind, _)| format!(" The {kind} prices are older ones, as AWS gave none.")).collect();
        if let count @ 1.. = types.iter().filter(|facts| facts.price_estimated).count() {
            notes += &format!(" The on-demand prices of {count} types are estimated from similar types.");
        }
        let source = format!("From AWS on {}.{notes}", jiff::Timestamp::now().strftime("%F"));
        Ok(Catalog { source: Some(source), ..Catalog::new(self.region.clone(), zones, types) })
    }

    /// Whether a request for prices failed during the last call of [`Self::fetch_catalog`].
    pub fn has_stale_prices(&self) -> bool {
        self.prices_failed.load(Ordering::Relaxed)
    }

    /// Cluster Autoscaler's IAM policy allows listing instance types, but not their zones or prices. In that case the
    /// catalogue has the built-in prices, and no zones until `Catalog::with_zones` adds them.
    pub(super) async fn fetch_group_catalog(&self, isolated: bool) -> Result<Catalog, Error> {
        let builtin = Catalog::from_builtin_for_region(&self.region);
        match self.fetch_catalog(&builtin, isolated).await {
            Err(error) if error.is_access_denied() => warn!("comparing node groups by the built-in prices: {error}"),
            outcome => return outcome,
        }
        let with_builtin_prices =
            |facts: InstanceTypeFacts| builtin.get(&facts.name).map_or(facts, |known| known.facts.clone());
        let types = match self.list_instance_types().await {
            Err(error) if error.is_access_denied() => {
                builtin.instance_types.iter().map(|known| known.facts.clone()).collect()
            }
            listed => listed?,
        };
        let mut types = Vec::from_iter(types.into_iter().map(with_builtin_prices));
        estimate::estimate_on_demand_prices(&mut types);
        Ok(Catalog::new(self.region.clone(), Vec::new(), types))
    }

    async fn list_instance_types(&self) -> Result<Vec<InstanceTypeFacts>, Error> {
        let request = self.ec2.describe_instance_types().max_results(100);
        let request = request.filters(build_filter("supported-virtualization-type", ["hvm"]));
        let list = || request.clone().into_paginator().items().send().try_collect();
        Ok(self.caller.call_api("DescribeInstanceTypes", list).await?.iter().filter_map(parse_instance_type).collect())
    }

    /// Returns the zones in which each instance type is offered.
    async fn list_offerings(&self) -> Result<BTreeMap<String, BTreeSet<String>>, Error> {
        let request = self.ec2.describe_instance_type_offerings().location_type(LocationType::AvailabilityZone);
        let list = || request.clone().max_results(1000).into_paginator().items().send().try_collect();
        let mut zones: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for offering in self.caller.call_api("DescribeInstanceTypeOfferings", list).await? {
            if let (Some(instance_type), Some(zone)) = (offering.instance_type, offering.location) {
                zones.entry(instance_type.as_str().to_owned()).or_default().insert(zone);
            }
        }
        Ok(zones)
    }

    /// Maps zone names to ids using the subnets, because the IAM policy does not grant DescribeAvailabilityZones.
    async fn list_zone_ids(&self) -> Result<BTreeMap<String, String>, Error> {
        let list = || self.ec2.describe_subnets().max_results(1000).into_paginator().items().send().try_collect();
        let subnets = self.caller.call_api("DescribeSubnets", list).await?;
        Ok(subnets.into_iter().filter_map(|subnet| subnet.availability_zone.zip(subnet.availability_zone_id)).collect())
    }
}

fn convert_number<T: TryFrom<i64>>(value: Option<impl Into<i64>>) -> Option<T> {
    value?.into().try_into().ok()
}

fn to_label_value(text: Option<&str>) -> String {
    text.unwrap_or_default().to_lowercase().replace(' ', "-")
}

/// `None` for a type that cannot be a node.
fn parse_instance_type(info: &InstanceTypeInfo) -> Option<InstanceTypeFacts> {
    let (processor, network, ebs) = (info.processor_info()?, info.network_info()?, info.ebs_info());
    let arch =
        processor.supported_architectures().iter().find_map(|arch| super::images::to_kubernetes_arch(arch.as_str()))?;
    let mut cards = network.network_cards().to_vec();
    cards.sort_by_key(|card| card.network_card_index);
    let default_card = cards.iter().find(|card| card.network_card_index == network.default_network_card_index);
    let gigabits: f64 = cards.iter().filter_map(|card| card.baseline_bandwidth_in_gbps).sum();
    let local = info.instance_storage_info();
    let is_nvme = local.is_some_and(|local| local.nvme_support != Some(EphemeralNvmeSupport::Unsupported));
    let local_gb = local.and_then(|local| convert_number(local.total_size_in_gb));
    let optimized = ebs.filter(|ebs| ebs.ebs_optimized_support == Some(EbsOptimizedSupport::Default));
    let supports = |strategy: &&str| {
        info.placement_group_info()
            .is_none_or(|info| info.supported_strategies().iter().any(|s| s.as_str() == *strategy))
    };
    Some(InstanceTypeFacts {
        name: info.instance_type()?.as_str().into(),
        arch: arch.into(),
        vcpus: convert_number(info.v_cpu_info()?.default_v_cpus)?,
        memory_mib: convert_number(info.memory_info()?.size_in_mib)?,
        enis: convert_number(
            default_card.map_or(network.maximum_network_interfaces, |card| card.maximum_network_interfaces),
        )?,
        ipv4_per_eni: convert_number(network.ipv4_addresses_per_interface)?,
        cpu_manufacturer: to_label_value(processor.manufacturer()),
        hypervisor: to_label_value(info.hypervisor().map(|hypervisor| hypervisor.as_str())),
        ebs_attachments: ebs.and_then(|ebs| {
            let shared = ebs.attachment_limit_type != Some(AttachmentLimitType::Dedicated);
            Some(EbsAttachments { max: convert_number(ebs.maximum_ebs_attachments)?, shared })
        }),
        local_nvme_gb: local_gb.filter(|_| is_nvme),
        local_other_gb: local_gb.filter(|_| !is_nvme),
        gpu: parse_gpu(info),
        accelerator: parse_accelerator(info),
        clock_mhz: Some((processor.sustained_clock_speed_in_ghz.unwrap_or(0.0) * 1000.0).round() as u32),
        encryption_in_transit: network.encryption_in_transit_supported,
        ebs_mbps: optimized.and_then(|ebs| convert_number(ebs.ebs_optimized_info()?.maximum_bandwidth_in_mbps)),
        network_mbps: (gigabits > 0.0).then(|| (gigabits * 1000.0).round() as u32),
        network_cards: cards
            .iter()
            .filter(|_| cards.len() > 1)
            .filter_map(|c| convert_number(c.maximum_network_interfaces))
            .collect(),
        efa_interfaces: network.efa_info().and_then(|efa| convert_number(efa.maximum_efa_interfaces)),
        nested_virtualization: processor
            .supported_features()
            .contains(&SupportedAdditionalProcessorFeature::NestedVirtualization),
        unsupported_placements: ["cluster", "partition", "spread"]
            .into_iter()
            .filter(|s| !supports(s))
            .map(Into::into)
            .collect(),
        unsupported_usage_classes: ["on-demand", "spot"]
            .into_iter()
            .filter(|usage| !info.supported_usage_classes().iter().any(|supported| supported.as_str() == *usage))
            .map(Into::into)
            .collect(),
        ..InstanceTypeFacts::default()
    })
}

fn parse_gpu(info: &InstanceTypeInfo) -> Option<Gpu> {
    let [gpu] = info.gpu_info()?.gpus() else { return None };
    Some(Gpu {
        name: to_label_value(gpu.name()),
        manufacturer: to_label_value(gpu.manufacturer()),
        count: convert_number(gpu.count)?,
        memory_mib: convert_number(gpu.memory_info()?.size_in_mib)?,
    })
}

fn parse_accelerator(info: &InstanceTypeInfo) -> Option<Accelerator> {
    if let Some([neuron]) = info.neuron_info().map(|neuron| neuron.neuron_devices()) {
        let cores = neuron.core_info().and_then(|cores| convert_number(cores.count));
        return Some(Accelerator {
            name: to_label_value(neuron.name()),
            manufacturer: "aws".into(),
            count: convert_number(neuron.count)?,
            cores,
        });
    }
    let [other] = info.inference_accelerator_info()?.accelerators() else { return None };
    let (name, manufacturer) = (to_label_value(other.name()), to_label_value(other.manufacturer()));
    Some(Accelerator { name, manufacturer, count: convert_number(other.count)?, cores: None })
}

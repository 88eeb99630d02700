//! Instance types, where they are offered, and their prices.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::CloudState;
use super::listing::{Filters, NO_TAGS, paginate};
use super::policy::AccessRequest;
use super::wire::{ApiResult, Request, parse_number};
use crate::sandbox::hardware::InstanceType;
use crate::sandbox::rest::{as_array, as_str};

impl CloudState {
    pub(super) fn describe_instance_types(&self, request: &Request) -> ApiResult {
        let filter_names = ["instance-type", "supported-virtualization-type", "processor-info.supported-architecture"];
        let filters =
            Filters::from_request(request, &filter_names)?.with_list("instance-type", &request.input["InstanceType"]);
        paginate(request, "instanceTypeSet", 5..=100, &self.region.instance_types, |hardware| {
            let attributes: Vec<_> =
                filter_names.into_iter().zip([&hardware.name, "hvm", hardware.to_ec2_arch()]).collect();
            filters.matches(&attributes, NO_TAGS).then(|| format_instance_type(hardware))
        })
    }

    pub(super) fn describe_instance_type_offerings(&self, request: &Request) -> ApiResult {
        let filters = Filters::from_request(request, &["instance-type", "location"])?;
        let location_type = request.input["LocationType"].as_str().unwrap_or("region");
        let rows = self.region.instance_types.iter().flat_map(|hardware| {
            let zones = hardware.zones.iter().take(if location_type == "region" { 1 } else { usize::MAX });
            zones.map(move |zone| match location_type {
                "region" => (&hardware.name, self.region.name.as_str()),
                "availability-zone-id" => (&hardware.name, self.region.get_zone_id(zone)),
                _ => (&hardware.name, zone.as_str()),
            })
        });
        paginate(request, "instanceTypeOfferingSet", 5..=1000, rows, |(name, location)| {
            let accepted = filters.matches(&[("instance-type", name), ("location", location)], NO_TAGS);
            accepted.then(|| json!({"instanceType": name, "locationType": location_type, "location": location}))
        })
    }

    pub(super) fn describe_spot_price_history(&self, request: &Request) -> ApiResult {
        let filter_names = ["instance-type", "availability-zone", "product-description"];
        let filters =
            Filters::from_request(request, &filter_names)?.with_list("instance-type", &request.input["InstanceType"]);
        let filters = filters.with_list("product-description", &request.input["ProductDescription"]);
        let now = Timestamp::now().to_string();
        let types = self.region.instance_types.iter();
        let rows = types.flat_map(|hardware| hardware.spot.iter().map(|(zone, price)| (&hardware.name, zone, price)));
        paginate(request, "spotPriceHistorySet", 1..=100_000, rows, |(name, zone, price)| {
            let attributes: Vec<_> = filter_names.into_iter().zip([name, zone, "Linux/UNIX"]).collect();
            filters.matches(&attributes, NO_TAGS).then(|| {
                json!({"instanceType": name, "availabilityZone": zone, "availabilityZoneId": self.region.get_zone_id(zone),
                    "productDescription": "Linux/UNIX", "spotPrice": price.to_string(), "timestamp": now})
            })
        })
    }

    /// As in the real price list, an instance type has several rows, and incomplete filters also match the wrong ones.
    pub(super) fn get_products(&self, request: &Request) -> ApiResult {
        const PAGE_SIZE: usize = 100;
        self.authorize(AccessRequest::from_request(request, "*"))?;
        let filters = as_array(&request.input["Filters"])
            .iter()
            .map(|filter| (as_str(&filter["Field"]), as_str(&filter["Value"])));
        let filters: Vec<_> = filters.collect();
        // Tenancy, operating system, capacity status, and the price factor.
        let variants = [
            ("Shared", "Linux", "Used", 1.0),
            ("Dedicated", "Linux", "Used", 1.1),
            ("Shared", "Windows", "Used", 1.9),
            ("Shared", "Linux", "AllocatedCapacityReservation", 0.0),
        ];
        let rows = self.region.instance_types.iter().flat_map(|hardware| variants.map(|variant| (hardware, variant)));
        let currency = if self.region.name.starts_with("cn-") { "CNY" } else { "USD" };
        let offset = parse_number(&request.input["NextToken"]).unwrap_or_default() as usize;
        let mut rows =
            rows.enumerate().skip(offset).filter_map(|(index, (hardware, (tenancy, system, status, price_factor)))| {
                let family = if hardware.is_metal() { "Compute Instance (bare metal)" } else { "Compute Instance" };
                let attributes = [
                    ("tenancy", tenancy),
                    ("operatingSystem", system),
                    ("capacitystatus", status),
                    ("productFamily", family),
                    ("instanceType", &hardware.name),
                    ("regionCode", &self.region.name),
                    ("servicecode", "AmazonEC2"),
                    ("preInstalledSw", "NA"),
                    ("marketoption", "OnDemand"),
                ];
                let matches_filter = |(field, expected): &(&str, &str)| {
                    attributes
                        .iter()
                        .any(|(name, value)| name.eq_ignore_ascii_case(field) && value.eq_ignore_ascii_case(expected))
                };
                // A bare-metal instance costs the same with either tenancy.
                let price_factor = if hardware.is_metal() && tenancy == "Dedicated" { 1.0 } else { price_factor };
                let price = format!(
                    "{:.10}",
                    hardware.on_demand.filter(|_| filters.iter().all(matches_filter))? * price_factor
                );
                let product = json!({"product": {"productFamily": family, "attributes": Value::from_iter(attributes)},
                "terms": {"OnDemand": {"SKU.TERM": {"priceDimensions":
                    {"SKU.TERM.RATE": {"unit": "Hrs", "pricePerUnit": {currency: price}}}}}}});
                Some((index, product.to_string()))
            });
        let listed: Value = rows.by_ref().take(PAGE_SIZE).map(|(_, product)| product).collect();
        Ok(
            json!({"FormatVersion": "aws_v1", "PriceList": listed, "NextToken": rows.next().map(|(index, _)| index.to_string())}),
        )
    }
}

fn format_instance_type(hardware: &InstanceType) -> Value {
    let cards = if hardware.network_cards.is_empty() { &[hardware.enis][..] } else { &hardware.network_cards };
    let bandwidth = hardware.network_mbps.map(|mbps| mbps / 1000.0 / cards.len() as f64);
    let card = |(index, interfaces)| json!({"networkCardIndex": index, "maximumNetworkInterfaces": interfaces, "baselineBandwidthInGbps": bandwidth});
    let local = hardware.local_nvme_gb.map(|size| (size, "required"));
    let local = local.or(hardware.local_other_gb.map(|size| (size, "unsupported")));
    let (neuron, other) = match &hardware.accelerator {
        Some(device) if device.cores.is_some() => (Some(device), None),
        device => (None, device.as_ref()),
    };
    let mut strategies = vec!["cluster", "partition", "spread"];
    strategies.retain(|strategy| !hardware.unsupported_placements.iter().any(|unsupported| unsupported == strategy));
    let mut usage_classes = vec!["on-demand", "spot"];
    usage_classes.retain(|usage| !hardware.unsupported_usage_classes.iter().any(|unsupported| unsupported == usage));
    let attachments = hardware.ebs_attachments.as_ref();
    json!({"instanceType": hardware.name, "bareMetal": hardware.is_metal(), "supportedVirtualizationTypes": ["hvm"],
        "hypervisor": (!hardware.is_metal()).then_some(&hardware.hypervisor),
        "supportedUsageClasses": usage_classes,
        "burstablePerformanceSupported": matches!(hardware.name.as_bytes(), [b't', b'2'..=b'9', ..]),
        "processorInfo": {"supportedArchitectures": [hardware.to_ec2_arch()], "manufacturer": hardware.cpu_manufacturer,
            "sustainedClockSpeedInGhz": hardware.clock_mhz.map(|mhz| mhz / 1000.0),
            "supportedFeatures": hardware.nested_virtualization.then_some(["nested-virtualization"])},
        "vCpuInfo": {"defaultVCpus": hardware.vcpus}, "memoryInfo": {"sizeInMiB": hardware.memory_mib},
        "instanceStorageSupported": local.is_some(),
        "instanceStorageInfo": local.map(|(size, nvme)| json!({"totalSizeInGB": size, "nvmeSupport": nvme})),
        "ebsInfo": {"ebsOptimizedSupport": if hardware.ebs_mbps.is_some() { "default" } else { "unsupported" },
            "ebsOptimizedInfo": hardware.ebs_mbps.map(|mbps| json!({"maximumBandwidthInMbps": mbps})),
            "maximumEbsAttachments": attachments.map(|limit| limit.max),
            "attachmentLimitType": attachments.map(|limit| if limit.shared { "shared" } else { "dedicated" })},
        "networkInfo": {"maximumNetworkInterfaces": cards.iter().map(|count| u32::from(*count)).sum::<u32>(),
            "maximumNetworkCards": cards.len(), "defaultNetworkCardIndex": 0, "enaSupport": "required",
            "networkCards": Value::from_iter(cards.iter().enumerate().map(card)), "ipv6Supported": true,
            "ipv4AddressesPerInterface": hardware.ipv4_per_eni, "ipv6AddressesPerInterface": hardware.ipv4_per_eni,
            "encryptionInTransitSupported": hardware.encryption_in_transit, "efaSupported": hardware.efa_interfaces.is_some(),
            "efaInfo": hardware.efa_interfaces.map(|max_count| json!({"maximumEfaInterfaces": max_count}))},
        "gpuInfo": hardware.gpu.as_ref().map(|gpu| json!({"gpus": [{"name": gpu.name, "count": gpu.count,
            "manufacturer": format_manufacturer(&gpu.manufacturer), "memoryInfo": {"sizeInMiB": gpu.memory_mib}}]})),
        "neuronInfo": neuron.map(|device| json!({"neuronDevices":
            [{"name": device.name, "count": device.count, "coreInfo": {"count": device.cores}}]})),
        "inferenceAcceleratorInfo": other.map(|device| json!({"accelerators":
            [{"name": device.name, "count": device.count, "manufacturer": format_manufacturer(&device.manufacturer)}]})),
        "placementGroupInfo": {"supportedStrategies": strategies}})
}

/// Converts `manufacturer` from the catalogue's label format to EC2's capitalization.
fn format_manufacturer(manufacturer: &str) -> String {
    if manufacturer == "habana" { "Habana".into() } else { manufacturer.to_uppercase() }
}

//! Converts Auto Mode's NodeClass into a Bottlerocket EC2NodeClass spec, additional settings, and a list of unsupported
//! fields.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Map, Value, json};

use super::node_class::{build_default_disks, build_gp3_volume};
use crate::api::auto_node_class::{AutoNodeClassSpec, UnknownFields};
use crate::api::ec2_node_class::{Ebs, Ec2NodeClassSpec, Family, ImageTerm, Kubelet, ReservationTerm};
use crate::api::{AutoNodeClass, Resources, quantity};

/// What an Auto Mode class has beyond an EC2NodeClass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AutoModeSettings {
    pub fips: bool,
    /// Bottlerocket's `settings` table.
    pub settings: Value,
    pub huge_pages: Resources,
    pub unsupported_fields: Vec<UnsupportedField>,
}

/// A field that is set and has no effect.
#[derive(Clone, Debug, PartialEq)]
pub struct UnsupportedField {
    pub field: String,
    pub remedy: &'static str,
    /// Whether the class must not be Ready: ignoring the field would weaken security, and the operator has not
    /// acknowledged it.
    pub blocks_readiness: bool,
}

impl AutoModeSettings {
    /// Pins the image, as `bottlerocket@v1.40.0`.
    pub const IMAGE_ANNOTATION: &str = "dovetail.sh/image";
    /// A comma-separated list of the fields that the operator has configured elsewhere.
    pub const ACKNOWLEDGED_ANNOTATION: &str = "dovetail.sh/acknowledged";

    pub(super) fn split_class(class: &AutoNodeClass) -> (Ec2NodeClassSpec, Self) {
        let annotation = |key| class.metadata.annotations.as_ref()?.get(key).map(String::as_str);
        let spec = &class.spec;
        let mut unsupported_fields = list_unsupported_fields(spec);
        let acknowledged = annotation(Self::ACKNOWLEDGED_ANNOTATION).unwrap_or_default();
        unsupported_fields.retain(|entry| !acknowledged.split(',').any(|field| field.trim() == entry.field));
        let version = annotation(Self::IMAGE_ANNOTATION).map(|alias| alias.strip_prefix("bottlerocket@"));
        if version == Some(None) {
            let field = format!("the annotation {}", Self::IMAGE_ANNOTATION);
            unsupported_fields.push(UnsupportedField {
                field,
                remedy: "write it as bottlerocket@VERSION",
                blocks_readiness: true,
            });
        }
        let mut huge_pages = Resources::default();
        if let Some(count) = get_huge_page_count(spec) {
            huge_pages.set("hugepages-2Mi", count << 21);
        }
        let fips = spec.advanced_security.as_ref().and_then(|security| security.fips) == Some(true);
        let ec2 = to_ec2_spec(spec, version.flatten().unwrap_or("latest"));
        (ec2, Self { fips, settings: build_settings(spec), huge_pages, unsupported_fields })
    }
}

fn to_ec2_spec(spec: &AutoNodeClassSpec, version: &str) -> Ec2NodeClassSpec {
    let storage = spec.ephemeral_storage.clone().unwrap_or_default();
    let mut disks = build_default_disks(Family::Bottlerocket);
    if let Some(data) = disks.last_mut() {
        let (iops, throughput) = (storage.iops.or(Some(3000)), storage.throughput.or(Some(125)));
        data.ebs = Some(Ebs { iops, throughput, ..build_gp3_volume(storage.size.as_deref().unwrap_or("80Gi")) });
    }
    for volume in disks.iter_mut().filter_map(|disk| disk.ebs.as_mut()) {
        volume.kms_key_id = storage.kms_key_id.clone().filter(|key| !key.is_empty());
    }
    let networking = spec.advanced_networking.clone().unwrap_or_default();
    let interfaces = networking.network_interfaces.as_ref();
    let primary = interfaces.into_iter().flatten().find(|listed| listed.is_primary());
    let kubelet = spec.advanced_compute.as_ref().and_then(|compute| compute.kubelet.clone()).unwrap_or_default();
    let eviction = kubelet.eviction.unwrap_or_default();
    let reservations = spec.capacity_reservation_selector_terms.iter().flatten().map(|term| ReservationTerm {
        id: term.id.clone(),
        tags: term.tags.clone(),
        owner_id: term.owner.clone(),
        instance_match_criteria: None,
    });
    Ec2NodeClassSpec {
        subnet_selector_terms: spec.subnet_selector_terms.clone(),
        security_group_selector_terms: spec.security_group_selector_terms.clone(),
        ami_selector_terms: vec![ImageTerm { alias: Some(format!("bottlerocket@{version}")), ..Default::default() }],
        capacity_reservation_selector_terms: Some(reservations.collect()),
        placement_group_selector: spec.placement_group_selector.clone(),
        role: spec.role.clone(),
        instance_profile: spec.instance_profile.clone(),
        tags: spec.tags.clone(),
        kubelet: Some(Kubelet {
            max_pods: kubelet.max_pods,
            eviction_hard: eviction.hard,
            eviction_soft: eviction.soft,
            eviction_soft_grace_period: eviction.soft_grace_period,
            eviction_max_pod_grace_period: eviction.max_pod_grace_period,
            ..Default::default()
        }),
        block_device_mappings: Some(disks),
        network_interfaces: interfaces.map(|all| all.iter().map(|listed| listed.interface.clone()).collect()),
        ip_prefix_count: primary.and_then(|primary| primary.secondary_ipv4_prefix_count),
        associate_public_ip_address: networking.associate_public_ip_address,
        ..Default::default()
    }
}

fn is_default_huge_page(size: &str) -> bool {
    quantity::parse_units(size) == Ok(2 << 20)
}

fn get_huge_page_count(spec: &AutoNodeClassSpec) -> Option<i64> {
    let pages = spec.advanced_compute.as_ref()?.hugepages.as_ref()?.pages.as_ref()?;
    pages.iter().find(|pages| is_default_huge_page(&pages.size)).map(|pages| pages.count.into())
}

/// Unset values are null, and are omitted from the user data.
fn build_settings(spec: &AutoNodeClassSpec) -> Value {
    let networking = spec.advanced_networking.clone().unwrap_or_default();
    let compute = spec.advanced_compute.clone().unwrap_or_default();
    let kubelet = compute.kubelet.unwrap_or_default();
    let logging = kubelet.logging.unwrap_or_default();
    let sysctls =
        compute.kernel.and_then(|kernel| kernel.sysctl).into_iter().flatten().map(|(key, value)| match value {
            IntOrString::Int(number) => (key, number.to_string()),
            IntOrString::String(text) => (key, text),
        });
    let huge_pages = get_huge_page_count(spec).map(|count| ("vm.nr_hugepages".into(), count.to_string()));
    let bundles = spec.certificate_bundles.iter().flatten();
    let bundles = bundles.map(|bundle| (bundle.name.clone(), json!({"data": bundle.data, "trusted": true})));
    json!({
        "network": {"https-proxy": networking.https_proxy, "no-proxy": networking.no_proxy},
        "pki": bundles.collect::<Map<_, _>>(),
        "kernel": {"sysctl": sysctls.chain(huge_pages).collect::<Value>()},
        "kubernetes": {
            "pod-pids-limit": kubelet.pod_pids_limit,
            "ids-per-pod": kubelet.ids_per_pod,
            "single-process-oom-kill": kubelet.single_process_oom_kill,
            "allowed-unsafe-sysctls": kubelet.allowed_unsafe_sysctls,
            "container-log-max-size": logging.container_log_max_size,
            "container-log-max-files": logging.container_log_max_files,
        },
    })
}

fn list_unsupported_fields(spec: &AutoNodeClassSpec) -> Vec<UnsupportedField> {
    let networking = spec.advanced_networking.clone().unwrap_or_default();
    let compute = spec.advanced_compute.clone().unwrap_or_default();
    let has_value = |field: &Option<String>, value| field.as_deref() == Some(value);
    let interfaces = || networking.network_interfaces.iter().flatten();
    let pages = compute.hugepages.iter().flat_map(|huge| huge.pages.iter().flatten());
    let custom_networking = "set up the VPC CNI's custom networking, with ENIConfig";
    let security_relevant = [
        (
            "networkPolicy",
            has_value(&spec.network_policy, "DefaultDeny"),
            "set NETWORK_POLICY_ENFORCING_MODE=strict in the VPC CNI",
        ),
        ("podSubnetSelectorTerms", spec.pod_subnet_selector_terms.is_some(), custom_networking),
        ("podSecurityGroupSelectorTerms", spec.pod_security_group_selector_terms.is_some(), custom_networking),
        (
            "advancedNetworking.enableV4Egress",
            networking.enable_v4_egress == Some(false),
            "set ENABLE_V4_EGRESS in the VPC CNI",
        ),
    ];
    let non_blocking = [
        ("snatPolicy", has_value(&spec.snat_policy, "Disabled"), "set AWS_VPC_K8S_CNI_EXTERNALSNAT in the VPC CNI"),
        (
            "networkPolicyEventLogs",
            has_value(&spec.network_policy_event_logs, "Enabled"),
            "turn on the VPC CNI's policy event logs",
        ),
        (
            "advancedNetworking.ipv4PrefixSize",
            has_value(&networking.ipv4_prefix_size, "32"),
            "the VPC CNI's ENABLE_PREFIX_DELEGATION decides",
        ),
        (
            "advancedNetworking.networkInterfaces.secondaryIPv4Count",
            interfaces().any(|listed| listed.secondary_ipv4_count.is_some()),
            "the VPC CNI assigns addresses",
        ),
        (
            "advancedNetworking.networkInterfaces.secondaryIPv4PrefixCount",
            interfaces().any(|listed| !listed.is_primary() && listed.secondary_ipv4_prefix_count.is_some()),
            "only the primary interface gets prefixes at launch",
        ),
        (
            "advancedCompute.hugepages.pages",
            pages.clone().any(|pages| !is_default_huge_page(&pages.size)),
            "only pages of 2Mi can be set aside",
        ),
    ];
    let known =
        security_relevant.map(|entry| (entry, true)).into_iter().chain(non_blocking.map(|entry| (entry, false)));
    let known = known.filter(|((_, is_set, _), _)| *is_set);
    let known = known.map(|((field, _, remedy), blocks_readiness)| UnsupportedField {
        field: field.into(),
        remedy,
        blocks_readiness,
    });

    let sections: [(&str, Option<&UnknownFields>); 7] = [
        ("", Some(&spec.unknown)),
        ("ephemeralStorage.", spec.ephemeral_storage.as_ref().map(|section| &section.unknown)),
        ("advancedNetworking.", Some(&networking.unknown)),
        ("advancedSecurity.", spec.advanced_security.as_ref().map(|section| &section.unknown)),
        ("advancedCompute.", Some(&compute.unknown)),
        ("advancedCompute.kubelet.", compute.kubelet.as_ref().map(|section| &section.unknown)),
        ("advancedCompute.kernel.", compute.kernel.as_ref().map(|section| &section.unknown)),
    ];
    let unknown = sections.into_iter().flat_map(|(path, fields)| {
        fields.into_iter().flat_map(UnknownFields::keys).map(move |name| UnsupportedField {
            field: format!("{path}{name}"),
            remedy: "Dovetail does not know this field",
            blocks_readiness: path == "advancedSecurity.",
        })
    });
    known.chain(unknown).collect()
}

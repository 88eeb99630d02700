//! Drift hashes, bit for bit as Karpenter computes them, so that either can take over the other's nodes.
//!
//! The struct and field names below are part of the hash. They are those of Karpenter's Go types.

use std::collections::BTreeMap;

use kube::core::ObjectMeta;

use super::conditions::READY;
use super::ec2_node_class::{BlockDeviceMapping, Ebs, Ec2NodeClassSpec, Kubelet};
use super::{Duration, HasConditions, Labels, NodePool, Taint, labels};

pub const POOL: HashAnnotation =
    HashAnnotation { key: labels::NODE_POOL_HASH, version_key: labels::NODE_POOL_HASH_VERSION, version: "v3" };
pub const CLASS: HashAnnotation =
    HashAnnotation { key: labels::NODE_CLASS_HASH, version_key: labels::NODE_CLASS_HASH_VERSION, version: "v5" };

pub const MISMATCH_MESSAGE: &str = "Dovetail computes another hash for this spec than the one stored. It keeps the stored one, \
                            so nothing drifts until the next edit";

/// The two annotations that hold a hash, on an owner and on its claims.
#[derive(Clone, Copy)]
pub struct HashAnnotation {
    key: &'static str,
    version_key: &'static str,
    version: &'static str,
}

impl HashAnnotation {
    pub fn build_annotations(self, hash: String) -> [(String, String); 2] {
        [(self.key.into(), hash), (self.version_key.into(), self.version.into())]
    }

    /// Returns the hash annotation of `object`, if its version matches `self.version`.
    pub fn get_hash(self, object: &ObjectMeta) -> Option<&String> {
        let annotations = object.annotations.as_ref()?;
        annotations.get(self.key).filter(|_| annotations.get(self.version_key).is_some_and(|v| v == self.version))
    }

    pub fn is_outdated(self, object: &ObjectMeta) -> bool {
        object.annotations.as_ref().and_then(|all| all.get(self.version_key)).is_some_and(|v| v != self.version)
    }

    /// Returns the hash that a controller stored for the current generation of `owner`. Replacing it could only cause
    /// spurious drift.
    pub fn get_current_hash(self, owner: &impl HasConditions) -> Option<&String> {
        let observed_generation = owner.get_condition(READY)?.observed_generation?;
        self.get_hash(owner.meta()).filter(|_| Some(observed_generation) == owner.meta().generation)
    }
}

impl NodePool {
    pub fn get_drift_hash(&self) -> String {
        POOL.get_current_hash(self).cloned().unwrap_or_else(|| hash_node_pool(self))
    }
}

/// Covers the template, apart from its requirements.
pub fn hash_node_pool(pool: &NodePool) -> String {
    let (metadata, spec) = (&pool.spec.template.metadata, &pool.spec.template.spec);
    let metadata = (!metadata.is_absent()).then(|| {
        hash_struct(
            "ObjectMeta",
            [("Labels", hash_string_map(&metadata.labels)), ("Annotations", hash_string_map(&metadata.annotations))],
        )
    });
    let class = &spec.node_class_ref;
    let class = hash_struct(
        "NodeClassReference",
        [
            ("Kind", Some(hash_fnv(&class.kind))),
            ("Name", Some(hash_fnv(&class.name))),
            ("Group", Some(hash_fnv(&class.group))),
        ],
    );
    let expiry = to_nanos(&spec.expire_after)
        .map(|nanos| hash_struct("NillableDuration", [("Duration", hash_i64(Some(nanos)))]));
    let spec = hash_struct(
        "NodeClaimTemplateSpec",
        [
            ("Taints", hash_list(&spec.taints, hash_taint)),
            ("StartupTaints", hash_list(&spec.startup_taints, hash_taint)),
            ("NodeClassRef", Some(class)),
            ("TerminationGracePeriod", spec.termination_grace_period.as_ref().map(hash_duration)),
            ("ExpireAfter", expiry),
        ],
    );
    hash_struct("NodeClaimTemplate", [("ObjectMeta", metadata), ("Spec", Some(spec))]).to_string()
}

/// Covers all but the selector terms. `ca_bundle` is the cluster's CA in base64, exactly as it was given.
pub fn hash_node_class(spec: &Ec2NodeClassSpec, ca_bundle: &str) -> String {
    let placement = spec.placement_group_selector.as_ref().map(|selector| {
        hash_struct(
            "PlacementGroupSelector",
            [("Name", hash_non_empty(selector.name.as_deref())), ("ID", hash_non_empty(selector.id.as_deref()))],
        )
    });
    let interfaces = hash_list(&spec.network_interfaces, |interface| {
        let index = |index: i32| hash_i32(Some(index).filter(|index| *index != 0));
        hash_struct(
            "NetworkInterface",
            [
                ("NetworkCardIndex", index(interface.network_card_index)),
                ("DeviceIndex", index(interface.device_index)),
                ("InterfaceType", Some(hash_fnv(interface.interface_type.as_str()))),
            ],
        )
    });
    let metadata = &spec.metadata_options;
    let metadata = hash_struct(
        "MetadataOptions",
        [
            ("HTTPEndpoint", Some(hash_fnv(&metadata.http_endpoint))),
            ("HTTPProtocolIPv6", Some(hash_fnv(&metadata.http_protocol_ipv6))),
            ("HTTPPutResponseHopLimit", hash_i64(Some(metadata.http_put_response_hop_limit))),
            ("HTTPTokens", Some(hash_fnv(&metadata.http_tokens))),
        ],
    );
    let tracking = spec.connection_tracking.as_ref().map(|timeouts| {
        hash_struct(
            "ConnectionTracking",
            [
                ("TCPEstablishedTimeout", hash_i32(timeouts.tcp_established_timeout)),
                ("UDPStreamTimeout", hash_i32(timeouts.udp_stream_timeout)),
                ("UDPTimeout", hash_i32(timeouts.udp_timeout)),
            ],
        )
    });
    let cpu = spec.cpu_options.as_ref();
    let cpu =
        cpu.map(|cpu| hash_struct("CPUOptions", [("NestedVirtualization", hash_string(&cpu.nested_virtualization))]));
    let digest = hash_struct(
        "EC2NodeClassSpec",
        [
            ("PlacementGroupSelector", placement),
            ("AssociatePublicIPAddress", hash_bool(spec.associate_public_ip_address)),
            ("UserData", hash_string(&spec.user_data)),
            ("Role", hash_non_empty(spec.role.as_deref())),
            ("InstanceProfile", hash_string(&spec.instance_profile)),
            ("Tags", hash_string_map(&spec.tags)),
            ("Kubelet", spec.kubelet.as_ref().map(hash_kubelet)),
            ("BlockDeviceMappings", hash_list(&spec.block_device_mappings, hash_disk)),
            ("InstanceStorePolicy", spec.instance_store_policy.map(|_| hash_fnv("RAID0"))),
            ("NetworkInterfaces", interfaces),
            ("DetailedMonitoring", hash_bool(spec.detailed_monitoring)),
            ("MetadataOptions", Some(metadata)),
            ("ConnectionTracking", tracking),
            ("Context", hash_string(&spec.context)),
            ("CPUOptions", cpu),
        ],
    );
    (digest ^ hash_fnv(spec.get_family().as_str()) ^ hash_fnv(ca_bundle)).to_string()
}

fn hash_taint(taint: &Taint) -> u64 {
    let (key, value, effect) = (Some(taint.key.as_str()), taint.value.as_deref(), Some(taint.effect.as_str()));
    // Go's binary encoding of a time: a version, seconds since the year 1, nanoseconds, and a zone offset of 0.
    let added = taint.time_added.as_ref().map(|time| {
        let seconds = (time.0.as_second() + 62_135_596_800).to_be_bytes();
        hash_struct("Time", [("Time", Some(hash_fnv([&[1][..], &seconds, &[0, 0, 0, 0, 0, 0]].concat())))])
    });
    hash_struct(
        "Taint",
        [
            ("Key", hash_non_empty(key)),
            ("Value", hash_non_empty(value)),
            ("Effect", hash_non_empty(effect)),
            ("TimeAdded", added),
        ],
    )
}

fn hash_kubelet(kubelet: &Kubelet) -> u64 {
    hash_struct(
        "KubeletConfiguration",
        [
            ("ClusterDNS", hash_list(&kubelet.cluster_dns, |address| hash_fnv(address))),
            ("MaxPods", hash_i32(kubelet.max_pods)),
            ("PodsPerCore", hash_i32(kubelet.pods_per_core)),
            ("SystemReserved", hash_string_map(&kubelet.system_reserved)),
            ("KubeReserved", hash_string_map(&kubelet.kube_reserved)),
            ("EvictionHard", hash_string_map(&kubelet.eviction_hard)),
            ("EvictionSoft", hash_string_map(&kubelet.eviction_soft)),
            ("EvictionSoftGracePeriod", hash_map(&kubelet.eviction_soft_grace_period, hash_duration)),
            ("EvictionMaxPodGracePeriod", hash_i32(kubelet.eviction_max_pod_grace_period)),
            ("ImageGCHighThresholdPercent", hash_i32(kubelet.image_gc_high_threshold_percent)),
            ("ImageGCLowThresholdPercent", hash_i32(kubelet.image_gc_low_threshold_percent)),
            ("CPUCFSQuota", hash_bool(kubelet.cpu_cfs_quota)),
        ],
    )
}

fn hash_disk(disk: &BlockDeviceMapping) -> u64 {
    hash_struct(
        "BlockDeviceMapping",
        [
            ("DeviceName", hash_string(&disk.device_name)),
            ("EBS", disk.ebs.as_ref().map(hash_volume)),
            ("RootVolume", hash_bool(disk.root_volume.filter(|is_root| *is_root))),
        ],
    )
}

fn hash_volume(ebs: &Ebs) -> u64 {
    hash_struct(
        "BlockDevice",
        [
            ("DeleteOnTermination", hash_bool(ebs.delete_on_termination)),
            ("Encrypted", hash_bool(ebs.encrypted)),
            ("IOPS", hash_i64(ebs.iops)),
            ("KMSKeyID", hash_string(&ebs.kms_key_id)),
            ("SnapshotID", hash_string(&ebs.snapshot_id)),
            ("Throughput", hash_i64(ebs.throughput)),
            ("VolumeInitializationRate", hash_i32(ebs.volume_initialization_rate)),
            ("VolumeSize", ebs.volume_size.as_deref().map(canonicalize_size).map(hash_fnv)),
            ("VolumeType", hash_string(&ebs.volume_type)),
        ],
    )
}

/// Kubernetes writes a quantity with the largest suffix that keeps it whole.
fn canonicalize_size(size: &str) -> String {
    let larger = |(from, factor, to): (&str, u64, &str)| {
        let amount: u64 = size.strip_suffix(from)?.parse().ok()?;
        amount.is_multiple_of(factor).then(|| format!("{}{to}", amount / factor))
    };
    [("Gi", 1024, "Ti"), ("G", 1000, "T")].into_iter().find_map(larger).unwrap_or_else(|| size.into())
}

fn to_nanos(duration: &Duration) -> Option<i64> {
    duration.get().map(|length| length.as_nanos() as i64)
}

fn hash_duration(duration: &Duration) -> u64 {
    hash_struct("Duration", [("Duration", hash_i64(to_nanos(duration).filter(|nanos| *nanos != 0)))])
}

/// FNV-1, with 64 bits.
pub fn hash_fnv(bytes: impl AsRef<[u8]>) -> u64 {
    bytes
        .as_ref()
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| hash.wrapping_mul(0x100_0000_01b3) ^ u64::from(*byte))
}

fn hash_pair(first: u64, second: u64) -> u64 {
    hash_fnv([first.to_le_bytes(), second.to_le_bytes()].concat())
}

fn finalize_hash(hash: u64) -> u64 {
    hash_fnv(hash.to_le_bytes())
}

fn hash_struct<const N: usize>(name: &str, fields: [(&str, Option<u64>); N]) -> u64 {
    let present = fields.into_iter().filter_map(|(field, value)| Some(hash_pair(hash_fnv(field), value?)));
    present.fold(hash_fnv(name), |hash, field| finalize_hash(hash ^ field))
}

fn hash_list<T>(items: &Option<Vec<T>>, digest: impl Fn(&T) -> u64) -> Option<u64> {
    Some(items.as_ref()?.iter().fold(0, |hash, item| hash ^ digest(item)))
}

fn hash_map<T>(entries: &Option<BTreeMap<String, T>>, digest: impl Fn(&T) -> u64) -> Option<u64> {
    Some(finalize_hash(
        entries.as_ref()?.iter().fold(0, |hash, (key, value)| hash ^ hash_pair(hash_fnv(key), digest(value))),
    ))
}

fn hash_string_map(entries: &Option<Labels>) -> Option<u64> {
    hash_map(entries, |value| hash_fnv(value))
}

fn hash_string(value: &Option<String>) -> Option<u64> {
    value.as_ref().map(hash_fnv)
}

fn hash_non_empty(value: Option<&str>) -> Option<u64> {
    value.filter(|value| !value.is_empty()).map(hash_fnv)
}

fn hash_bool(value: Option<bool>) -> Option<u64> {
    value.map(|value| hash_fnv([u8::from(value)]))
}

fn hash_i32(value: Option<i32>) -> Option<u64> {
    value.map(|value| hash_fnv(value.to_le_bytes()))
}

fn hash_i64(value: Option<i64>) -> Option<u64> {
    value.map(|value| hash_fnv(value.to_le_bytes()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_default_pool_has_the_hash_seen_on_real_clusters() {
        assert_eq!(hash_node_pool(&NodePool::new("any", Default::default())), "6821555240594823858");
    }

    /// As Karpenter 1.14.0 wrote them in the sandbox.
    #[test]
    fn pool_hashes_match_those_of_a_running_karpenter() {
        let tainted = json!({"expireAfter": "48h", "terminationGracePeriod": "1h", "taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]});
        for (class, labels, mut spec, hash) in [
            ("plain", json!({}), json!({"expireAfter": "720h"}), "9569710113223818410"),
            ("rocket", json!({}), json!({"expireAfter": "Never"}), "6041740593964449073"),
            ("tuned", json!({"team": "a"}), tainted, "6074406262955214343"),
        ] {
            spec["nodeClassRef"] = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": class});
            spec["requirements"] = json!([]);
            let spec = serde_json::from_value(json!({"template": {"metadata": {"labels": labels}, "spec": spec}}));
            assert_eq!(hash_node_pool(&NodePool::new("any", spec.unwrap())), hash);
        }
    }

    #[test]
    fn a_class_has_karpenters_published_hashes() {
        let ebs = json!({"deleteOnTermination": false, "encrypted": false, "iops": 0, "kmsKeyID": "fakeKMSKeyID",
            "snapshotID": "fakeSnapshot", "throughput": 0, "volumeSize": "2G", "volumeType": "standard"});
        let mut spec = json!({
            "amiFamily": "Custom", "role": "role-1", "userData": "userdata-test-1", "context": "fake-context",
            "tags": {"keyTag-1": "valueTag-1", "keyTag-2": "valueTag-2"},
            "associatePublicIPAddress": false, "detailedMonitoring": false,
            "metadataOptions": {"httpEndpoint": "disabled", "httpTokens": "optional"},
            "blockDeviceMappings": [{"deviceName": "map-device-2"}, {"deviceName": "map-device-1", "ebs": ebs}],
        });
        let hash = |spec: &serde_json::Value| {
            hash_node_class(&serde_json::from_value(spec.clone()).unwrap(), "test-ca-bundle")
        };
        assert_eq!(hash(&spec), "2608468723537941485");
        spec["connectionTracking"] = json!({"tcpEstablishedTimeout": 300});
        assert_eq!(hash(&spec), "12177489405137904098");
    }

    #[test]
    fn a_size_is_hashed_in_its_canonical_form() {
        assert_eq!(["1024Gi", "2000G", "1000Gi", "3T"].map(canonicalize_size), ["1Ti", "2T", "1000Gi", "3T"]);
    }
}

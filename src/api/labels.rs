//! The keys of the labels, annotations, taints and finalizers that Dovetail shares with Kubernetes and Karpenter.

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const ZONE_ID: &str = "topology.k8s.aws/zone-id";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const ARCH: &str = "kubernetes.io/arch";
pub const OS: &str = "kubernetes.io/os";
pub const WINDOWS_BUILD: &str = "node.kubernetes.io/windows-build";
pub const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const NODE_POOL: &str = "karpenter.sh/nodepool";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";
pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";
pub const EC2_NODE_CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";
pub const AUTO_NODE_CLASS: &str = "eks.amazonaws.com/nodeclass";

pub const INSTANCE_CATEGORY: &str = "karpenter.k8s.aws/instance-category";
pub const INSTANCE_FAMILY: &str = "karpenter.k8s.aws/instance-family";
pub const INSTANCE_GENERATION: &str = "karpenter.k8s.aws/instance-generation";
pub const INSTANCE_SIZE: &str = "karpenter.k8s.aws/instance-size";
pub const INSTANCE_FLEX: &str = "karpenter.k8s.aws/instance-capability-flex";
pub const INSTANCE_CPU: &str = "karpenter.k8s.aws/instance-cpu";
pub const INSTANCE_CPU_MANUFACTURER: &str = "karpenter.k8s.aws/instance-cpu-manufacturer";
pub const INSTANCE_CLOCK: &str = "karpenter.k8s.aws/instance-cpu-sustained-clock-speed-mhz";
pub const INSTANCE_MEMORY: &str = "karpenter.k8s.aws/instance-memory";
pub const INSTANCE_HYPERVISOR: &str = "karpenter.k8s.aws/instance-hypervisor";
pub const INSTANCE_ENCRYPTION: &str = "karpenter.k8s.aws/instance-encryption-in-transit-supported";
pub const INSTANCE_LOCAL_NVME: &str = "karpenter.k8s.aws/instance-local-nvme";
pub const INSTANCE_EBS_BANDWIDTH: &str = "karpenter.k8s.aws/instance-ebs-bandwidth";
pub const INSTANCE_NETWORK_BANDWIDTH: &str = "karpenter.k8s.aws/instance-network-bandwidth";
pub const GPU_NAME: &str = "karpenter.k8s.aws/instance-gpu-name";
pub const GPU_MANUFACTURER: &str = "karpenter.k8s.aws/instance-gpu-manufacturer";
pub const GPU_COUNT: &str = "karpenter.k8s.aws/instance-gpu-count";
pub const GPU_MEMORY: &str = "karpenter.k8s.aws/instance-gpu-memory";
pub const ACCELERATOR_NAME: &str = "karpenter.k8s.aws/instance-accelerator-name";
pub const ACCELERATOR_MANUFACTURER: &str = "karpenter.k8s.aws/instance-accelerator-manufacturer";
pub const ACCELERATOR_COUNT: &str = "karpenter.k8s.aws/instance-accelerator-count";
pub const RESERVATION_ID: &str = "karpenter.k8s.aws/capacity-reservation-id";
pub const RESERVATION_TYPE: &str = "karpenter.k8s.aws/capacity-reservation-type";
pub const RESERVATION_INTERRUPTIBLE: &str = "karpenter.k8s.aws/capacity-reservation-interruptible";
pub const PLACEMENT_GROUP_ID: &str = "karpenter.k8s.aws/placement-group-id";
pub const PLACEMENT_PARTITION: &str = "karpenter.k8s.aws/placement-group-partition";
pub const TENANCY: &str = "karpenter.k8s.aws/instance-tenancy";

pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const NODE_POOL_HASH: &str = "karpenter.sh/nodepool-hash";
pub const NODE_POOL_HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";
pub const NODE_CLASS_HASH: &str = "karpenter.k8s.aws/ec2nodeclass-hash";
pub const NODE_CLASS_HASH_VERSION: &str = "karpenter.k8s.aws/ec2nodeclass-hash-version";
pub const TERMINATION_TIMESTAMP: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
pub const PRICE_OVERLAY_APPLIED: &str = "karpenter.sh/price-overlay-applied";
pub const CAPACITY_OVERLAY_APPLIED: &str = "karpenter.sh/capacity-overlay-applied";
pub const INSTANCE_PROFILE_NAME: &str = "karpenter.k8s.aws/instance-profile-name";
pub const TAGGED: &str = "karpenter.k8s.aws/tagged";
pub const CLUSTER_NAME_TAGGED: &str = "compatibility.karpenter.k8s.aws/cluster-name-tagged";

pub const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";
pub const UNREGISTERED_TAINT: &str = "karpenter.sh/unregistered";
pub const TERMINATION_FINALIZER: &str = "karpenter.sh/termination";
pub const NODE_CLASS_FINALIZER: &str = "karpenter.k8s.aws/termination";

const KARPENTER_AWS: &str = "karpenter.k8s.aws/";
const AUTO_MODE: &str = "eks.amazonaws.com/";

/// The keys that Auto Mode has too, under its own domain.
const SHARED_WITH_AUTO_MODE: [&str; 20] = [
    INSTANCE_CATEGORY,
    INSTANCE_FAMILY,
    INSTANCE_GENERATION,
    INSTANCE_SIZE,
    INSTANCE_CPU,
    INSTANCE_CPU_MANUFACTURER,
    INSTANCE_CLOCK,
    INSTANCE_MEMORY,
    INSTANCE_HYPERVISOR,
    INSTANCE_ENCRYPTION,
    INSTANCE_LOCAL_NVME,
    INSTANCE_EBS_BANDWIDTH,
    INSTANCE_NETWORK_BANDWIDTH,
    GPU_NAME,
    GPU_MANUFACTURER,
    GPU_COUNT,
    GPU_MEMORY,
    RESERVATION_ID,
    RESERVATION_TYPE,
    RESERVATION_INTERRUPTIBLE,
];
const KARPENTER_ONLY: [&str; 5] =
    [INSTANCE_FLEX, ACCELERATOR_NAME, ACCELERATOR_MANUFACTURER, ACCELERATOR_COUNT, PLACEMENT_GROUP_ID];

/// The key that `key` is an alias of, or else `key`.
pub fn canonicalize_key(key: &str) -> &str {
    match key {
        "failure-domain.beta.kubernetes.io/zone" | "topology.ebs.csi.aws.com/zone" => ZONE,
        "failure-domain.beta.kubernetes.io/region" => REGION,
        "beta.kubernetes.io/arch" => ARCH,
        "beta.kubernetes.io/os" => OS,
        "beta.kubernetes.io/instance-type" => INSTANCE_TYPE,
        _ => key
            .strip_prefix(AUTO_MODE)
            .and_then(|name| SHARED_WITH_AUTO_MODE.into_iter().find(|shared| shared[KARPENTER_AWS.len()..] == *name))
            .unwrap_or(key),
    }
}

/// Returns Auto Mode's equivalent of the canonical `key`.
pub fn to_auto_mode_key(key: &str) -> Option<String> {
    SHARED_WITH_AUTO_MODE.contains(&key).then(|| key.replacen(KARPENTER_AWS, AUTO_MODE, 1))
}

/// Whether a node's value for this key follows from its offering and class, so that no pool has to declare it.
/// Tenancy and partition are not such keys: a pool chooses them, as it chooses a custom label.
pub fn is_well_known(key: &str) -> bool {
    let key = canonicalize_key(key);
    [ZONE, ZONE_ID, REGION, INSTANCE_TYPE, ARCH, OS, WINDOWS_BUILD, CAPACITY_TYPE, NODE_POOL].contains(&key)
        || SHARED_WITH_AUTO_MODE.contains(&key)
        || KARPENTER_ONLY.contains(&key)
}

/// The keys under `karpenter.k8s.aws` that a manifest may use.
pub(super) fn list_allowed_aws_keys() -> impl Iterator<Item = &'static str> {
    SHARED_WITH_AUTO_MODE.into_iter().chain(KARPENTER_ONLY).chain([TENANCY, PLACEMENT_PARTITION, EC2_NODE_CLASS])
}

/// Whether the key lies in `domain` or one of its subdomains.
pub fn is_in_domain(key: &str, domain: &str) -> bool {
    let rest = key.split_once('/').and_then(|(prefix, _)| prefix.strip_suffix(domain));
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_convert_to_and_from_the_canonical_key() {
        assert_eq!(canonicalize_key("eks.amazonaws.com/instance-cpu"), INSTANCE_CPU);
        assert_eq!(to_auto_mode_key(INSTANCE_CPU).as_deref(), Some("eks.amazonaws.com/instance-cpu"));
        assert_eq!(canonicalize_key("eks.amazonaws.com/nodegroup"), "eks.amazonaws.com/nodegroup");
        assert!(is_well_known("beta.kubernetes.io/arch") && !is_well_known("team"));
    }

    #[test]
    fn a_domain_covers_its_subdomains_only() {
        assert!(is_in_domain("node.kubernetes.io/x", "kubernetes.io") && is_in_domain("k8s.io/x", "k8s.io"));
        assert!(!is_in_domain("x-k8s.io/x", "k8s.io") && !is_in_domain("k8s.io", "k8s.io"));
    }
}

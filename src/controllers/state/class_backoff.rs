//! Classifies a class's launch failures, with messages that name the fix, and tracks its launch backoff.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;

use super::backoff::compute_backoff;
use crate::api::conditions::INITIALIZED;
use crate::api::{HasConditions, NodeClaim, NodeClassRef};
use crate::aws::Error;
use crate::catalog::NodeClass;

const MAX_BACKOFF: Duration = Duration::from_secs(600);

/// A condition's reason and message.
#[derive(Clone, Debug, PartialEq)]
pub struct FailureCause {
    pub reason: &'static str,
    pub message: String,
}

impl FailureCause {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }

    /// Describes a launch that EC2 rejected with `error`.
    pub fn from_launch_error(error: &Error) -> Self {
        let mentions = |text| error.message.contains(text);
        let (reason, fix) = match error.code.as_str() {
            "VcpuLimitExceeded" | "InstanceLimitExceeded" => {
                ("VCPULimitExceeded", "Raise the account's on-demand vCPU quota in Service Quotas")
            }
            "MaxSpotInstanceCountExceeded" => {
                ("SpotQuotaExceeded", "Raise the account's spot vCPU quota in Service Quotas")
            }
            "MaxFleetCountExceeded" => ("FleetQuotaExceeded", "Raise the account's quota of EC2 fleets"),
            "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => (
                "SpotSLRCreationFailed",
                "The account lacks the spot role: run `aws iam create-service-linked-role --aws-service-name \
                 spot.amazonaws.com`",
            ),
            "InsufficientFreeAddressesInSubnet" => {
                ("InsufficientFreeAddressesInSubnet", "Select further subnets in the node class, or free addresses")
            }
            "PendingVerification" => ("AccountPendingVerification", "AWS has yet to verify the account"),
            "AuthFailure" if mentions("image") => ("AMIAuthorizationFailure", "Share the image with this account"),
            code if code.starts_with("InvalidAMIID") => ("InvalidAMIID", "Check amiSelectorTerms"),
            code if code.starts_with("InvalidLaunchTemplate") => ("LaunchTemplateNotFound", "It will be made again"),
            _ if mentions("Invalid IAM Instance Profile") => {
                ("InstanceProfileNameInvalid", "A new profile takes seconds to appear; else check instanceProfile")
            }
            _ if mentions("different networks") => {
                ("SecurityGroupSubnetVPCMismatch", "Select subnets and security groups of one VPC")
            }
            _ if error.is_access_denied() => {
                ("Unauthorized", "Give the controller's role the policy in cloudformation.yaml")
            }
            _ if error.is_throttling() => ("RequestLimitExceeded", "It will be tried again"),
            _ if error.is_transient() => ("InternalError", "It will be tried again"),
            _ => ("LaunchFailed", "EC2 refused the launch"),
        };
        Self::new(reason, format!("{fix} ({error})"))
    }

    /// Describes an instance that terminated with `code` before it registered. Returns `None` unless `class` is the
    /// likely cause.
    pub fn from_early_termination(code: &str, class: &NodeClass) -> Option<Self> {
        let disks = class.spec.block_device_mappings.iter().flatten();
        let mut keys: Vec<_> = disks.filter_map(|disk| disk.ebs.as_ref()?.kms_key_id.as_deref()).collect();
        keys.dedup();
        let key = match keys[..] {
            [] => "the key of the image, or of the account's default EBS encryption".into(),
            _ => format!("the key {}", keys.join(" and ")),
        };
        let (reason, fix) = match code {
            "Client.InvalidKMSKey.InvalidState" | "Client.InternalError" => (
                "KMSKeyUnusable",
                format!(
                    "Most likely {key} is disabled, or its policy leaves out the controller's role. That role, and \
                     not the node's, needs kms:CreateGrant, kms:Decrypt, kms:DescribeKey, \
                     kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt*"
                ),
            ),
            "Client.VolumeLimitExceeded" => ("VolumeQuotaExceeded", "Raise the account's EBS storage quota".into()),
            "Client.InvalidSnapshot.NotFound" => ("SnapshotNotFound", "Check snapshotID".into()),
            _ => return None,
        };
        Some(Self::new(reason, format!("Instances end as soon as they are launched ({code}). {fix}")))
    }

    pub fn from_registration_timeout(class: &NodeClass) -> Self {
        let role =
            class.spec.role.as_ref().map_or("the instance profile's role".into(), |role| format!("the role {role}"));
        let entry = if class.family.is_windows() { "EC2_WINDOWS" } else { "EC2_LINUX" };
        let message = format!(
            "Instances run but do not join. Most likely {role} has no access entry of the type {entry}. Else check \
             that the subnets and security groups reach the API server, and the instance's console output"
        );
        Self::new("NodesNotJoining", message)
    }

    pub fn from_initialization_timeout(claim: &NodeClaim) -> Self {
        let condition = claim.get_condition(INITIALIZED);
        let fix = match condition.map_or("", |condition| condition.reason.as_str()) {
            "StartupTaintsExist" | "KnownEphemeralTaintsExist" => "the agent that is to remove the taint",
            "ResourceNotRegistered" => "the device plugin, and the image's drivers",
            _ => "the CNI's pods and the kubelet's log",
        };
        let detail = condition.map_or("the node is not Ready", |condition| condition.message.as_str());
        let pool = claim.get_pool_name().unwrap_or_default();
        Self::new(
            "NodesNotInitializing",
            format!("A node of {pool} joined but does not initialize: {detail}. Check {fix}"),
        )
    }
}

/// Launch failures and backoff by node class. Not persisted: after a restart, the next launch detects the failure
/// again.
#[derive(Default)]
pub struct LaunchBackoff(HashMap<NodeClassRef, BackoffEntry>);

#[derive(Default)]
struct BackoffEntry {
    /// The class's generation. An edit may fix the failure, so it resets the entry.
    generation: Option<i64>,
    last_success: Option<Timestamp>,
    last_failure: Option<Timestamp>,
    cause: Option<FailureCause>,
    backoff_count: u32,
    backoff_until: Timestamp,
}

impl LaunchBackoff {
    fn get_entry(&self, class: &NodeClass) -> Option<&BackoffEntry> {
        self.0.get(&class.to_reference()).filter(|class_entry| class_entry.generation == class.metadata.generation)
    }

    fn get_or_insert_entry(&mut self, class: &NodeClass) -> &mut BackoffEntry {
        if self.get_entry(class).is_none() {
            self.0.insert(
                class.to_reference(),
                BackoffEntry { generation: class.metadata.generation, ..BackoffEntry::default() },
            );
        }
        self.0.entry(class.to_reference()).or_default()
    }

    pub fn get_cause(&self, class: &NodeClass) -> Option<&FailureCause> {
        self.get_entry(class)?.cause.as_ref()
    }

    /// Returns when the launch backoff of `class` ends, or `None` if it is not backed off at `now`.
    pub fn get_backoff_end(&self, class: &NodeClass, now: Timestamp) -> Option<Timestamp> {
        Some(self.get_entry(class)?.backoff_until).filter(|until| *until > now)
    }

    /// Records the failure of a claim that was `created` then, and starts a backoff if `initial_backoff` is set. Returns
    /// false, and records nothing, if a node of `class` has initialized since.
    pub fn record_failure(
        &mut self,
        class: &NodeClass,
        cause: &FailureCause,
        created: Option<Timestamp>,
        initial_backoff: Option<Duration>,
        now: Timestamp,
    ) -> bool {
        let entry = self.get_or_insert_entry(class);
        if entry.last_success > created {
            return false;
        }
        (entry.cause, entry.last_failure) = (Some(cause.clone()), Some(now));
        if let Some(initial) = initial_backoff.filter(|_| entry.backoff_until <= now) {
            entry.backoff_until = now + compute_backoff(initial, entry.backoff_count, MAX_BACKOFF);
            entry.backoff_count += 1;
        }
        true
    }

    /// Clears the failures of `class` from before `initialized_at`. Returns whether there was one.
    pub fn record_success(&mut self, class: &NodeClass, initialized_at: Timestamp, now: Timestamp) -> bool {
        let entry = self.get_or_insert_entry(class);
        // A condition's time is rounded down to the second.
        let success = Some(initialized_at + Duration::from_secs(1));
        if success <= entry.last_success.max(entry.last_failure) {
            return false;
        }
        let new_entry = BackoffEntry {
            generation: entry.generation,
            last_success: success.min(Some(now)),
            ..BackoffEntry::default()
        };
        std::mem::replace(entry, new_entry).cause.is_some()
    }

    pub fn remove_class(&mut self, class: &NodeClassRef) {
        self.0.remove(class);
    }
}

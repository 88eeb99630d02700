//! Status conditions, written as Karpenter writes them.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;

use super::Condition;

pub const READY: &str = "Ready";
pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";

pub const NODE_CLASS_READY: &str = "NodeClassReady";
pub const NODE_REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";

/// False while a pool's requirements leave no instance type. The message names the requirement.
pub const TYPES_AVAILABLE: &str = "InstanceTypesAvailable";
/// False while one of a pool's budgets cannot be read.
pub const BUDGETS_READABLE: &str = "BudgetsReadable";

pub const LAUNCHED: &str = "Launched";
pub const REGISTERED: &str = "Registered";
pub const INITIALIZED: &str = "Initialized";
pub const CONSOLIDATABLE: &str = "Consolidatable";
pub const DRIFTED: &str = "Drifted";
pub const DISRUPTION_REASON: &str = "DisruptionReason";
pub const DRAINED: &str = "Drained";
pub const VOLUMES_DETACHED: &str = "VolumesDetached";
pub const INSTANCE_TERMINATING: &str = "InstanceTerminating";
pub const CONSISTENT_STATE_FOUND: &str = "ConsistentStateFound";

pub const SUBNETS_READY: &str = "SubnetsReady";
pub const SECURITY_GROUPS_READY: &str = "SecurityGroupsReady";
pub const AMIS_READY: &str = "AMIsReady";
pub const PLACEMENT_GROUP_READY: &str = "PlacementGroupReady";
pub const INSTANCE_PROFILE_READY: &str = "InstanceProfileReady";
pub const CAPACITY_RESERVATIONS_READY: &str = "CapacityReservationsReady";
/// False while the object sets a field that has no effect. The message names the field.
pub const FIELDS_HONOURED: &str = "FieldsHonoured";
/// False while a class's instances fail to start or to join. The message gives the likely cause.
pub const LAUNCHES_HEALTHY: &str = "LaunchesHealthy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

impl ConditionStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

/// An object with status conditions. The setters keep `Ready` up to date, and return whether anything changed.
pub trait HasConditions: Resource + Sized {
    /// The conditions that `Ready` aggregates. If empty, the object has no `Ready` condition.
    const READY_DEPENDENCIES: &[&str];

    fn conditions(&self) -> &[Condition];

    fn conditions_mut(&mut self) -> &mut Vec<Condition>;

    fn get_condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.type_ == kind)
    }

    fn is_true(&self, kind: &str) -> bool {
        self.get_condition(kind).is_some_and(|condition| condition.status == "True")
    }

    fn is_false(&self, kind: &str) -> bool {
        self.get_condition(kind).is_some_and(|condition| condition.status == "False")
    }

    /// When the condition became true, if it is.
    fn get_true_since(&self, kind: &str) -> Option<Timestamp> {
        self.get_condition(kind).filter(|found| found.status == "True").map(|found| found.last_transition_time.0)
    }

    fn set_true(&mut self, kind: &str, now: Timestamp) -> bool {
        self.set_condition(kind, ConditionStatus::True, kind, "", now)
    }

    fn set_condition(
        &mut self,
        kind: &str,
        status: ConditionStatus,
        reason: &str,
        message: &str,
        now: Timestamp,
    ) -> bool {
        upsert_condition(self, kind, status, reason, message, now)
            | (kind != READY && update_ready_condition(self, now))
    }

    fn remove_condition(&mut self, kind: &str) -> bool {
        let present = self.get_condition(kind).is_some();
        if present {
            self.conditions_mut().retain(|condition| condition.type_ != kind);
        }
        present
    }
}

fn upsert_condition(
    object: &mut impl HasConditions,
    kind: &str,
    status: ConditionStatus,
    reason: &str,
    message: &str,
    now: Timestamp,
) -> bool {
    let mut new_condition = Condition {
        type_: kind.into(),
        status: status.as_str().into(),
        reason: reason.into(),
        message: message.into(),
        last_transition_time: Time(now),
        observed_generation: object.meta().generation,
    };
    let conditions = object.conditions_mut();
    let Some(old) = conditions.iter_mut().find(|condition| condition.type_ == kind) else {
        conditions.push(new_condition);
        return true;
    };
    if old.status == new_condition.status {
        new_condition.last_transition_time = old.last_transition_time.clone();
    }
    std::mem::replace(old, new_condition) != *old
}

fn update_ready_condition<K: HasConditions>(object: &mut K, now: Timestamp) -> bool {
    if K::READY_DEPENDENCIES.is_empty() {
        return false;
    }
    let mut changed = false;
    let mut unmet = Vec::new();
    for kind in K::READY_DEPENDENCIES {
        if object.get_condition(kind).is_none() {
            changed |= upsert_condition(
                object,
                kind,
                ConditionStatus::Unknown,
                "AwaitingReconciliation",
                "not yet checked",
                now,
            );
        }
        if !object.is_true(kind) {
            unmet.push(format!("{kind}={}", if object.is_false(kind) { "False" } else { "Unknown" }));
        }
    }
    let (status, reason) = if K::READY_DEPENDENCIES.iter().any(|kind| object.is_false(kind)) {
        (ConditionStatus::False, "UnhealthyDependents")
    } else if unmet.is_empty() {
        (ConditionStatus::True, READY)
    } else {
        (ConditionStatus::Unknown, "ReconcilingDependents")
    };
    changed | upsert_condition(object, READY, status, reason, &unmet.join(", "), now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::NodeClaim;

    #[test]
    fn ready_aggregates_its_dependencies_and_only_a_status_change_updates_the_transition_time() {
        let [early, late] = [1, 2].map(|second| Timestamp::from_second(second).unwrap());
        let mut claim = NodeClaim::new("a", Default::default());
        assert!(claim.set_true(LAUNCHED, early));
        assert!(!claim.set_true(LAUNCHED, late));
        assert_eq!(claim.get_condition(READY).unwrap().message, "Registered=Unknown, Initialized=Unknown");
        claim.set_condition(REGISTERED, ConditionStatus::False, "MultipleNodesFound", "", late);
        assert!(claim.is_false(READY));
        claim.set_true(REGISTERED, late);
        claim.set_true(INITIALIZED, late);
        assert_eq!((claim.get_true_since(LAUNCHED), claim.get_true_since(READY)), (Some(early), Some(late)));
    }
}

//! What a class's selectors found in AWS.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{Condition, Operator, Requirement, conditions, schema};

/// What the selectors found. Launches and drift go by these lists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeClassStatus {
    /// Those with the most free addresses come first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<Subnet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<SecurityGroup>,
    /// The newest come first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub amis: Vec<Image>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub capacity_reservations: Vec<CapacityReservation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_profile: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::constrain_conditions)]
    pub conditions: Vec<Condition>,
}

impl NodeClassStatus {
    pub const READY_DEPENDENCIES: &[&str] = &[
        conditions::SUBNETS_READY,
        conditions::SECURITY_GROUPS_READY,
        conditions::AMIS_READY,
        conditions::PLACEMENT_GROUP_READY,
        conditions::INSTANCE_PROFILE_READY,
        conditions::CAPACITY_RESERVATIONS_READY,
        conditions::VALIDATION_SUCCEEDED,
    ];
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    #[serde(rename = "zoneID", default, skip_serializing_if = "String::is_empty")]
    pub zone_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct SecurityGroup {
    pub id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    pub id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deprecated: bool,
    /// The instance types that the image suits.
    #[schemars(with = "Vec<PlainRequirement>")]
    pub requirements: Vec<Requirement>,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used: a requirement without the rules for users' input")]
struct PlainRequirement {
    key: String,
    operator: Operator,
    values: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityReservation {
    pub id: String,
    pub availability_zone: String,
    pub instance_type: String,
    #[serde(rename = "ownerID")]
    pub owner_id: String,
    pub instance_match_criteria: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub end_time: Option<Time>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interruptible: bool,
    #[serde(default)]
    pub reservation_type: ReservationType,
    #[serde(default)]
    pub state: ReservationState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReservationType {
    #[default]
    Default,
    CapacityBlock,
}

/// A capacity block is expiring for its last 40 minutes, in which its nodes are drained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReservationState {
    #[default]
    Active,
    Expiring,
}

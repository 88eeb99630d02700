//! The selector terms of a node class. Terms are ORed; the fields of one term are ANDed.

use schemars::transform::Transform;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use crate::api::Labels;
use crate::api::schema::Rule;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SubnetTerm {
    #[schemars(regex(pattern = "subnet-[0-9a-z]+"))]
    pub id: Option<String>,
    #[schemars(transform = constrain_tags)]
    pub tags: Option<Labels>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecurityGroupTerm {
    #[schemars(regex(pattern = "sg-[0-9a-z]+"))]
    pub id: Option<String>,
    /// The group's name, which is not its Name tag.
    pub name: Option<String>,
    #[schemars(transform = constrain_tags)]
    pub tags: Option<Labels>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageTerm {
    /// An EKS-optimized image, as family@version: al2023@latest, bottlerocket@v1.40.0.
    #[schemars(
        length(max = 30),
        transform = Rule(
            "self.matches('^(al2|al2023|bottlerocket|windows2019|windows2022|windows2025)@.+$')",
            "an alias is family@version, with the family al2, al2023, bottlerocket, windows2019, windows2022 or windows2025"
        ),
        transform = Rule(
            "!self.startsWith('windows') || self.endsWith('@latest')",
            "a Windows alias takes only the version latest"
        )
    )]
    pub alias: Option<String>,
    #[schemars(regex(pattern = "ami-[0-9a-z]+"))]
    pub id: Option<String>,
    /// The image's name. Without an owner, the account's own images and Amazon's are searched.
    pub name: Option<String>,
    /// An account id, self, amazon or aws-marketplace.
    pub owner: Option<String>,
    #[schemars(transform = constrain_tags)]
    pub tags: Option<Labels>,
    /// The name or ARN of a parameter that holds an image id.
    pub ssm_parameter: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationTerm {
    #[schemars(regex(pattern = "^cr-[0-9a-z]+$"))]
    pub id: Option<String>,
    #[schemars(transform = constrain_tags)]
    pub tags: Option<Labels>,
    /// The account that owns the reservation.
    #[serde(rename = "ownerID")]
    #[schemars(regex(pattern = "^[0-9]{12}$"))]
    pub owner_id: Option<String>,
    #[schemars(extend("enum" = ["open", "targeted"]))]
    pub instance_match_criteria: Option<String>,
}

/// An existing placement group that the nodes join.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = Rule("has(self.name) != has(self.id)", "set exactly one of name and id"))]
pub struct PlacementGroupSelector {
    #[schemars(length(min = 1))]
    pub name: Option<String>,
    #[schemars(regex(pattern = "^pg-[0-9a-z]+$"))]
    pub id: Option<String>,
}

pub(in crate::api) fn constrain_tags(schema: &mut Schema) {
    schema.insert("description".into(), "Tags that must all match. The value * stands for any value.".into());
    schema.insert("maxProperties".into(), 20.into());
    Rule("self.all(key, key != '' && self[key] != '')", "a tag needs a key and a value").transform(schema);
}

/// Each term needs one of `fields`.
fn constrain_terms(schema: &mut Schema, fields: &[&str]) {
    schema.insert("maxItems".into(), 30.into());
    let message = format!("each term needs one of {}", fields.join(", "));
    Rule(&format!("self.all(t, {})", format_has_any(fields)), &message).transform(schema);
}

fn format_has_any(fields: &[&str]) -> String {
    fields.iter().map(|field| format!("has(t.{field})")).collect::<Vec<_>>().join(" || ")
}

/// Forbids combining `field` with `others`. If `quantifier` is `all`, the list is rejected only if every term combines
/// them: Karpenter accepts the other lists, so they must stay valid.
fn forbid_combination(schema: &mut Schema, quantifier: &str, field: &str, others: &[&str]) {
    let rule = format!("!self.{quantifier}(t, has(t.{field}) && ({}))", format_has_any(others));
    Rule(&rule, &format!("a term with {field} cannot have {}", others.join(" or "))).transform(schema);
}

pub(in crate::api) fn constrain_subnet_terms(schema: &mut Schema) {
    schema.insert("minItems".into(), 1.into());
    constrain_terms(schema, &["id", "tags"]);
    forbid_combination(schema, "all", "id", &["tags"]);
}

pub(in crate::api) fn constrain_security_group_terms(schema: &mut Schema) {
    schema.insert("minItems".into(), 1.into());
    constrain_terms(schema, &["id", "name", "tags"]);
    forbid_combination(schema, "all", "id", &["name", "tags"]);
    forbid_combination(schema, "all", "name", &["id", "tags"]);
}

pub(super) fn constrain_image_terms(schema: &mut Schema) {
    schema.insert("minItems".into(), 1.into());
    constrain_terms(schema, &["alias", "id", "name", "tags", "ssmParameter"]);
    forbid_combination(schema, "exists", "id", &["alias", "name", "owner", "tags"]);
    forbid_combination(schema, "exists", "alias", &["id", "name", "owner", "tags"]);
    Rule("self.size() == 1 || !self.exists(t, has(t.alias))", "an alias must be the only term").transform(schema);
}

pub(super) fn constrain_reservation_terms(schema: &mut Schema) {
    constrain_terms(schema, &["id", "tags", "instanceMatchCriteria"]);
    forbid_combination(schema, "all", "id", &["tags", "ownerID", "instanceMatchCriteria"]);
}

//! The controller's IAM policy, read from the CloudFormation template that users deploy.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::CloudState;
use super::wire::{ApiError, ApiResult, Request, build_error, to_strings};
use crate::sandbox::CLUSTER;
use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::{ACCOUNT, NODE_ROLE, Tags, matches_any, matches_pattern};

const TEMPLATE: &str = include_str!("../../../charts/cloudformation.yaml");

pub struct Policy(Value);

/// One action on one resource, with the values that a policy's conditions can test.
pub struct AccessRequest {
    action: String,
    resource: String,
    context: BTreeMap<String, Vec<String>>,
}

impl AccessRequest {
    pub fn new(action: impl Into<String>, resource: impl Into<String>) -> Self {
        Self { action: action.into(), resource: resource.into(), context: BTreeMap::new() }
    }

    /// Builds an access request for the action of `request` on `resource`.
    pub fn from_request(request: &Request, resource: impl Into<String>) -> Self {
        Self::new(format!("{}:{}", request.service, request.action), resource)
            .with_context("aws:RequestedRegion", &request.region)
    }

    pub fn with_context(mut self, key: &str, value: &str) -> Self {
        self.context.entry(key.into()).or_default().push(value.into());
        self
    }

    pub fn with_resource_tags(self, tags: &Tags) -> Self {
        tags.iter().fold(self, |access, (key, value)| access.with_context(&format!("aws:ResourceTag/{key}"), value))
    }

    pub fn with_request_tags(self, tags: &Tags) -> Self {
        let add = |access: Self, (key, value): (&String, &String)| {
            access.with_context(&format!("aws:RequestTag/{key}"), value).with_context("aws:TagKeys", key)
        };
        tags.iter().fold(self, add)
    }
}

pub fn read_template() -> Result<Value> {
    serde_saphyr::from_str(TEMPLATE).context("reading the CloudFormation template")
}

/// Returns the name and the properties of each resource of one type in `template`.
pub fn list_resources<'a>(
    template: &'a Value,
    resource_type: &'a str,
) -> impl Iterator<Item = (&'a String, &'a Value)> {
    let resources = iter_fields(&template["Resources"]).filter(move |(_, resource)| resource["Type"] == resource_type);
    resources.map(|(name, resource)| (name, &resource["Properties"]))
}

impl Policy {
    pub fn from_template(region: &str) -> Result<Self> {
        let template = read_template()?;
        let policies = list_resources(&template, "AWS::IAM::ManagedPolicy")
            .map(|(_, policy)| &policy["PolicyDocument"]["Fn::Sub"]);
        // Fn::Sub takes a text, or a list of a text and its variables.
        let documents = Vec::from_iter(policies.map(|sub| sub.as_str().unwrap_or(as_str(&sub[0]))));
        let values = [
            ("AWS::Partition", "aws"),
            ("ControllerRole.Arn", &format_role_arn(&format!("DovetailController-{CLUSTER}"))),
            ("AWS::Region", region),
            ("AWS::AccountId", ACCOUNT),
            ("ClusterName", CLUSTER),
            ("NodeRoles", &format_role_arn(NODE_ROLE)),
            ("Queue.Arn", &format_queue_arn(region)),
        ];
        let substituted = values.iter().fold(format!("[{}]", documents.join(",")), |json, (name, value)| {
            json.replace(&format!("${{{name}}}"), value)
        });
        Ok(Self(serde_json::from_str(&substituted).context("reading the controller's policy")?))
    }

    fn allows(&self, access: &AccessRequest) -> bool {
        let is_match = |patterns: &Value, name: &str| {
            to_string_list(patterns).iter().any(|pattern| matches_pattern(pattern, name))
        };
        let applicable =
            as_array(&self.0).iter().flat_map(|document| as_array(&document["Statement"])).filter(|statement| {
                is_match(&statement["Action"], &access.action)
                    && is_match(&statement["Resource"], &access.resource)
                    && iter_fields(&statement["Condition"]).all(|(operator, tests)| {
                        iter_fields(tests).all(|(key, expected)| evaluate_condition(operator, key, expected, access))
                    })
            });
        applicable.map(|statement| statement["Effect"] == "Allow").reduce(|a, b| a && b).unwrap_or(false)
    }
}

fn evaluate_condition(operator: &str, key: &str, expected: &Value, access: &AccessRequest) -> bool {
    let expected = to_string_list(expected);
    let actual = access.context.get(key).map_or(&[][..], Vec::as_slice);
    let equal = |value: &String| expected.contains(&value.as_str());
    match operator {
        "StringEquals" => actual.iter().any(equal),
        "StringEqualsIfExists" | "ForAllValues:StringEquals" => actual.iter().all(equal),
        "StringLike" => actual.iter().any(|value| expected.iter().any(|pattern| matches_pattern(pattern, value))),
        _ => false,
    }
}

fn iter_fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn to_string_list(value: &Value) -> Vec<&str> {
    value.as_str().map_or_else(|| to_strings(value), |string| vec![string])
}

pub fn format_role_arn(role: &str) -> String {
    format!("arn:aws:iam::{ACCOUNT}:role/{role}")
}

pub fn format_queue_arn(region: &str) -> String {
    format!("arn:aws:sqs:{region}:{ACCOUNT}:{CLUSTER}")
}

impl CloudState {
    pub(super) fn authorize(&self, access: AccessRequest) -> Result<(), ApiError> {
        let AccessRequest { action, resource, .. } = &access;
        let granted = matches_any(&self.world.granted_actions, action) || self.policy.allows(&access);
        if granted && !matches_any(&self.world.denied_actions, action) {
            return Ok(());
        }
        let code = match action.split(':').next() {
            Some("ec2") => "UnauthorizedOperation",
            Some("autoscaling" | "iam") => "AccessDenied",
            _ => "AccessDeniedException",
        };
        let user = format!("arn:aws:sts::{ACCOUNT}:assumed-role/DovetailController-{CLUSTER}/dovetail");
        let reason = "because no identity-based policy allows";
        build_error(
            code,
            format!(
                "User: {user} is not authorized to perform: {action} on resource: {resource} {reason} the {action} action"
            ),
        )
    }

    /// Evaluates one action on one resource, with the context that the request gives.
    pub(super) fn simulate_principal_policy(&self, request: &Request) -> ApiResult {
        let input = &request.input;
        self.authorize(AccessRequest::from_request(request, as_str(&input["PolicySourceArn"])))?;
        let (action, resource) = (as_str(&input["ActionNames"][0]), input["ResourceArns"][0].as_str().unwrap_or("*"));
        let add_entry = |access: AccessRequest, entry: &Value| {
            let values = to_strings(&entry["ContextKeyValues"]).into_iter();
            values.fold(access, |access, value| access.with_context(as_str(&entry["ContextKeyName"]), value))
        };
        let access = as_array(&input["ContextEntries"]).iter().fold(AccessRequest::new(action, resource), add_entry);
        let decision = if self.authorize(access).is_ok() { "allowed" } else { "implicitDeny" };
        let result = json!({"EvalActionName": action, "EvalResourceName": resource, "EvalDecision": decision});
        Ok(json!({"EvaluationResults": [result], "IsTruncated": false}))
    }

    /// Creating an EC2 resource with tags also requires `ec2:CreateTags`.
    pub(super) fn authorize_creation(
        &self,
        request: &Request,
        resource_type: &str,
        tags: &Tags,
    ) -> Result<(), ApiError> {
        let arn = self.format_ec2_arn(resource_type, "*");
        self.authorize(AccessRequest::from_request(request, &arn).with_request_tags(tags))?;
        self.authorize(
            AccessRequest::new("ec2:CreateTags", arn)
                .with_request_tags(tags)
                .with_context("ec2:CreateAction", &request.action),
        )
    }

    /// Authorizes `iam:PassRole`. Every role in `World::roles` is evaluated as `NODE_ROLE`, as if the operator had
    /// granted it.
    pub(super) fn authorize_pass_role(&self, role: &str) -> Result<(), ApiError> {
        let effective_role = if self.world.roles.contains_key(role) { NODE_ROLE } else { role };
        self.authorize(
            AccessRequest::new("iam:PassRole", format_role_arn(effective_role))
                .with_context("iam:PassedToService", "ec2.amazonaws.com"),
        )
    }

    pub(super) fn format_ec2_arn(&self, resource_type: &str, id: &str) -> String {
        format!("arn:aws:ec2:{}:{ACCOUNT}:{resource_type}/{id}", self.region.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::world::build_tags;

    #[test]
    fn the_template_lets_the_controller_modify_only_its_own_instances() {
        let policy = Policy::from_template("us-east-1").unwrap();
        let instance = |action| AccessRequest::new(action, "arn:aws:ec2:us-east-1:123456789012:instance/i-1");
        let own_tags = build_tags([("kubernetes.io/cluster/sandbox", "owned"), ("karpenter.sh/nodepool", "")]);
        let other_tags = build_tags([("kubernetes.io/cluster/other", "owned"), ("karpenter.sh/nodepool", "default")]);

        assert!(policy.allows(&instance("ec2:TerminateInstances").with_resource_tags(&own_tags)));
        assert!(!policy.allows(&instance("ec2:TerminateInstances").with_resource_tags(&other_tags)));
        assert!(policy.allows(
            &instance("ec2:CreateTags").with_resource_tags(&own_tags).with_request_tags(&build_tags([("Name", "a")]))
        ));
        assert!(!policy.allows(
            &instance("ec2:CreateTags").with_resource_tags(&own_tags).with_request_tags(&build_tags([("team", "a")]))
        ));
        assert!(!policy.allows(&instance("ec2:StopInstances").with_resource_tags(&own_tags)));
    }
}

//! IAM's instance profiles.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::CloudState;
use super::policy::{AccessRequest, format_role_arn};
use super::wire::{ApiError, ApiResult, Request, build_error, parse_tags, validate_tags};
use crate::sandbox::rest::as_str;
use crate::sandbox::world::{ACCOUNT, NODE_ROLE, Tags};

#[derive(Default, Serialize)]
pub struct InstanceProfile {
    pub path: String,
    pub role: Option<String>,
    pub tags: Tags,
    pub created: Timestamp,
}

/// Returns one pre-existing instance profile, for node classes that name a profile.
pub fn build_initial_profiles() -> BTreeMap<String, InstanceProfile> {
    let profile = InstanceProfile { path: "/".into(), role: Some(NODE_ROLE.into()), ..InstanceProfile::default() };
    [("KarpenterNodeInstanceProfile-sandbox".into(), profile)].into()
}

impl InstanceProfile {
    pub fn format_arn(&self, name: &str) -> String {
        format!("arn:aws:iam::{ACCOUNT}:instance-profile{}{name}", self.path)
    }

    /// Omits the tags, as ListInstanceProfiles does.
    fn to_json(&self, name: &str) -> Value {
        let roles = self.role.as_deref().map(format_role);
        json!({"InstanceProfileName": name, "InstanceProfileId": "AIPASANDBOX", "Path": self.path,
            "Arn": self.format_arn(name), "CreateDate": self.created, "Roles": Value::from_iter(roles)})
    }

    fn to_json_with_tags(&self, name: &str) -> Value {
        let mut output = self.to_json(name);
        output["Tags"] = self.tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect();
        json!({"InstanceProfile": output})
    }
}

fn format_role(name: &str) -> Value {
    json!({"RoleName": name, "RoleId": "AROASANDBOX", "Path": "/", "Arn": format_role_arn(name),
        "CreateDate": Timestamp::UNIX_EPOCH})
}

impl CloudState {
    pub(super) fn handle_iam_call(&mut self, request: &Request) -> ApiResult {
        let (name, role) = (as_str(&request.input["InstanceProfileName"]), as_str(&request.input["RoleName"]));
        match request.action.as_str() {
            "CreateInstanceProfile" => return self.create_instance_profile(request, name),
            "ListInstanceProfiles" => return self.list_instance_profiles(request),
            "GetRole" => return self.get_role(request, role),
            "SimulatePrincipalPolicy" => return self.simulate_principal_policy(request),
            "GetInstanceProfile" => return Ok(self.get_authorized_profile(request, name)?.to_json_with_tags(name)),
            "TagInstanceProfile" => {
                self.get_authorized_profile(request, name)?.tags.extend(parse_tags(&request.input["Tags"]))
            }
            "AddRoleToInstanceProfile" => {
                self.authorize_pass_role(role)?;
                let profile = self.get_authorized_profile(request, name)?;
                if profile.role.is_some() {
                    return build_error(
                        "LimitExceeded",
                        "Cannot exceed quota for InstanceSessionsPerInstanceProfile: 1",
                    );
                }
                profile.role = Some(role.into());
            }
            "RemoveRoleFromInstanceProfile" => {
                if self.get_authorized_profile(request, name)?.role.take_if(|current| current == role).is_none() {
                    return build_error("NoSuchEntity", format!("The role with name {role} cannot be found."));
                }
            }
            "DeleteInstanceProfile" => {
                if self.get_authorized_profile(request, name)?.role.is_some() {
                    return build_error(
                        "DeleteConflict",
                        "Cannot delete entity, must remove roles from instance profile first.",
                    );
                }
                self.profiles.remove(name);
            }
            _ => return self.reject_unsimulated(request),
        }
        Ok(json!({}))
    }

    fn get_role(&self, request: &Request, name: &str) -> ApiResult {
        self.authorize(AccessRequest::from_request(request, format_role_arn(name)))?;
        let exists = match name {
            "AWSServiceRoleForEC2Spot" => !self.world.spot_role_missing,
            _ => self.world.roles.contains_key(name) || name.starts_with("DovetailController-"),
        };
        match exists {
            true => Ok(json!({"Role": format_role(name)})),
            false => build_error("NoSuchEntity", format!("The role with name {name} cannot be found.")),
        }
    }

    /// The named profile, if the request may act on it.
    fn get_authorized_profile(&mut self, request: &Request, name: &str) -> Result<&mut InstanceProfile, ApiError> {
        let missing = || ApiError::new("NoSuchEntity", format!("Instance Profile {name} cannot be found."));
        let profile = self.profiles.get(name).ok_or_else(missing)?;
        let access = AccessRequest::from_request(request, profile.format_arn(name)).with_resource_tags(&profile.tags);
        self.authorize(access.with_request_tags(&parse_tags(&request.input["Tags"])))?;
        self.profiles.get_mut(name).ok_or_else(missing)
    }

    fn create_instance_profile(&mut self, request: &Request, name: &str) -> ApiResult {
        let path = request.input["Path"].as_str().unwrap_or("/").into();
        let profile =
            InstanceProfile { path, role: None, tags: parse_tags(&request.input["Tags"]), created: Timestamp::now() };
        self.authorize(
            AccessRequest::from_request(request, profile.format_arn(name)).with_request_tags(&profile.tags),
        )?;
        validate_tags(&profile.tags)?;
        if !(1..=128).contains(&name.len()) {
            return build_error("ValidationError", "An instance profile's name has 1 to 128 characters.");
        }
        if self.profiles.contains_key(name) {
            return build_error("EntityAlreadyExists", format!("Instance Profile {name} already exists."));
        }
        Ok(self.profiles.entry(name.into()).or_insert(profile).to_json_with_tags(name))
    }

    fn list_instance_profiles(&self, request: &Request) -> ApiResult {
        self.authorize(AccessRequest::from_request(request, "*"))?;
        let listed =
            self.profiles.iter().filter(|(_, profile)| profile.path.starts_with(as_str(&request.input["PathPrefix"])));
        let listed: Value = listed.map(|(name, profile)| profile.to_json(name)).collect();
        Ok(json!({"InstanceProfiles": listed, "IsTruncated": false}))
    }
}

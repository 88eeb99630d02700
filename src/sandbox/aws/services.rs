//! The services of which only a call or two is used: EKS, zonal shift, Service Quotas and STS.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::CloudState;
use super::policy::AccessRequest;
use super::wire::{ApiResult, Request, build_error};
use crate::sandbox::CLUSTER;
use crate::sandbox::rest::as_str;
use crate::sandbox::world::{ACCOUNT, VPC};

impl CloudState {
    fn format_cluster_arn(&self, name: &str) -> String {
        format!("arn:aws:eks:{}:{ACCOUNT}:cluster/{name}", self.region.name)
    }

    pub(super) fn describe_cluster(&self, request: &Request) -> ApiResult {
        let name = as_str(&request.input["name"]);
        if name != CLUSTER {
            return build_error("ResourceNotFoundException", format!("No cluster found for name: {name}."));
        }
        self.authorize(AccessRequest::from_request(request, self.format_cluster_arn(name)))?;
        let network = match self.world.ipv6 {
            true => json!({"ipFamily": "ipv6", "serviceIpv6Cidr": "fd00:100::/108"}),
            false => json!({"ipFamily": "ipv4", "serviceIpv4Cidr": "10.100.0.0/16"}),
        };
        Ok(json!({"cluster": {"name": name, "arn": self.format_cluster_arn(name), "status": "ACTIVE",
            "version": self.world.kubernetes_version, "endpoint": self.endpoints.cluster,
            "certificateAuthority": {"data": self.endpoints.cluster_authority}, "kubernetesNetworkConfig": network,
            "resourcesVpcConfig": {"vpcId": VPC, "clusterSecurityGroupId": self.world.security_groups.keys().next()},
            "accessConfig": {"authenticationMode": if self.world.aws_auth { "API_AND_CONFIG_MAP" } else { "API" }},
            "computeConfig": {"enabled": self.world.auto_mode}, "zonalShiftConfig": {"enabled": true}}}))
    }

    pub(super) fn describe_access_entry(&self, request: &Request) -> ApiResult {
        let arn = as_str(&request.input["arn"]);
        let role = arn.rsplit('/').next().unwrap_or_default();
        let entry =
            format!("arn:aws:eks:{}:{ACCOUNT}:access-entry/{CLUSTER}/role/{ACCOUNT}/{role}/0", self.region.name);
        self.authorize(AccessRequest::from_request(request, entry))?;
        match self.world.roles.get(role) {
            Some(true) => {
                Ok(json!({"accessEntry": {"clusterName": CLUSTER, "principalArn": arn, "type": "EC2_LINUX"}}))
            }
            _ => build_error("ResourceNotFoundException", "The specified principalArn could not be found."),
        }
    }

    /// `World` has one vCPU quota for all spot families, and one for all on-demand families.
    pub(super) fn get_service_quota(&self, request: &Request) -> ApiResult {
        const SPOT_CODES: [&str; 8] = [
            "L-34B43A08",
            "L-85EED4F7",
            "L-88CF9481",
            "L-3819A6DF",
            "L-B5D1601B",
            "L-7212CCBC",
            "L-E3A00192",
            "L-6B0D517C",
        ];
        let code = as_str(&request.input["QuotaCode"]);
        self.authorize(AccessRequest::from_request(
            request,
            format!("arn:aws:servicequotas:{}:{ACCOUNT}:ec2/{code}", self.region.name),
        ))?;
        let quota =
            if SPOT_CODES.contains(&code) { self.world.spot_vcpu_quota } else { self.world.on_demand_vcpu_quota };
        Ok(json!({"Quota": {"ServiceCode": "ec2", "QuotaCode": code, "Value": quota.unwrap_or(1_000_000)}}))
    }

    pub(super) fn get_managed_resource(&self, request: &Request) -> ApiResult {
        let arn = as_str(&request.input["arn"]);
        self.authorize(
            AccessRequest::from_request(request, arn).with_context("arc-zonal-shift:ResourceIdentifier", arn),
        )?;
        let now = Timestamp::now().as_second();
        let shifts = self.world.shifted_zones.iter().map(|zone| {
            json!({"appliedStatus": "APPLIED", "zonalShiftId": format!("shift-{zone}"), "resourceIdentifier": arn,
                "awayFrom": zone, "startTime": now, "expiryTime": now + 3600, "comment": ""})
        });
        Ok(json!({"arn": arn, "name": CLUSTER, "appliedWeights": {}, "autoshifts": [],
            "zonalShifts": Value::from_iter(shifts)}))
    }
}

/// Every identity is the controller's role.
pub fn handle_sts_call(request: &Request) -> ApiResult {
    let arn = format!("arn:aws:sts::{ACCOUNT}:assumed-role/DovetailController-{CLUSTER}/dovetail");
    match request.action.as_str() {
        "GetCallerIdentity" => Ok(json!({"Account": ACCOUNT, "Arn": arn, "UserId": "AROASANDBOX:dovetail"})),
        "AssumeRoleWithWebIdentity" => Ok(json!({
            "AssumedRoleUser": {"Arn": arn, "AssumedRoleId": "AROASANDBOX:dovetail"},
            "Credentials": {"AccessKeyId": CLUSTER, "SecretAccessKey": CLUSTER, "SessionToken": CLUSTER,
                "Expiration": Timestamp::now() + SignedDuration::from_hours(1)}})),
        action => build_error("InvalidAction", format!("The sandbox does not simulate sts:{action}.")),
    }
}

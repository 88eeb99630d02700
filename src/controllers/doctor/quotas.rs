//! Checks that the account may launch what the pools allow: its vCPU quotas, and the service-linked role for spot.

use std::collections::{BTreeMap, HashMap};

use super::{Check, Finding, Status, build_check};
use crate::aws::{Aws, Error};
use crate::catalog::{CapacityType, InstanceType};
use crate::cluster::SourceOfferings;

/// Each quota group, with the Service Quotas codes of its on-demand and spot vCPUs.
const QUOTA_CODES: [(&str, &str, &str); 8] = [
    ("standard", "L-1216C47A", "L-34B43A08"),
    ("dl", "L-6E869C2A", "L-85EED4F7"),
    ("f", "L-74FC7D96", "L-88CF9481"),
    ("g", "L-DB2E81BA", "L-3819A6DF"),
    ("inf", "L-1945791B", "L-B5D1601B"),
    ("p", "L-417A185B", "L-7212CCBC"),
    ("trn", "L-2C3B7624", "L-6B0D517C"),
    ("x", "L-7295265B", "L-E3A00192"),
];
const SPOT_ROLE: &str = "AWSServiceRoleForEC2Spot";

fn get_quota_code(instance_type: &InstanceType, capacity_type: CapacityType) -> Option<&'static str> {
    let (_, on_demand, spot) = QUOTA_CODES.iter().find(|(group, ..)| *group == instance_type.get_quota_group())?;
    Some(if capacity_type == CapacityType::Spot { spot } else { on_demand })
}

pub(super) async fn check_quotas(aws: &Aws, sources: &[SourceOfferings]) -> Vec<Check> {
    let (mut checks, used_vcpus, mut allows_spot) = (Vec::new(), count_used_vcpus(aws).await, false);
    for source_offerings in sources.iter().filter(|source_offerings| !source_offerings.name.is_empty()) {
        for capacity_type in [CapacityType::OnDemand, CapacityType::Spot] {
            // By quota code: the vCPUs of the smallest type that the pool allows.
            let mut smallest = BTreeMap::<_, u16>::new();
            for offering in source_offerings.offerings.iter().filter(|offering| {
                source_offerings.purchase_options[offering.option_index].capacity_type == capacity_type
            }) {
                let instance_type = source_offerings.get_instance_type(offering);
                if let Some(code) = get_quota_code(instance_type, capacity_type) {
                    let vcpus = instance_type.facts.vcpus;
                    smallest.entry(code).and_modify(|minimum| *minimum = vcpus.min(*minimum)).or_insert(vcpus);
                }
            }
            if !smallest.is_empty() {
                allows_spot |= capacity_type == CapacityType::Spot;
                let outcome =
                    async { check_headroom(aws, &smallest, used_vcpus.as_ref().map_err(Clone::clone)?).await };
                checks.push(build_check("quota", format!("{} {capacity_type}", source_offerings.name), outcome.await));
            }
        }
    }
    if allows_spot {
        let fix = "Run `aws iam create-service-linked-role --aws-service-name spot.amazonaws.com`.";
        let missing = || Finding::new(Status::Failed, "it does not exist, and a pool allows spot", fix);
        let outcome = aws.account.get_role_arn(SPOT_ROLE).await.map(|arn| arn.map_or_else(missing, Finding::passed));
        checks.push(build_check("spot-role", SPOT_ROLE, outcome));
    }
    checks
}

/// Returns the vCPUs that run in the region, by quota code.
async fn count_used_vcpus(aws: &Aws) -> Result<HashMap<&'static str, i64>, Error> {
    let (catalog, mut used_vcpus) = (aws.catalog(), HashMap::new());
    for instance in aws.list_running_instances().await? {
        if let Some(instance_type) = catalog.get(&instance.instance_type)
            && let Some(code) = get_quota_code(instance_type, instance.capacity_type)
        {
            *used_vcpus.entry(code).or_default() += i64::from(instance_type.facts.vcpus);
        }
    }
    Ok(used_vcpus)
}

/// Reports a failure if no quota in `smallest` has enough unused vCPUs for its smallest instance type.
async fn check_headroom(
    aws: &Aws,
    smallest: &BTreeMap<&'static str, u16>,
    used_vcpus: &HashMap<&str, i64>,
) -> Result<Finding, Error> {
    let (mut descriptions, mut has_headroom) = (Vec::new(), false);
    for (code, vcpus) in smallest {
        let (quota, used) = (aws.account.get_ec2_quota(code).await? as i64, used_vcpus.get(code).copied().unwrap_or(0));
        has_headroom |= quota - used >= i64::from(*vcpus);
        descriptions.push(format!("{used} of {quota} vCPUs used ({code})"));
    }
    let fix = "Run `aws service-quotas request-service-quota-increase --service-code ec2 --quota-code CODE \
               --desired-value VCPUS`.";
    Ok(match (has_headroom, descriptions.join(", ")) {
        (true, usage) => Finding::passed(usage),
        (false, usage) => {
            Finding::new(Status::Failed, format!("no type of the pool fits its vCPU quota: {usage}"), fix)
        }
    })
}

//! Reads that only `doctor` makes. They need permissions beyond Karpenter's policy.

use std::collections::HashMap;

use aws_sdk_iam::types::{ContextEntry, ContextKeyTypeEnum, PolicyEvaluationDecisionType};
use aws_sdk_sqs::types::QueueAttributeName;

use super::calls::ignore_not_found;
use super::{Account, Aws, Error, Instance, build_filter};

/// One IAM action on one resource, with the condition keys that the real request would have.
pub struct Permission {
    pub action: &'static str,
    pub resource: String,
    pub context: Vec<(String, String)>,
}

pub struct QueueAttributes {
    pub arn: String,
    pub policy: Option<String>,
}

impl Account {
    pub async fn get_caller_arn(&self) -> Result<String, Error> {
        let client = aws_sdk_sts::Client::new(&self.config);
        let identity = self.caller.call_api("GetCallerIdentity", || client.get_caller_identity().send()).await?;
        identity.arn.ok_or(Error::incomplete("GetCallerIdentity"))
    }

    /// Returns `None` if the role does not exist.
    pub async fn get_role_arn(&self, name: &str) -> Result<Option<String>, Error> {
        let response =
            ignore_not_found(self.caller.call_api("GetRole", || self.iam.get_role().role_name(name).send()).await)?;
        response.map(|response| response.role.map(|role| role.arn).ok_or(Error::incomplete("GetRole"))).transpose()
    }

    /// Asks IAM's policy simulator whether `principal_arn` has `permission`.
    pub async fn has_permission(&self, principal_arn: &str, permission: &Permission) -> Result<bool, Error> {
        const ACTION: &str = "SimulatePrincipalPolicy";
        let mut values = HashMap::<_, Vec<_>>::new();
        permission.context.iter().for_each(|(key, value)| values.entry(key.as_str()).or_default().push(value.clone()));
        let entries = values.into_iter().map(|(key, values)| {
            let kind = if key == "aws:TagKeys" { ContextKeyTypeEnum::StringList } else { ContextKeyTypeEnum::String };
            ContextEntry::builder()
                .context_key_name(key)
                .context_key_type(kind)
                .set_context_key_values(Some(values))
                .build()
        });
        let request = (self.iam.simulate_principal_policy().policy_source_arn(principal_arn))
            .action_names(permission.action)
            .resource_arns(&permission.resource)
            .set_context_entries(Some(entries.collect()));
        let response = self.caller.call_api(ACTION, || request.clone().send()).await?;
        let result = response.evaluation_results().first().ok_or(Error::incomplete(ACTION))?;
        Ok(result.eval_decision == PolicyEvaluationDecisionType::Allowed)
    }

    pub async fn get_ec2_quota(&self, code: &str) -> Result<f64, Error> {
        let request =
            aws_sdk_servicequotas::Client::new(&self.config).get_service_quota().service_code("ec2").quota_code(code);
        let response = self.caller.call_api("GetServiceQuota", || request.clone().send()).await?;
        response.quota.and_then(|quota| quota.value).ok_or(Error::incomplete("GetServiceQuota"))
    }

    /// Returns the event patterns of the enabled rules that send to `target_arn`.
    pub async fn list_event_patterns(&self, target_arn: &str) -> Result<Vec<String>, Error> {
        let client = aws_sdk_eventbridge::Client::new(&self.config);
        let list = || client.list_rule_names_by_target().target_arn(target_arn).limit(100).send();
        let mut patterns = Vec::new();
        for name in self.caller.call_api("ListRuleNamesByTarget", list).await?.rule_names() {
            let rule = self.caller.call_api("DescribeRule", || client.describe_rule().name(name).send()).await?;
            let is_enabled = rule.state().is_some_and(|state| state.as_str().starts_with("ENABLED"));
            patterns.extend(rule.event_pattern.filter(|_| is_enabled));
        }
        Ok(patterns)
    }
}

impl Aws {
    pub async fn get_queue_attributes(&self, url: &str) -> Result<QueueAttributes, Error> {
        let request = self.sqs.get_queue_attributes().queue_url(url).attribute_names(QueueAttributeName::All);
        let response = self.call_api("GetQueueAttributes", || request.clone().send()).await?;
        let mut attributes = response.attributes.unwrap_or_default();
        let arn = attributes.remove(&QueueAttributeName::QueueArn).ok_or(Error::incomplete("GetQueueAttributes"))?;
        Ok(QueueAttributes { arn, policy: attributes.remove(&QueueAttributeName::Policy) })
    }

    /// Returns the ARN of the profile's role, or `None` if the profile does not exist or is empty.
    pub async fn get_profile_role_arn(&self, profile: &str) -> Result<Option<String>, Error> {
        Ok(self.get_profile(profile).await?.and_then(|mut profile| profile.roles.pop()).map(|role| role.arn))
    }

    /// Returns the type of the role's access entry, such as `EC2_LINUX`, or `None` if it has none.
    pub async fn get_access_entry_type(&self, role_arn: &str) -> Result<Option<String>, Error> {
        let request = self.account.eks.describe_access_entry().cluster_name(&self.cluster.name).principal_arn(role_arn);
        let response = ignore_not_found(self.call_api("DescribeAccessEntry", || request.clone().send()).await)?;
        Ok(response.and_then(|response| response.access_entry?.r#type))
    }

    /// Returns `API`, `API_AND_CONFIG_MAP` or `CONFIG_MAP`.
    pub async fn get_authentication_mode(&self) -> Result<String, Error> {
        let request = self.account.eks.describe_cluster().name(&self.cluster.name);
        let cluster = self.call_api("DescribeCluster", || request.clone().send()).await?.cluster;
        let mode = cluster.and_then(|cluster| cluster.access_config?.authentication_mode);
        Ok(mode.map_or("CONFIG_MAP".into(), |mode| mode.as_str().into()))
    }

    /// Returns the instances of the whole region that count against vCPU quotas.
    pub async fn list_running_instances(&self) -> Result<Vec<Instance>, Error> {
        self.list_instances(vec![build_filter("instance-state-name", ["pending", "running"])]).await
    }
}

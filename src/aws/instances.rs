//! Finds, tags and terminates instances. EC2 is eventually consistent, so an instance missing from a response may still
//! exist.

use std::time::Instant;

use aws_sdk_ec2::types::{Filter, InstanceLifecycleType, InstanceStateName};
use jiff::{SignedDuration, Timestamp};

use super::batch::Responses;
use super::calls::ignore_not_found;
use super::{Aws, CLUSTER_TAG, Error, build_filter, lock_mutex, to_ec2_tags, to_timestamp};
use crate::api::conditions::LAUNCHED;
use crate::api::{HasConditions, Labels, NodeClaim, labels, node_claim};
use crate::catalog::CapacityType;

pub(super) const CLAIM_UID_TAG: &str = "dovetail.sh/nodeclaim-uid";
pub(super) const CLAIM_TAG: &str = "karpenter.sh/nodeclaim";
/// AWS gives no bound on how long a new instance can be missing from responses, and advises waiting a few minutes.
const MAX_VISIBILITY_DELAY: SignedDuration = SignedDuration::from_mins(5);
const PAGE_SIZE: i32 = 250;

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: String,
    pub provider_id: String,
    pub instance_type: String,
    pub zone: String,
    pub subnet: Option<String>,
    pub image: Option<String>,
    pub capacity_type: CapacityType,
    pub reservation: Option<String>,
    pub partition: Option<i32>,
    /// The security group ids of the primary interface, sorted.
    pub security_groups: Vec<String>,
    pub launched: Timestamp,
    pub claim_uid: Option<String>,
    /// EC2's state reason code and message, which explain why the instance stopped or terminated.
    pub end_reason: Option<(String, String)>,
    pub(super) state: InstanceStateName,
    pub(super) tags: Labels,
}

impl Instance {
    pub(super) fn new_pending(id: String, instance_type: String, zone: String, capacity_type: CapacityType) -> Self {
        Self {
            provider_id: format!("aws:///{zone}/{id}"),
            id,
            instance_type,
            zone,
            capacity_type,
            subnet: None,
            image: None,
            reservation: None,
            partition: None,
            security_groups: Vec::new(),
            launched: Timestamp::now(),
            claim_uid: None,
            end_reason: None,
            state: InstanceStateName::Pending,
            tags: Labels::new(),
        }
    }

    fn from_sdk(listed: aws_sdk_ec2::types::Instance) -> Option<Self> {
        let capacity_type = match (&listed.instance_lifecycle, &listed.capacity_reservation_id) {
            (Some(InstanceLifecycleType::Spot), _) => CapacityType::Spot,
            (_, Some(_)) => CapacityType::Reserved,
            _ => CapacityType::OnDemand,
        };
        let mut security_groups: Vec<_> =
            listed.security_groups().iter().filter_map(|group| group.group_id.clone()).collect();
        security_groups.sort();
        let tags: Labels = listed
            .tags()
            .iter()
            .filter_map(|tag| tag.key.clone().zip(tag.value.clone().or(Some(String::new()))))
            .collect();
        let placement = listed.placement?;
        Some(Self {
            subnet: listed.subnet_id,
            image: listed.image_id,
            reservation: listed.capacity_reservation_id,
            partition: placement.partition_number,
            launched: to_timestamp(&listed.launch_time?),
            claim_uid: tags.get(CLAIM_UID_TAG).cloned(),
            end_reason: listed.state_reason.and_then(|reason| Some((reason.code?, reason.message.unwrap_or_default()))),
            state: listed.state?.name?,
            security_groups,
            tags,
            ..Self::new_pending(
                listed.instance_id?,
                listed.instance_type?.as_str().into(),
                placement.availability_zone?,
                capacity_type,
            )
        })
    }

    pub fn is_running(&self) -> bool {
        self.state == InstanceStateName::Running
    }

    /// Whether the instance is stopping, stopped, shutting down or terminated.
    pub fn has_ended(&self) -> bool {
        !self.is_running() && self.state != InstanceStateName::Pending
    }

    pub fn is_shutting_down(&self) -> bool {
        self.state == InstanceStateName::ShuttingDown
    }

    pub fn is_terminated(&self) -> bool {
        self.state == InstanceStateName::Terminated
    }
}

impl Aws {
    /// The annotation that a claim gets before any call that could launch its instance.
    pub const ATTEMPT_ANNOTATION: &str = "dovetail.sh/launch-attempt";

    /// All of the cluster's instances that a pool launched and that are not terminated.
    pub async fn list_cluster_instances(&self) -> Result<Vec<Instance>, Error> {
        let state_filter =
            build_filter("instance-state-name", ["pending", "running", "stopping", "stopped", "shutting-down"]);
        let mut instances = self
            .list_instances(vec![build_filter(&format!("tag:{CLUSTER_TAG}"), [&self.cluster.name]), state_filter])
            .await?;
        instances.retain(|instance| {
            [labels::NODE_POOL, labels::EC2_NODE_CLASS].iter().all(|key| instance.tags.contains_key(*key))
        });
        Ok(instances)
    }

    /// Returns the instance in any state, or `None` if EC2 does not currently list it.
    pub async fn get_instance(&self, id: &str) -> Result<Option<Instance>, Error> {
        let look_up = |ids: Vec<String>| async move {
            let listed = self.list_instances(vec![build_filter("instance-id", &ids)]).await?;
            let mut responses: Responses<_> = ids.into_iter().map(|id| (id, Ok(None))).collect();
            responses.extend(listed.into_iter().map(|instance| (instance.id.clone(), Ok(Some(instance)))));
            Ok(responses)
        };
        self.lookup_batcher.submit_request("DescribeInstances", id, look_up).await
    }

    /// The instances, in any state, that were launched for the claim.
    pub async fn list_launched_instances(&self, claim: &NodeClaim) -> Result<Vec<Instance>, Error> {
        let Some(uid) = &claim.metadata.uid else { return Ok(Vec::new()) };
        self.list_instances(vec![build_filter(&format!("tag:{CLAIM_UID_TAG}"), [uid])]).await
    }

    /// Returns the non-terminated instances of `claim`. An empty list means that none exists. Fails while an empty
    /// response could still be due to eventual consistency.
    pub async fn list_remaining_instances(&self, claim: &NodeClaim) -> Result<Vec<Instance>, Error> {
        let (key, mut listed) = match claim.get_instance_id() {
            Some(id) => (id, Vec::from_iter(self.get_instance(id).await?)),
            None if claim
                .get_annotation(Self::ATTEMPT_ANNOTATION)
                .is_some_and(|attempt| !attempt.ends_with(Self::REJECTED_SUFFIX)) =>
            {
                (claim.metadata.uid.as_deref().unwrap_or_default(), self.list_launched_instances(claim).await?)
            }
            None => return Ok(Vec::new()),
        };
        if listed.is_empty() && !self.is_instance_id_unknown(claim).await? {
            self.confirm_instance_absent(key)?;
        }
        lock_mutex(&self.missing_since).remove(key);
        // A claim may reference an instance that this cluster does not own. Exclude it.
        listed.retain(|instance| !instance.is_terminated() && instance.tags.contains_key(&self.format_ownership_tag()));
        Ok(listed)
    }

    /// The suffix added to `ATTEMPT_ANNOTATION`'s value once EC2 has confirmed that it launched nothing.
    pub const REJECTED_SUFFIX: &str = " refused";

    /// Whether EC2 returns `InvalidInstanceID` for the claim's instance, more than `MAX_VISIBILITY_DELAY` after the
    /// launch.
    async fn is_instance_id_unknown(&self, claim: &NodeClaim) -> Result<bool, Error> {
        let is_old = claim
            .get_true_since(LAUNCHED)
            .is_some_and(|since| since.duration_until(Timestamp::now()) > MAX_VISIBILITY_DELAY);
        let Some(id) = claim.get_instance_id().filter(|_| is_old) else { return Ok(false) };
        match self.call_api("DescribeInstances", || self.ec2().describe_instances().instance_ids(id).send()).await {
            Err(error) if error.code.starts_with("InvalidInstanceID") => Ok(true),
            outcome => outcome.map(|_| false),
        }
    }

    /// Returns `NotVisible` until EC2 has omitted `key` for `visibility_timeout`.
    pub fn confirm_instance_absent(&self, key: &str) -> Result<(), Error> {
        let mut missing = lock_mutex(&self.missing_since);
        missing.retain(|_, since| since.elapsed().as_secs() < 3600);
        if missing.entry(key.into()).or_insert_with(Instant::now).elapsed() < self.visibility_timeout {
            return Err(Error::new(
                "DescribeInstances",
                "NotVisible",
                format!("EC2 lists no instance for {key}, but may lag"),
            ));
        }
        Ok(())
    }

    pub async fn terminate_instance(&self, provider_id: &str) -> Result<(), Error> {
        const ACTION: &str = "TerminateInstances";
        let id =
            node_claim::parse_instance_id(provider_id).ok_or(Error::new(ACTION, "InvalidProviderID", provider_id))?;
        self.check_zone_not_shifted(ACTION, provider_id)?;
        let send = |ids: Vec<String>| async move {
            let request = self.ec2().terminate_instances().set_instance_ids(Some(ids));
            self.call_api(ACTION, || request.clone().send()).await.map(drop)
        };
        let terminate_all = |ids: Vec<String>| async move {
            match send(ids.clone()).await {
                // One bad id fails the whole call.
                Err(error) if ids.len() > 1 && !error.is_transient() => {
                    let single_calls = ids.into_iter().map(|id| async move { (id.clone(), send(vec![id]).await) });
                    Ok(futures::future::join_all(single_calls).await.into_iter().collect())
                }
                outcome => outcome.map(|()| ids.into_iter().map(|id| (id, Ok(()))).collect()),
            }
        };
        self.termination_batcher.submit_request(ACTION, id, terminate_all).await
    }

    /// Adds any missing `Name`, claim and cluster tags once the Node exists. The IAM policy allows no other tags after
    /// the launch.
    pub async fn tag_instance(&self, instance: &Instance, node: &str, claim: &str) -> Result<(), Error> {
        let tags = [("Name", node), (CLAIM_TAG, claim), (CLUSTER_TAG, &self.cluster.name)];
        let missing = tags.into_iter().filter(|(key, _)| !instance.tags.contains_key(*key));
        let missing: Labels = missing.map(|(key, value)| (key.into(), value.into())).collect();
        if missing.is_empty() {
            return Ok(());
        }
        self.check_zone_not_shifted("CreateTags", &instance.provider_id)?;
        let request = self.ec2().create_tags().resources(&instance.id).set_tags(to_ec2_tags(&missing));
        ignore_not_found(self.call_api("CreateTags", || request.clone().send()).await).map(drop)
    }

    /// Converts each page before requesting the next, because the SDK's instance type takes tens of kilobytes.
    pub(super) async fn list_instances(&self, filters: Vec<Filter>) -> Result<Vec<Instance>, Error> {
        const ACTION: &str = "DescribeInstances";
        let mut request = self.ec2().describe_instances().set_filters(Some(filters)).max_results(PAGE_SIZE);
        let mut instances = Vec::new();
        loop {
            let page = self.call_api(ACTION, || request.clone().send()).await?;
            for listed in page.reservations.into_iter().flatten().flat_map(|group| group.instances.unwrap_or_default())
            {
                instances.push(Instance::from_sdk(listed).ok_or(Error::incomplete(ACTION))?);
            }
            match page.next_token.filter(|token| !token.is_empty()) {
                Some(token) => request = request.next_token(token),
                None => return Ok(instances),
            }
        }
    }
}

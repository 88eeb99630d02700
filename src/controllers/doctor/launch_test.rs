//! Launches one small node through the running controller, waits until it is Ready, and removes it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, bail};
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::{Check, Finding, Inventory, Status};
use crate::api::conditions::{LAUNCHED, READY, REGISTERED};
use crate::api::{self, HasConditions, NodeClaim, NodeClaimSpec, Operator, Requirement, Taint, labels};
use crate::cluster::SourceOfferings;
use crate::controllers::actions::fleet_request;
use crate::controllers::runtime::writes::ignore_not_found;

/// Keeps workloads off the node.
const TAINT_KEY: &str = "dovetail.sh/launch-test";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(600);

/// Tests the class `class_name`, or the first class if that is empty. The node must be Ready within `ready_timeout`.
pub async fn test_launch(client: &Client, inventory: &Inventory, class_name: &str, ready_timeout: Duration) -> Check {
    let is_selected = |source_offerings: &&SourceOfferings| {
        !source_offerings.offerings.is_empty() && (class_name.is_empty() || source_offerings.class.name == class_name)
    };
    let Some(source_offerings) = inventory.offerings.iter().find(is_selected) else {
        let fix = "Name a class that exists and passes the other checks.";
        return Finding::new(Status::Failed, "there is no such class that can launch", fix)
            .into_check("launch-test", class_name);
    };
    let finding = match launch_and_remove(
        &Api::all(client.clone()),
        build_claim(source_offerings, ready_timeout),
        ready_timeout,
    )
    .await
    {
        Ok(message) => Finding::passed(message),
        Err(error) => {
            let fix =
                "Check that a controller leads, outside shadow mode, and read the class's condition LaunchesHealthy.";
            Finding::new(Status::Failed, format!("{error:#}"), fix)
        }
    };
    finding.into_check("launch-test", &source_offerings.class.name)
}

/// The claim has no pool, so nothing replaces it. It expires by itself if this process is killed.
fn build_claim(source_offerings: &SourceOfferings, ready_timeout: Duration) -> NodeClaim {
    let (sample_claim, choices) = fleet_request::build_sample_launch(source_offerings);
    let types = BTreeSet::from_iter(choices.iter().map(|choice| choice.instance_type.name.as_str()));
    let capacity_types = BTreeSet::from_iter(
        source_offerings
            .offerings
            .iter()
            .map(|offering| source_offerings.purchase_options[offering.option_index].capacity_type.as_str()),
    );
    let zones = BTreeSet::from_iter(choices.iter().map(|choice| choice.zone));
    let spec = NodeClaimSpec {
        node_class_ref: source_offerings.class.to_reference(),
        requirements: vec![
            Requirement::new(labels::INSTANCE_TYPE, Operator::In, types),
            Requirement::new(labels::ZONE, Operator::In, zones),
            Requirement::new(labels::CAPACITY_TYPE, Operator::In, capacity_types),
        ],
        taints: Some(vec![Taint { key: TAINT_KEY.into(), effect: "NoSchedule".into(), ..Taint::default() }]),
        expire_after: api::Duration::from_secs((ready_timeout.as_secs() + 60).try_into().unwrap_or(u32::MAX)),
        termination_grace_period: Some(api::Duration::from_secs(60)),
        ..NodeClaimSpec::default()
    };
    let mut claim = NodeClaim::new(&format!("launch-test-{:08x}", fastrand::u32(..)), spec);
    claim.metadata.labels = sample_claim.metadata.labels;
    claim
}

async fn launch_and_remove(
    claims: &Api<NodeClaim>,
    claim: NodeClaim,
    ready_timeout: Duration,
) -> anyhow::Result<String> {
    let (name, mut interrupted, mut terminated) =
        (claim.name_any(), signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    claims.create(&PostParams::default(), &claim).await.context("cannot create a NodeClaim")?;
    let outcome = tokio::select! {
        outcome = wait_until_ready(claims, &name, ready_timeout) => outcome,
        _ = interrupted.recv() => Err(anyhow::anyhow!("interrupted")),
        _ = terminated.recv() => Err(anyhow::anyhow!("terminated")),
    };
    let remove = async {
        ignore_not_found(claims.delete(&name, &DeleteParams::default()).await.map_err(Into::into))?;
        while claims.get_metadata_opt(&name).await?.is_some() {
            tokio::select! {
                () = sleep(POLL_INTERVAL) => {}
                _ = interrupted.recv() => bail!("interrupted"),
                _ = terminated.recv() => bail!("terminated"),
            }
        }
        Ok(())
    };
    let removal = timeout(TERMINATION_TIMEOUT, remove).await.context("timed out").flatten();
    removal.with_context(|| format!("the NodeClaim {name} may be left over"))?;
    outcome
}

async fn wait_until_ready(claims: &Api<NodeClaim>, name: &str, ready_timeout: Duration) -> anyhow::Result<String> {
    let (started, mut last_status) = (Instant::now(), "no controller acted on the NodeClaim".to_owned());
    while started.elapsed() < ready_timeout {
        let Some(claim) = claims.get_opt(name).await? else {
            bail!("the controller gave the NodeClaim up: {last_status}")
        };
        if claim.is_true(READY) {
            let instance_type = claim.get_label(labels::INSTANCE_TYPE).unwrap_or_default();
            return Ok(format!(
                "a node of type {instance_type} was Ready after {} s, and has been removed",
                started.elapsed().as_secs()
            ));
        }
        let unmet = [LAUNCHED, REGISTERED, READY]
            .into_iter()
            .filter_map(|kind| claim.get_condition(kind))
            .find(|condition| condition.status != "True");
        last_status = unmet.map_or(last_status, |condition| {
            format!("{} is {}: {}", condition.type_, condition.status, condition.message)
        });
        sleep(POLL_INTERVAL).await;
    }
    bail!("the node was not Ready within {ready_timeout:?}: {last_status}")
}

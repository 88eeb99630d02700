//! Handles a reserved node whose capacity reservation ends.

use kube::ResourceExt;

use crate::api::ec2_node_class::ReservationState;
use crate::api::{Labels, NodeClaim, labels};
use crate::aws::Instance;
use crate::catalog::{CapacityType, NodeClass};
use crate::controllers::Context;

/// Deletes `claim` if its reservation is expiring, or relabels it if `instance` has become on-demand. Returns whether
/// it did either.
pub async fn reconcile_reservation(
    ctx: &Context,
    claim: &NodeClaim,
    class: Option<&NodeClass>,
    instance: Option<&Instance>,
) -> anyhow::Result<bool> {
    let Some(id) = claim.get_label(labels::RESERVATION_ID) else { return Ok(false) };
    let mut reservations = class.iter().flat_map(|class| &class.status.capacity_reservations);
    if reservations.any(|reservation| reservation.id == id && reservation.state == ReservationState::Expiring) {
        ctx.delete_claim(claim, "capacity_block_expiring").await?;
        return Ok(true);
    }
    if !instance.is_some_and(|instance| instance.capacity_type == CapacityType::OnDemand && instance.is_running()) {
        return Ok(false);
    }
    let node = ctx.lock_state().await.get_claim_node(claim).cloned();
    if let Some(node) = node {
        ctx.update_object(&*node, |node| relabel_as_on_demand(node.labels_mut())).await?;
    }
    ctx.update_object(claim, |claim| relabel_as_on_demand(claim.labels_mut())).await?;
    Ok(true)
}

/// Removes the reservation labels and sets the capacity type to on-demand.
fn relabel_as_on_demand(object_labels: &mut Labels) {
    let keys = [labels::RESERVATION_ID, labels::RESERVATION_TYPE, labels::RESERVATION_INTERRUPTIBLE];
    object_labels.retain(|key, _| !keys.contains(&labels::canonicalize_key(key)));
    object_labels.insert(labels::CAPACITY_TYPE.into(), CapacityType::OnDemand.to_string());
}
